"""The partitioner's stages, plans and errors. on_ranks/ has the real ranks."""

import dataclasses
from collections import Counter

import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
import pytest
from support.partitioned import (
    Feeds,
    assert_same_as_unsharded,
    executor,
    gpt,
    gpt_batch,
    gpt_loss,
    mesh_of,
    new_program,
    simulate,
)

import paddle_ext
from paddle_ext import _pir, collectives, passes, sharding
from paddle_ext._dispatch import schemas
from paddle_ext.sharding import constrain, partition

MESH, DP_MP = mesh_of(x=2, y=2), mesh_of(dp=2, mp=2)


@pytest.fixture
def program():
    with new_program() as (main, _):
        yield main


@pytest.fixture
def feeds(program):
    return Feeds()


def calls(plan):
    return [(call.kind, *call.axes) for call in plan.collectives]


def spec(text):
    return [None if axis == "-" else axis for axis in text.split(",")]


# With Shardy's collectives, each as its kind, its ranks and the elements of its larger buffer.
SHARDY = [
    ("x,-", "-,y", "x,y", []),
    ("x,y", "y,-", "x,-", [("all_reduce", 2, 32)]),
    ("x,y", "y,-", "x,y", [("reduce_scatter", 2, 32)]),
    ("x,y", "-,y", "x,y", [("all_gather", 2, 64)]),
    ("x,y", "y,x", "x,-", [("all_gather", 4, 256), ("all_reduce", 2, 32)]),
    (
        *("x,y", "x,y", "y,x"),
        [
            ("all_gather", 2, 64),
            ("all_to_all", 4, 64),
            ("all_reduce", 4, 64),
            ("all_to_all", 2, 64),
        ],
    ),
]


@pytest.mark.parametrize(("lhs", "rhs", "result", "shardy"), SHARDY)
def test_matmul_matches_shardy_or_moves_less(program, feeds, lhs, rhs, result, shardy):
    product = feeds.add([8, 32], spec(lhs)) @ feeds.add([32, 16], spec(rhs))
    mesh = mesh_of(x=4, y=2)
    plan = assert_same_as_unsharded(program, mesh, [constrain(product, spec(result))], feeds)
    ours = [(c.kind, mesh.get_dim_size(*c.axes), c.bytes // 8) for c in plan.collectives]

    def sent(found):
        return sum((1 + (kind == "all_reduce")) * size * (n - 1) / n for kind, n, size in found)

    assert ours == shardy or sent(ours) < sent(shardy)
    assert sum(size for *_, size in ours) <= sum(size for *_, size in shardy)


def test_each_stage_prints(program, feeds):
    product = feeds.add([8, 32], ("x", "y")) @ feeds.add([32, 16])
    plan = partition(program, MESH, [constrain(product, ("x", "y"))])
    assert "matmul %3: (i,k),(k,j)->(i,j); sum(k)" in plan.stage("rules")
    assert plan.stage("propagation").splitlines()[1] == "x1 [32, 16] (y,-)"
    assert plan.stage("reshards").splitlines()[2:5] == [
        "%3(x,-) partial over y = matmul x0(x,y), x1(y,-)",
        "%3(x,-) = all_reduce[sum over y] %3(x,-) partial over y",
        "%3(x,y) = reshard %3(x,-)",
    ]
    assert "%3(x,y) = reduce_scatter[y] %3(x,-) partial over y" in plan.stage("lowering")
    assert "reduce_scatter  y  512 bytes  matmul %3" in str(plan)


def test_a_mark_propagates_backwards_and_never_overrides_another(program, feeds):
    total = paddle.tanh(feeds.add([4, 4])) + feeds.add([4, 4], (None, None))
    plan = assert_same_as_unsharded(program, MESH, [constrain(total, ("x", "y"))], feeds)
    assert {"x0 [4, 4] (x,y)", "x1 [4, 4] (-,-)"} <= set(plan.stage("propagation").splitlines())
    assert not plan.collectives


@pytest.mark.parametrize(
    ("reduce", "combiner"),
    [(paddle.sum, "sum"), (paddle.mean, "sum"), (paddle.max, "max"), (paddle.min, "min")],
)
def test_one_all_reduce_covers_all_reduced_axes(program, feeds, reduce, combiner):
    result = paddle.exp(reduce(feeds.add([5, 3], ("x", "y"))) + 1)
    (call,) = assert_same_as_unsharded(program, MESH, [result], feeds).collectives
    assert (call.kind, call.axes, call.reduction) == ("all_reduce", ("x", "y"), combiner)


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ((None, None), ("x", "y"), []),
        (("x", None), (None, "x"), [("all_to_all", "x")]),
        ((("x", "y"), None), (None, None), [("all_gather", "x", "y")]),
        ((("y", "x"), None), ("y", "x"), [("all_to_all", "x")]),
        ([dist.Shard(1), dist.Replicate()], [dist.Shard(0), dist.Shard(0)], [("all_to_all", "x")]),
    ],
)
def test_reshards_lower_to_the_least(program, feeds, before, after, expected):
    moved = constrain(feeds.add([5, 7], before), after)
    assert calls(assert_same_as_unsharded(program, MESH, [moved], feeds)) == expected


