"""Builds one rank's ops for a slice or a collective.

Ops compute on pieces of their true sizes. Our collectives need equal ones, so uneven pieces are
padded on the way in and trimmed on the way out, and no op ever sees the padding.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import paddle

from paddle_ext import _ext_ops
from paddle_ext._pir import Value

from ..mesh import Axes, Mesh, Place, Sharding
from ..stages.lower import Hop, Move

GroupIds = Callable[[Axes], int]  # of the rank's peers along these axes
_CARRIED = ("float32", "float64", "float16", "bfloat16", "int32", "int64")


def transfer(step: Move, value: Value, mesh: Mesh, place: Place, group_id: GroupIds) -> Value:
    tensor, hop = step.operands[0].tensor, step.hop
    count, index = mesh.count(hop.axes), mesh.index(place, hop.axes)

    def sizes(dim: int | None, sharding: Sharding) -> list[int]:
        """Of the group's pieces. Those of an unknown size are taken to be equal."""
        if dim is None or tensor.shape[dim] < 0:
            return []
        peers = mesh.peers(place, hop.axes)
        return [len(mesh.span(tensor.shape[dim], sharding[dim], peer)) for peer in peers]

    cut, joined = sizes(hop.cut, hop.after), sizes(hop.joined, hop.before)
    if hop.kind == "slice":
        assert hop.cut is not None
        if not cut:
            return paddle.split(value, count, hop.cut)[index]
        return _slice(value, hop.cut, sum(cut[:index]), cut[index])

    if tensor.dtype not in _CARRIED:
        value = paddle.cast(value, "float32" if tensor.floating else "int32")
    if hop.cut is not None and len(set(cut)) > 1:
        value = _padded(value, hop.cut, cut, max(cut))
    if hop.joined is not None and joined and joined[index] < max(joined):
        value = _padded(value, hop.joined, [joined[index]], max(joined))
    value = _call(value, hop, step.reduction, group_id(hop.axes), count)
    if hop.cut is not None and cut and cut[index] < max(cut):
        value = _slice(value, hop.cut, 0, cut[index])
    if hop.joined is not None and len(set(joined)) > 1:
        parts = [_slice(value, hop.joined, i * max(joined), n) for i, n in enumerate(joined)]
        value = paddle.concat(parts, hop.joined)
    return value if tensor.dtype in _CARRIED else paddle.cast(value, tensor.dtype)


def _call(value: Value, hop: Hop, reduction: str, group: int, count: int) -> Value:
    if hop.joined is None:
        if hop.cut is None:
            return _ext_ops.all_reduced(value, reduction, group, count)
        return _ext_ops.reduce_scatter(value, hop.cut, reduction, group, count)
    if hop.cut is None:
        return _ext_ops.all_gather(value, hop.joined, group, count)
    return _ext_ops.all_to_all(value, hop.cut, hop.joined, group, count)


def _slice(value: Value, dim: int, start: int, size: int) -> Value:
    return paddle._C_ops.slice(value, [dim], [start], [start + size], [1], [])


def _padded(value: Value, dim: int, sizes: Sequence[int], size: int) -> Value:
    """Lengthens each of the consecutive parts that have `sizes`. They differ by at most one."""
    filler, parts = _slice(value, dim, 0, 1), []
    for start, own in zip(itertools.accumulate(sizes, initial=0), sizes, strict=False):
        parts += [_slice(value, dim, start, own), *[filler] * (size - own)]
    return paddle.concat(parts, dim)
