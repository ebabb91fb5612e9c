"""GELU, SwiGLU and the rotary embeddings: what must be found, and what must be left."""

import math

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from support.amp import auto_cast
from support.norm_graphs import compare, new_program
from support.stand_in import Twins, loss_of, tensor
from support.transformers import settled_bytes

import paddle_ext
from paddle_ext import _ext_ops, _pir, passes
from paddle_ext._dispatch import schemas, static
from paddle_ext.passes import fusions
from paddle_ext.passes.fusions import activations
from paddle_ext.passes.fusions.formula import rule

pytestmark = pytest.mark.filterwarnings("ignore:Tensor do not have")

SLOPE = math.sqrt(2 / math.pi)


@pytest.fixture(autouse=True)
def only_our_formulas(monkeypatch):
    """Those of the packages that other tests have loaded would come first."""
    loaded = fusions.formula.loaded_rules

    def ours():
        return [each for each in loaded() if f"pd_op.ext_{each.name}" in schemas]

    monkeypatch.setattr(fusions.formula, "loaded_rules", ours)


def gelu_new(x, cubic=0.044715):
    return 0.5 * x * (1.0 + paddle.tanh(SLOPE * (x + cubic * paddle.pow(x, 3.0))))


def swiglu(gate, value=None):
    return paddle._C_ops.swiglu(gate, value)


def gated(gate, value):
    return F.silu(gate) * value


def half_turn(x, sign=-1):
    first, second = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return paddle.concat([sign * second, first], axis=-1)


def halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return paddle.concat([first * cos - second * sin, first * sin + second * cos], -1)


def pair_turn(x, merge=lambda pairs, _: pairs.flatten(-2), axis=-1, starts=(0, 1)):
    even, odd = (x[..., start::2] for start in starts)
    return merge(paddle.stack([-odd, even], axis), x)


def pairs(x, cos, sin):
    even, odd = x[..., 0::2], x[..., 1::2]
    return paddle.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)


def turning(turn, **options):
    return lambda x, cos, sin: x * cos + turn(x, **options) * sin


def rotated(t, rotate, columns=32, declared=None):
    tables = [t(1, 5, 1, columns, declared=declared and [1, -1, 1, columns]) for _ in range(2)]
    return rotate(t(2, 5, 3, 32, declared=declared), *tables)


def on(function, *shapes):
    return lambda t: function(*(t(*shape) * 5 for shape in shapes or [(3, 20)]))


TWO = (3, 20), (3, 20)
SPELLINGS = [
    ("gelu", on(F.gelu)),
    ("gelu", on(F.gelu, ())),
    ("gelu", on(lambda x: x * 0.5 * (1.0 + paddle.erf(x / math.sqrt(2.0))))),
    ("gelu_tanh", on(nn.GELU(approximate=True))),
    ("gelu_tanh", on(gelu_new)),
    ("gelu_tanh", on(lambda x: 0.5 * x * (1 + (x * 0.7978845608 * (1 + 0.044715 * x * x)).tanh()))),
    ("swiglu", on(gated, *TWO)),
    ("swiglu", on(lambda gate, value: value * (F.sigmoid(gate) * gate), *TWO)),
    ("swiglu", on(swiglu, *TWO)),
    ("swiglu_packed", on(swiglu)),
    ("swiglu_packed", on(lambda x: gated(*x.chunk(2, -1)))),
    ("swiglu_packed", on(lambda x: gated(x[:, :10], x[:, 10:]))),
    ("rotary", lambda t: rotated(t, turning(half_turn))),
    ("rotary", lambda t: rotated(t, turning(half_turn), declared=[-1, -1, 3, 32])),
    ("rotary_halves", lambda t: rotated(t, halves, 16)),
]
LOOK_ALIKES = {
    "another cubic term": on(lambda x: gelu_new(x, 0.04)),
    "erf of x itself": on(lambda x: 0.5 * x * (1 + paddle.erf(x))),
    "a plain gate": on(lambda gate, value: F.sigmoid(gate) * value, *TWO),
    "a gate that is read": on(lambda gate, value: [(s := F.silu(gate)) * value, s], *TWO),
    "no negation": lambda t: rotated(t, turning(half_turn, sign=2)),
    "unequal halves": lambda t: rotated(
        t, turning(lambda x: paddle.concat([-x[..., 3:], x[..., :3]], -1))
    ),
}


@pytest.mark.parametrize(("kind", "build"), SPELLINGS)
def test_a_spelling_becomes_one_op(kind, build):
    found = compare(build, "float32", 1e-5, passes.fuse)
    assert [each.kind for each in found.report.fused] == [kind]
    assert f"ext_{kind}" in found.kinds


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_left(name):
    assert not compare(LOOK_ALIKES[name], run_pass=passes.fuse).report.fused


def test_swapped_halves_are_not_taken_for_the_packed_op():
    found = compare(on(lambda x: gated(*x.chunk(2, -1)[::-1])), run_pass=passes.fuse)
    assert [each.kind for each in found.report.fused] == ["swiglu"]