def test_an_op_without_a_rule_runs_replicated_and_the_plan_says_so(program, feeds):
    plan = assert_same_as_unsharded(program, MESH, [feeds.add([4], ("x",)).roll(1)], feeds)
    assert "roll runs replicated: it has no sharding rule" in str(plan)


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ("(*b, i, k), (*b, k, j) -> (*b, i, j); sum(k)", "(b.2,b.1,i,k),(_,k,j)->(b.2,b.1,i,j)"),
        ("(*b, _), (*_) -> (*b, _)", "(b.3,b.2,b.1,_),(_,_,_)->(b.3,b.2,b.1,_)"),
        ("(i, k), (k, j) -> (i, j); sum(k)", "'(i, k)' does not fit a tensor of rank 4"),
    ],
)
def test_a_stated_rule_is_fitted_to_the_shapes(program, feeds, monkeypatch, stated, expected):
    stand_in = dataclasses.replace(schemas["pd_op.ext_rms_norm"], sharding=stated)
    monkeypatch.setitem(schemas, "pd_op.matmul", stand_in)
    product = feeds.add([2, 3, 4, 5], (None, "x", None, "y")) @ feeds.add([1, 5, 3])
    assert expected in assert_same_as_unsharded(program, MESH, [product], feeds).stage("rules")


def test_a_dimension_smaller_than_its_mesh_axes(program, feeds):
    plan = assert_same_as_unsharded(program, MESH, [feeds.add([3], [("x", "y")]).sum()], feeds)
    assert "'x0' is repeated along 'y'" in str(plan)


def test_unknown_sizes(program, feeds):
    x = feeds.add([4, 3, 8], ("x", None, "y"), declared=[-1, -1, 8])
    heads = x.reshape([0, 0, 2, 4]).transpose([0, 2, 1, 3])
    rows = paddle.tanh(heads).sum(2).reshape([paddle.shape(x)[0], 8])
    loss = rows.mean() * paddle.shape(x).sum().astype("float64")
    fetches = [loss, *paddle.static.gradients([loss], [x])]
    plan = assert_same_as_unsharded(program, MESH, fetches, feeds)
    assert calls(plan) == [("all_reduce", "x", "y")]


@pytest.mark.parametrize(
    ("axis", "as_declared", "otherwise"), [(None, [4, 2, 6], [4, 1, 6]), (1, [4, 1, 6], [4, 2, 6])]
)
def test_a_squeeze_of_unknown_sizes_must_give_the_declared_rank_to_be_sharded(
    axis, as_declared, otherwise
):
    def check(shape, sharded):
        with new_program() as (program, _):
            feeds = Feeds()
            x = feeds.add(shape, ("x", None, None), declared=[-1, -1, -1]).squeeze(axis)
            if sharded:
                x = constrain(x.tanh(), [None, "y", None][: x.ndim]).sum(-1)
            assert_same_as_unsharded(program, MESH, [x], feeds)

    check(as_declared, sharded=True)
    check(otherwise, sharded=False)
    with pytest.raises(ValueError, match=r"^the squeeze at .*test_sharding.py:\d+ did not give"):
        check(otherwise, sharded=True)


def test_unstack_beside_unknown_sizes(program, feeds):
    """Along one, Paddle itself aborts the process while the model is built."""
    x = feeds.add([4, 2, 6], ("x", None, "y"), declared=[-1, 2, -1])
    first, second = paddle.unstack(x, 1)
    fetches = [first, *paddle.static.gradients([(first * second).sum()], [x])]
    plan = assert_same_as_unsharded(program, MESH, fetches, feeds)
    assert calls(plan) == [("all_reduce", "x", "y")]  # of the sum


