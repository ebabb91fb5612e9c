"""Sizes that depend on the data, float8, `in`, devices and no output, in plugin/keys.yaml."""

import numpy as np
import paddle
import pytest
from support import partitioned, programs
from support.modes import Session, assert_same, cpu_only, needs_paddle3
from support.transformers import WIDTH, Stack, Training

import paddle_ext
from paddle_ext.passes import recompute_layers

pytestmark = [cpu_only("the test ops have no GPU kernel"), needs_paddle3("not built for Paddle 2")]
X = np.random.default_rng(0).standard_normal((4, 3)).astype("f")


def positives(x):
    return [x[x > 0], np.flatnonzero(x > 0)[:, None], 2 * np.maximum(x, 0)]


def test_size_follows_the_data_in_each_run(plugin, mode):
    def build(value):
        with session.build():
            x = session.input("x", value, stop_gradient=False)
            values, places = plugin.positives(x)
            differentiate = paddle.grad if session.eager else paddle.static.gradients
            return [values, places, *differentiate([values.square()], [x])]

    session = Session(mode)
    if not session.eager:
        results = build(X)
        assert [list(result.shape) for result in results] == [[-1], [-1, 1], [4, 3]]
    for value in (X, abs(X), -X):
        found = session.fetch(build(value) if session.eager else results, {"x": value})
        assert_same(found, positives(value))


def test_size_may_be_zero(plugin, mode):
    session = Session(mode)
    with session.build():
        results = plugin.positives(session.input("x", -abs(X)))
    assert [found.shape for found in session.fetch(results, {"x": -abs(X)})] == [(0,), (0, 1)]


@pytest.mark.parametrize(
    ("fault", "message"),
    [(1, r"values with shape \[-1\]"), (2, r"places with shape \[\d, 2\], but .* \[-1, 1\]")],
)
def test_kernel_must_set_the_unknown_sizes_and_no_other(plugin, native_mode, fault, message):
    session = Session(native_mode)
    with pytest.raises(RuntimeError, match=f"positives: the kernel left {message}"):  # noqa: PT012
        with session.build():
            results = plugin.positives(session.input("x", X), fault)
        session.fetch(results, {"x": X})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("plugin")
def test_size_follows_the_data_when_traced_and_exported(tmp_path):
    body = [
        "ops.bump_(state)",  # so that each call selects fewer
        "values, places = ops.positives((x - state) * self.weight)",
        "return values.square().sum(), values, places, paddle.ones([values.shape[0]])",
    ]
    assert programs.differences(body, tmp_path, programs.WAYS) == {}


def test_branch_on_such_a_size_is_taken_anew(plugin):
    def function(x):
        values = plugin.positives(x).values
        return values * 2 if values.shape[0] > 3 else values - 1

    traced = paddle_ext.to_static(function)
    for value in (
        [1, 2, 3, 4, 5],
        [1, -2, -3, 4, 5],
        [1, 2, 3, 4],
        [-1, 2, -3],
        [1, 2, 3, 4, -5, 6],
    ):
        x = paddle.to_tensor(value, "float32")
        assert_same([traced(x).numpy()], [function(x).numpy()])


def test_recompute_runs_it_again_and_predicts_nothing(plugin):
    def training():
        return Training.of(lambda x: Stack(1, inside=inside)(x), (2, 3, WIDTH))

    def inside(x):
        return x * plugin.positives(x).values.sin().mean()

    with paddle.pir_utils.IrGuard():
        plain, changed = training(), training()
        report = recompute_layers(changed.main)
        assert report.unknown_sizes == "the size of a result of probe_positives depends on the data"
        assert changed.count("probe_positives") == 2
        x = np.random.default_rng(1).standard_normal((2, 3, WIDTH)).astype("f")
        assert changed.start().step(x) == plain.start().step(x)


