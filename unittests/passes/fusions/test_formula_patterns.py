"""A formula as a pattern. Paddle's own ops stand in for the compiled op, so nothing is built."""

import functools
import math
import re

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from support.norm_graphs import compare, mean, new_program, rms
from support.random_formulas import random_formula, run_as_python

from paddle_ext import _paddle, _pir
from paddle_ext._pir.match.checks import Refusal
from paddle_ext.passes import fusions
from paddle_ext.passes.fusions.formula.attributes import solve
from paddle_ext.passes.fusions.formula.rule import rules
from paddle_ext_codegen.formula.parser import parse

pytestmark = [
    pytest.mark.filterwarnings("ignore:Tensor do not have 'place'"),
    pytest.mark.skipif(not _paddle.SHARES_TIES, reason="the cases are those of Paddle 3.3"),
]


def tensors(function):
    def call(*args):
        like = next(x for x in args[::-1] if isinstance(x, paddle.pir.Value))
        return function(
            *(
                x if isinstance(x, paddle.pir.Value) else paddle.full([], x, like.dtype)
                for x in args
            )
        )

    return call


def where(condition, x, y):
    if isinstance(condition, bool):
        return x if condition else y
    return paddle.where(condition, x, y)


PADDLE = {
    **{name: getattr(paddle, name) for name in ("abs", "rsqrt", "exp", "log", "log1p", "tanh")},
    **{name: getattr(paddle, name) for name in ("sin", "cos", "erf")},
    "pi": math.pi,
    "sqrt": lambda x: x**0.5 if isinstance(x, float | int) else x.sqrt(),
    "sigmoid": F.sigmoid,
    "where": where,
    "minimum": tensors(paddle.minimum),
    "maximum": tensors(paddle.maximum),
    "sum": lambda x: x.sum(-1, keepdim=True),
    "mean": mean,
    "amax": lambda x: x.amax(-1, keepdim=True),
    "split": lambda x, count: x.chunk(count, -1),
    "concat": lambda *rows: paddle.concat(rows, -1),
}


@functools.cache
def rules_of(text):
    outputs = ["out", *re.findall(r"^(also\w*) =", text, re.MULTILINE)]
    inputs = [name for name in "xyz" if re.search(rf"\b{name}\b", text)]
    types = {"alpha": "float", "beta": "float", "n": "int", "flag": "bool"}
    types = {name: kind for name, kind in types.items() if re.search(rf"\b{name}\b", text)}

    def build(values, attributes):
        arguments = dict(zip((*inputs, *types), (*values, *attributes), strict=True))
        return [*run_as_python(text, arguments, outputs, PADDLE).values()]

    return list(rules("mine", parse(text, inputs, types, outputs), build))


def fuse(text, function, shapes=None, others=(), declared=None, **options):
    """Compares values and gradients. The report also has the kinds of the old ops that are left."""
    shapes = shapes or [(3, 8)] * function.__code__.co_argcount
    reports = []

    def run_pass(program):
        if reports:  # the stand-in would match again
            return fusions.FusionReport([], reports[0].skipped)
        before = {op.id() for op in program.global_block().ops}
        reports.append(fusions.apply(program, [*others, *rules_of(text)]))
        left.extend(_pir.kind(op) for op in program.global_block().ops if op.id() in before)
        return reports[0]

    def build(t):
        known = declared or shapes
        return function(*(t(*x, declared=y) for x, y in zip(shapes, known, strict=True)))

    left = []
    compare(build, run_pass=run_pass, **options)
    return reports[0], left


LOSS = {"data", "cast", "full", "scale", "sin", "full_int_array", "sum"}

SWIGLU = "out = x * sigmoid(x) * y"
PACKED = "gate, up = split(x)\nout = gate * sigmoid(gate) * up"
GEGLU = "out = y * (x * (erf(x / sqrt(2)) + 1) / 2)"
TANH_GELU = "u = x + y\nout = 0.5 * u * (1 + tanh(sqrt(2 / pi) * (u + 0.044715 * u ** 3)))"
ROTARY = "a, b = split(x)\nout = x * y + concat(-b, a) * z"
SOFTMAX = "s = x * alpha + y\ne = exp(s - amax(s))\nout = e / sum(e)"
UNIT = "length = sqrt(sum(x * x) + alpha)\nout = x / length * y"
RELU2 = "out = where(x > 0, x, 0) ** 2"
CAPPED = "out = alpha * tanh(x / alpha)"

