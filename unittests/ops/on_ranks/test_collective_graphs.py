"""Collectives inside programs: gradients, order, updates in place, and saving."""

from unittest import mock

import numpy as np
import paddle
import pytest
from support import collectives as expected
from support.collectives import assert_identical, inputs
from support.modes import ON_GPU, Session
from support.ranks import RANK, SIZE, fresh_group

from paddle_ext import _groups, collectives
from paddle_ext.collectives import ReduceOp

pytestmark = pytest.mark.ranks(2) if ON_GPU else pytest.mark.ranks(3)

SHAPE = (SIZE, 2 * SIZE)
# Ours on this rank's tensor, and NumPy's for any rank on all of them.
LINEAR = {
    "sum": (collectives.all_reduced, lambda xs, r: expected.all_reduce(xs, "sum")),
    "mean": (
        lambda x: collectives.all_reduced(x, ReduceOp.AVG),
        lambda xs, r: expected.all_reduce(xs, "mean"),
    ),
    "scatter": (collectives.reduce_scatter, lambda xs, r: expected.reduce_scatter(xs, r, 0, "sum")),
    "scatter_mean": (
        lambda x: collectives.reduce_scatter(x, -1, ReduceOp.AVG),
        lambda xs, r: expected.reduce_scatter(xs, r, 1, "mean"),
    ),
    "gather": (lambda x: collectives.all_gather(x, 1), lambda xs, r: expected.all_gather(xs, 1)),
    "all_to_all": (
        lambda x: collectives.all_to_all(x, 1, 0),
        lambda xs, r: expected.all_to_all(xs, r, 1, 0),
    ),
}


def loss_of(y):
    """It differs between ranks, in ops that the old IR still has."""
    return paddle.scale(y, 1.0 + RANK, 0.5).square().mean()


def numerical_gradient(model, arrays):
    """Of the sum of all ranks' losses, by this rank's input. Exact for a quadratic."""

    def total(change):
        moved = [array + change * (rank == RANK) for rank, array in enumerate(arrays)]
        return sum(np.mean(((1 + r) * model(moved, r) + 0.5) ** 2) for r in range(SIZE))

    steps = np.eye(arrays[0].size).reshape(-1, *arrays[0].shape)
    return np.reshape([(total(step) - total(-step)) / 2 for step in steps], arrays[0].shape)


@pytest.mark.parametrize("name", LINEAR)
def test_gradient(mode, name):
    ours, model = LINEAR[name]
    arrays = inputs(0, SIZE, SHAPE, "float64")
    session = Session(mode)
    with session.build():
        x = session.input("x", arrays[RANK], stop_gradient=False)
        differentiate = paddle.grad if session.eager else paddle.static.gradients
        grads = differentiate([loss_of(ours(x))], [x])
    (grad,) = session.fetch(grads, {"x": arrays[RANK]})
    np.testing.assert_allclose(grad, numerical_gradient(model, arrays), atol=1e-10)


@pytest.mark.parametrize("name", LINEAR)
def test_gradient_under_to_static(name):
    ours, model = LINEAR[name]
    arrays = inputs(1, SIZE, SHAPE, "float64")
    x = paddle.to_tensor(arrays[RANK], stop_gradient=False)

    def function(t):
        return ours(t)

    loss_of(paddle.jit.to_static(function, full_graph=True)(x)).backward()
    np.testing.assert_allclose(x.grad.numpy(), numerical_gradient(model, arrays), atol=1e-10)


def test_gradient_of_gathered_scalars():
    x = paddle.to_tensor(1.0, stop_gradient=False)
    (collectives.all_gather(x) * paddle.arange(SIZE, dtype="float32")).sum().backward()
    assert (x.grad.shape, x.grad.item()) == ([], SIZE * RANK)


def test_a_maximum_has_no_gradient(native_mode):
    session = Session(native_mode)
    with session.build():
        x = session.input("x", np.ones(3), stop_gradient=False)
        loss = collectives.all_reduced(x, ReduceOp.MAX).mean()
        with pytest.raises((ValueError, OSError), match="only a sum or a mean"):
            (paddle.grad if session.eager else paddle.static.gradients)([loss], [x])