def test_partitioner_gathers_its_input(plugin):
    with partitioned.new_program() as (program, _):
        feeds = partitioned.Feeds()
        values = plugin.positives(feeds.add([4, 3], ("dp", None))).values
        mesh = partitioned.mesh_of(dp=2)
        partitioned.assert_same_as_unsharded(program, mesh, [values, values.exp().mean()], feeds)


@pytest.mark.parametrize(
    ("dtype", "rounded"), [("float8_e4m3fn", [1.125, -3.25]), ("float8_e5m2", [1, -3.5])]
)
def test_float8_rounds_values_and_gradients(plugin, mode, dtype, rounded):
    session, value = Session(mode), np.float32([1.1, -3.3])
    with session.build():
        x = session.input("x", value, stop_gradient=False)
        out = plugin.widen(plugin.narrow(x, dtype), None)
        differentiate = paddle.grad if session.eager else paddle.static.gradients
        results = [out, *differentiate([out], [x], [session.input("g", value)])]
    assert_same(session.fetch(results, {"x": value, "g": value}), [np.float32(rounded)] * 2)


def test_check_for_one_of_several_values(plugin):
    x = plugin.narrow(paddle.ones([4]))
    for other in (None, x, paddle.ones([1], "int32")):
        assert plugin.widen(x, other).tolist() == [1] * 4
    expected = r"expected dtype\(other\) in \[int32, dtype\(x\)\], got dtype\(other\) = int64"
    with pytest.raises(ValueError, match=f"widen: {expected}"):
        plugin.widen(x, paddle.ones([1], "int64"))
    with pytest.raises(ValueError, match=r"in \[2, 4\], got shape\(x\) = \[3\]"):
        plugin.widen(plugin.narrow(paddle.ones([3])), None)


def test_op_for_the_gpu_says_so_on_the_cpu(plugin, mode):
    session = Session(mode)
    with pytest.raises(RuntimeError, match=r"only_gpu: .* only for the GPU"):  # noqa: PT012
        with session.build():
            out = plugin.only_gpu(session.input("x", X))
        session.fetch([out], {"x": X})


def first_column(path):
    return [float(line.split()[0]) for line in path.read_text().splitlines()]


def test_ops_without_an_output_run_in_order(plugin, mode, tmp_path):
    session, log, value = Session(mode), tmp_path / "log", np.full([1], 2, "f")
    with session.build():
        x = session.input("x", value)
        assert plugin.log_first(x.square().square().square(), str(log)) is None
        plugin.log_first(x, str(log))
    session.fetch([], {"x": value})
    assert first_column(log) == [256, 2]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("plugin")
@pytest.mark.parametrize("way", ["to_static", "bytecode", "loaded", "predictor"])
def test_op_without_an_output_is_kept_when_traced_and_exported(tmp_path, way):
    log = tmp_path / "log"
    body = [f"ops.log_first(x + 2, {str(log)!r})", "return self.weight * 3, x * 2"]
    programs.WAYS[way](programs.model_class(body, tmp_path), tmp_path)
    assert first_column(log) == [2] * programs.CALLS


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("plugin")
def test_export_keeps_a_constant_that_is_added_to_a_named_tensor(tmp_path):
    body = ["y = x * 2", "return self.weight * 3, x + 1, state - 2, y, y + 3, x + 0"]
    assert programs.differences(body, tmp_path, ["loaded", "predictor"]) == {}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("plugin")
def test_detached_input_or_buffer_is_not_overwritten(tmp_path):
    body = [
        "y = (x.detach() + 1) * (state.detach() + 1)",
        "return self.weight * 3, *ops.positives(y)",
    ]
    assert programs.differences(body, tmp_path, ["eval", "loaded", "executor"]) == {}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("plugin")
def test_in_place_form_of_a_list(tmp_path):
    body = [
        "a, b = x + 1, x - 1",
        "c, d = ops.double_each([a, b])",
        "ops.double_each_([a, state])",
        "return self.weight * 3, a + 1, b + 1, c, d, state + 1",
    ]
    assert programs.differences(body, tmp_path, programs.WAYS) == {}