def test_a_reshape_that_cannot_be_followed_runs_replicated(program, feeds):
    x = feeds.add([4, 6], ("x", None), declared=[-1, -1])
    swapped = x.reshape([paddle.shape(x)[1], paddle.shape(x)[0]])
    assert "reshape runs replicated" in str(
        assert_same_as_unsharded(program, MESH, [swapped], feeds)
    )


@pytest.mark.parametrize(
    ("shape", "declared", "marked", "target"),
    [
        ([1, 4, 6], [1, -1, 6], (None, "x", None), [-1, 0, 2]),
        ([2, 4, 3], [2, -1, 3], ("x", None, None), [1, 0, -1]),
        ([2, 12], [-1, 12], ("x", "y"), [0, -1, 4]),  # three heads on two ranks
    ],
)
def test_a_reshape_that_copies_one_size_and_infers_another(
    program, feeds, shape, declared, marked, target
):
    reshaped = feeds.add(shape, marked, declared=declared).reshape(target)
    assert_same_as_unsharded(program, MESH, [reshaped], feeds)


def test_an_rnn_is_random_only_with_dropout(program, feeds):
    x = feeds.add([4, 3, 2], ("x", None, None), "float32")
    assert calls(partition(program, MESH, [paddle.nn.LSTM(2, 2)(x)[0]])) == [("all_gather", "x")]
    with pytest.raises(NotImplementedError, match="rnn with dropout"):
        partition(program, MESH, [paddle.nn.LSTM(2, 2, 2, dropout=0.5)(x)[0]])


def test_a_mark_in_a_block_is_checked_and_reported(program, feeds):
    x = feeds.add([4])

    def plan(axis):
        chosen = paddle.static.nn.cond(x.sum() > 0, lambda: constrain(x.sin(), [axis]), x.cos)
        return partition(program, MESH, [chosen])

    assert "is replicated despite its mark: it is inside if" in str(plan("x"))
    with pytest.raises(ValueError, match=r"result of sin.*unknown axis 'z'"):
        plan("z")


def test_a_parameter_marked_in_a_block_is_stored_so(program, feeds):
    x, weight = feeds.add([4]), paddle.create_parameter([4], "float64", "w")
    chosen = paddle.static.nn.cond(x.sum() > 0, lambda: constrain(weight, ["x"]) * x, x.cos)
    assert f"{weight.name}  [4]  (x)" in str(partition(program, MESH, [chosen]))
    assert "multiply" not in [_pir.kind(op) for op in program.global_block().ops]


def test_in_place_ops_are_seen_by_later_readers_only(program, feeds):
    x = feeds.add([4, 4], ("x", None)) * 2
    before = constrain(x, ("x", None))
    total = x.sum(0)
    paddle.assign(feeds.add([4, 4], (None, "y")) + total, output=x)
    assert_same_as_unsharded(program, MESH, [before + 0, x + 1, x.detach().sum(1)], feeds)


def test_control_flow_runs_replicated(program, feeds):
    x = feeds.add([4, 4], ("x", "y"))
    chosen = paddle.static.nn.cond(x.sum() > 0, lambda: x @ x, lambda: x * 3)
    _, looped = paddle.static.nn.while_loop(
        lambda i, _: i < 2, lambda i, y: [i + 1, y @ x], [paddle.zeros([1], "int64"), chosen]
    )
    assert "if runs replicated" in str(assert_same_as_unsharded(program, MESH, [looped], feeds))


def test_dropout_is_the_same_on_replicas_and_in_its_gradient(program, feeds):
    x = feeds.add([2, 64], ("x", None))
    dropped = F.dropout(x)
    plan = partition(program, MESH, [dropped, *paddle.static.gradients([dropped.sum()], [x])])
    values, grad = simulate(plan, feeds)
    np.testing.assert_array_equal(values, feeds["x0"] * grad)
    assert set(grad.flat) == {0, 2}
    assert (grad[0] != grad[1]).any()
    assert [call.cause.split()[0] for call in plan.collectives] == ["sum"]


