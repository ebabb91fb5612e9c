"""Moves elements between two cuts of a tensor, for a load on another mesh."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from paddle_ext._host import Array

from ..distributed.layout import Box


class Stretch(NamedTuple):
    """Elements [begin, end) of a box of a tensor, in the box's own row-major order."""

    box: Box
    begin: int
    end: int


def count_shared(first: Stretch, second: Stretch) -> int:
    return sum(math.prod(_shape(shared)) for *_, shared in _overlaps(first, second))


def copy_shared(source: Array, held: Stretch, target: Array, wanted: Stretch) -> None:
    """The arrays are flat, and hold the two stretches."""
    for from_block, to_block, shared in _overlaps(held, wanted):
        _within(target, *to_block, shared)[...] = _within(source, *from_block, shared)


def _shape(box: Box) -> list[int]:
    return [end - start for start, end in box]


def _within(flat: Array, at: int, block: Box, shared: Box) -> Array:
    values = flat[at : at + math.prod(_shape(block))].reshape(_shape(block))
    cuts = zip(block, shared, strict=True)
    return values[tuple(slice(start - origin, end - origin) for (origin, _), (start, end) in cuts)]


def _overlaps(
    first: Stretch, second: Stretch
) -> Iterator[tuple[tuple[int, Box], tuple[int, Box], Box]]:
    """A block of each, with its offset in the stretch, and what the two have in common."""
    if _common(first.box, second.box):
        for (at, ours), (to, theirs) in product(_blocks(*first), _blocks(*second)):
            if shared := _common(ours, theirs):
                yield (at - first.begin, ours), (to - second.begin, theirs), shared


def _common(first: Box, second: Box) -> Box | None:
    box = tuple((max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(first, second, strict=True))
    return box if all(start < end for start, end in box) else None


def _blocks(box: Box, begin: int, end: int) -> Iterator[tuple[int, Box]]:
    """The stretch as boxes, each with its start: the end of a row, whole rows, a row's start."""
    while begin < end:
        inner = math.prod(_shape(box[1:]))
        row, offset = divmod(begin, inner)
        first = box[0][0] + row
        if offset == 0 and (rows := (end - begin) // inner):
            yield begin, ((first, first + rows), *box[1:])
            begin += rows * inner
        else:
            size = min(inner - offset, end - begin)
            for at, block in _blocks(box[1:], offset, offset + size):
                yield row * inner + at, ((first, first + 1), *block)
            begin += size
