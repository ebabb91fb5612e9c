"""One case for each thing that fuse_norms rewrites, and for each that it must leave alone."""

import gc

import paddle
import paddle.nn.functional as F
import pytest
from paddle.autograd.ir_backward import grad
from support import cuda_wheel
from support.norm_graphs import Inputs, compare, kinds, layer, mean, new_program, rms

from paddle_ext import passes

pytestmark = pytest.mark.filterwarnings("ignore:Tensor do not have 'place'")


def cases(table):
    return pytest.mark.parametrize("case", table.values(), ids=table.keys())


def tensorflow(x, w, b):
    gain = paddle.rsqrt(x.var(-1, unbiased=False, keepdim=True) + 0.01) * w
    return x * gain + (b - mean(x) * gain)


def moments(x):
    return (x - mean(x)) * paddle.rsqrt(mean(x * x) - mean(x) ** 2 + 0.01)


def by_size(x):
    return x / ((x * x).sum(-1, keepdim=True) / paddle.shape(x)[-1] + 0.01).sqrt()


def clamped_moments(x):
    return (x - mean(x)) * paddle.rsqrt((mean(x * x) - mean(x) ** 2).clip(min=0) + 0.01)


def var_of_centered(x):
    x = x - mean(x)
    return x / (x.var(-1, unbiased=False, keepdim=True) + 0.01).sqrt()


def half_rms(x, w):
    return w * rms(x.astype("float32")).astype(x.dtype)


WHOLE = {
    "folded into a gain": (lambda t: tensorflow(t(3, 8), t(8), t(8)), ("layer_norm", True, True)),
    "raw moments": (lambda t: moments(t(3, 8)), ("layer_norm", False, False)),
    "run-time size": (lambda t: by_size(t(3, 8, declared=[-1, -1])), ("rms_norm", False, False)),
    "clamped moments": (lambda t: clamped_moments(t(3, 8)), ("layer_norm", False, False)),
    "var of the centered input": (
        lambda t: var_of_centered(t(3, 8, declared=[-1, -1])) * t(8),
        ("layer_norm", True, False),
    ),
    "var of the centered input, with no epsilon": (
        lambda t: (x := (y := t(3, 8)) - mean(y)) * (1 / x.std(-1, unbiased=False, keepdim=True)),
        ("layer_norm", False, False),
    ),
    "a reshape that changes nothing": (
        lambda t: (x := t(3, 8)).reshape([3, 8]) * paddle.rsqrt(mean(x * x) + 0.01),
        ("rms_norm", False, False),
    ),
    "run-time size of the centered input": (
        lambda t: by_size((x := t(3, 8, declared=[-1, -1])) - mean(x)),
        ("layer_norm", False, False),
    ),
    "mean and epsilon in one op": (
        lambda t: (x := t(3, 8)) * paddle.scale(total(x), 1 / 8, 0.01).rsqrt(),
        ("rms_norm", False, False),
    ),
    "root of a quotient": (
        lambda t: (x := t(3, 8)) * (1 / (mean(x * x) + 0.01)).sqrt() * t(8),
        ("rms_norm", True, False),
    ),
    "root of a reciprocal": (
        lambda t: (x := t(3, 8)) * (mean(x * x) + 0.01).reciprocal().sqrt(),
        ("rms_norm", False, False),
    ),
    "no epsilon": (lambda t: rms(t(3, 8), 0.0), ("rms_norm", False, False)),
    "one axis in all": (lambda t: layer(t(8)) * t(8) + t(8), ("layer_norm", True, True)),
    "scale as bias": (lambda t: layer(t(3, 8)) * (w := t(8)) + w, ("layer_norm", True, True)),
    "bias alone": (lambda t: layer(t(3, 8)) + t(8), ("layer_norm", False, True)),
    "leading ones": (lambda t: t(1, 1, 8) * rms(t(2, 3, 8)), ("rms_norm", True, False)),
    "scale of unknown size": (
        lambda t: layer(t(3, 8)) * t(8, declared=[-1]) + t(8, declared=[-1]),
        ("layer_norm", True, True),
    ),
    "input of unknown width": (
        lambda t: rms(t(3, 8, declared=[-1, -1])) * t(8),
        ("rms_norm", True, False),
    ),
    "stock": (lambda t: F.layer_norm(t(3, 8), 8, t(8), t(8), 1e-3), ("layer_norm", True, True)),
    "stock, bias alone": (
        lambda t: F.layer_norm(t(3, 8), 8, None, t(8)),
        ("layer_norm", False, True),
    ),
    "stock, then scale and bias": (
        lambda t: F.layer_norm(t(3, 8), 8) * t(8) + t(8),
        ("layer_norm", True, True),
    ),
    "stock over two axes": (
        lambda t: F.layer_norm(t(3, 2, 4), [2, 4], t(8)) + t(2, 4),
        ("layer_norm", True, True),
    ),
}


