"""Hands a trace's matrix products, each with its bias, to our `product` op.

Paddle's own run at a third of the speed on an AMD processor, and it is slow to sum a bias's
gradient on any.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import paddle

from paddle_ext import _ext_ops, _pir

from ._tiny_products import are_many_and_tiny
from .recompute.boundaries import inherit_mark

_KINDS = ("matmul", "bmm", "linear_v2")


class Outcome(NamedTuple):
    where: str
    shape: tuple[int, ...] = ()  # of its first operand
    has_bias: bool = False
    reason: str | None = None  # why it stays with Paddle


def replace_products(program: _pir.Program, keep: Sequence[_pir.Value]) -> list[Outcome]:
    if paddle.get_device() != "cpu":
        return leave_all(program, "Paddle's own are as fast on this device")
    if _uses_onednn():
        return leave_all(program, "Paddle uses oneDNN itself")
    kept, outcomes = set(map(_pir.key, keep)), []
    for op, following in itertools.pairwise([*_pir.walk(program.global_block()), None]):
        if op is None or _pir.kind(op) not in _KINDS:
            continue
        if reason := _why_not(op):
            outcomes.append(Outcome(_pir.where(op), reason=reason))
            continue
        (x, y, *own), attributes, last = op.operands_source(), op.attrs(), op
        bias = own[0] if own else None
        if not own and _pir.key(op.result(0)) not in kept:
            bias = _bias_added(op, following)
            last = op if bias is None else following
        outcomes.append(Outcome(_pir.where(op), tuple(x.shape), bias is not None))
        transpose_y = attributes.get("transpose_y") or attributes.get("transpose_weight", False)
        with _pir.inserting_before(last):
            new = _ext_ops.product(x, y, bias, attributes.get("transpose_x", False), transpose_y)
        new.get_defining_op().callstack = op.callstack
        inherit_mark(new.get_defining_op(), last)
        old, ids = last.result(0), (op.id(), last.id())
        new.stop_gradient = old.stop_gradient
        _pir.replace(old, new)
        _pir.erase_unused([old], lambda each: each.id() in ids)  # noqa: B023
    return outcomes


def leave_all(program: _pir.Program, reason: str) -> list[Outcome]:
    """The first product speaks for all."""
    ops = (op for op in _pir.walk(program.global_block()) if _pir.kind(op) in _KINDS)
    reason = f"all products stay with Paddle, because {reason}"
    return [Outcome(_pir.where(op), reason=reason) for op in itertools.islice(ops, 1)]


def _uses_onednn() -> bool:
    """Then Paddle's products are fast already, and its tensors have layouts of their own."""
    flags = paddle.base.core.globals()
    return any(name in flags and flags[name] for name in ("FLAGS_use_mkldnn", "FLAGS_use_onednn"))


def _why_not(op: _pir.Operation) -> str | None:
    x, y, *bias = op.operands_source()
    out = op.result(0)
    is_alike = all(_is_like(each, out) for each in (x, y, *bias, out))
    if not is_alike or out.dtype not in (paddle.float32, paddle.float64):
        return "its tensors are not all plain float32, or all plain float64"
    if min(x.ndim, y.ndim) < 2:
        return "one of its operands is a vector"
    if not all(_is_row_of(each, out) for each in bias):
        return "its bias may broadcast"
    if out.persistable:
        return "its result is persistable"
    if _is_faster_in_paddle(op):
        return "it would be slower: it may have many matrices, each with little to compute"
    return None


def _is_faster_in_paddle(op: _pir.Operation) -> bool:
    """A stack times one matrix is one large product."""
    x, y, *_ = op.operands_source()
    depth = x.shape[-2 if op.attrs().get("transpose_x") else -1]
    return y.ndim > 2 and are_many_and_tiny(op.result(0).shape, depth)


def _bias_added(product: _pir.Operation, following: _pir.Operation | None) -> _pir.Value | None:
    """Only by the very next op, so that nothing can write to the operands in between."""
    if following is None or _pir.kind(following) != "add":
        return None
    out, (first, second) = product.result(0), following.operands_source()
    if not (out.has_one_use() and (out.is_same(first) or out.is_same(second))):
        return None
    bias = second if out.is_same(first) else first
    total, is_trained = following.result(0), not all(x.stop_gradient for x in _pir.inputs(product))
    stops_gradient = is_trained and out.stop_gradient and not total.stop_gradient
    fits = _is_like(bias, out) and _is_row_of(bias, out)
    return bias if fits and not stops_gradient and not total.persistable else None


def _is_like(value: _pir.Value, out: _pir.Value) -> bool:
    return bool(value.is_dense_tensor_type() and not value.is_dist() and value.dtype == out.dtype)


def _is_row_of(bias: _pir.Value, out: _pir.Value) -> bool:
    """An unknown size may turn out to be 1, and broadcast."""
    return bool(bias.shape == out.shape[-1:] != [-1])
