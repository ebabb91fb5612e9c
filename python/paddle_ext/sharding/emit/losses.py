"""Rewrites softmaxes and losses for a rank that has only some of the classes.

A rank sums up each of its rows in a few numbers, and those of all ranks give the denominator of the
softmax. So an op is built in two steps, a `Summarize` and then the rest, with a gather in between.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import paddle

from paddle_ext import _ext_ops, _pir
from paddle_ext._pir import Value

from ..steps import Compute, Summarize
from .classes import Ids
from .rank import Rank, cast, masked, part, rewrite_of, scaled, stopped, wide

_CPU_FLOOR = -64.0  # Paddle's CPU kernels count no logit as further than this below the largest
_LOWEST = float(np.finfo("float32").min)


class _Denominator(NamedTuple):
    top: Value  # the largest logit of each row. Any constant would do, so it has no gradient
    log_total: Value  # of the logits after that is subtracted

    @classmethod
    def of(cls, summaries: Value, axis: int) -> _Denominator:
        tops, totals = stopped(part(summaries, axis + 1, 0)), part(summaries, axis + 1, 1)
        top = tops.max(0)
        return cls(top, (totals * (tops - top).exp()).sum(0).log())

    def shifted(self, logits: Value) -> Value:
        floor = _CPU_FLOOR if paddle.get_device() == "cpu" else -np.inf
        return _at_least(wide(logits) - self.top, floor)

    def log_softmax(self, logits: Value) -> Value:
        return self.shifted(logits) - self.log_total


def _summary(logits: Value, axis: int, *others: Value) -> list[Value]:
    logits = wide(logits)
    top = stopped(logits.max(axis, keepdim=True))
    total = (logits - top.clip(min=_LOWEST)).exp().sum(axis, keepdim=True)  # all may be -inf
    return [paddle.concat([top, total, *others], axis).unsqueeze(0)]


def _with_gradient_of(source: Value, value: Value) -> Value:
    return value if source.stop_gradient else _ext_ops.updated(source, stopped(value))


def _at_least(value: Value, floor: float) -> Value:
    """As in the kernels, the gradient takes no notice of the floor."""
    return value if floor == -np.inf else _with_gradient_of(value, value.clip(min=floor))


def _axis(step: Compute) -> int:
    return next(dims for dims in step.rule.operands[::-1] if "v" in dims).index("v")


@rewrite_of("softmax log_softmax logsumexp", "v")
def _softmax(_: Rank, step: Compute, operands: list[Value]) -> list[Value]:
    x, axis = operands[0], _axis(step)
    if isinstance(step, Summarize):
        return _summary(x, axis)
    denominator = _Denominator.of(operands[-1], axis)
    if step.node.kind == "logsumexp":
        out = denominator.top + denominator.log_total
        out = out if len(step.results[0].sharding) == x.ndim else out.squeeze(axis)
    else:
        out = denominator.log_softmax(x)
        out = out if step.node.kind == "log_softmax" else out.exp()
    return [cast(out, x.dtype)]


@rewrite_of("softmax_grad log_softmax_grad", "v")
def _softmax_grad(_: Rank, step: Compute, operands: list[Value]) -> list[Value]:
    (out, out_grad), is_log = map(wide, operands[:2]), step.node.kind == "log_softmax_grad"
    if isinstance(step, Summarize):
        terms = out_grad if is_log else out_grad * out
        return [terms.sum(_axis(step), keepdim=True).unsqueeze(0)]
    total = operands[-1].sum(0)
    x_grad = out_grad - out.exp() * total if is_log else (out_grad - total) * out
    return [cast(x_grad, operands[0].dtype)]


@rewrite_of("cross_entropy_with_softmax", "v")
def _cross_entropy(rank: Rank, step: Compute, operands: list[Value]) -> list[Value]:
    (logits, label), axis, attrs = operands[:2], _axis(step), step.node.attrs
    if isinstance(step, Summarize):
        if attrs["soft_label"]:
            return _summary(logits, axis)
        ids = Ids(rank, label, step.operands[0], axis, attrs["ignore_index"])
        return _summary(logits, axis, ids.pick(logits, step))

    if attrs["soft_label"]:
        denominator = _Denominator.of(operands[-1], axis)
        target = stopped(paddle.cast(label, denominator.top.dtype))
        # Paddle's gradient is that for labels that add up to 1, whether they do or not.
        share = scaled(denominator.log_total, 1 / rank.mesh.count(step.axes["v"]))
        loss = _with_gradient_of(share, denominator.log_total * target.sum(axis, keepdim=True))
        loss -= (target * denominator.shifted(logits)).sum(axis, keepdim=True)
    else:
        counted = cast(label, "int64") != attrs["ignore_index"]
        # An ignored row may have all classes ruled out, and still has a gradient of 0.
        is_kept = counted | (stopped(part(operands[-1], axis + 1, 0)).max(0) != -np.inf)
        summaries = masked(operands[-1], is_kept) + cast(~is_kept, operands[-1].dtype)
        denominator = _Denominator.of(summaries, axis)
        at_label = part(summaries, axis + 1, 2).sum(0)
        loss = masked(-denominator.log_softmax(at_label), counted)
    softmax = logits
    if rank.uses[step.results[0]]:
        softmax = cast(stopped(denominator.log_softmax(logits)).exp(), logits.dtype)
    return [softmax, cast(loss, step.results[1].tensor.dtype)]


@rewrite_of("cross_entropy_with_softmax_grad", "v")
def _cross_entropy_grad(rank: Rank, step: Compute, operands: list[Value]) -> list[Value]:
    if step.node.attrs["soft_label"]:
        return rank.clone(step, operands)
    (label, softmax, loss_grad), ignored = operands, step.node.attrs["ignore_index"]
    ids = Ids(rank, label, step.operands[1], _axis(step), ignored)
    scale = masked(wide(loss_grad), cast(label, "int64") != ignored)
    return [cast(wide(softmax) * scale - ids.spread(scale), softmax.dtype)]


@rewrite_of("nll_loss nll_loss_grad")
def _negative_log_likelihood(rank: Rank, step: Compute, operands: list[Value]) -> list[Value]:
    """A mean divides by the weights of all ranks' labels, so this also serves for cut rows.

    Paddle's own op is avoided: on the CPU, it has corrupted the heap when labels were ignored.
    """
    node, (x, label), reduction = step.node, operands[:2], step.node.attrs["reduction"]
    ids = Ids(rank, label.unsqueeze(1), step.operands[0], 1, node.attrs["ignore_index"])
    weights = ids.own.astype(x.dtype)
    if node.slots["weight"].tensors:
        table = operands[2].unsqueeze(1)
        weights *= stopped(paddle._C_ops.embedding(ids.local, table, -1, False).squeeze(-1))
    if node.is_gradient:
        total, scale = operands[-2:]
        if reduction == "mean":
            scale = scale / _unless_zero(total)
        return [ids.spread(-weights * (scale.unsqueeze(1) if reduction == "none" else scale))]
    if isinstance(step, Summarize):
        return [weights.sum().unsqueeze(0)]
    losses = -ids.pick(x, step) * weights
    if reduction == "mean":
        total = operands[-1].sum()
        return [losses.sum() / _unless_zero(total), total]
    return [losses.squeeze(1) if reduction == "none" else losses.sum(), weights.sum()]


def _unless_zero(total: Value) -> Value:
    return total + (total == 0).astype(total.dtype)


@rewrite_of("ext_linear_cross_entropy")
def _linear_cross_entropy(rank: Rank, step: Compute, operands: list[Value]) -> list[Value]:
    node, attrs = step.node, step.node.attrs
    inputs = (
        operands[0],
        operands[1],
        operands[2],
        operands[3] if node.slots["bias"].tensors else None,
    )
    options = {name: attrs[name] for name in ("transpose_weight", "ignore_index")}
    if "v" not in step.axes:  # built anew, so that what it prepares has the shapes of the pieces
        options |= {
            n: attrs[n] for n in ("label_smoothing", "floor", "prepare_x", "prepare_weight")
        }
        return _pir.outputs(_ext_ops.linear_cross_entropy(*inputs, **options).get_defining_op())
    if isinstance(step, Summarize):
        span = rank.span(step.operands[1], step.rule.operands[1].index("v"))
        options |= {"classes_before": span.start, "classes_after": _count(step) - span.stop}
        x, weight, label, bias = inputs
        if attrs["floor"] > -np.inf:  # then, as on one device, it must act as Paddle's products do
            label = _counting_overflows(step, x, weight, label)
        rank.kept[node] = [own := _ext_ops.logits_summary(x, weight, label, bias, **options)]
        return [own.unsqueeze(0)]

    levels, at_label, sums, tops = paddle.unstack(operands[-1], -1)
    top, smoothing = stopped(tops.max(0)), attrs["label_smoothing"]
    # Where all logits are -inf, the kernel gives the lowest number as the largest. That is a NaN.
    top = top + masked(stopped(at_label.sum(0)) * 0, top <= _LOWEST)
    loss = (levels - top).exp().sum(0).log()
    rank.kept[node] = [*rank.kept[node], top, loss]
    # A class that a bias of -inf rules out must not count where its share is 0.
    if smoothing < 1:
        loss -= scaled(_at_least(at_label.sum(0) - top, attrs["floor"]), 1 - smoothing)
    if smoothing > 0:
        loss -= scaled(scaled(sums.sum(0), 1 / _count(step)) - top, smoothing)
    unprepared = [paddle.zeros([1], piece.tensor.dtype) for piece in step.results[1:]]
    return [masked(loss, inputs[2] != attrs["ignore_index"]), *unprepared]


def _counting_overflows(step: Compute, x: Value, weight: Value, label: Value) -> Value:
    """The kernel skips an ignored row, but its zeros times an infinity are NaN in a gradient.

    So such a row gets a class here. Its loss is masked all the same.
    """
    ignored, whole = step.node.attrs["ignore_index"], step.operands[1].tensor.value
    probe = stopped(wide(weight).sum())
    if whole is None or not whole.stop_gradient:
        probe = probe + stopped(wide(x).sum(-1)).reshape(paddle.shape(label))
    is_counted = (label == ignored) & ~probe.isfinite()
    return paddle._C_ops.where(is_counted, paddle.full_like(label, int(ignored == 0)), label)


@rewrite_of("ext_linear_cross_entropy_grad", "v")
def _linear_cross_entropy_grad(rank: Rank, step: Compute, operands: list[Value]) -> list[Value]:
    assert step.rule.cut_like
    (own, top, log_total), loss_grad = rank.kept[step.rule.cut_like], operands[-1]
    smoothing = step.node.attrs["label_smoothing"]
    share = (own[..., 0] - top - log_total).exp()
    columns = [
        scaled(loss_grad, factor) for factor in (smoothing - 1, -smoothing / _count(step), 0)
    ]
    own_grad = paddle.stack([loss_grad * share, *columns], -1)
    op = own.get_defining_op()
    unwanted = [[not slot.tensors] for slot in step.node.outputs]
    inputs = [[value] for value in op.operands_source()]
    found = paddle.base.core.call_vjp(op, inputs, [[own]], [[own_grad]], unwanted)
    return [each[0] for each, (skipped,) in zip(found, unwanted, strict=True) if not skipped]


def _count(step: Compute) -> int:
    """Of a linear layer's classes."""
    return step.operands[1].tensor.shape[step.rule.operands[1].index("v")]