@cases(WHOLE)
def test_nothing_is_left_of(case):
    build, expected = case
    outcome = compare(build)
    (entry,) = outcome.report.fused
    assert (entry.kind, entry.has_scale, entry.has_bias) == expected
    assert outcome.report.skipped == []
    ops = [kind for kind in outcome.kinds if kind != "data"]
    assert ops[:2] == [f"ext_{entry.kind}", "cast"]  # which begins the loss


def stopped(x):
    x.stop_gradient = True
    return x


def scaled_by(x, variance):
    return x * paddle.rsqrt(variance + 0.01)


def centered(x, center):
    return rms(x - center)


def shares_its_mean(x):
    center = mean(x)
    return centered(x, center), center


def overwritten(t, view=lambda x: x):
    x = t(3, 8) * 2
    inverse = paddle.rsqrt(mean(x * x) + 0.01)
    paddle.assign(paddle.ones_like(view(x)), view(x))
    return x * inverse


def two_epsilons(t):
    x, w, b = t(3, 8), t(8), t(8)
    variance = mean((x - mean(x)) ** 2)
    return x * ((variance + 0.1).rsqrt() * w) + (b - mean(x) * (variance.rsqrt() * w))


def changed_epsilon(t):
    epsilon = paddle.full([1], 0.01)
    paddle.assign(paddle.full([1], 0.5), epsilon)
    return rms(t(3, 8), epsilon)


def changed_fill(t):
    number = paddle.full([1], 0.01)
    paddle.assign(paddle.full([1], 0.5), number)
    return rms(t(3, 8), paddle.full([3, 1], number))


def trained_epsilon(t):
    epsilon = paddle.full([1], 0.01)
    epsilon.stop_gradient = False
    t.values.append(epsilon)
    return rms(t(3, 8), epsilon), epsilon * 2


def changed_length(x):
    length = paddle.shape(x)[-1].astype("float32")
    paddle.increment(length)
    return scaled_by(x, total(x) / length)


def changed_shape(x):
    paddle.assign(paddle.full([2], 5, "int64"), shape := paddle.shape(x))
    return scaled_by(x, total(x) / shape[-1])


def on(function, *shape, **options):
    return lambda t: function(t(*(shape or (8, 8)), **options))


def total(x):
    return (x * x).sum(-1, keepdim=True)


