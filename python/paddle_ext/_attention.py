"""`paddle_ext.attention`, which chooses between our op, Paddle's flash attention and plain ops."""

from __future__ import annotations

import math
from collections.abc import Sequence, Set
from typing import Any

import paddle
from paddle import Tensor
from paddle.base.data_feeder import convert_dtype
from paddle.nn import functional

from paddle_ext import _dispatch, _ext_ops, _native, _paddle
from paddle_ext._to_static import as_op

_HALVES = ("float16", "bfloat16")


@as_op
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    training: bool = True,
) -> Tensor:
    """Compute `dropout(softmax(scale * q @ k.T + mask)) @ v` for each head.

    On the CPU it works in tiles, never holds all the scores, and skips what the masks hide.

    Args:
        q: The queries, as [batch, length, heads, size]. The result has the same layout.
        k: The keys. They may have another length, and fewer heads. Consecutive heads of `q` then
            share one.
        v: The values, shaped like `k` except for their last size.
        mask: It broadcasts to [batch, heads, queries, keys]. A mask of floats is added to the
            scores. A boolean mask is true where a query may see a key.
        dropout_p: The share of the weights that is dropped.
        is_causal: Whether query `i` sees only the keys up to `i`. A mask applies as well.
        scale: The factor of the scores, by default `size ** -0.5`.
        training: Whether the dropout applies.
    """
    _check(q, k, v, mask, dropout_p)
    rate = dropout_p if training else 0.0
    if scale is None and q.shape[3] < 0:
        q, scale = q * paddle.shape(q)[3].astype(q.dtype).rsqrt(), 1.0
    scale = max(q.shape[3], 1) ** -0.5 if scale is None else scale
    if mask is not None:
        mask = _additive(mask, "float64" if _dtype(q) == "float64" else "float32")
    device = _device(q)
    if device == "gpu" and mask is None and rate < 1:
        q, k, v = _dispatch.auto_cast("attention", q, k, v)
        dtypes = {_dtype(x) for x in (q, k, v)}
        # With unequal lengths, its causal mask would end at the last key, where ours starts at 0.
        is_aligned = not is_causal or q.shape[1] == k.shape[1] > 0
        if is_aligned and not why_not_flash(dtypes, q.shape[3], v.shape[3]):
            return flash(q, k, v, rate, is_causal, scale)
    trains_mask = mask is not None and not mask.stop_gradient and paddle.is_grad_enabled()
    if device != "cpu" or _dtype(q) == "float64" or trains_mask:
        wide = device == "cpu" and _dtype(q) in _HALVES
        inputs = [x.astype("float32") if wide else x for x in (q, k, v)]
        out = _spelled_out(inputs, mask, rate, is_causal, scale)
        return out.astype(q.dtype) if wide else out
    return tiled((q, k, v), mask, rate, scale=scale, causal=is_causal)


def tiled(
    inputs: Sequence[Tensor],
    mask: Tensor | None,
    rate: float,
    head_axes: Sequence[int] = (2, 2, 2, 2),
    **settings: Any,
) -> Tensor:
    """Our op, after the one that draws its dropout."""
    q, k, v = inputs
    kept = _ext_ops.attention_dropout(q, k, None, rate, head_axes) if rate else None
    if isinstance(kept, paddle.pir.Value):
        kept.stop_gradient = True
        # The executor would order Paddle's draws only with each other, and not with ours.
        _native.honour_in_order_marks()
        kept.get_defining_op().set_bool_attr(_native.IN_ORDER, True)
    return _ext_ops.attention(q, k, v, mask, kept, keep=1 - rate, head_axes=head_axes, **settings)


def why_not_flash(dtypes: Set[str], size: int, value_size: int) -> str | None:
    if len(dtypes) > 1 or not dtypes <= set(_HALVES):
        return "flash attention needs float16 or bfloat16 throughout"
    if size not in range(8, 129, 8) or size != value_size:
        return "flash attention needs heads of one size, a multiple of 8 up to 128"
    if paddle.device.cuda.get_device_capability()[0] < 8:
        return "flash attention needs a GPU from Ampere on"
    return None


def flash(q: Tensor, k: Tensor, v: Tensor, rate: float, is_causal: bool, scale: float) -> Tensor:
    """Paddle chooses its flash attention only for the default scale."""
    if not math.isclose(rest := scale * math.sqrt(q.shape[3]), 1, rel_tol=1e-6):
        q = q * rest
    return functional.scaled_dot_product_attention(q, k, v, None, rate, is_causal)


def _check(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float) -> None:
    for name, x in {"q": q, "k": k, "v": v, "mask": q if mask is None else mask}.items():
        if not isinstance(x, _paddle.TENSORS):
            raise TypeError(f"attention: {name} must be a tensor, got a {type(x).__name__}")
        if len(x.shape) > 4 or (name != "mask" and len(x.shape) < 4):
            raise ValueError(f"attention: {name} must have 4 dimensions, got {list(x.shape)}")
    if q.shape[2] > 0 and k.shape[2] > 0 and q.shape[2] % k.shape[2]:
        raise ValueError(
            f"attention: the {q.shape[2]} heads of q are not a multiple of the {k.shape[2]} of k"
        )
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"attention: dropout_p must be from 0 to 1, got {dropout_p}")


def _dtype(x: Tensor) -> str:
    name = str(convert_dtype(x.dtype))
    return "bfloat16" if name == "uint16" else name  # Paddle's name for it in places


def _device(x: Tensor) -> str:
    if not paddle.in_dynamic_mode():
        return str(paddle.get_device()).partition(":")[0]
    return "cpu" if x.place.is_cpu_place() else "gpu" if x.place.is_gpu_place() else "other"


def _additive(mask: Tensor, dtype: str) -> Tensor:
    if (given := _dtype(mask)) == "bool":
        zeros = paddle.zeros_like(mask, dtype)
        added = paddle.where(mask, zeros, paddle.full_like(zeros, -math.inf))
        added.stop_gradient = True
        return added
    if given not in (*_HALVES, "float32", "float64"):
        raise TypeError(f"attention: mask must be boolean or hold floats, but is {given}")
    return mask if given == dtype else mask.astype(dtype)


def _spelled_out(
    inputs: list[Tensor], mask: Tensor | None, rate: float, is_causal: bool, scale: float
) -> Tensor:
    q, k, v = (x.transpose([0, 2, 1, 3]) for x in inputs)
    if min(q.shape[1], k.shape[1]) < 0:
        group = paddle.shape(q)[1] // paddle.shape(k)[1]
        heads = paddle.arange(paddle.shape(q)[1]) // group
        k, v = (x.index_select(heads, 1) for x in (k, v))
    elif q.shape[1] != k.shape[1]:
        group = q.shape[1] // k.shape[1]
        k, v = (x.unsqueeze(2).tile([1, 1, group, 1, 1]).flatten(1, 2) for x in (k, v))
    scores = paddle.matmul(q * scale, k, transpose_y=True)
    if _dtype(scores) in _HALVES:
        scores = scores.astype("float32")
    if mask is not None:
        scores = scores + mask
    if is_causal:
        hidden = paddle.triu(paddle.full(paddle.shape(scores)[2:], -math.inf, scores.dtype), 1)
        scores = scores + hidden
    weights = functional.dropout(functional.softmax(scores).astype(v.dtype), rate)
    return paddle.matmul(weights, v).transpose([0, 2, 1, 3])