ADD_NORM = "also = x + y\nout = also * rsqrt(mean(also * also) + alpha) * z"


def add_norm(x, y, z):
    return (total := y + x), rms(total) * z


def packed(cut):
    def function(x):
        gate, up = cut(x)
        return F.silu(gate) * up

    return function


def softmax(x):
    powers = (x - x.max(-1, keepdim=True)).exp()
    return powers / powers.sum(-1, keepdim=True)


SAME = {
    "silu": (SWIGLU, lambda x, y: F.silu(x) * y),
    "swish": (SWIGLU, lambda x, y: y * F.swish(x)),
    "regrouped": (SWIGLU, lambda x, y: F.sigmoid(x) * (y * x)),
    "sigmoid by exp": (SWIGLU, lambda x, y: x / (1 + (-x).exp()) * y),
    "broadcast": (SWIGLU, lambda x, y: F.silu(x) * y, [(2, 3, 8), (3, 1)]),
    "chunk": (PACKED, packed(lambda x: x.chunk(2, -1))),
    "split": (PACKED, packed(lambda x: x.split([4, -1], 1))),
    "slices": (PACKED, packed(lambda x: (x[..., :4], x[:, -4:]))),
    "gelu": (GEGLU, lambda x, y: F.gelu(x) * y),
    "gelu by erf": (GEGLU, lambda x, y: 0.5 * x * (1 + paddle.erf(x * 2**-0.5)) * y),
    "tanh gelu": (TANH_GELU, lambda x, y: F.gelu(y + x, approximate=True), [(3, 8), (8,)]),
    "rotary": (
        ROTARY,
        lambda x, y, z: paddle.concat([-x[..., 4:], x[..., :4]], -1) * z + y * x,
        [(2, 3, 2, 8), (3, 1, 8), (3, 1, 8)],
    ),
    "softmax written out": (SOFTMAX, lambda x, y: softmax(x / 3 + y), [(2, 3, 8), (3, 8)]),
    "square": (
        UNIT,
        lambda x, y: y * x * (x.square().sum(-1, keepdim=True) + 0.3).rsqrt(),
        [(3, 8), (8,)],
    ),
    "relu": (RELU2, lambda x: F.relu(x).square()),
    "where of a number": (RELU2, lambda x: paddle.where(x > 0, x, 0.0) ** 2),
    "where of zeros": (RELU2, lambda x: paddle.where(x > 0, x, paddle.zeros_like(x)) ** 2),
    "attribute twice": (CAPPED, lambda x: (x / 0.7).tanh() * 0.7),
    "folded attribute": ("out = tanh(x) * y * (1 - alpha) * 2", lambda x, y: x.tanh() * y * 1.5),
    "two attributes": ("out = tanh(x * alpha) - beta / alpha", lambda x: (x * 4).tanh() + 0.5),
    "integer": ("out = abs(x) ** n * y", lambda x, y: x.abs() ** 5 * y),
    "sum in another order": ("out = tanh(x - y + z - 1)", lambda x, y, z: (z - (1 + y) + x).tanh()),
    "flag on": ("out = where(flag, tanh(x), exp(x)) * y", lambda x, y: x.tanh() * y),
    "flag off": ("out = where(flag, tanh(x), exp(x)) * y", lambda x, y: x.exp() * y),
}


@pytest.mark.parametrize("case", SAME.values(), ids=SAME)
def test_the_same_computation_is_replaced_whole(case):
    report, left = fuse(*case)
    assert ([each.kind for each in report.fused], report.skipped) == (["mine"], [])
    assert set(left) <= LOSS


