"""Rules that are not norms, each in a few lines: the matcher knows none of them."""

import math

import paddle
import paddle.nn.functional as F
import pytest
from support.norm_graphs import compare, mean, rms

from paddle_ext._pir.match.checks import Refusal
from paddle_ext._pir.match.patterns import (
    ANYTHING,
    constant,
    either,
    miss,
    op,
    operand,
    tensor,
    total,
)
from paddle_ext._pir.match.search import Rule
from paddle_ext.passes import fusions

pytestmark = pytest.mark.filterwarnings("ignore:Tensor do not have 'place'")


X = tensor("x")


def swiglu_rule():
    gate, up = tensor("gate"), tensor("up")
    pattern = either(
        gate * op("sigmoid", gate) * up,
        op("silu", gate) * up,
        miss(op("gelu", gate) * up, "its gate is a GELU"),
    )

    def check(found):
        if not found.inputs["gate"].shape:
            raise Refusal("its input has no axes")

    return Rule("swiglu", pattern, lambda gate, up: paddle._C_ops.swiglu(gate, up), check)


def gelu_rule():
    x = tensor("x")
    pattern = 0.5 * x * (1 + op("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return Rule("gelu", pattern, lambda x: F.gelu(x, approximate=True))


def linear_rule():
    x, weight, bias = tensor("x"), tensor("weight"), tensor("bias")
    pattern = op("matmul", x, weight, transpose_x=False, transpose_y=constant("flip")) + bias

    def check(found):
        if len(found.inputs["x"].shape) != 2 or len(found.inputs["weight"].shape) != 2:
            raise Refusal("its factors are not matrices")
        found.require_columns("bias", found.step("matmul").shape, -1)

    def replace(x, weight, bias, flip):
        return paddle.addmm(bias.unsqueeze(0), x, weight.T if flip else weight)

    return Rule("linear", pattern, replace, check, broadcasts=True)


def softmax_rule():
    x = tensor("x")
    powers = op("exp", x - op("max", x, axis=-1, keepdim=True))
    return Rule("softmax", powers / total(powers), lambda x: F.softmax(x))


def loss_rule():
    """An input of integers, and an op's second result."""
    x, label = tensor("x"), operand("label")
    options = {"soft_label": False, "use_softmax": True, "ignore_index": -100, "axis": -1}
    losses = op(
        "cross_entropy_with_softmax", x, label, result=1, numeric_stable_mode=ANYTHING, **options
    )

    def replace(x, label):
        return -F.log_softmax(x).take_along_axis(label, -1).sum()

    return Rule("loss", op("sum", losses, axis=[], dtype=ANYTHING, keepdim=False), replace)


def rotate_rule():
    """Lists, as results and as operands."""
    x = tensor("x")
    halves = op("split_with_num", x, num=2, axis=-1)
    first, second = (op("builtin.split", halves, result=index) for index in (0, 1))

    def replace(x):
        return x.roll(x.shape[-1] // 2, -1)

    return Rule("rotate", op("concat", [second, first], axis=-1), replace)


def lerp_rule():
    """Nothing but arithmetic."""
    x, y = tensor("x"), tensor("y")
    return Rule(
        "lerp",
        x + (y - x) * constant("weight"),
        lambda x, y, weight: paddle.lerp(x, y, paddle.full([], weight)),
    )


RULES = [
    rule()
    for rule in (
        swiglu_rule,
        gelu_rule,
        linear_rule,
        softmax_rule,
        loss_rule,
        rotate_rule,
        lerp_rule,
    )
]


def fused(build, dtype="float32", rules=RULES):
    return compare(build, dtype, run_pass=lambda program: fusions.apply(program, rules))


def cases(table):
    return pytest.mark.parametrize("case", table.values(), ids=table.keys())


def on(function, *shapes, **options):
    return lambda t: function(*(t(*shape, **options) for shape in shapes or [(4, 4)]))


def on_two(function, **options):
    return on(function, (4, 4), (4, 4), **options)


def affine(function, bias=(4,)):
    return on(function, (4, 4), (4, 4), bias)


def inner(x, cube=None, factor=0.044715):
    return paddle.tanh(0.7978845608 * (x + factor * (x.pow(3) if cube is None else cube)))


def gelu(x, **options):
    return 0.5 * x * (1 + inner(x, **options))


def powers(x, axis=-1):
    return (x - x.max(axis, keepdim=True)).exp()


def softmax(x, axis=-1, summed=-1):
    return (top := powers(x, axis)) / top.sum(summed, keepdim=True)


def losses(x):
    """The probabilities, and each row's loss."""
    label = paddle.arange(4).reshape([4, 1])
    return paddle._C_ops.cross_entropy_with_softmax(x, label, False, True, True, -100, -1)


def swapped(x, axis=-1):
    return paddle.concat(paddle.split(x, 2, axis)[::-1], -1)


SPELLINGS = {
    "silu": ("swiglu", on_two(lambda g, u: u * F.silu(g))),
    "sigmoid": ("swiglu", on_two(lambda g, u: F.sigmoid(g) * g * u)),
    "another grouping": ("swiglu", on_two(lambda g, u: (u * g) * F.sigmoid(g))),
    "casts": ("swiglu", on_two(lambda g, u: F.silu(g.astype("float64")).astype("float32") * u)),
    "reshapes that change nothing": (
        "swiglu",
        on_two(lambda g, u: (g * F.sigmoid(g.reshape([-1, 4]))).flatten(1) * u, declared=[-1, 4]),
    ),
    "pow": ("gelu", on(gelu)),
    "a cube as a product": ("gelu", on(lambda x: gelu(x, cube=x * x * x))),
    "a cube from a square": ("gelu", on(lambda x: gelu(x, cube=x * x.square()))),
    "halved last": ("gelu", on(lambda x: (inner(x) + 1) * x / 2)),
    "constants as tensors": (
        "gelu",
        on(lambda x: x / paddle.full([], 2.0) * (paddle.ones_like(x) + inner(x))),
    ),
    "matmul": ("linear", affine(lambda x, w, b: b + x @ w)),
    "transposed": ("linear", affine(lambda x, w, b: paddle.matmul(x, w, transpose_y=True) + b)),
    "an axis from the start": ("softmax", on(lambda x: softmax(x, 1))),
    "times the reciprocal": (
        "softmax",
        on(lambda x: powers(x).sum(1, keepdim=True).reciprocal() * powers(x)),
    ),
    "a second result": ("loss", on(lambda x: losses(x)[1].sum())),
    "lists": ("rotate", on(swapped)),
    "a negation": ("lerp", on_two(lambda x, y: 0.25 * (-x + y) + x)),
}


@cases(SPELLINGS)
def test_it_finds(case):
    kind, build = case
    outcome = fused(build)
    assert [entry.kind for entry in outcome.report.fused] == [kind]
    assert outcome.report.skipped == []
    assert not {"sigmoid", "silu", "tanh", "matmul", "exp", "concat"} & set(outcome.kinds)


def overwritten(gate, up):
    gate = gate * 2
    activated = F.silu(gate)
    paddle.assign(paddle.ones_like(gate), gate)
    return activated * up


NEAR_MISSES = {
    "declared by the rule": (on_two(lambda g, u: F.gelu(g) * u), "its gate is a GELU"),
    "refused by the rule": (on(lambda g, u: F.silu(g) * u, (), ()), "its input has no axes"),
    "three inputs": (
        on(lambda a, b, c: a * F.sigmoid(b) * c, *[(4, 4)] * 3),
        "its parts are computed from different tensors",
    ),
    "broadcast": (on(lambda g, u: F.silu(g) * u, (4, 4), (4,)), "broadcasts shapes [4, 4] and [4]"),
    "shared": (on_two(lambda g, u: ((s := F.silu(g)) * u, s)), "silu is needed elsewhere: by cast"),
    "detached": (on_two(lambda g, u: g * F.sigmoid(g).detach() * u), "the gradient is stopped"),
    "overwritten": (on_two(overwritten), "assign_out_ changes its input in place"),
    "rounded": (
        on_two(lambda g, u: F.silu(g).astype("float16").astype("float32") * u),
        "it rounds to float16 on the way to float32",
    ),
    "constant": (on(lambda x: gelu(x, factor=0.0447)), "a constant is 0.0447, not 0.044715"),
    "exponent": (on(lambda x: gelu(x, cube=x.pow(5))), "an exponent is 5, not 3"),
    "a constant that broadcasts": (
        on(lambda x: 0.5 * x * (paddle.ones([2, 1, 1]) + inner(x))),
        "a constant of shape [2, 1, 1] may enlarge the result",
    ),
    "attribute": (
        affine(lambda x, w, b: paddle.matmul(x, w, transpose_x=True) + b),
        "transpose_x of matmul is True, not False",
    ),
    "a bias for each row": (
        affine(lambda x, w, b: x @ w + b, (4, 1)),
        "its bias has shape [4, 1], where [4] is needed",
    ),
    "an attribute that is an operand": (on(lambda x: softmax(x, 0)), "axis of max is -2, not -1"),
    "several axes": (
        on(lambda x: softmax(x, summed=[0, 1])),
        "it reduces axes [0, 1], and not only the last",
    ),
    "the other result is used": (
        on(lambda x: ((both := losses(x))[1].sum(), both[0].detach())),
        "cross_entropy_with_softmax is needed elsewhere",
    ),
}


@cases(NEAR_MISSES)
def test_it_explains(case):
    build, reason = case
    report = fused(build).report
    assert report.fused == []
    (entry,) = report.skipped
    assert reason in entry.reason
    assert entry.where.startswith(__file__)


LOOK_ALIKES = {
    "a sum for a product": on_two(lambda g, u: F.silu(g) + u),
    "a number for a tensor": on(lambda g: F.silu(g) * 2),
    "a quotient for a product": on_two(lambda g, u: F.silu(g) / u),
    "a reshape that moves elements": on(lambda g, u: F.silu(g).reshape([2, 4]) * u, (4, 2), (2, 4)),
    "a reshape that may move elements": lambda t: (
        F.silu(t(4, 2, declared=[-1, -1])).reshape(paddle.shape(u := t(2, 4, declared=[-1, -1])))
        * u
    ),
    "a squeeze that may drop an axis": lambda t: (
        F.silu(t(4, 4, declared=[-1, 4])).squeeze(0) * t(4, 4, declared=[-1, 4])
    ),
    "a difference for a sum": on(lambda x: 0.5 * x * (inner(x) - x)),
    "a bias that is subtracted": affine(lambda x, w, b: x @ w - b),
    "a list in another order": on(lambda x: paddle.concat(paddle.split(x, 2, -1), -1)),
    "a longer list": on(lambda x: paddle.concat([*paddle.split(x, 2, -1)[::-1], x], -1)),
}


@cases(LOOK_ALIKES)
def test_it_leaves(case):
    report = fused(case).report
    assert (report.fused, report.skipped) == ([], [])


def test_a_last_cast_that_widens_stays_outside():
    def build(t):
        return (F.silu(t(4, 4)) * t(4, 4)).astype("float64")

    assert fused(build).kinds[2:4] == ["swiglu", "cast"]


def test_rules_feed_each_other_and_are_reported_in_program_order():
    def build(t):
        return F.silu(gelu(rms(t(4, 4)) @ t(4, 4) + t(4))) * mean(t(4, 4, 2)).squeeze(-1)

    report = fused(build, rules=[*RULES, *fusions.RULES]).report
    assert [entry.kind for entry in report.fused] == ["rms_norm", "linear", "gelu", "swiglu"]
    assert str(report.fused[2]).endswith(": [4, 4]")


def test_the_earlier_rule_has_the_ops_that_two_match():
    x = tensor("x")
    tanh = Rule("tanh", 1 + op("tanh", x), lambda x: 2 * F.sigmoid(2 * x))
    for rules in ([gelu_rule(), tanh], [tanh, gelu_rule()]):
        report = fused(on(gelu), rules=rules).report
        assert [entry.kind for entry in report.fused] == [rules[0].name]


@pytest.mark.parametrize(
    ("pattern", "build", "name"),
    [
        (op("gelu", X), lambda x: F.gelu(x, approximate=True), "approximate of gelu"),
        (op("max", X, keepdim=True), lambda x: x.max(0, keepdim=True), "axis of max"),
        (
            op("layer_norm", X, epsilon=ANYTHING, begin_norm_axis=1),
            lambda x: F.layer_norm(x, 4, paddle.full([4], 2.0)),
            "scale of layer_norm",
        ),
    ],
)
def test_what_a_pattern_does_not_name_is_refused(pattern, build, name):
    report = fused(on(build), rules=[Rule("vague", pattern, lambda x: x.sin())]).report
    assert [entry.reason for entry in report.skipped] == [f"its pattern does not name {name}"]


def test_two_draws_are_not_taken_for_one():
    def build(x):
        return paddle.bernoulli(ones := (x / x).detach()) * paddle.bernoulli(ones) * x

    rule = Rule("square", op("bernoulli", X) ** 2, lambda x: paddle.bernoulli(x))
    (entry,) = fused(on(build), rules=[rule]).report.skipped
    assert entry.reason == "it has more than one random op"


def test_a_pattern_that_could_never_match_is_an_error():
    x = tensor("x")
    with pytest.raises(ValueError, match="add is read as arithmetic"):
        op("add", x, x)
    with pytest.raises(ValueError, match="needs at least one op"):
        Rule("bare", either(op("relu", x), x), F.relu)
    with pytest.raises(ValueError, match="names 'slope', which relu does not have"):
        fused(on(F.relu), rules=[Rule("relu", op("relu", x, slope=0), F.relu)])
