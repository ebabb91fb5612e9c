"""The rule for attention: what it must find, what it must leave, and that nothing changes."""

import math
import runpy

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.static import InputSpec
from support import ROOT
from support.norm_graphs import compare, evaluate, kinds, new_program
from support.stand_in import Twins, tensor

import paddle_ext
from paddle_ext import passes

pytestmark = pytest.mark.filterwarnings("ignore:Tensor do not have")

SWAP = [0, 2, 1, 3]
BATCH, QUERIES, KEYS, HEADS, SIZE = 2, 5, 7, 4, 3
ALLOWED = np.tril(np.ones((QUERIES, KEYS), bool))


def inputs(t, shared=HEADS, is_open=False):
    """As [batch, length, heads, size]."""
    shapes = [(BATCH, QUERIES, HEADS, SIZE), *[(BATCH, KEYS, shared, SIZE)] * 2]
    return [t(*shape, declared=[-1, -1, *shape[2:]] if is_open else None) for shape in shapes]


def fixed(values, dtype=None):
    return paddle.assign(np.asarray(values, dtype))


def product(q, k):
    return paddle.matmul(q, k, transpose_y=True) * 0.7


def attention(t, score=product, weigh=F.softmax, repeat=None, is_open=False):
    q, k, v = (x.transpose(SWAP) for x in inputs(t, 2 if repeat else HEADS, is_open))
    k, v = (repeat(k), repeat(v)) if repeat else (k, v)
    return (weigh(score(q, k)) @ v).transpose(SWAP)


def masking(mask):
    return {"weigh": lambda s: F.softmax(mask(s))}


def by_reshape(x):
    batch, _, length, _ = paddle.shape(x) if -1 in x.shape else x.shape
    copies = x[:, :, None].expand([batch, 2, 2, length, SIZE])
    return copies.reshape([batch, HEADS, length, SIZE])


def fused(build, dtype="float32"):
    def seeded(t):
        paddle.seed(3)
        return build(t)

    return compare(seeded, dtype, 1e-5 if dtype == "float32" else None, passes.fuse)


SPELLINGS = {
    "scaled scores": {},
    "no scale": {"score": lambda q, k: q @ k.transpose([0, 1, 3, 2])},
    "scaled queries": {"score": lambda q, k: (q / math.sqrt(3)) @ k.transpose([0, 1, 3, 2])},
    "scaled thrice": {"score": lambda q, k: (2 * q) @ (k * 0.3).transpose([0, 1, 3, 2]) / -1.5},
    "a mask first": masking(lambda s: fixed(~ALLOWED * -1e9, "f") + s),
    "padding": masking(lambda s: s + fixed(np.eye(2, KEYS).reshape(2, 1, 1, KEYS) * -1e4, "f")),
    "a triangle like the scores": masking(lambda s: s + paddle.triu(paddle.full_like(s, -2.0), 1)),
    "where": masking(lambda s: paddle.where(fixed(ALLOWED), s, paddle.full([], -1e9))),
    "where not": masking(lambda s: paddle.where(fixed(~ALLOWED), paddle.full([], -math.inf), s)),
    "masked_fill": masking(lambda s: s.masked_fill(fixed(~ALLOWED), -1.0)),
    "a filled row": masking(lambda s: s.masked_fill(fixed(np.triu(ALLOWED | True, -1)), -1e9)),
    "dropout": {"weigh": lambda s: F.dropout(F.softmax(s), 0.4)},
    "idle dropout": {"weigh": lambda s: F.dropout(F.softmax(s), 0.4, training=False)},
    "casts": {"weigh": lambda s: F.softmax(s, dtype="float32").astype("float32")},
    "repeat_interleave": {"repeat": lambda x: x.repeat_interleave(2, 1)},
    "tile": {"repeat": lambda x: x.unsqueeze(2).tile([1, 1, 2, 1, 1]).flatten(1, 2)},
    "expand": {"repeat": by_reshape},
}
OPEN = ["scaled scores", "a triangle like the scores", "dropout", "tile", "expand"]
GONE = {"transpose", "matmul", "softmax", "dropout", "expand", "tile", "repeat_interleave", "triu"}