@pytest.mark.parametrize(
    ("text", "function"),
    [
        (SOFTMAX, lambda x, y: F.softmax(x / 3 + y)),
        (
            "s = x * alpha + y\nt = s - amax(s)\nout = t - log(sum(exp(t)))",
            lambda x, y: F.log_softmax(x / 3 + y),
        ),
    ],
    ids=["softmax", "log_softmax"],
)
def test_paddles_softmax_is_its_definition_only_on_a_gpu(text, function, monkeypatch):
    monkeypatch.setattr(paddle, "get_device", lambda: "cpu")
    assert "below the largest" in str(fuse(text, function)[0])
    monkeypatch.setattr(paddle, "get_device", lambda: "gpu:0")
    assert set(fuse(text, function)[1]) <= LOSS


@pytest.mark.parametrize(
    ("text", "function", "used"),
    [
        (ADD_NORM, add_norm, 2),
        (ADD_NORM, lambda x, y, z: rms(x + y) * z, 1),
        (
            "also = x * y\nalso2 = also * sigmoid(also)\nout = also2 * z",
            lambda x, y, z: (a := x * y, b := F.silu(a), z * b),
            3,
        ),
        (
            "also = rsqrt(mean(x * x) + alpha)\nout = x * also",
            lambda x: (a := (mean(x * x) + 0.5).rsqrt(), x * a),
            2,
        ),
    ],
    ids=["sum and norm", "unused sum", "factors", "one for each row"],
)
def test_outputs_that_are_steps_of_another_are_replaced_with_it(text, function, used):
    report, left = fuse(text, function)
    assert ([each.kind for each in report.fused], report.skipped) == (["mine"], [])
    assert [kind for kind in left if kind not in LOSS] == ["add"] * (used - 1)  # of their losses


def reused(x, y):
    return (gate := F.silu(x)) * y, gate


def read_early(x, y, z):
    early = (total := x + y).tanh()
    return early, rms(total) * z


def size_read_early(x, y, z):
    size = paddle.shape(total := x + y)[-1].astype("float32")
    early = x * size
    return early, total * ((total * total).sum(-1, keepdim=True) / size + 0.5).rsqrt() * z


def input_from_output(x, y):
    return rms(total := x + y) * total.tanh()


ALIKE = {
    "tanh needs its also before": (ADD_NORM, read_early),
    "needs its also before the rest": (ADD_NORM, size_read_early),
    "needs its also": (ADD_NORM, input_from_output),
    "is also its input": (ADD_NORM, lambda x, y: rms(total := x + y) * total),
    "stopped inside it, at share_data": (
        ADD_NORM,
        lambda x, y, z: (a := x + y, rms(a.detach()) * z),
    ),
    "more rows than its also": (ADD_NORM, add_norm, [(8,), (8,), (3, 8)]),
    "its also is float32": (
        ADD_NORM,
        lambda x, y, z: (a := x + y, rms(a.astype("float64")) * z.astype("float64")),
    ),
    "no op of its own": (
        "also = x * alpha\nout = tanh(also + 1)",
        lambda x: (x.scale(2, 1)).tanh(),
    ),
    "different tensors": (SWIGLU, lambda x, y, z: x * F.sigmoid(z) * y),
    "needed elsewhere": (SWIGLU, reused),
    "gradient is stopped": (SWIGLU, lambda x, y: x * F.sigmoid(x).detach() * y),
    "repeats sigmoid": (SWIGLU, lambda x, y: x * F.sigmoid(x) * y, [(8,), (3, 8)]),
    "repeats exp": (
        "out = x * exp(y) * z",
        lambda x, y, z: x * y.exp() * z,
        [(3, 8), (3, 1), (8,)],
    ),
    "slice does not cut": (PACKED, packed(lambda x: (x[:, 4:], x[:, :4]))),
    "split does not cut": (PACKED, packed(lambda x: x.split([7, 1], -1))),
    "axis of split_with_num": (PACKED, packed(lambda x: x.chunk(2, 0)), [(4, 8)]),
    "approximate of gelu": (GEGLU, lambda x, y: F.gelu(x, approximate=True) * y),
    "axis of softmax": (SOFTMAX, lambda x, y: F.softmax(x * 2 + y, 0)),
    "no value of alpha": (CAPPED, lambda x: (x / 0.7).tanh() * 0.71),
    "no value of n": ("out = abs(x) ** n * y", lambda x, y: x.abs() ** 2.5 * y),
    "relu has no gradient": ("out = maximum(x, 0) ** 2", lambda x: F.relu(x) ** 2),
    "clip passes": ("out = maximum(x, 0.5) * y", lambda x, y: x.clip(min=0.5) * y),
    "only compared": ("out = where(y > 0, x, 2 * x)", lambda x, y: paddle.where(y > 0, x, 2 * x)),
    "no faster": ("out = x * sigmoid(x)", lambda x: F.silu(x)),
    "may enlarge": (RELU2, lambda x: paddle.where(x > 0, x, paddle.zeros([2, 3, 8])) ** 2),
    "does not take these shapes": (
        "out = x * y * sum(x)",
        lambda x, y: x * y * x.sum(-1, keepdim=True),
        [(3, 1), (3, 8)],
    ),
}


