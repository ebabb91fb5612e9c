"""Rewrites the ops that look classes up, for a rank that has only some of them."""

from __future__ import annotations

import paddle

from paddle_ext import _pir
from paddle_ext._pir import Value

from ..steps import Compute, Piece
from .rank import Rank, cast, masked, rewrite_of, scaled, wide


class Ids:
    """Ids of the classes along a dimension of a piece, as its rank sees them.

    Attributes:
        own: Whether the rank has that class, and the id is not `ignored`.
        local: Its place in the piece, or else 0. An id that no rank has stays out of range, so that
            all of them raise.
    """

    def __init__(
        self, rank: Rank, ids: Value, piece: Piece, dim: int, ignored: int | None = None
    ) -> None:
        self._rank, self._dim = rank, dim % len(piece.sharding)
        self._span, self._count = rank.span(piece, dim), piece.tensor.shape[dim]
        ids = cast(ids, "int64")
        self.own = (ids >= self._span.start) & (ids < self._span.stop)
        invalid = (ids < 0) | (ids >= self._count)
        if ignored is not None:
            self.own, invalid = self.own & (ids != ignored), invalid & (ids != ignored)
        kept = paddle.maximum(ids, paddle.full([], self._count, "int64")) * invalid.astype("int64")
        self.local = (ids - self._span.start) * self.own.astype("int64") + kept

    def pick(self, x: Value, step: Compute) -> Value:
        """The elements of `x` that they name, and zeros for those of other ranks."""
        picked = paddle._C_ops.take_along_axis(wide(x), self.local, self._dim)
        return masked(self.explained(picked, step), self.own)

    def explained(self, value: Value, step: Compute) -> Value:
        where = f"{step.node.forward_kind} at {_pir.where(step.node.op)}"
        message = f"the {where} was given an index that is not one of its {self._count} classes"
        return self._rank.explain(value, message)

    def spread(self, values: Value) -> Value:
        """A piece with each of `values` at its id, and zeros elsewhere. There is one id a row."""
        shape = [len(self._span) if dim == self._dim else 1 for dim in range(values.ndim)]
        classes = paddle.arange(len(self._span), dtype="int64").reshape(shape)
        return (self.local == classes).astype(values.dtype) * masked(values, self.own)


@rewrite_of("embedding embedding_grad", "v")
def _embedding(rank: Rank, step: Compute, operands: list[Value]) -> list[Value]:
    padding, weight = step.node.attrs["padding_idx"], operands[1]
    ids = Ids(rank, operands[0], step.operands[1], 0, None if padding == -1 else padding)
    own = ids.own.unsqueeze(-1)
    if step.node.is_gradient:
        return [paddle._C_ops.embedding_grad(ids.local, weight, masked(operands[2], own), -1)]
    return [masked(ids.explained(paddle._C_ops.embedding(ids.local, weight, -1, False), step), own)]


@rewrite_of("one_hot", "v")
def _one_hot(rank: Rank, step: Compute, operands: list[Value]) -> list[Value]:
    ids = Ids(rank, operands[0], step.results[0], -1)
    hot = ids.explained(paddle._C_ops.one_hot(ids.local, rank.shape(step.results[0])[-1]), step)
    return [hot * ids.own.unsqueeze(-1).astype(hot.dtype)]


@rewrite_of("label_smooth", "v")
def _label_smooth(_: Rank, step: Compute, operands: list[Value]) -> list[Value]:
    label, epsilon = wide(operands[0]), step.node.attrs["epsilon"]
    spread = paddle.full([], epsilon / step.results[0].tensor.shape[-1], label.dtype)
    return [cast(scaled(label, 1 - epsilon) + spread, operands[0].dtype)]


@rewrite_of("take_along_axis take_along_axis_grad", "v")
def _take(rank: Rank, step: Compute, operands: list[Value]) -> list[Value]:
    (x, indices), axis = operands[:2], step.node.attrs["axis"]
    from_the_end = (indices < 0).astype(indices.dtype) * step.operands[0].tensor.shape[axis]
    ids = Ids(rank, indices + from_the_end, step.operands[0], axis)
    if step.node.is_gradient:
        given = {"indices": ids.local, "out_grad": masked(operands[2], ids.own)}
        return rank.clone(step, operands, given)
    return [cast(ids.pick(x, step), x.dtype)]
