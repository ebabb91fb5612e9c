"""Says which results are views in dygraph, where that may depend on the operand's strides."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import paddle

from paddle_ext import _paddle

from . import facts, lists
from .graph import Operation, Value, integers, kind

# Paddle's `contiguous()` adds no op to a graph, so ours leaves this attribute on the last one.
CONTIGUOUS = "paddle_ext_contiguous"
# Stand-ins for an unknown size, and for an unknown part of an axis.
_ANY_SIZE, _ANY_PART = 1009, 503

Layout = list[tuple[int, int]]  # each axis's size and stride


class View(NamedTuple):
    """How a value shares the memory of `base`."""

    base: Value
    op: Operation
    result: int  # which of the op's results it is, or which item of an `unbind`
    how: Literal["same", "reshape", "selection"]
    layout: Layout


def dense(value: Value) -> Layout:
    sizes = [_ANY_SIZE if size < 0 else size for size in value.shape]
    return [(size, math.prod(sizes[axis + 1 :])) for axis, size in enumerate(sizes)]


def is_contiguous(layout: Layout) -> bool:
    return [stride for _, stride in _runs(layout)] in ([], [1])


def depends_on_sizes(layout: Layout, op: Operation, base: Value, result: Value) -> bool:
    """Whether only a run can tell if this reshape is a view."""
    if len(_runs(layout)) <= 1 or _only_adds_or_drops_ones(layout, op, result):
        return False
    return -1 in base.shape or -1 in result.shape


def reshaped(layout: Layout, op: Operation, result: Value) -> Layout | None:
    """None where no strides can express the new shape, so that dygraph copies."""
    runs, axes = _runs(layout), []
    if len(runs) <= 1:
        return [(size, stride * (runs[0][1] if runs else 1)) for size, stride in dense(result)]
    if _only_adds_or_drops_ones(layout, op, result):
        kept = (axis for axis in layout if axis[0] != 1)
        return [(1, 1) if size == 1 else next(kept) for size in result.shape]
    for size in reversed(result.shape):
        if size <= 1:
            axes.append((size, 1))
            continue
        if not runs or runs[-1][0] % size:
            return None
        length, stride = runs.pop()
        axes.append((size, stride))
        if length > size:
            runs.append((length // size, stride * size))
    return axes[::-1]


def selected(layout: Layout, op: Operation, result: Value) -> Layout:
    name, attributes, rank = kind(op).removesuffix("_"), op.attrs(), len(layout)
    if name == "transpose":
        return [layout[axis] for axis in attributes["perm"]]
    axes = list(layout)
    if name == "unbind":
        del axes[attributes["axis"]]
    elif name == "diagonal":
        pair = (attributes["axis1"] % rank, attributes["axis2"] % rank)
        axes = [each for axis, each in enumerate(layout) if axis not in pair]
        axes.append((_ANY_PART, sum(layout[axis][1] for axis in pair)))
    else:
        cut = attributes["axes"]
        steps = [1] * len(cut) if name == "slice" else integers(op.operand_source(3))
        for axis, step in zip(cut, steps or [2] * len(cut), strict=True):
            axes[axis] = (_ANY_PART, layout[axis][1] * step)
        dropped = {axis % rank for axis in attributes.get("decrease_axis", ())}
        axes = [each for axis, each in enumerate(axes) if axis not in dropped]
    sizes = zip(result.shape, axes or [(1, 1)], strict=False)
    return [(guess if size < 0 else size, stride) for size, (guess, stride) in sizes]


def note_contiguous(value: Value, may_be_written: bool) -> None:
    """In dygraph, `contiguous()` gives a strided tensor memory of its own from then on."""
    op = value.get_defining_op()
    source = op.operand_source(0).get_defining_op() if op and kind(op) == lists.SPLIT else op
    if source is None or not facts.is_view(source):
        return
    block = paddle.pir.get_current_insertion_point().block()
    if may_be_written and block == value.block and block.back().id() != source.id():
        with _paddle.without_casts():
            value.value_assign(paddle.assign(value))
        source = value.get_defining_op()
    source.set_bool_attr(CONTIGUOUS, True)


def _only_adds_or_drops_ones(layout: Layout, op: Operation, result: Value) -> bool:
    counts = sum(size != 1 for size, _ in layout), sum(size != 1 for size in result.shape)
    return "squeeze" in kind(op) and counts[0] == counts[1]


def _runs(layout: Layout) -> Layout:
    """With the axes merged that follow each other in memory."""
    runs: Layout = []
    for size, stride in (axis for axis in layout if axis[0] > 1):
        if runs and runs[-1][1] == size * stride:
            runs[-1] = (runs[-1][0] * size, stride)
        else:
            runs.append((size, stride))
    return runs
