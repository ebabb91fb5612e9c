"""Writes that the random models of test_differential.py do not make, and those that are refused."""

import paddle
import pytest
from support import programs
from support.modes import Session, cpu_only, needs_paddle3

import paddle_ext
from paddle_ext import _ext_ops, sharding

pytestmark = [
    needs_paddle3("about PIR's passes"),
    cpu_only("the test ops have no GPU kernel"),
    pytest.mark.filterwarnings("ignore"),
]
X = programs.X
WHOLE = ("to_static", "loaded", "predictor")
CASES = {
    "replayed_by_paddle": (
        ["decomposed"],
        "count = x * 2",
        "ops.bump_(count)",
        "return (x * self.weight / count).sum(), count * 3",
    ),
    "gradient_through_a_written_view": (
        [*WHOLE, "decomposed"],
        "h = x * self.weight",
        "rows = h[1:3]",
        "with paddle.no_grad():",
        "    ops.bump_(h[2])",
        "return (rows * rows).sum() + h.sum(), rows * 2",
    ),
    "detached_beside_an_op_that_writes_nothing": (
        [*WHOLE, "eval", "executor"],
        "h = ops.noisy(x, True)",
        "same = h.detach()",
        "return self.weight * 3, h * 3, h * 4, same * 6",
    ),
    "clone_of_a_buffer": (
        WHOLE,
        "copy = state.clone()",
        "ops.bump_(copy)",
        "return self.weight * 1, copy * 2, state * x",
    ),
    "returned_as_it_is": (
        ["to_static", "bytecode", "loaded", "predictor", "executor"],
        "h = x * 2",
        "row = h[0]",
        "ops.bump_(h)",
        "ops.bump_(state)",
        "return self.weight * 3, h, row, state.clone()",
    ),
    "buffer_that_no_output_reads": (
        WHOLE,
        "before = state * 2",
        "ops.bump_(state[1])",
        "return self.weight * 3, before * x",
    ),
    "among_paddles_writes": (
        WHOLE,
        "h = x * 2",
        "ops.bump_(h)",
        "h[0] = 7.0",
        "middle = h * 3",
        "ops.bump_(h[:2])",
        "return self.weight * 3, middle, h * 2",
    ),
    "in_a_loop": (
        [*WHOLE, "executor"],
        "h = x * 2",
        "total = x[0, :1] * 0",
        "while total < 1500:",
        "    total = total + h.sum().reshape([1])",
        "    if total > 600:",
        "        ops.bump_each_([h[0]])",
        "        ops.bump_(state)",
        "return self.weight * 3, total, h * 2, state * 2",
    ),
    "contiguous_makes_a_copy": (
        ["to_static", "executor"],
        "copy = x.T.contiguous()",
        "ops.bump_(copy)",
        "late = state.T",
        "ops.bump_(state)",
        "late = late.contiguous()",
        "ops.bump_(state)",
        "return self.weight * 3, copy * 2, x * 2, late * 2",
    ),
}


@pytest.mark.usefixtures("plugin")
@pytest.mark.parametrize("name", CASES)
def test_case_gives_the_eager_result(name, tmp_path):
    ways, *body = CASES[name]
    assert programs.differences(body, tmp_path, ways) == {}


@pytest.mark.parametrize("dtype", ["bfloat16", "int32"])
def test_slice_of_any_dtype_is_written(dtype):
    def function(x):
        h = x.astype(dtype)
        _ext_ops.overwrite_(h[1:3], paddle.zeros([2, 6], dtype))
        return h.astype("float32")

    result = paddle.jit.to_static(function, full_graph=True)(paddle.to_tensor(X))
    assert result.tolist() == (X * [[1], [0], [0], [1]]).tolist()


@pytest.fixture
def bumping(plugin):
    def function(x, other):
        plugin.bump_(x)
        return x + other

    return paddle.jit.to_static(function, full_graph=True)


def test_strided_argument_is_written(bumping):
    x, expected = paddle.to_tensor(X), X.copy()
    expected[:, 1] += 1
    assert bumping(x[:, 1], paddle.zeros([4])).tolist() == expected[:, 1].tolist()
    assert x.tolist() == expected.tolist()


def test_arguments_may_touch_but_not_overlap(bumping):
    x = paddle.zeros([4])
    with pytest.raises(ValueError, match=r"bump changes .* another input"):
        bumping(x[:2], x[1:3])
    bumping(x[:2], x[2:])
    assert x.tolist() == [1, 1, 0, 0]


def test_autograd_learns_of_a_write_to_an_argument(bumping):
    x, weight = paddle.ones([2]), paddle.to_tensor([1.0, 2.0], stop_gradient=False)
    loss = (x * weight).sum()
    bumping(x, paddle.zeros([2]))
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_write_in_the_backward_of_a_pylayer(plugin):
    class Counted(paddle.autograd.PyLayer):
        @staticmethod
        def forward(_, x):
            return x * 1

        @staticmethod
        def backward(_, grad):
            before = grad.sum()
            with paddle.no_grad():
                plugin.bump_(grad[:1])
            return grad + grad.sum() - before

    def function(x):
        return Counted.apply(x * 3) * 2

    for model in (function, paddle.jit.to_static(function, full_graph=True)):
        x = paddle.to_tensor([1.0, 1.0], stop_gradient=False)
        model(x).sum().backward()
        assert x.grad.tolist() == [12, 9]