@pytest.mark.parametrize(("reason", "case"), ALIKE.items(), ids=ALIKE)
def test_a_look_alike_is_left_and_reported(reason, case):
    report, _ = fuse(*case)
    assert not report.fused
    assert reason in str(report)


@pytest.mark.parametrize("text", ["x + y", "x * y", "alpha * x + y - z", "tanh(x)"])
def test_a_formula_that_would_gain_nothing_is_no_pattern(text):
    assert not rules_of(f"out = {text}")


@pytest.mark.parametrize(
    "text",
    [
        "tanh(where(flag, mean(x), x)) * 2",
        "mean(where(flag, 2, x) ** 2) * x",
        "sum(exp(where(flag, x, x * y))) * y",
    ],
)
def test_a_branch_that_the_op_would_broadcast_is_no_pattern(text):
    assert len(rules_of(f"out = {text}")) == 1  # that for a flag that is off


@pytest.mark.parametrize(("bound", "is_fused"), [(0.3, False), (0.25, True)])
def test_halves_are_compared_only_with_a_number_that_they_hold(bound, is_fused):
    with new_program() as program:
        x, y = paddle.static.data("x", [3, 8], "bfloat16"), paddle.static.data("y", [3, 8])
        paddle.where(x > bound, y, y.exp())
        report = fusions.apply(program, rules_of(f"out = where(x > {bound}, y, exp(y))"))
    assert (bool(report.fused), "bfloat16 has rounded" in str(report)) == (is_fused, not is_fused)


def test_an_attribute_must_give_the_graphs_number_in_the_ops_own_precision():
    def scalar(text):
        return parse(f"out = x * ({text})", "x", {"a": "double"}, ["out"]).outputs["out"].args[1]

    assert solve({scalar("1 - a"): 2**-30}, {"a": "double"}, "float64") == {"a": 1 - 2**-30}
    with pytest.raises(Refusal, match="in float32 the op gets 0 from a"):
        solve({scalar("1 - a"): 2**-30}, {"a": "double"}, "float32")
    assert solve({scalar("1 / a"): 3}, {"a": "float"}, "float32") == {"a": np.float32(1 / 3)}
    with pytest.raises(Refusal, match="no value of a"):
        solve({scalar("1 / a"): 3}, {"a": "float"}, "float64")


@pytest.mark.parametrize(("tiny", "is_fused"), [(1e-60, True), (1e-90, False)])
def test_doubles_beyond_the_range_of_float32_are_told_apart(tiny, is_fused):
    def function(x):
        return paddle.maximum(x, paddle.full([], tiny, "float64")).log()

    report, _ = fuse("out = log(maximum(x, 1e-60))", function, dtype="float64")
    assert bool(report.fused) == is_fused


def test_a_step_that_is_used_many_times_does_not_slow_the_search():
    lines = [f"t{i + 1} = t{i} * sigmoid(t{i}) + tanh(t{i})" for i in range(5)]
    text = "\n".join(["a, b = split(x)", "t0 = a * b", *lines, "out = t5"])

    def function(x):
        value = x[:, :4] * x[:, 4:]
        for _ in range(5):
            value = F.silu(value) + value.tanh()
        return value

    assert set(fuse(text, function)[1]) <= LOSS
    assert not rules_of("out = " + "tanh(" * 45 + "x" + ")" * 45)