NEAR_MISSES = {
    "fourth power": (on(lambda x: scaled_by(x, mean(x**4))), "exponent is 4, not 2"),
    "fourth root": (on(lambda x: x * (mean(x * x) + 0.01) ** -0.25), "-0.25, not -0.5"),
    "times the root": (on(lambda x: x * (mean(x * x) + 0.01).sqrt()), "0.5, not -0.5"),
    "axes differ": (on(lambda x: centered(x, mean(x, 0))), "different axes"),
    "leading axis": (on(lambda x: scaled_by(x, mean(x * x, 0))), "not the trailing"),
    "no keepdim": (on(lambda x: centered(x, x.mean(-1))), "without keepdim"),
    "unsqueezed": (on(lambda x: scaled_by(x, (x * x).mean(-1).unsqueeze(0))), "without keepdim"),
    "magnitudes": (on(lambda x: scaled_by(x, mean(x.abs()))), "other than a square"),
    "unbiased var": (on(lambda x: scaled_by(x - mean(x), x.var(-1, keepdim=True))), "unbiased"),
    "n - 1": (on(lambda x: scaled_by(x, total(x) / 7)), "unbiased"),
    "rescaled": (on(lambda x: scaled_by(x, mean(x * x) * (8 / 7))), "unbiased"),
    "sum": (on(lambda x: scaled_by(x, total(x))), "takes a sum"),
    "length unknown": (
        on(lambda x: scaled_by(x, total(x) / 4), declared=[8, -1]),
        "unknown length",
    ),
    "another size": (
        on(lambda x: scaled_by(x, total(x) / paddle.shape(x)[0]), 3, 8, declared=[-1, -1]),
        "different axes",
    ),
    "the size of the mean": (
        on(lambda x: scaled_by(x, (s := total(x)) / paddle.shape(s)[-1]), declared=[-1, -1]),
        "size of another tensor",
    ),
    "epsilon outside": (on(lambda x: x / (mean(x * x).sqrt() + 0.01)), "outside the square root"),
    "epsilon as a floor": (on(lambda x: x * mean(x * x).clip(min=0.3).rsqrt()), "lower bound"),
    "two epsilons": (on(lambda x: scaled_by(x, mean(x * x) + 0.02)), "two epsilons"),
    "epsilon inside and outside": (
        on(lambda x: x / ((mean(x * x) + 0.01).sqrt() + 0.01)),
        "outside the square root",
    ),
    "std squared": (
        on(lambda x: scaled_by(x - mean(x), x.std(-1, unbiased=False, keepdim=True) ** 2)),
        "squares a standard deviation",
    ),
    "normalize": (on(lambda x: F.normalize(x, axis=-1) * 8**0.5), "a vector's length"),
    "linalg.norm": (
        on(lambda x: x / (paddle.linalg.norm(x, axis=-1, keepdim=True) * 8**-0.5 + 0.01)),
        "a vector's length",
    ),
    "epsilon fed": (lambda t: rms(t(3, 8), t(1).abs()), "epsilon is not a constant"),
    "epsilon overwritten": (changed_epsilon, "epsilon is not a constant"),
    "epsilon filled with an overwritten number": (changed_fill, "epsilon is not a constant"),
    "epsilon needs a gradient": (trained_epsilon, "epsilon is not a constant"),
    "length overwritten": (on(changed_length), "increment_ changes its length in place"),
    "shape overwritten": (on(changed_shape), "not divided by its length"),
    "epsilon negative": (on(lambda x: rms(x, -0.01)), "epsilon is -0.01"),
    "epsilon adds an axis": (on(lambda x: rms(x, paddle.full([1, 1, 1], 0.01))), "enlarge"),
    "epsilon widens a batch": (
        on(lambda x: rms(x, paddle.full([3, 1], 0.01)), 1, 8, declared=[-1, 8]),
        "enlarge",
    ),
    "two inputs": (lambda t: scaled_by(t(3, 8), mean(t(3, 8) ** 2)), "different tensors"),
    "centered above only": (on(lambda x: scaled_by(x - mean(x), mean(x * x))), "only some"),
    "centered below only": (
        on(lambda x: scaled_by(x, x.var(-1, unbiased=False, keepdim=True))),
        "only some",
    ),
    "mean shared": (on(shares_its_mean), "result of mean is needed elsewhere: by cast"),
    "mean detached": (on(lambda x: centered(x, mean(x).detach())), "gradient is stopped"),
    "input detached once": (on(lambda x: scaled_by(x, mean(x.detach() ** 2))), "is stopped"),
    "stop_gradient inside": (on(lambda x: scaled_by(x, stopped(mean(x * x)))), "is stopped"),
    "input overwritten": (overwritten, "assign_out_ changes its input in place"),
    "view overwritten": (lambda t: overwritten(t, lambda x: x.reshape([24])), "in place"),
    "rounded inside": (
        on(lambda x: scaled_by(x, mean(x * x).astype("float16").astype("float32"))),
        "rounds to float16",
    ),
}