def test_independent_collectives_keep_program_order(mode):
    """Each input is ready at another time on each rank, and all have the same shape."""
    count, session = 8, Session(mode)
    value = np.ones((64, 64), "f")
    with session.build():
        x, results = session.input("x", value), []
        for i in range(count):
            y = paddle.scale(x, float(10**RANK * (i + 1)))
            for _ in range(3 * (i if RANK % 2 else count - i)):
                y = paddle.nn.functional.relu(y)
            results.append((collectives.all_reduce if i % 2 else collectives.all_reduced)(y))
    for _ in range(20):
        sums = [result[0, 0] for result in session.fetch(results, {"x": value})]
        assert sums == [int("1" * SIZE) * (i + 1) for i in range(count)]


def test_in_place_is_seen_by_later_readers_and_not_by_earlier_ones(mode):
    session, value = Session(mode), np.full(5000, 1.0 + RANK, "f")
    with session.build():
        x = paddle.scale(session.input("x", value), 1.0)
        before = x
        for _ in range(20):
            before = paddle.nn.functional.relu(before)
        before = before + x
        returned = collectives.all_reduce(x)
        results = [before, paddle.scale(x, 1.0), paddle.scale(returned, 1.0)]
    total = SIZE * (SIZE + 1) / 2
    for _ in range(5):
        fetched = session.fetch(results, {"x": value})
        assert [set(array) for array in fetched] == [{2 * value[0]}, {total}, {total}]


def test_in_place_on_a_feed_leaves_the_callers_array_alone(mode):
    session, value = Session(mode), np.ones(4, "f")
    with session.build():
        x = session.input("x", value)
        collectives.all_reduce(x)
        y = paddle.scale(x, 1.0)
    assert session.fetch([y], {"x": value})[0].tolist() == [SIZE] * 4
    assert value.tolist() == [1] * 4


def test_in_place_on_a_parameter_that_nobody_fetches(mode):
    session = Session(mode)
    with session.build():
        param = session.parameter(np.ones(3))
        collectives.all_reduce(param)
    if not session.eager:
        session.start()
        session.write(param, np.ones(3))
        session.fetch([])
    assert session.read(param).tolist() == [SIZE] * 3


def test_in_place_under_to_static():
    def function(x):
        y = x * 2
        collectives.all_reduce(y)
        return y + 1

    result = paddle.jit.to_static(function, full_graph=True)(paddle.ones([3]))
    assert result.tolist() == [2 * SIZE + 1] * 3


def test_in_place_refuses_a_gradient_that_needs_the_old_values():
    x = paddle.to_tensor([1.0], stop_gradient=False) * 2
    loss = x.square().sum()
    collectives.all_reduce(x)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("mode", ["pir", "old_ir"])
@pytest.mark.parametrize("needed_as", ["input", "output"])
def test_so_does_a_graph(mode, needed_as):
    session = Session(mode)
    with session.build():
        x = session.input("x", np.ones(1, "f"), stop_gradient=False)
        y = paddle.scale(x, 2.0) if needed_as == "input" else paddle.nn.functional.relu(x)
        loss = (y.square() if needed_as == "input" else y).mean()
        collectives.all_reduce(y)
        with pytest.raises(RuntimeError, match="needs a tensor that all_reduce then changes"):
            paddle.static.gradients([loss], [x])


def test_gradients_pass_through_in_place_unseen(native_mode):
    session, value = Session(native_mode), np.ones(1, "f")
    with session.build():
        x = session.input("x", value, stop_gradient=False)
        y = paddle.scale(x, 2.0) + x
        loss = collectives.all_reduce(y).square().mean()
        collectives.all_reduce(loss)
        grads = (paddle.grad if session.eager else paddle.static.gradients)([loss], [x])
    assert session.fetch(grads, {"x": value})[0].item() == 2 * (3 * SIZE) * 3


def test_a_gradient_that_needs_only_a_shape_allows_a_change_in_place():
    x = paddle.to_tensor([1.0], stop_gradient=False)
    y = x * 1
    gathered = collectives.all_gather(y)
    y.scale_(2.0)
    gathered.sum().backward()
    assert x.grad.item() == SIZE


def test_gradients_that_ranks_reach_in_another_order_raise(native_mode):
    session, group, value = Session(native_mode), fresh_group(), np.ones(1, "f")
    with session.build():
        x = session.input("x", value, stop_gradient=False)
        results = [collectives.all_reduced(paddle.scale(x, 1.0), group=group) for _ in range(2)]
        # Each rank differentiates only one of them.
        loss = results[RANK == 1].mean()
        differentiate = paddle.grad if session.eager else paddle.static.gradients
        grads = None if session.eager else differentiate([loss], [x])
    with pytest.raises((RuntimeError, OSError), match=r"rank 1 called .* the gradient of call 2"):  # noqa: PT012
        session.fetch(grads or differentiate([loss], [x]), {"x": value})
        collectives.synchronize()