def test_detached_tensor_outlives_the_last_use_of_its_source():
    def function(x):
        y = x.exp()
        detached = y.detach()
        return y * 4, detached * 8

    results = paddle_ext.to_static(function)(paddle.zeros([1]))
    assert [result.item() for result in results] == [4, 8]


def test_gradient_that_needs_a_view_of_the_old_values_is_refused(plugin):
    session = Session("pir")
    with session.build():
        weight, h = session.input("w", X[0], stop_gradient=False), session.input("x", X) * 2
        loss = (h[0] * weight).sum()
        plugin.bump_(h)
        with pytest.raises(RuntimeError, match="that bump then changes in place"):
            paddle.static.gradients([loss], [weight])


def test_write_to_one_of_two_tensors_is_refused(plugin):
    def function(x):
        h = x * 2
        chosen = h if x.sum() > 0 else x * 3
        plugin.bump_(chosen)
        return h + chosen

    with pytest.raises(NotImplementedError, match=r"bump changes .* through if"):
        paddle.jit.to_static(function, full_graph=True)(paddle.ones([2]))


def test_old_ir_refuses_to_read_what_missed_a_write(plugin):
    session = Session("old_ir")
    with session.build():
        h = paddle.assign(session.input("x", X))
        flat = plugin.bump_(plugin.flat(h))
    assert session.fetch([flat], {"x": X})[0].tolist() == (X + 1).ravel().tolist()
    with pytest.raises(NotImplementedError, match=r"bump changes .* old IR"):
        session.fetch([h], {"x": X})


def test_translated_program_follows_a_view(plugin):
    session = Session("translated")
    with session.build():
        h = paddle.assign(session.input("x", X))
        plugin.bump_(plugin.flat(h))
    assert session.fetch([h], {"x": X})[0].tolist() == (X + 1).tolist()


def test_partition_refuses_a_write_through_a_view(plugin):
    session = Session("pir")
    with session.build():
        h = session.input("x", X) * 2
        plugin.bump_(h[0])
        with pytest.raises(NotImplementedError, match=r"bump_ changes .* with a view"):
            sharding.partition(session.main, paddle.distributed.ProcessMesh([0], ["x"]), [h])


def test_export_of_a_training_program_leaves_out_the_writes_of_training(plugin):
    session = Session("pir")
    with session.build():
        x, label = session.input("x", X), session.input("label", X)
        weight, seen, calls = (session.parameter(X) for _ in range(3))
        out = x * weight
        with paddle.no_grad():
            plugin.plus_(seen, label)
            plugin.bump_(calls)
        (grad,) = paddle.static.gradients([out.sum()], [weight])
        plugin.step_each_([weight, grad])
        exported = paddle.static.normalize_program(session.main, [x], [out])
    ours = [op.name() for op in exported.global_block().ops if "probe" in op.name()]
    assert ours == ["pd_op.probe_bump_"]


@pytest.mark.parametrize("runner", ["executor", "predictor", "translated"])
def test_old_ir_export_keeps_the_writes_and_draws_of_inference(plugin, runner, tmp_path):
    predictor = runner != "executor"
    session, path = Session("old_ir"), str(tmp_path / "model")
    with session.build():
        x, label = session.input("x", X), session.input("label", X)
        calls, early, seen, still = (session.parameter(X, trainable=False) for _ in range(4))
        plugin.bump_(early)
        out = paddle.add_n([x, calls, paddle.nn.functional.relu(early), seen])
        noise = plugin.noisy(still)
        plugin.bump_(calls)
        plugin.plus_(seen, label)
        kept = paddle.assign(x)
        plugin.bump_(x)
        out = paddle.add_n([out, x, kept])
    session.start()
    with session.build(), paddle.static.scope_guard(session.scope):
        executor = paddle.static.Executor()
        paddle.static.save_inference_model(path, [x], [out, noise], executor, program=session.main)
        if predictor:
            config = paddle.inference.Config(f"{path}.pdmodel", f"{path}.pdiparams")
            config.enable_new_ir(runner == "translated")
            config.enable_new_executor(runner == "translated")
            served = paddle.inference.create_predictor(config)
        else:
            program, _, fetches = paddle.static.load_inference_model(path, executor)
        draws = set()
        for done in range(3):
            if predictor:
                served.get_input_handle("x").copy_from_cpu(X.copy())
                served.run()
                handles = map(served.get_output_handle, served.get_output_names())
                found, drawn = (handle.copy_to_cpu() for handle in handles)
            else:
                found, drawn = executor.run(program, {"x": X.copy()}, fetches)
            assert found.tolist() == (3 * X + 2 + 2 * done).tolist()
            draws.add(drawn.tobytes())
    assert len(draws) == 3


def test_old_ir_export_refuses_a_lasting_write_in_a_branch(plugin):
    session = Session("old_ir")
    with session.build():
        x, calls = session.input("x", X), session.parameter(X, trainable=False)
        out = paddle.add_n([x, calls])
        paddle.static.nn.cond(paddle.mean(x).astype("bool"), lambda: (plugin.bump_(calls), None)[1])
        with pytest.raises(NotImplementedError, match=r"bump changes .* inside a branch"):
            paddle.static.normalize_program(session.main, [x], [out])
