"""Which dimensions of a reshape's input and output may be cut together."""

from __future__ import annotations

import math
from collections.abc import Collection

from paddle_ext import _pir
from paddle_ext._pir.dataflow import Node

from ..mesh import Shape
from .factors import Dims, UnfitError

_GENERIC = 2**61 - 1  # a prime that no real size shares a factor with


def copied(node: Node) -> set[int]:
    """The dimensions that are sure to have the same size before and after."""
    if node.is_gradient:  # which does not say, but its forward op is among x's users
        x, out_grad = node.operands[:2]
        kind = node.forward_kind
        forward = [n for n in x.readers if n.kind == kind and n.results[0].shape == out_grad.shape]
        return set.intersection(*map(copied, forward)) if forward else set()
    if node.kind.startswith("flatten"):
        return set(range(node.attrs["start_axis"] % max(len(node.operands[0].shape), 1)))
    sizes = _pir.integers(node.op.operand_source(1)) or []
    return {dim for dim, size in enumerate(sizes) if size == 0}


def match(before: Shape, after: Shape, same: Collection[int]) -> tuple[Dims, Dims, dict[str, int]]:
    """The factors of both, and the divisors of those that must be cut evenly.

    Dimensions fall into runs with equal products. Only the first of a run is contiguous when cut.
    """
    old, new = _with_stand_ins(before, after, same)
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
) -> tuple[list[int], list[int]]:
    """Unknown sizes become numbers that make two products equal only if they always are."""
    if 0 in before:
        raise UnfitError("its input is empty")
    known = math.prod(size for size in (*before, *after) if size > 0)
    old = [size if size > 0 else known * (_GENERIC + 2 * dim) for dim, size in enumerate(before)]
    new = [old[dim] if size < 0 and dim in same else size for dim, size in enumerate(after)]
    if new.count(-1) == 1:
        new[new.index(-1)] = math.prod(old) // -math.prod(new)
    if -1 in new or math.prod(old) != math.prod(new):
        raise UnfitError("its unknown sizes cannot be matched; write 0 for those that it keeps")
    return old, new
