"""The test plugin's formula ops, as `to_static` and `passes.fuse` put them into a model."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle.static import InputSpec
from support.norm_graphs import compare, kinds, new_program

import paddle_ext
from paddle_ext import passes

pytestmark = [
    pytest.mark.usefixtures("plugin"),
    pytest.mark.filterwarnings("ignore:Tensor do not have 'place'"),
]


def swiglu(x):
    gate, value = x.chunk(2, -1)
    return F.silu(gate) * value


def unit(x, weight):
    return weight * x * paddle.rsqrt(x.square().sum(-1, keepdim=True) + 0.25)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_static_graph(dtype):
    def build(t):
        return unit(swiglu(t(3, 2, 32, declared=[-1, 2, 32])), t(16))

    found = compare(build, dtype, run_pass=passes.fuse)
    assert [x.kind for x in found.report.fused] == ["probe_packed_swiglu", "probe_unit_length"]
    assert not {"silu", "multiply", "rsqrt"} & set(found.kinds)


def test_half_input_that_is_computed_in_float32_needs_no_cast():
    def build(t):
        return swiglu(t(3, 8).astype("float32")).astype("bfloat16")

    found = compare(build, "bfloat16", run_pass=passes.fuse).kinds
    assert found[: found.index("probe_packed_swiglu")].count("cast") == 1  # which makes the input


def test_fuse_norms_leaves_formulas_and_fuse_refuses_a_backward_pass():
    with new_program() as program:
        x = paddle.static.data("x", [3, 8])
        x.stop_gradient = False
        loss = swiglu(x).sum()
        assert not passes.fuse_norms(program).fused
        paddle.static.gradients(loss, x)
        with pytest.raises(ValueError, match="fuse must run before the backward pass"):
            passes.fuse(program)


class Layer(paddle.nn.Layer):
    """Both of its residual sums are parts of a formula."""

    def __init__(self):
        super().__init__()
        self.keys, self.up = paddle.nn.Linear(16, 16), paddle.nn.Linear(16, 32)

    def forward(self, x):
        y = F.softmax(paddle.matmul(x, self.keys(x), transpose_y=True)) @ x
        x = x + y * y.erf()
        y = swiglu(self.up(x))
        return x + y * y.erf()


def model():
    paddle.seed(0)
    return paddle.nn.Sequential(Layer(), Layer())


def test_traced_model_trains_as_in_eager_mode_and_its_layers_are_still_found():
    eager, traced = model(), paddle_ext.to_static(model())
    for length in (5, 3, 4):
        x = paddle.randn([2, length, 16]) / 4
        for each in (eager, traced):
            each(x).square().sum().backward()
    for ours, theirs in zip(traced.parameters(), eager.parameters(), strict=True):
        bound = 1e-4 * theirs.grad.abs().max().item()
        np.testing.assert_allclose(ours.grad, theirs.grad, atol=max(bound, 1e-5))
    for reports in traced.forward.reports:
        fused = [each.kind for each in reports.fuse.fused]
        assert (fused.count("probe_residual"), fused.count("probe_packed_swiglu")) == (4, 2)
        assert len(reports.recompute.layers) == 2


def l1_norm(x, weight):
    return weight * x / x.abs().mean(-1, keepdim=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("prepare", [lambda x: x, lambda x: x.detach()], ids=["trained", "frozen"])
def test_two_outputs_feed_the_next_fusion(dtype, prepare):
    def build(t):
        first = prepare(t(3, 16, declared=[-1, 16])) + prepare(t(3, 16, declared=[-1, 16]))
        second = l1_norm(first, t(16)) + first
        return second, l1_norm(second, t(16))

    found = compare(build, dtype, run_pass=passes.fuse)
    assert found.kinds.count("probe_add_l1_norm") == 2
    assert "abs" not in found.kinds


@pytest.mark.parametrize("is_kept", [False, True])
def test_the_gradient_of_an_output_that_is_a_step_is_whole_or_raises(is_kept):
    with new_program() as program:
        x, weight = paddle.static.data("x", [3, 8]), paddle.static.data("weight", [8])
        x.stop_gradient = False
        loss = l1_norm(total := x + x.sin(), weight).sum()
        assert bool(passes.fuse(program, keep=[total] * is_kept).fused) != is_kept
        if is_kept:
            assert paddle.static.gradients(loss, total)[0] is not None
            return
        with pytest.raises(ValueError, match="now a step inside a fused op"):
            paddle.static.gradients(loss, total)
        total.stop_gradient = True
        with pytest.raises(ValueError, match="now a step inside a fused op"):
            paddle.static.gradients(loss, x)


@pytest.mark.parametrize("when", ["never", "between", "after"])
def test_a_returned_sum_that_is_written_in_place(when):
    def function(x, y, weight):
        total = x + y
        if when == "between":
            total[0] = 2.0
        out = l1_norm(total, weight)
        if when == "after":
            total[0] = 2.0
        return total, out

    traced, given = paddle_ext.to_static(function), [paddle.randn(x) for x in ([3, 8], [3, 8], [8])]
    for ours, theirs in zip(traced(*given), function(*given), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)
    assert bool(traced.reports[0].fuse.fused) == (when != "between")


def test_a_weight_gets_no_gradient_from_a_loss_of_the_sum_alone():
    def function(x, y, weight):
        return (total := x + y), l1_norm(total, weight)

    traced, given = paddle_ext.to_static(function), [paddle.randn(x) for x in ([3, 8], [3, 8], [8])]
    for each in given:
        each.stop_gradient = False
    traced(*given)[0].sum().backward()
    assert [each.grad is None for each in given] == [False, False, True]
    assert "not on its weight" in str(traced.reports[0].fuse)


class PreNorm(Layer):
    def __init__(self):
        super().__init__()
        self.weight, self.down = self.create_parameter([16]), paddle.nn.Linear(32, 16)

    def forward(self, x):
        y = l1_norm(x, self.weight)
        x = x + F.softmax(paddle.matmul(y, self.keys(y), transpose_y=True)) @ y
        return x + self.down(self.up(l1_norm(x, self.weight)).tanh())


def test_layers_are_found_where_each_sum_is_fused_with_the_next_norm():
    def layers():
        paddle.seed(0)
        return paddle.nn.Sequential(PreNorm(), PreNorm(), PreNorm())

    eager, traced, x = layers(), paddle_ext.to_static(layers()), paddle.randn([2, 5, 16])
    for each in (eager, traced):
        each(x).square().sum().backward()
    for ours, theirs in zip(traced.parameters(), eager.parameters(), strict=True):
        np.testing.assert_allclose(
            ours.grad, theirs.grad, atol=1e-4 * theirs.grad.abs().max().item() + 1e-5
        )
    (reports,) = traced.forward.reports
    assert [each.kind for each in reports.fuse.fused].count("probe_add_l1_norm") == 5
    assert len(reports.recompute.layers) == 3


def test_an_export_has_no_formula_op(tmp_path):
    traced, x = paddle_ext.to_static(model(), recompute=False), paddle.randn([2, 5, 16]) / 4
    expected = traced(x)
    paddle.jit.save(traced, str(tmp_path / "net"), [InputSpec([None, 5, 16])])
    loaded = paddle.jit.load(str(tmp_path / "net"))
    assert not [kind for kind in kinds(loaded.program()) if kind.startswith("probe_")]
    np.testing.assert_allclose(loaded(x), expected, atol=1e-4)
