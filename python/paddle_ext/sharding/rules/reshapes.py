"""Which dimensions of a reshape's input and output may be cut together."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence

from paddle_ext import _pir
from paddle_ext._pir import lists
from paddle_ext._pir.dataflow import Node

from ..mesh import Shape
from .factors import Dims, UnfitError

_GENERIC = 2**61 - 1  # a prime that no real size shares a factor with
_Match = tuple[Dims, Dims, dict[str, int]]


def copied(node: Node) -> set[int]:
    """The dimensions that are sure to have the same size before and after."""
    if node.is_gradient:
        return set.intersection(*map(copied, forward)) if (forward := _forward(node)) else set()
    if node.kind.startswith("flatten"):
        return set(range(node.attrs["start_axis"] % max(len(node.operands[0].shape), 1)))
    sizes = _pir.integers(node.op.operand_source(1)) or []
    return {dim for dim, size in enumerate(sizes) if size == 0}


def keeps_first(node: Node) -> bool:
    """Whether the result's first size can be expected to divide as the input's does.

    One that is read from another dimension, as in a swap of two sizes, cannot.
    """
    if node.is_gradient:
        return bool(forward := _forward(node)) and all(map(keeps_first, forward))
    if node.kind.startswith("flatten") or is_constant(node):
        return True
    sizes = listed(node.op.operand_source(1))
    return bool(sizes) and (_read_from(sizes[0]) == 0 or _pir.scalar(sizes[0]) is not None)


def result_shape(node: Node) -> Shape:
    """With the -1 of `[batch, length, -1]` filled in, if those stand for the input's open sizes.

    That is only likely. So a rank asks for its share of that size, which fails if it is wrong.
    """
    if node.is_gradient:
        shapes = set(map(result_shape, _forward(node)))
        return shapes.pop() if len(shapes) == 1 else node.operands[1].shape
    before, after = node.operands[0].shape, node.results[0].shape
    sizes = [] if node.kind.startswith("flatten") else listed(node.op.operand_source(1))
    traced = [dim for dim, size in enumerate(sizes) if _pir.scalar(size) is None]
    if not traced or traced != [dim for dim, size in enumerate(before) if size < 0]:
        return after
    rest = [dim for dim, size in enumerate(sizes) if _pir.scalar(size) == -1]
    if len(rest) != 1 or 0 in after or any(_read_from(sizes[dim]) != dim for dim in traced):
        return after
    size, extra = divmod(abs(math.prod(before)), abs(math.prod(after)))
    return after if extra or size <= 1 else (*after[: rest[0]], size, *after[rest[0] + 1 :])


def _read_from(size: _pir.Value) -> int | None:
    """The dimension, of some tensor, whose size this is."""
    while (op := _pir.producer(size)) and _pir.kind(op) in ("cast", "reshape"):
        size = op.operand_source(0)
    starts = _pir.integers(op.operand_source(1)) if op and _pir.kind(op) == "slice" else None
    return starts[0] if starts else None


def is_constant(node: Node) -> bool:
    """Whether all of the shape that a reshape or an expand asks for is known."""
    return _pir.integers(node.op.operand_source(len(node.inputs) - 1)) is not None


def listed(shape: _pir.Value) -> list[_pir.Value]:
    """The numbers that a shape was put together from, or none if it came in one piece."""
    if (op := _pir.producer(shape)) and _pir.kind(op) == "stack":
        shape = op.operand_source(0)
    return lists.items(shape) if lists.packer(shape) else []


def _forward(gradient: Node) -> list[Node]:
    """It does not say what shape was asked for, but its forward op is among x's users."""
    (x, out_grad), kind = gradient.operands[:2], gradient.forward_kind
    return [n for n in x.readers if n.kind == kind and n.results[0].shape == out_grad.shape]


def match(before: Shape, after: Shape, same: Collection[int], keeps_first: bool) -> _Match:
    """The factors of both, and the divisors of those that must be cut evenly.

    Dimensions fall into runs with equal products. Only the first of a run is contiguous when cut.
    """
    if 0 in before:
        raise UnfitError("its input is empty")
    if stand_ins := _with_stand_ins(before, after, same):
        return _by_runs(before, after, *stand_ins, same)

    # The known sizes at the end are matched alone, and all that comes before them is one run.
    ends = itertools.product(_known_ends(before), _known_ends(after))
    old, new = next((old, new) for old, new in ends if math.prod(old) == math.prod(new))
    old_dims, new_dims, divisors = _by_runs(old, new, old, new, ())
    heads = before[: len(before) - len(old)], after[: len(after) - len(new)]
    first = "rows" if keeps_first and all(heads) and 1 not in (before[0], after[0]) else None
    if not first and not any(old_dims):
        raise UnfitError("its unknown sizes cannot be matched; write 0 for those that it keeps")
    if first:
        divisors[first] = math.gcd(max(before[0], 0), max(after[0], 0))
    old_head, new_head = ((first, *[None] * len(head))[: len(head)] for head in heads)
    return old_head + old_dims, new_head + new_dims, divisors


def _known_ends(shape: Shape) -> list[Shape]:
    """The longest first."""
    return [shape[start:] for start in range(len(shape) + 1) if -1 not in shape[start:]]


def _by_runs(
    before: Shape, after: Shape, old: Sequence[int], new: Sequence[int], same: Collection[int]
) -> _Match:
    """`old` and `new` are the shapes with stand-ins."""
    old_dims: list[str | None] = [None] * len(old)
    new_dims: list[str | None] = [None] * len(new)
    old_left, new_left = ([d for d, size in enumerate(s) if size != 1][::-1] for s in (old, new))
    divisors = {}
    while old_left:
        first_old, first_new = old_left.pop(), new_left.pop()
        old_size, new_size = old[first_old], new[first_new]
        # A size that each rank copies from its piece must be cut on both sides or on neither.
        if first_old == first_new or not any(
            dim in same and before[dim] < 0 for dim in (first_old, first_new)
        ):
            factor = old_dims[first_old] = new_dims[first_new] = f"d{first_old}"
            if old_size != new_size or before[first_old] != after[first_new]:
                real = [size for size in (old_size, new_size) if size < _GENERIC]
                divisors[factor] = math.gcd(*real)
        while old_size != new_size:
            if old_size < new_size:
                old_size *= old[old_left.pop()]
            else:
                new_size *= new[new_left.pop()]
    return tuple(old_dims), tuple(new_dims), divisors


def _with_stand_ins(
    before: Shape, after: Shape, same: Collection[int]
) -> tuple[list[int], list[int]] | None:
    """Unknown sizes become numbers that make two products equal only if they always are."""
    known = math.prod(size for size in (*before, *after) if size > 0)
    old = [size if size > 0 else known * (_GENERIC + 2 * dim) for dim, size in enumerate(before)]
    new = [old[dim] if size < 0 and dim in same else size for dim, size in enumerate(after)]
    if new.count(-1) == 1:
        new[new.index(-1)] = math.prod(old) // -math.prod(new)
    return None if -1 in new or math.prod(old) != math.prod(new) else (old, new)
