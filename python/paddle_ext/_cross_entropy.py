"""A model's last linear layer and its loss, as one op."""

from __future__ import annotations

from typing import Literal

import paddle
from paddle.base.data_feeder import convert_dtype

from paddle_ext import _dispatch, _ext_ops, _paddle, _to_static


@_to_static.as_op
def linear_cross_entropy(
    x: paddle.Tensor,
    weight: paddle.Tensor,
    label: paddle.Tensor,
    bias: paddle.Tensor | None = None,
    transpose_weight: bool = False,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
    label_smoothing: float = 0.0,
) -> paddle.Tensor:
    """Computes the cross-entropy of `x @ weight + bias`, a chunk of the logits at a time.

    The result is float64 if `x` is, and otherwise float32. It has no second derivative.

    Args:
        x: Of shape [..., width].
        weight: Of shape [width, classes], or [classes, width] with `transpose_weight`.
        label: A class for each row of `x`, as int32 or int64. It may have a last axis of size 1.
        bias: Of shape [classes].
        transpose_weight: Set it for an embedding's weight.
        ignore_index: Rows with this label have a loss of 0, and take no time.
        reduction: "mean" divides by the labels that are not ignored, and is 0 if there are none.
            "none" gives a loss for each label.
        label_smoothing: The share of the target that is spread evenly over all classes.
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(
            f"linear_cross_entropy: reduction must be 'mean', 'sum' or 'none', got {reduction!r}"
        )
    trains_x, *others = (
        paddle.is_grad_enabled() and not getattr(each, "stop_gradient", True)
        for each in (x, weight, bias)
    )
    x, weight, label, bias = _dispatch.auto_cast("linear_cross_entropy", x, weight, label, bias)
    # A GPU rounds each product to its dtype. Before the loss's gradient scales it, a sum over the
    # rows could overflow float16, and then no smaller loss scale would help.
    may_overflow = isinstance(x, _paddle.TENSORS) and convert_dtype(x.dtype) == "float16"
    losses: paddle.Tensor = _ext_ops.linear_cross_entropy(
        *(x, weight, label, bias, transpose_weight, ignore_index, label_smoothing),
        prepare_x=trains_x,
        prepare_weight=any(others) and not may_overflow,
    )
    rows, given = list(x.shape)[:-1], list(label.shape)
    if not (_may_equal(given, rows) or _may_equal(given, [*rows, 1])):
        raise ValueError(f"linear_cross_entropy: label has shape {given}, but x has rows {rows}")
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    count = (label != ignore_index).astype(losses.dtype).sum()
    return losses.sum() / count.clip(min=1)


def _may_equal(first: list[int], second: list[int]) -> bool:
    return len(first) == len(second) and all(
        a == b or -1 in (a, b) for a, b in zip(first, second, strict=True)
    )