@pytest.mark.parametrize("full_graph", [True, False])
def test_to_static_with_a_changing_reduction_and_the_other_functions(full_graph):
    @paddle.jit.to_static(full_graph=full_graph)
    def function(x, op):
        collectives.force_route(None)
        assert collectives.route(x).reason
        return collectives.all_reduced(x * 1, op) + 0

    x = paddle.to_tensor([1.0 + RANK])
    results = [function(x, op).item() for op in (0, 1, 2, 4, 0)]
    assert results == [SIZE * (SIZE + 1) / 2, SIZE, 1, (SIZE + 1) / 2, SIZE * (SIZE + 1) / 2]


def inside_if(condition, x):
    return paddle.static.nn.cond(condition, lambda: collectives.all_reduced(x), lambda: x + 0)


def inside_while(condition, x):
    def body(_, value):
        return paddle.full([1], False, "bool"), collectives.all_reduced(value)

    return paddle.static.nn.while_loop(lambda go, _: go, body, [paddle.assign(condition), x])[1]


@pytest.mark.parametrize("inside", [(True, False), (False, True), (True, True)])
@pytest.mark.parametrize(
    ("mode", "enclosed"),
    [
        ("pir", inside_if),
        ("pir", inside_while),
        ("old_ir", inside_while),
        ("translated", inside_while),
    ],
)
def test_control_flow_keeps_program_order(mode, enclosed, inside):
    session, value = Session(mode), np.ones((500, 500), "f")
    with session.build():
        x, condition = session.input("x", value), session.input("p", np.ones(1, bool))
        pair = [paddle.scale(x, 1.0), paddle.scale(x, 100.0)]
        for _ in range(50):
            pair[RANK % 2] = paddle.nn.functional.relu(pair[RANK % 2])
        results = [
            enclosed(condition, each) if is_inside else collectives.all_reduced(each)
            for each, is_inside in zip(pair, inside, strict=True)
        ]
    for _ in range(3):
        fetched = session.fetch(results, {"x": value, "p": np.ones(1, bool)})
        assert [result[0, 0] for result in fetched] == [SIZE, 100 * SIZE]
    assert not any(paddle.get_flags("FLAGS_new_executor_sequential_run").values())


def test_an_old_ir_loops_gradient_keeps_its_place_too():
    session = Session("old_ir")
    with session.build():
        x = session.input("x", np.ones(3, "f"), stop_gradient=False)
        y = inside_while(session.input("p", np.ones(1, bool)), paddle.scale(x, 1.0))
        paddle.static.gradients([collectives.all_reduced(y).mean()], [x])
    ordered = [op.type for op in session.main.global_block().ops if "Order" in op.output_names]
    assert (len(ordered), ordered[0], ordered[-1]) == (4, "while", "while_grad")


def test_a_program_made_for_one_rank_is_refused():
    session, value = Session("pir"), np.ones(1, "f")
    alone = mock.patch.multiple(paddle.distributed, get_world_size=lambda: 1, get_rank=lambda: 0)
    with session.build(), alone, mock.patch.dict(_groups._resolved, clear=True):
        y = collectives.all_reduced(session.input("x", value))
    with pytest.raises(ValueError, match=f"built for 1 rank.* has {SIZE}"):
        session.fetch([y], {"x": value})


@pytest.mark.parametrize("in_place", [False, True])
def test_saved_program(folder, in_place):
    class Model(paddle.nn.Layer):
        def forward(self, x):
            if not in_place:
                return collectives.all_gather(collectives.reduce_scatter(x, 1), 1)
            y = x * 1
            collectives.all_reduce(y)
            return y + 0

    path = f"{folder}-{RANK}/model"  # Paddle makes the folder, and fails if another rank just did
    paddle.jit.save(Model(), path, [paddle.static.InputSpec([None, SHAPE[1]])])
    arrays = inputs(2, SIZE, SHAPE, "float32")
    result = paddle.jit.load(path)(paddle.to_tensor(arrays[RANK]))
    assert_identical(result.numpy(), expected.all_reduce(arrays, "sum"))
