"""`paddle_ext.attention`, against NumPy and against Paddle's own attention."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from support import reference
from support.modes import cpu_only, needs_paddle3

import paddle_ext
from paddle_ext import _attention, _ext_ops
from paddle_ext.testing import check_op

pytestmark = cpu_only("the op has no GPU kernel")


def arrays(queries=150, keys=150, heads=4, shared=4, size=8, value_size=8, batch=2):
    """q, k, v and the result's gradient."""
    shapes = [(queries, heads, size), (keys, shared, size), (keys, shared, value_size)]
    shapes.append((queries, heads, value_size))
    random = np.random.default_rng(0)
    return [random.standard_normal((batch, *shape), np.float32) for shape in shapes]


def in_numpy(q, k, v, mask=None, dropout_p=0.0, is_causal=False, scale=None):
    k, v = (np.repeat(x, q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = np.einsum("bihd,bjhd->bhij", q, k) * (scale or q.shape[3] ** -0.5)
    if mask is not None:
        scores = scores + (np.where(mask, 0, -np.inf) if mask.dtype == bool else mask)
    if is_causal:
        scores = scores + np.triu(np.full(scores.shape[2:], -np.inf), 1)
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("bhij,bjhd->bihd", powers / powers.sum(-1, keepdims=True), v)


def in_paddle(q, k, v, mask=None, dropout_p=0.0, is_causal=False, scale=None):
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    q, k, v = (x.transpose([0, 2, 1, 3]) for x in (q, k, v))
    scores = q @ k.transpose([0, 1, 3, 2]) * (q.shape[3] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores += mask.astype(q.dtype).log() if mask.dtype == paddle.bool else mask.astype(q.dtype)
    if is_causal:
        scores += paddle.triu(paddle.full_like(scores, -np.inf), 1).detach()
    return (F.dropout(F.softmax(scores), dropout_p) @ v).transpose([0, 2, 1, 3])


def step(function, given, dtype="float32", mask=None, frozen="", **options):
    """The result, the gradients, and what the generator draws next."""
    *inputs, out_grad = (paddle.to_tensor(a).astype(dtype) for a in given)
    for name, x in zip("qkv", inputs, strict=True):
        x.stop_gradient = name in frozen
    paddle.seed(5)
    out = function(*inputs, None if mask is None else paddle.to_tensor(mask), **options)
    gradients = paddle.grad(out, [x for x in inputs if not x.stop_gradient], out_grad)
    return [x.astype("float64").numpy() for x in (out, *gradients, paddle.rand([2]))]


def assert_as_in_paddle(given, tolerance=2e-5, **options):
    found, expected = (step(f, given, **options) for f in (paddle_ext.attention, in_paddle))
    for got, want in zip(found, expected, strict=True):
        largest = np.abs(want).max(initial=1, where=np.isfinite(want))
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * largest)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float16", marks=pytest.mark.slow)])
def test_in_every_mode(dtype):
    q, k, v, _ = (a.astype(dtype) for a in arrays(3, 5, 2, 1, 4, 3))
    mask = np.array([True, False, True, True, True])
    options = {"is_causal": True, "scale": 0.7}
    assert "gradients" in check_op(paddle_ext.attention, in_numpy, q, k, v, mask, kwargs=options)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    "sizes",
    [
        (150, 150),
        (1, 77, 6, 2),
        (131, 17, 3, 1, 5, 19),
        (64, 200, 1, 1, 33, 1, 1),
        (7, 1),
        (520, 90, 2, 1),
    ],
)
def test_any_lengths_heads_and_sizes(sizes, is_causal):
    assert_as_in_paddle(arrays(*sizes), is_causal=is_causal)


QUERY, KEY = np.arange(200)[:, None], np.arange(260)
MASKS = {
    "padding": np.array([260, 70])[:, None, None, None] > KEY,
    "left padding": np.array([0, 131])[:, None, None, None] <= KEY,
    "window": abs(QUERY - KEY) < 20,
    "window and prefix": (abs(QUERY - KEY) < 9) | (KEY < 3),
    "a window for each head": abs(QUERY - KEY) < np.array([1, 9, 40, 300])[:, None, None],
    "a flag for each query": QUERY >= 0,
}


@pytest.mark.parametrize("hidden", [None, -1e4, -30.0])
@pytest.mark.parametrize("name", MASKS)
def test_masks(name, hidden):
    mask = MASKS[name] if hidden is None else np.where(MASKS[name], np.sin(KEY), hidden).astype("f")
    assert_as_in_paddle(arrays(200, 260, 4, 2), mask=mask, dropout_p=0.2)


def test_a_mask_and_causality_both_apply():
    assert_as_in_paddle(arrays(200, 260), mask=MASKS["window and prefix"], is_causal=True)


def test_scores_may_outweigh_a_finite_mask():
    q, k, v, out_grad = arrays()
    q[:, 3], k[:, 140] = 1, 1e4
    assert_as_in_paddle([q, k, v, out_grad], 1e-3, mask=np.triu(np.full((150, 150), -1e4, "f"), 1))


@pytest.mark.parametrize("keys", [4, 144, 147])
@pytest.mark.parametrize("hidden", [-np.inf, np.finfo("f").min, -1e9, np.inf, np.nan])
def test_a_wholly_masked_row_is_as_in_paddle(hidden, keys):
    mask = np.triu(np.full((70, keys), -np.inf, "f"), 1)
    mask[2] = hidden
    assert_as_in_paddle(arrays(70, keys), mask=mask)


@pytest.mark.parametrize("keys", [144, 147])
@pytest.mark.parametrize("number", [np.inf, np.nan])
@pytest.mark.parametrize("which", range(4))
def test_a_number_that_is_not_finite_spreads_as_in_paddle(which, number, keys):
    given = arrays(keys, keys)
    given[which][0, -1, 1, 2] = number
    assert_as_in_paddle(given, is_causal=True)


@pytest.mark.parametrize("scale", [1.0, 0.0, -0.3])
def test_any_scale(scale):
    assert_as_in_paddle(arrays(), scale=scale, is_causal=True)


@pytest.mark.parametrize("frozen", ["q", "k", "v", "qk", "kv"])
def test_only_some_gradients(frozen):
    assert_as_in_paddle(arrays(shared=2), frozen=frozen, dropout_p=0.5)


@pytest.mark.parametrize("rate", [1e-3, 0.1, 0.9, 1.0])
def test_dropout_draws_paddles_mask(rate):
    assert_as_in_paddle(arrays(70, 147), dropout_p=rate, is_causal=True)


def test_no_dropout_outside_training():
    idle = step(paddle_ext.attention, arrays(), dropout_p=0.5, training=False)
    np.testing.assert_equal(idle, step(paddle_ext.attention, arrays()))


@pytest.mark.parametrize("sizes", [(150, 150, 6, 2), (530, 150, 1, 1, 8, 8, 1)])
def test_threads_change_no_bit(sizes, monkeypatch):
    results = []
    for threads in "13":
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        results.append(step(paddle_ext.attention, arrays(*sizes), dropout_p=0.3, is_causal=True))
    np.testing.assert_equal(*results)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_types_round_once(dtype):
    given = [np.round(a * 8) / 8 for a in arrays(shared=2)]  # which both types hold
    found = step(paddle_ext.attention, given, dtype, is_causal=True)
    wide = step(paddle_ext.attention, given, is_causal=True)
    np.testing.assert_equal(found[:4], [reference.rounded(a, dtype) for a in wide[:4]])


def test_float64_keeps_its_precision():
    options = {"mask": MASKS["window"][:30, :40], "is_causal": True, "dropout_p": 0.1}
    assert_as_in_paddle(arrays(30, 40, 4, 2), 1e-12, dtype="float64", scale=0.25, **options)


def test_a_mask_gets_its_gradient():
    q, k, v, out_grad = map(paddle.to_tensor, arrays(5, 6))
    mask = paddle.to_tensor(np.sin(np.arange(24, dtype="f")).reshape(4, 1, 6), stop_gradient=False)
    found, expected = (
        paddle.grad(function(q, k, v, mask), mask, out_grad)[0]
        for function in (paddle_ext.attention, in_paddle)
    )
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("empty", ["queries", "keys", "batch", "value_size"])
def test_an_empty_tensor_gives_zeros(empty):
    given = arrays(**{empty: 0})
    q, k, v = (paddle.to_tensor(a, stop_gradient=False) for a in given[:3])
    out = paddle_ext.attention(q, k, v, dropout_p=0.1, is_causal=True)
    out.backward()
    np.testing.assert_array_equal(out.numpy(), np.zeros_like(given[3]), strict=True)
    assert not any(x.grad.numpy().any() for x in (q, k, v) if x.size)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": (5, 4, 8)}, ValueError, "q must have 4 dimensions"),
        ({"k": (2, 6, 3, 8)}, ValueError, "4 heads of q are not a multiple of the 3"),
        ({"k": (1, 6, 4, 8)}, ValueError, "q and k must agree"),
        ({"v": (2, 7, 4, 8)}, ValueError, "k and v may differ only in their last size"),
        ({"mask": (6, 5)}, ValueError, "does not broadcast"),
        ({"mask": paddle.ones([5, 6], "int64")}, TypeError, "boolean or hold floats"),
        ({"mask": 1.0}, TypeError, "mask must be a tensor"),
        ({"dropout_p": 1.5}, ValueError, "from 0 to 1"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    given = {"q": (2, 5, 4, 8), "k": (2, 6, 4, 8), "v": (2, 6, 4, 8), **changes}
    with pytest.raises(error, match=message):
        paddle_ext.attention(
            **{name: paddle.ones(x) if isinstance(x, tuple) else x for name, x in given.items()}
        )


def test_a_seed_tensor_gives_the_mask_of_paddles_dropout():
    q, seed = paddle.ones([2, 11, 3, 4]), paddle.to_tensor([7], "int32")
    bits = np.unpackbits(_ext_ops.attention_dropout(q, q, seed, 0.4).numpy(), -1, 11, "little")
    weights = paddle.ones([2, 3, 11, 11])
    dropped = paddle._C_ops.dropout(weights, seed, 0.4, False, "upscale_in_train", 0, False)
    np.testing.assert_array_equal(bits, np.asarray(paddle.utils.flatten(dropped)[0]) != 0)


@needs_paddle3("Paddle 2 has scaled_dot_product_attention only on a GPU")
@pytest.mark.parametrize(
    ("sizes", "options", "is_flash"),
    [
        ((9, 9), {"is_causal": True, "scale": 0.2}, True),
        ((9, 12), {"dropout_p": 0.5}, True),
        ((9, 12), {"is_causal": True}, False),
        ((9, 9, 4, 2, 12, 12), {}, False),
        ((9, 9), {"mask": MASKS["window"][:9, :9]}, False),
    ],
)
def test_a_gpu_takes_flash_attention_or_plain_ops(sizes, options, is_flash, monkeypatch):
    """The CPU plays the GPU, and float32 a half type."""
    calls, stock = [], F.scaled_dot_product_attention
    monkeypatch.setattr(_attention, "_device", lambda _: "gpu")
    monkeypatch.setattr(_attention, "_HALVES", ("float32",))
    monkeypatch.setattr(_attention, "tiled", None)
    monkeypatch.setattr(paddle.device.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *a: calls.append(a) or stock(*a))
    assert_as_in_paddle(arrays(*sizes), **options)
    assert len(calls) == is_flash