@pytest.mark.parametrize(
    ("case", "shapes", "is_fused"),
    [
        ("square", [(200, 4), (4,)], False),
        ("square", [(200, 16), (16,)], True),
        ("chunk", [(200, 16)], False),
        ("tanh gelu", [(200, 4), (200, 1)], False),
        ("tanh gelu", [(200, 4), (200, 4)], True),
        ("tanh gelu", [(200, 4, 4), (200, 1, 1)], True),
    ],
)
def test_many_short_rows_are_left(case, shapes, is_fused):
    report, _ = fuse(*SAME[case][:2], shapes)
    assert (bool(report.fused), "are short" in str(report)) == (is_fused, not is_fused)


def test_unknown_sizes_are_fused_only_where_the_op_takes_them_all():
    assert fuse(*SAME["softmax written out"][:2], declared=[(-1, -1)] * 2)[0].fused
    assert fuse(*SAME["where of a number"], declared=[(-1, 8)])[0].fused
    report, _ = fuse(*ALIKE["does not take these shapes"], declared=[(3, -1)] * 2)
    assert "the last axis of its x is unknown" in str(report)


@pytest.mark.parametrize(
    ("function", "kinds"),
    [
        (lambda x, y: rms(x) * F.silu(y), ["mine"]),
        (lambda x, y: rms(x) * y.exp(), ["rms_norm"]),
    ],
)
def test_a_formula_takes_over_a_norm_inside_it(function, kinds):
    text = "out = x * rsqrt(mean(x * x) + alpha) * (y * sigmoid(y))"
    report, _ = fuse(text, function, others=fusions.RULES)
    assert [each.kind for each in report.fused] == kinds


@pytest.mark.parametrize(("function", "kind"), [(add_norm, "mine"), (read_early, "rms_norm")])
def test_a_sum_joins_its_norm_where_it_can(function, kind):
    report, _ = fuse(ADD_NORM, function, [(3, 8), (3, 8), (8,)], others=fusions.RULES)
    assert [each.kind for each in report.fused] == [kind]


@pytest.mark.parametrize(
    "text", ["also = exp(x)\nout = tanh(x) * y", "also = exp(x) * y\nout = also * 2 * 0.5"]
)
def test_outputs_that_are_no_steps_of_one_are_no_pattern(text):
    assert not rules_of(text)


def test_a_norm_keeps_its_own_op():
    text = "out = x * rsqrt(mean(x * x) + alpha)"
    report, _ = fuse(text, lambda x: rms(x), others=fusions.RULES)
    assert ([each.kind for each in report.fused], report.skipped) == (["rms_norm"], [])


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 200), marks=pytest.mark.slow)])
def test_random_formulas_find_themselves(seeds):
    tried, missed = 0, []
    for case in map(random_formula, seeds):
        if case.outputs != ("out",) or not rules_of(case.text):
            continue
        arguments = case.arguments(0, broadcast=False)

        def function(*values, case=case, arguments=arguments):
            given = arguments | dict(zip(case.inputs, values, strict=True))
            return run_as_python(case.text, given, ["out"], PADDLE)["out"]

        report, _ = fuse(case.text, function, [np.shape(arguments[x]) for x in case.inputs])
        tried += 1
        missed += [f"{case.text}{report}"] * (not report.fused)
    assert tried > len(seeds) / 4
    assert not missed, "\n\n".join(missed)


@pytest.mark.parametrize(
    ("text", "function"),
    [
        ("out = exp(1 - (x * y + x))", lambda x, y: (1 - (x * y + x)).exp()),
        ("out = exp(alpha - (x * y - x))", lambda x, y: (0.5 - (x * y - x)).exp()),
    ],
)
def test_sum_that_is_taken_from_a_number(text, function):
    assert len(fuse(text, function)[0].fused) == 1
    assert not fuse(text, lambda x, y: (1 + (x * y + x)).exp())[0].fused
