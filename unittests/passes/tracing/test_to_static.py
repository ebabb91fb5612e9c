"""paddle_ext.to_static, against the same model in dygraph."""

import copy

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec
from support.norm_graphs import kinds

import paddle_ext

pytestmark = pytest.mark.filterwarnings("ignore:Tensor do not have 'place'")


def rms(x):
    return x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + 0.01)


class Net(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        paddle.seed(0)
        self.linear, self.norm = paddle.nn.Linear(8, 8), paddle.nn.LayerNorm(8)
        self.weight = self.create_parameter([8])

    def forward(self, x):
        return rms(self.linear(self.norm(x))) * self.weight


class Decorated(Net):
    @paddle_ext.to_static(recompute=False)
    def forward(self, x):
        return rms(self.linear(self.norm(x))) * self.weight


def batch(rows):
    return paddle.to_tensor(np.random.default_rng(rows).normal(size=(rows, 8)), "float32")


def assert_same_step(model, rows):
    reference = Net()
    found, expected = model(batch(rows)), reference(batch(rows))
    np.testing.assert_allclose(found, expected, atol=1e-5)
    model.clear_gradients()
    found.sin().sum().backward()
    expected.sin().sum().backward()
    for got, want in zip(model.parameters(), reference.parameters(), strict=True):
        np.testing.assert_allclose(got.grad, want.grad, atol=1e-4)


def fused_counts(function):
    return [len(reports.fuse_norms.fused) for reports in function.reports]


def test_every_trace_is_fused():
    model = paddle_ext.to_static(Net(), recompute=False)
    for rows in (2, 3, 2):
        assert_same_step(model, rows)
    model.eval()
    with paddle.no_grad():
        np.testing.assert_allclose(model(batch(2)), Net()(batch(2)), atol=1e-5)
    assert fused_counts(model.forward) == [2, 2, 2]
    assert model.forward.reports[0].fuse_norms.fused[1].where == f"{__file__}:17"
    runner = model.forward.get_concrete_program(batch(2))[1]
    assert "ext_rms_norm_grad" in kinds(runner.train_program.backward_program)


def test_decorated_method_and_deep_copy():
    first, second = Decorated(), copy.deepcopy(paddle_ext.to_static(Net(), recompute=False))
    for model in (first, second):
        assert_same_step(model, 2)
        assert fused_counts(model.forward) == [2]
    assert Decorated().forward.reports == []


def test_function_that_returns_an_intermediate_and_a_result_twice():
    def function(x):
        variance = x.square().mean(-1, keepdim=True)
        y = rms(x)
        return {"kept": [x * variance.rsqrt(), variance], "twice": (y, y), "none": None}

    converted = paddle_ext.to_static(function, [InputSpec([None, 8])], recompute=False)
    for rows in (2, 3):
        found, expected = converted(batch(rows)), function(batch(rows))
        assert found["none"] is None
        for name in ("kept", "twice"):
            for got, want in zip(found[name], expected[name], strict=True):
                np.testing.assert_allclose(got, want, atol=1e-5)
    assert fused_counts(converted) == [1]
    assert "returned" in converted.reports[0].fuse_norms.skipped[0].reason


def test_a_norm_that_the_function_differentiates_itself_is_skipped():
    def function(x):
        return rms(paddle.grad(rms(x).sin().sum(), x)[0].detach())

    x = batch(2)
    x.stop_gradient = False
    converted = paddle_ext.to_static(function, recompute=False)
    np.testing.assert_allclose(converted(x), function(x), atol=1e-5)
    report = converted.reports[0].fuse_norms
    assert len(report.fused) == 1
    assert "_grad" in report.skipped[0].reason


@pytest.mark.parametrize("fuse", [True, False])
def test_save(fuse, tmp_path):
    model = paddle_ext.to_static(Net(), fuse_norms=fuse, recompute=False)
    paddle.jit.save(model, str(tmp_path / "net"), [InputSpec([None, 8])])
    loaded = paddle.jit.load(str(tmp_path / "net"))
    assert ("ext_rms_norm" in kinds(loaded.program())) == fuse
    np.testing.assert_allclose(loaded(batch(5)), Net()(batch(5)), atol=1e-5)


def test_fuse_false_fuses_nothing():
    model = paddle_ext.to_static(Net(), fuse=False, recompute=False)
    np.testing.assert_allclose(model(batch(2)), Net()(batch(2)), atol=1e-6)
    (reports,) = model.forward.reports
    assert (reports.fuse, reports.fuse_norms) == (None, None)
    assert "rsqrt" in kinds(model.forward.main_program)


def test_stock_to_static_is_untouched():
    paddle_ext.to_static(Net(), recompute=False)(batch(2))
    stock = paddle.jit.to_static(Net(), full_graph=True)
    stock(batch(2))
    assert "rsqrt" in kinds(stock.forward.main_program)


def test_bad_arguments():
    with pytest.raises(ValueError, match="need full_graph=True"):
        paddle_ext.to_static(Net(), full_graph=False)
    with pytest.raises(TypeError, match="no argument 'fuse_norm'"):
        paddle_ext.to_static(Net(), fuse_norm=False)
    with pytest.raises(TypeError, match="got a bool"):
        paddle_ext.to_static(True)


class Applies(paddle.nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        for _ in range(12):  # Paddle leaves a smaller graph to eager mode
            x = x + 1
        return self.function(x)


def test_the_bytecode_tracer_tells_our_functions_apart():
    for function in (paddle_ext.layer_norm, paddle_ext.rms_norm, paddle.tanh):
        found = paddle.jit.to_static(Applies(function), full_graph=False)(batch(2))
        np.testing.assert_allclose(found, Applies(function)(batch(2)), atol=1e-5)


def joins(x):
    return paddle.concat([x, paddle.ones_like(x)])  # only its gradient lacks a kernel


@pytest.mark.parametrize("function", [paddle.nn.Linear(4, 4).to(dtype="bfloat16"), joins])
def test_a_missing_bfloat16_kernel_gives_eager_modes_error(function):
    x = paddle.ones([2, 4]).astype("bfloat16")
    x.stop_gradient = False
    with pytest.raises(RuntimeError, match=r"bfloat16\) of kernel `\w+` is not registered"):
        paddle_ext.to_static(function)(x).astype("float32").sum().backward()