@pytest.mark.parametrize("layers", [1, 3])
def test_gpt_has_megatrons_all_reduces_and_leaves_gradients_to_the_optimizer(program, layers):
    _, loss = gpt_loss(layers)
    text = str(program)
    plan = partition(program, DP_MP, [loss], optimizer=paddle_ext.DistributedFusedLamb())
    product = "linear_v2" if "linear_v2" in text else "matmul"
    assert Counter((c.kind, *c.axes, c.cause.split()[0]) for c in plan.collectives) == {
        ("all_reduce", "mp", product): 2 * layers,
        ("all_reduce", "mp", f"{product}_grad"): 2 * layers,
        ("all_reduce", "dp", "mean"): 1,
        ("all_reduce", "dp", "DistributedFusedLamb"): 1,
        ("all_gather", "dp", "DistributedFusedLamb"): 1,
    }
    assert {call.bytes for call in plan.collectives if call.axes == ("mp",)} == {2 * 6 * 8 * 4}
    assert "replicated" not in str(plan)
    assert str(program) == text


def test_a_tied_weights_gradient_is_reduced_once(program, feeds):
    embed = paddle.nn.Embedding(11, 8)
    constrain(embed.weight, ("mp", None))
    ids = feeds.add([4, 6], ("dp", None), below=11)
    loss = (paddle.tanh(embed(ids)) @ embed.weight.T).square().mean()
    plan = partition(program, DP_MP, [loss], optimizer=paddle_ext.DistributedFusedLamb())
    causes = [call.cause.split()[0] for call in plan.collectives if "dp" in call.axes]
    assert causes == ["mean", "DistributedFusedLamb", "DistributedFusedLamb"]


def test_gpt_gradients_with_heads_and_batch_that_do_not_divide(program):
    model, loss = gpt_loss(layers=1, batch=3, width=6, heads=3)
    params = model.parameters()
    fetches = [loss, *paddle.static.gradients([loss], params)]
    executor().run(paddle.static.default_startup_program())
    feed = gpt_batch(0, batch=3)
    weights = {
        p.name: np.array(paddle.static.global_scope().var(p.name).get_tensor()) for p in params
    }
    actual = simulate(partition(program, DP_MP, fetches), feed | weights)
    for ours, wanted in zip(actual, executor().run(program, feed, fetches), strict=True):
        np.testing.assert_allclose(ours, wanted, atol=1e-5)


def test_marks_survive_fuse_norms(program, feeds):
    x = constrain(feeds.add([4, 8], dtype="float32") * 2, ("x", None))
    normed = constrain(x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6), (None, "x"))
    assert len(passes.fuse_norms(program).fused) == 1
    plan = assert_same_as_unsharded(program, MESH, [normed], feeds, tolerance=1e-6)
    assert calls(plan) == [("all_to_all", "x")]
    assert "(x,-) = ext_rms_norm" in plan.stage("lowering")


def test_fuse_norms_keeps_a_mark_inside_a_norm(program, feeds):
    x = feeds.add([4, 8])
    x * paddle.rsqrt(constrain(x.square(), ("x", None)).mean(-1, keepdim=True))
    assert "sharding mark" in passes.fuse_norms(program).skipped[0].reason


def test_a_program_with_marks_can_be_saved(program, tmp_path):
    gpt_loss(layers=1)
    paddle.save(program, path := str(tmp_path / "model.json"))
    loaded = paddle.load(path)
    assert loaded.num_ops() == program.num_ops()


def test_marks_change_nothing_in_dygraph_and_to_static():
    def double(x):
        return constrain(x * 2, ("dp", None))

    for function in (double, paddle.jit.to_static(double, full_graph=True, backend=None)):
        assert function(paddle.ones([1, 2])).tolist() == [[2, 2]]
    gpt["mark_for_tensor_parallelism"](gpt["GPT"](11, 6, 8, 2, 1))