@pytest.mark.parametrize(("has_kernels", "fused"), [(True, ["gelu_tanh"]), (False, [])])
def test_another_device_keeps_what_is_one_op_or_has_no_kernel(monkeypatch, has_kernels, fused):
    with new_program() as program:
        x = paddle.static.data("x", [3, 32])
        F.gelu(x), swiglu(x), gelu_new(x), F.dropout(x)
        monkeypatch.setattr(paddle, "get_device", lambda: "gpu:0")
        for module in (static, activations, rule):
            monkeypatch.setattr(module, "has_kernel", lambda _: has_kernels)
        report = fusions.apply(program, fusions.Choice().rules(for_trace=True))
    assert [each.kind for each in report.fused] == fused


class Rotated(nn.Layer):
    def __init__(self, rotate, columns=32, trains_tables=False):
        super().__init__()
        self.project, self.rotate = nn.Linear(32, 32), rotate
        self.cos, self.sin = (self.create_parameter([1, 9, 1, columns]) for _ in range(2))
        self.cos.stop_gradient = self.sin.stop_gradient = not trains_tables

    def forward(self, x):
        length = x.shape[1]
        return self.rotate(self.project(x), self.cos[:, :length], self.sin[:, :length])


def traced_kinds(*arguments, shapes=((2, 5, 3, 32),)):
    pair = Twins(lambda: Rotated(*arguments), recompute=False)
    for shape in shapes:
        pair.step(tensor(*shape))
    reported = ([each.kind for each in report.fuse.fused] for report in pair.reports)
    (found,) = {tuple(kind for kind in kinds if kind != "product") for kinds in reported}
    return list(found)


@pytest.mark.parametrize(
    ("kind", "rotate", "columns"),
    [
        ("rotary", turning(half_turn), 32),
        ("rotary_interleaved", turning(pair_turn), 32),
        ("rotary_interleaved", turning(pair_turn, merge=lambda y, x: y.reshape(x.shape)), 32),
        ("rotary_interleaved", pairs, 16),
    ],
)
def test_a_trace_rotates_with_fixed_and_open_sizes(kind, rotate, columns):
    shapes = (2, 5, 3, 32), (3, 7, 3, 32), (4, 2, 3, 32)
    assert traced_kinds(rotate, columns, shapes=shapes) == [kind]


@pytest.mark.parametrize(
    "arguments",
    [
        (turning(pair_turn, starts=(1, 0)),),
        (turning(pair_turn, axis=-2),),
        (turning(pair_turn), 32, True),
        (turning(pair_turn), 1),
    ],
)
def test_other_pairs_and_tables_are_left(arguments):
    assert "rotary_interleaved" not in traced_kinds(*arguments)


def test_tables_that_do_not_broadcast_are_refused():
    with pytest.raises(ValueError, match="the tables must broadcast to x"):
        _ext_ops.rotary_interleaved(tensor(3, 8), tensor(2, 8), tensor(2, 8))


@pytest.mark.parametrize("trains_tables", [False, True])
def test_a_rotation_keeps_its_input_only_for_the_tables_gradients(trains_tables):
    pair = Twins(lambda: Rotated(turning(half_turn), 32, trains_tables), recompute=False)
    pair.step(x := tensor(64, 9, 3, 32))
    before = settled_bytes()
    result = pair.converted(x)
    held = settled_bytes() - before
    assert round(held / result.numpy().nbytes) == 1 + trains_tables


def test_a_packed_input_may_change_before_the_backward_pass():
    def function(x):
        return gated(*x.chunk(2, -1))

    gradients = []
    for each in (paddle_ext.to_static(function, recompute=False), function):
        x = tensor(3, 8)
        x.stop_gradient = False
        loss = loss_of(each(x))
        x.set_value(np.zeros((3, 8), "float32"))
        loss.backward()
        gradients.append(x.grad.numpy())
    np.testing.assert_allclose(*gradients, atol=1e-5)


class Mixed(nn.Layer):
    def __init__(self):
        super().__init__()
        self.rotated, self.widen = Rotated(turning(half_turn)), nn.Linear(32, 64)

    def forward(self, x):
        x = gated(*self.widen(F.gelu(self.rotated(x))).chunk(2, -1))
        return x + F.dropout(x * 2, 0.2, training=self.training)


def test_they_keep_the_dtypes_of_auto_cast():
    with new_program() as program:
        x = paddle.static.data("x", [2, 5, 3, 32])
        with auto_cast(dtype="bfloat16"):
            y = x @ paddle.ones([32, 32])
            results = [
                F.gelu(y),
                gated(y.astype("float32"), y),
                turning(half_turn)(y, x[:1], x[1:]),
            ]
        before = [each.dtype for each in results]
        fused = [each.kind for each in passes.fuse(program).fused]
        assert y.dtype != x.dtype
        assert [_pir.current(program, each).dtype for each in results] == before
    assert fused == ["gelu", "swiglu", "rotary"]


@pytest.mark.parametrize("function", [F.gelu, gelu_new, swiglu])
def test_casts_around_a_half_input_are_taken_in(function):
    widened = on(lambda x: function(x.astype("float16").astype("float32")).astype("float16"))
    assert len(compare(widened, "float32", 2e-3, passes.fuse).report.fused) == 1


def test_an_export_holds_none_of_them(tmp_path):
    model = paddle_ext.to_static(Mixed(), recompute=False)
    model(tensor(2, 5, 3, 32))
    paddle.jit.save(model, str(tmp_path / "model"), [paddle.static.InputSpec([2, 5, 3, 32])])
    saved = (tmp_path / "model.json").read_text()
    assert "gelu" in saved
    assert "ext_" not in saved