@pytest.mark.parametrize(
    ("name", "is_open"), [*((name, False) for name in SPELLINGS), *((name, True) for name in OPEN)]
)
def test_a_spelling_becomes_one_op(name, is_open):
    found = fused(lambda t: attention(t, **SPELLINGS[name], is_open=is_open))
    assert ([each.kind for each in found.report.fused], found.report.skipped) == (["attention"], [])
    assert not GONE & set(found.kinds)


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("mask", [None, "causal", ALLOWED, np.sin(ALLOWED * np.float32(1))])
def test_paddles_own_function_becomes_one_op(mask, is_open):
    def build(t):
        given = fixed(mask) if isinstance(mask, np.ndarray) else None
        qkv = inputs(t, 2, is_open)
        return F.scaled_dot_product_attention(*qkv, given, 0.2, isinstance(mask, str))

    assert not GONE & set(fused(build).kinds)


@pytest.mark.parametrize("is_open", [False, True])
def test_einsum_needs_no_transposes(is_open):
    def build(t):
        q, k, v = inputs(t, is_open=is_open)
        weights = F.softmax(paddle.einsum("bqhd,bkhd->bhqk", q, k) / 2)
        out = paddle.einsum("nhij,njhc->nihc", weights, v)
        return out, paddle.shape(weights).astype("float32")

    assert not {"einsum", *GONE} & set(fused(build).kinds)


def heads_first(t):
    q, k, v = t(2, 4, 5, 3), t(2, 1, 3, 7), t(2, 1, 7, 6)
    return F.softmax(q @ k) @ v


def packed(t):
    q, k, v = t(2, 5, 3, 4, 3).transpose([2, 0, 3, 1, 4]).unbind()
    return (F.softmax(product(q, k)) @ v).transpose([2, 0, 1, 3])


def without_heads(t):
    q, k, v = t(2, 5, 3), t(2, 7, 3), t(2, 7, 3)
    padding = fixed(np.eye(2, 7)[:, None] * -1e9, "f")
    return paddle.bmm(F.softmax(paddle.bmm(q, k.transpose([0, 2, 1])) + padding), v)


def with_itself(t):
    x = t(2, 5, 4, 3).transpose(SWAP)
    return F.softmax(product(x, x)) @ x


def with_a_cache(t):
    q, k, v = (x.transpose(SWAP) for x in inputs(t))
    return (F.softmax(product(q, k)) @ v).transpose(SWAP) * k.sum() * v.mean()


def with_frozen_keys(t):
    q, k, v = (x.transpose(SWAP) for x in inputs(t))
    k.stop_gradient = True
    return F.softmax(product(q, k)) @ v


def repeated_in_turn(t):
    """Heads 0, 1, 0, 1, which are not groups."""
    return attention(t, repeat=lambda x: x.unsqueeze(1).tile([1, 2, 1, 1, 1]).flatten(1, 2))


def repeated_keys_only(t):
    q, k, v = t(2, 4, 5, 3), t(2, 2, 7, 3), t(2, 4, 7, 3)
    return F.softmax(product(q, k.repeat_interleave(2, 1))) @ v


def repeated_positions(t):
    q, k, v = t(2, 4, 5, 3), t(2, 4, 2, 3), t(2, 4, 2, 3)
    return F.softmax(product(q, k.repeat_interleave(2, 2))) @ v.repeat_interleave(2, 2)


def with_sizes_swapped(t):
    def repeat(x):
        batch, _, length, _ = paddle.shape(x)
        return x.unsqueeze(2).tile([1, 1, 2, 1, 1]).reshape([length, HEADS, batch, SIZE])

    q, k, v = (
        t(*shape, 3, declared=[-1, shape[1], -1, 3]) for shape in [(7, 4, 5), *[(2, 2, 7)] * 2]
    )
    return F.softmax(product(q, repeat(k))) @ repeat(v)


def measured(t):
    q, k, v = (x.transpose(SWAP) for x in inputs(t, is_open=True))
    scores = product(q, k)
    mask = paddle.triu(paddle.full(paddle.shape(scores)[2:], -1e4), 1)
    mixed = (weights := F.softmax(scores + mask)) @ v
    sizes = paddle.concat([paddle.shape(x) for x in (k, weights, mixed)]).astype("float32")
    return mixed.transpose(SWAP), sizes


@pytest.mark.parametrize(
    "build",
    [
        *(heads_first, packed, without_heads, with_itself, with_a_cache, with_frozen_keys),
        *(repeated_in_turn, repeated_keys_only, repeated_positions, with_sizes_swapped, measured),
    ],
)
def test_it_takes_in_only_as_much_as_it_can(build):
    found = fused(build)
    assert (len(found.report.fused), found.report.skipped) == (1, [])
    assert not {"softmax", "matmul", "bmm"} & set(found.kinds)