class TestOnOneRank:
    @pytest.fixture
    def plan(self, program):
        layer = paddle.nn.Linear(2, 1, paddle.ParamAttr("w"), bias_attr=False)
        loss = layer(constrain(paddle.static.data("x", [-1, 2]), ("dp", None))).mean()
        return partition(program, mesh_of(dp=1), [loss], optimizer=paddle.optimizer.SGD(1.0))

    def test_trains_from_weights_that_are_set(self, plan):
        plan.initialize(executor())
        plan.set_state_dict({"w": np.float32([[1], [2]])})
        assert plan.run(executor(), {"x": np.float32([[3, 4]])}) == [11]
        assert plan.state_dict()["w"].tolist() == [[-2], [-2]]
        assert plan.run(executor(), {"x": [[3, 4]]}) == [-14]

    def test_bad_arguments(self, plan):
        with pytest.raises(ValueError, match="feed lacks 'x'"):
            plan.run(executor(), {})
        with pytest.raises(ValueError, match=r"'x' has shape \[2\]"):
            plan.run(executor(), {"x": np.float32([1, 2])})
        with pytest.raises(ValueError, match="'x' is float64, but the program takes float32"):
            plan.run(executor(), {"x": np.float64([[1, 2]])})
        with pytest.raises(RuntimeError, match=r"plan\.initialize"):
            plan.run(executor(), {"x": np.float32([[1, 2]])})
        plan.initialize(executor())
        with pytest.raises(ValueError, match=r"'w' is float32\[2, 1\]"):
            plan.set_state_dict({"w": np.float32([1, 2])})


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (("x", "z"), ValueError, "unknown axis 'z'"),
        (("x", ("y", "x")), ValueError, "'x' repeated"),
        (("x",), ValueError, "has rank 2"),
        ("xy", TypeError, "needs a tuple"),
        ((0, None), TypeError, "has 0 in its spec"),
        ([dist.Shard(0)], ValueError, "has 1 placements"),
        ([dist.Shard(2), dist.Replicate()], ValueError, r"Shard\(2\)"),
        ([dist.Partial(), dist.Replicate()], TypeError, "use Shard and Replicate"),
    ],
)
def test_a_bad_spec_names_its_tensor(program, feeds, bad, error, message):
    with pytest.raises(error, match=f"'x0'.*{message}"):
        partition(program, MESH, [feeds.add([4, 4], bad)])
    with new_program() as (other, _), pytest.raises(error, match=f"result of tanh.*{message}"):
        partition(other, MESH, [constrain(feeds.add([4, 4]).tanh(), bad)])


def test_a_plan_for_other_ranks_cannot_run(program, feeds):
    plan = partition(program, MESH, [feeds.add([4], ("x",))])
    for use in (lambda: plan.run(executor(), feeds), lambda: plan.initialize(executor())):
        with pytest.raises(ValueError, match=r"'x0' .* of 4 ranks.* world size is 1"):
            use()


def minimized(loss):
    paddle_ext.DistributedFusedLamb().minimize(loss)


def recomputed(loss):
    paddle.static.append_backward(loss)
    passes.recompute_layers(loss.block.program)


def random_in_a_block(loss):
    paddle.static.nn.cond(loss > 0, lambda: paddle.rand([1]), lambda: paddle.ones([1]))


@pytest.mark.parametrize(
    ("prepare", "error", "message"),
    [
        (minimized, ValueError, "Do not call minimize"),
        (paddle.static.append_backward, ValueError, "has a backward pass already"),
        (recomputed, ValueError, "must come after partition"),
        (collectives.all_reduced, ValueError, "for a single device"),
        (random_in_a_block, NotImplementedError, "uniform in it is random"),
    ],
)
def test_a_program_that_cannot_be_partitioned(program, prepare, error, message):
    _, loss = gpt_loss(layers=1)
    prepare(loss)
    with pytest.raises(error, match=message):
        partition(program, DP_MP, [loss], optimizer=paddle_ext.DistributedFusedLamb())


def test_bad_arguments(program, feeds):
    x = feeds.add([4])
    with new_program():
        foreign = Feeds().add([4])
        with pytest.raises(ValueError, match=r"fetch_list\[1\] is not"):
            partition(program, MESH, [x, foreign])
    with pytest.raises(TypeError, match="ProcessMesh"):
        partition(program, {"x": 2}, [x])
    with pytest.raises(ValueError, match="must be the loss"):
        partition(program, MESH, [x], optimizer=paddle.optimizer.SGD())
    wrapper = paddle.incubate.LookAhead(paddle.optimizer.SGD())
    with pytest.raises(TypeError, match="LookAhead has a minimize of its own"):
        partition(program, MESH, [x.sum()], optimizer=wrapper)


def test_a_mesh_of_one_rank_leaves_a_layer_whole():
    layer, x = paddle.nn.Linear(3, 4), paddle.ones([2, 3])
    constrain(layer.weight, (None, "mp"))
    expected = layer(x).numpy()
    model = sharding.parallelize(layer, paddle.distributed.ProcessMesh([0], dim_names=["mp"]))
    np.testing.assert_allclose(model(x).numpy(), expected, atol=1e-6)
    assert sharding.whole_state_dict(model)["weight"].shape == [3, 4]