@cases(NEAR_MISSES)
def test_near_miss(case):
    build, reason = case
    report = compare(build, tolerance=1e-6).report
    assert report.fused == []
    (entry,) = report.skipped
    assert reason in entry.reason
    assert entry.where.startswith(__file__) or "norm_graphs.py:" in entry.where


def test_an_epsilon_filled_from_a_tensor_has_that_tensors_rounding():
    def build(t):
        return rms(t(3, 8), paddle.full([1], paddle.full([], 1.7, "int32"), "float32"))

    assert compare(build).report.fused[0].epsilon == 1


def by_std(x, **options):
    return (x - mean(x)) / x.std(-1, keepdim=True, **options)


def by_var(x, axis=-1, keepdim=True, **options):
    return scaled_by(x - mean(x, axis), x.var(axis, keepdim=keepdim, **options))


# On a CUDA wheel, `var` and `std` are ops of their own.
OWN_OPS = {
    "var": (lambda t: tensorflow(t(3, 8), t(8), t(8)), None),
    "var of the centered input": (on(var_of_centered, 3, 8, declared=[-1, -1]), None),
    "var over two axes": (on(lambda x: by_var(x, [1, 2], correction=0), 3, 2, 4), None),
    "std": (lambda t: by_std(t(3, 8), unbiased=False) * t(8), None),
    "unbiased var": (on(by_var), "its variance is unbiased"),
    "unbiased std": (on(by_std), "its variance is unbiased"),
    "another correction": (on(lambda x: by_var(x, correction=0.5)), "its variance is unbiased"),
    "no keepdim": (on(lambda x: by_var(x, keepdim=False, unbiased=False)), "without keepdim"),
    "another axis": (
        on(lambda x: (x - mean(x)) / x.std(0, unbiased=False, keepdim=True)),
        "different axes",
    ),
    "std squared": NEAR_MISSES["std squared"],
    "centered below only": NEAR_MISSES["centered below only"],
}


@pytest.mark.skipif(not hasattr(paddle._C_ops, "std"), reason="this Paddle has no such op")
@cases(OWN_OPS)
def test_on_a_cuda_wheel(case):
    build, reason = case
    with cuda_wheel.imitated():
        outcome = compare(build)
    assert bool({"var", "std"} & set(outcome.kinds)) == bool(reason)
    (entry,) = outcome.report.skipped if reason else outcome.report.fused
    assert reason in entry.reason if reason else entry.kind == "layer_norm"


def test_both_gains_must_share_a_root():
    report = compare(two_epsilons, tolerance=1e-6).report
    assert report.fused == []
    assert "more than one square root" in report.skipped[0].reason


def shares_its_unit(t):
    unit = rms(t(3, 8))
    return unit * t(8), unit


NOT_A_SCALE = {
    "one for each row": (lambda t: rms(t(8, 8)) * t(8, 1), "shape [8, 1]"),
    "one for each example": (lambda t: rms(t(2, 3, 8)) * t(2, 1, 8), "shape [2, 1, 8]"),
    "maybe for each example": (
        lambda t: rms(t(2, 3, 8)) * t(2, 1, 8, declared=[-1, 1, 8]),
        "shape [-1, 1, 8]",
    ),
    "one element": (lambda t: rms(t(3, 8, declared=[3, -1])) * t(1), "shape [1]"),
    "a number": (lambda t: rms(t(3, 8)) * 2, "shape []"),
    "an extra axis": (lambda t: rms(t(3, 8)) * t(1, 1, 8), "shape [1, 1, 8]"),
    "a gate": (lambda t: t(1, 8) * rms(t(1, 8)), "activation"),
    "the input": (on(lambda x: x * rms(x), 8), "activation"),
    "after a shared result": (shares_its_unit, "needed elsewhere"),
    "after a rounding": (
        lambda t: rms(t(3, 8)).astype("float16").astype("float32") * t(8),
        "rounds to float16",
    ),
    "after a stopped gradient": (lambda t: stopped(rms(t(3, 8))) * t(8), "stopped"),
}