def test_half_inputs_are_read_as_they_are():
    def build(t):
        q, k, v = (x.transpose(SWAP).astype("float32") for x in inputs(t))
        return (F.softmax(product(q, k)) @ v).astype("bfloat16")

    found = fused(build, "bfloat16")
    assert len(found.report.fused) == 1


def returns_weights(t):
    kept = []
    return attention(t, weigh=lambda s: kept.append(F.softmax(s)) or kept[0]), kept[0].square()


def draws_meanwhile(t):
    noise = []

    def weigh(scores):
        weights = F.dropout(F.softmax(scores), 0.5)
        noise.append(F.dropout(t(3), 0.5))
        return weights

    return attention(t, weigh=weigh), noise


def changing(**parts):
    return lambda t: attention(t, **parts)


LOOK_ALIKES = [
    (returns_weights, "needed elsewhere"),
    (draws_meanwhile, "dropout draws numbers between"),
    (lambda t: attention(t, **masking(lambda s: s + t(QUERIES, KEYS))), "mask needs a gradient"),
    (changing(weigh=lambda s: F.softmax(s, 2)), "axis of softmax is -2"),
    (changing(weigh=lambda s: F.softmax(s.detach())), None),
    (changing(weigh=lambda s: F.softmax(s.astype("float16").astype("float32"))), "rounds to"),
    (changing(weigh=lambda s: F.softmax(s.tanh())), "the ops matmul, scale, tanh, softmax, matmul"),
    (changing(weigh=lambda s: F.softmax((s + fixed(ALLOWED, "f")) * 2)), "add, scale, softmax"),
    (changing(weigh=lambda s: F.softmax(s) * fixed(ALLOWED, "f")), "softmax, multiply, matmul"),
    (
        changing(
            weigh=lambda s: F.softmax(s + fixed(ALLOWED, "f") + fixed([1, 2, 3, 4, 5, 6, 7], "f"))
        ),
        "two masks",
    ),
    (changing(weigh=lambda s: F.softmax(s + paddle.triu(paddle.full_like(s, -9.0), 2))), ""),
    (changing(weigh=lambda s: F.dropout(F.softmax(s), 0.5, mode="downscale_in_infer")), "mode of"),
    (lambda t: F.softmax(product(t(2, 5, 3), t(1, 7, 3))) @ t(2, 7, 3), "broadcast shapes"),
    (
        lambda t: paddle.matmul(F.softmax(product(t(2, 5, 3), t(2, 5, 3))), t(2, 5, 3), True),
        "other axes",
    ),
    (
        lambda t: F.softmax(paddle.einsum("bid,bje->bij", t(2, 5, 3), t(2, 7, 3))) @ t(2, 7, 3),
        "other axes",
    ),
    (lambda t: F.softmax(product(t(256, 2, 3), t(256, 2, 3))) @ t(256, 2, 3), "slower"),
    (lambda t: F.softmax(product(x := t(2, 5, 3, declared=[-1, 5, 3]), x)) @ x, "slower"),
    (lambda t: F.softmax(product(t(2, 1, 3), t(2, 7, 3))) @ t(2, 7, 3), "few queries"),
    (lambda t: F.softmax(t(2, 5, 3) @ t(3, 7)) @ t(7, 3), "dimensions"),
    (
        lambda t: (
            F.softmax(product(t(1, 5, 3), t(1, 7, 3)) + fixed(np.eye(2, 7)[:, None], "f"))
            @ t(1, 7, 3)
        ),
        "may enlarge",
    ),
]


@pytest.mark.parametrize(("build", "reason"), LOOK_ALIKES)
def test_a_look_alike_is_left(build, reason):
    report = fused(build).report
    assert not report.fused
    reasons = [each.reason for each in report.skipped if each.kind == "attention"]
    assert reason is None or [reason in each for each in reasons] == [True]


def test_the_softmax_of_a_linear_layer_is_not_mentioned():
    report = fused(lambda t: F.softmax((t(2, 5, 3) @ t(3, 7)).tanh()) @ t(7, 3)).report
    assert [each.kind for each in report.skipped] == ["product"]


def test_float64_is_left():
    assert "float64" in fused(attention, "float64").report.skipped[0].reason


