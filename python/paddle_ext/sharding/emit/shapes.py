"""Rewrites the ops that are given, or keep, something that has the whole tensor's shape."""

from __future__ import annotations

from collections.abc import Sequence

import paddle

from paddle_ext import _ext_ops, _pir
from paddle_ext._pir import Value

from ..rules import reshapes
from ..steps import Compute, Piece
from .rank import Rank, cast, part, rewrite_of, stopped

_INVALID_SIZE = -7


@rewrite_of("reshape reshape_")
def _reshape(rank: Rank, step: Compute, operands: list[Value]) -> list[Value]:
    copied, (out,) = reshapes.copied(step.node), step.results[:1]
    whole = out.tensor.shape
    if any(out.sharding[1:]):
        whole = reshapes.result_shape(step.node)
    local = rank.mesh.local_shape(whole, out.sharding, rank.place)
    shape = [0 if size < 0 and dim in copied else size for dim, size in enumerate(local)]
    if shape.count(-1) > 1 or whole != out.tensor.shape:
        return _with_traced_sizes(rank, step, operands, out, local)
    return rank.clone(step, operands, {"shape": _integers(shape)})


@rewrite_of("expand expand_grad")
def _expand(rank: Rank, step: Compute, operands: list[Value]) -> list[Value]:
    out = step.operands[1] if step.node.is_gradient else step.results[0]
    if -1 in out.tensor.shape and not reshapes.is_constant(step.node):
        return _with_traced_sizes(rank, step, operands, out, rank.shape(out))
    return rank.clone(step, operands, {"shape": _integers(rank.shape(out))})


def _with_traced_sizes(
    rank: Rank, step: Compute, operands: list[Value], out: Piece, local: Sequence[int]
) -> list[Value]:
    """The op is given the whole shape, which has what is unknown of the `local` one."""
    slot = step.node.slots["shape"]
    asked = operands[-len(slot.tensors) :]
    if not slot.is_list:
        asked = reshapes.listed(asked[0]) or [asked[0][i] for i in range(len(local))]
    sizes = []
    for given, own, axes in zip(asked, local, out.sharding, strict=True):
        if own >= 0:
            sizes.append(_number(own))
            continue
        size = cast(given.reshape([]) if given.ndim else given, "int64")
        sizes.append(_divided(size, rank.mesh.count(axes)) if axes else size)
    results = rank.clone(step, operands, {"shape": stopped(paddle.stack(sizes))})
    rank.explain(
        results[0],
        f"the {step.node.forward_kind} at {_pir.where(step.node.op)} cannot give a sharded tensor "
        "the shape that this run asked for. A size that the program does not declare must be a "
        "multiple of its number of pieces, and a -1 beside such sizes must stand for declared ones",
    )
    return results


def _divided(size: Value, count: int) -> Value:
    """0 and -1 keep their meanings. A size that does not divide makes its op fail."""
    pieces = _number(count)
    share = paddle._C_ops.where(size % pieces == _number(0), size // pieces, _number(_INVALID_SIZE))
    return paddle._C_ops.where(size > _number(0), share, size)


def _number(value: int) -> Value:
    return paddle._C_ops.full([], value, paddle.int64, paddle.CPUPlace())


def _integers(values: Sequence[int]) -> Value:
    return paddle._C_ops.full_int_array(values, paddle.int64, paddle.CPUPlace())


@rewrite_of("einsum")
def _einsum(_: Rank, step: Compute, operands: list[Value]) -> list[Value]:
    """Built anew, so that what it keeps for its gradient has the shapes of the pieces."""
    out, caches, shapes = paddle._C_ops.einsum(operands, step.node.attrs["equation"])
    return [out, *caches, *shapes]


@rewrite_of("ext_draw_dropout")
def _draw(rank: Rank, step: Compute, operands: list[Value]) -> list[Value]:
    (bits,) = rank.clone(step, [_like_whole(rank, operands[0], step.operands[0], "float32")])
    return [paddle.zeros_like(bits) if any(rank.place.values()) else bits]


@rewrite_of("ext_dropout_add ext_dropout_add_grad")
def _apply_mask(rank: Rank, step: Compute, operands: list[Value]) -> list[Value]:
    x, bits = (1, 0) if step.node.is_gradient else (0, 1)
    piece = step.operands[x]
    mask = _ext_ops.unpack_mask(operands[bits], _like_whole(rank, operands[x], piece, "bool"))
    for dim, axes in enumerate(piece.sharding):
        if axes and piece.tensor.shape[dim] < 0:
            size = paddle.shape(operands[x])[dim]
            start = size * rank.mesh.index(rank.place, axes)
            mask = paddle.slice(mask, [dim], [start], [start + size])
        elif axes:
            span = rank.span(piece, dim)
            mask = part(mask, dim, span.start, len(span))
    return rank.clone(step, operands, {"bits": stopped(_ext_ops.pack_mask(mask))})


def _like_whole(rank: Rank, value: Value, piece: Piece, dtype: str) -> Value:
    """For an op that reads only its shape, so that its memory is never touched."""
    sizes = enumerate(zip(piece.tensor.shape, piece.sharding, strict=True))
    shape = [
        size if size >= 0 else paddle.shape(value)[dim] * rank.mesh.count(axes)
        for dim, (size, axes) in sizes
    ]
    return paddle.empty(shape, dtype)