@cases(NOT_A_SCALE)
def test_only_the_bare_norm_is_fused_before_a_factor_that_is(case):
    build, note = case
    (entry,) = compare(build, tolerance=2e-3).report.fused
    assert not entry.has_scale
    assert note in entry.note


def test_residual_and_rms_bias_stay_outside():
    def build(t):
        x = t(1, 8)
        return x + layer(x) * t(8), rms(x) * t(8) + t(8)

    fused = compare(build).report.fused
    assert [(entry.has_scale, entry.has_bias) for entry in fused] == [(True, False)] * 2


def test_a_variance_clamped_above_zero_is_no_norm():
    def build(t):
        x = t(3, 8)
        return scaled_by(x - mean(x), (mean(x * x) - mean(x) ** 2).clip(min=0.3))

    assert compare(build).report.fused == []


def test_one_norm_feeds_another_as_input_and_as_scale():
    outcome = compare(lambda t: layer(rms(t(3, 8)) * t(8)) * rms(t(8)) + layer(t(8)))
    assert len(outcome.report.fused) == 4


def test_half_input_is_read_as_it_is():
    with new_program() as program:
        t = Inputs("bfloat16")
        half_rms(t(3, 8), t(8))
        passes.fuse_norms(program)
        assert sorted(kinds(program)) == ["cast", "cast", "data", "data", "ext_rms_norm"]
    compare(lambda t: half_rms(t(3, 8), t(8)), "bfloat16")


def test_arithmetic_in_float64_stays_so():
    def build(t):
        return layer((t(3, 8) + 3000).astype("float64")).astype("float32") * t(8)

    assert compare(build, tolerance=1e-6).report.fused[0].has_scale


def test_a_wrong_size_is_refused_when_it_becomes_known():
    with pytest.raises(ValueError, match=r"scale has shape \[1\]"):
        compare(lambda t: rms(t(3, 8)) * t(1, declared=[-1]))


def test_branches():
    def build(t):
        x, w = t(3, 8), t(8)
        return paddle.static.nn.cond(x.sum() > 0, lambda: layer(x) * w, lambda: rms(x) * w)

    outcome = compare(build)
    assert [entry.kind for entry in outcome.report.fused] == ["layer_norm", "rms_norm"]
    assert "mean" not in outcome.kinds


def test_loop():
    def build(t):
        x, w = t(3, 8), t(8)
        count = paddle.zeros([1], "int64")
        return paddle.static.nn.while_loop(
            lambda i, h: i < 3, lambda i, h: [i + 1, (layer(h) * w).sin()], [count, x]
        )[1]

    assert len(compare(build).report.fused) == 1


def test_garbage_collection_does_not_disturb_the_gradients_of_control_flow():
    thresholds = gc.get_threshold()
    gc.set_threshold(97, 2, 50)
    try:
        for _ in range(8):
            test_loop()
            test_parts_in_different_blocks()
    finally:
        gc.set_threshold(*thresholds)


def test_parts_in_different_blocks():
    def build(t):
        x = t(3, 8)
        inverse = paddle.rsqrt(mean(x * x) + 0.01)
        return paddle.static.nn.cond(x.sum() > 0, lambda: x * inverse, lambda: x.sin())

    assert "different blocks" in compare(build).report.skipped[0].reason


@pytest.mark.parametrize("norm", [layer, lambda x: F.layer_norm(x, 8)])
def test_after_backward_it_raises_and_changes_nothing(norm):
    with new_program() as program:
        x = Inputs()(3, 8)
        rms(x.detach())
        grad(norm(x).sin().sum(), x)
        before = str(program)
        with pytest.raises(ValueError, match="before the backward pass"):
            passes.fuse_norms(program)
        assert str(program) == before


def test_bad_arguments():
    with new_program():
        foreign = paddle.ones([1])
        with new_program() as program:
            with pytest.raises(ValueError, match="another program"):
                passes.fuse_norms(program, keep=[foreign])
            with pytest.raises(TypeError, match="got a str"):
                passes.fuse_norms(program, keep=["x"])
    with pytest.raises(TypeError, match=r"fuse_norms needs a paddle\.static\.Program"):
        passes.fuse_norms(None)