@pytest.mark.parametrize("keys", [7, 16])
@pytest.mark.parametrize("number", [-math.inf, -1e9, math.nan])
def test_a_masked_row_comes_out_as_before(number, keys):
    def build(t):
        mask = np.zeros((5, keys), "f")
        mask[1] = number
        return F.softmax(product(t(2, 5, 3), t(2, keys, 3)) + fixed(mask)) @ t(2, keys, 3)

    found, expected = (evaluate(build, fuse=on, run_pass=passes.fuse) for on in (True, False))
    assert len(found.report.fused) == 1
    for got, want in zip(found.arrays, expected.arrays, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)


class Branches(nn.Layer):
    """Draws that do not depend on each other, so that only their order tells them apart."""

    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 8, 0.3, normalize_before=True)
        self.encoder = nn.TransformerEncoder(layer, 2)

    def forward(self, x):
        early = self.encoder(x, paddle.tril(paddle.ones([x.shape[1]] * 2)).astype("bool"))
        heads = x.reshape([0, 0, 2, 4])
        return early, F.dropout(x, 0.5), paddle_ext.attention(heads, heads, heads, dropout_p=0.5)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_trace_draws_eager_modes_masks_at_any_length(recompute):
    pair = Twins(Branches, recompute=recompute)
    for length in (5, 9, 70):
        pair.step(tensor(2, length, 8))
    assert len(pair.reports) == 2
    for report in pair.reports:
        assert [each.kind for each in report.fuse.fused].count("attention") == 2
        assert not recompute or len(report.recompute.layers) == 2


def test_recompute_predicts_the_same_memory_with_open_sizes():
    shapes = {"tgt": [2, 9, 8], "memory": [2, 20, 8]}

    def peak(is_open):
        specs = [InputSpec([None, None, 8] if is_open else x, name=n) for n, x in shapes.items()]
        model = nn.TransformerDecoderLayer(8, 2, 8)
        paddle_ext.to_static(model, input_spec=specs, recompute={"feed_shapes": shapes})
        model(*(tensor(*shape) for shape in shapes.values())).sum().backward()
        return model.forward.reports[-1].recompute.peak_bytes

    assert peak(True) == pytest.approx(peak(False), rel=0.01)


class TwoLayers(nn.Layer):
    def __init__(self):
        super().__init__()
        self.keys = nn.LayerList(nn.Linear(3, 3) for _ in range(2))

    def forward(self, q, mask):
        x = q + 1
        for keys in self.keys:
            x = x + F.softmax(paddle.matmul(q * 2, keys(x), transpose_y=True) + mask) @ x
        return x


@pytest.mark.parametrize("recompute", [False, True])
def test_the_mask_and_scaled_queries_may_change_before_the_backward_pass(recompute):
    pair, given = Twins(TwoLayers, recompute=recompute), [tensor(2, 5, 3), tensor(5, 5)]
    results = pair.call(*given)
    for x in given:
        x.set_value(tensor(*x.shape, seed=1))
    pair.backward(results)
    assert [each.kind for each in pair.reports[0].fuse.fused].count("attention") == 2


def test_all_layers_share_one_copy_of_the_mask():
    with new_program() as program:
        TwoLayers()(paddle.ones([2, 5, 3]), paddle.static.data("mask", [5, 5]))
        assert len(passes.fuse(program).fused) == 2
    assert kinds(program).count("assign") == 1


def test_a_program_that_is_saved_for_inference_drops_nothing(tmp_path):
    path, ones = str(tmp_path / "model"), np.ones([2, 5, 3], "f")
    with new_program() as program:
        x, executor = paddle.static.data("x", ones.shape), paddle.static.Executor()
        out = F.dropout(F.softmax(product(x, x)), 0.5) @ x * 2
        assert passes.fuse(program).fused
        paddle.static.save_inference_model(path, [x], [out], executor, program=program)
        loaded, _, results = paddle.static.load_inference_model(path, executor)
        np.testing.assert_allclose(executor.run(loaded, {"x": ones}, results)[0], 2, 1e-6)


def test_the_examples_gpt2_is_fused_but_not_in_its_export(tmp_path):
    gpt2 = runpy.run_path(str(ROOT / "examples" / "gpt2.py"), run_name="support")
    pair = Twins(lambda: gpt2["GPT2"](gpt2["Config"](11, 8, 8, 2, 1)))
    tokens = paddle.arange(8).reshape([2, 4])
    pair.step(tokens, tokens + 1)
    assert "attention" in [each.kind for each in pair.reports[0].fuse.fused]
    paddle.jit.save(pair.converted, str(tmp_path / "model"), [tokens, tokens + 1])
    assert "ext_attention" not in (tmp_path / "model.json").read_text()
