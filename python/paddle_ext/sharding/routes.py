"""The slices and collectives that take a tensor from one sharding to another."""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

from .mesh import Axes, Mesh, Shape, Sharding, axes_of, with_axes


class Hop(NamedTuple):
    kind: str  # slice, reduce_scatter, all_reduce, all_to_all or all_gather
    axes: Axes
    before: Sharding
    after: Sharding
    cut: int | None = None  # the dimension that gains the axes
    joined: int | None = None  # the one that loses them

    def elements(self, shape: Shape, mesh: Mesh) -> int:
        """Of the larger of a rank's input and output."""
        return max(mesh.largest_piece(shape, self.before), mesh.largest_piece(shape, self.after))

    def moved(self, shape: Shape, mesh: Mesh) -> int:
        """In elements. An all-reduce moves what a reduce-scatter and an all-gather do together."""
        return {"slice": 0, "all_reduce": 2}.get(self.kind, 1) * self.elements(shape, mesh)


@functools.lru_cache(4096)
def route(source: Sharding, target: Sharding, partial: Axes = ()) -> tuple[Hop, ...]:
    """`partial` are the axes over which the source has yet to be reduced.

    Whatever shrinks the piece comes first, and what grows it comes last.
    """
    hops: list[Hop] = []
    while source != target or partial:
        hop = _cut(source, target, partial)
        if hop is None and partial:
            hop = Hop("all_reduce", partial, source, source)
        hop = hop or _exchange(source, target) or _gather(source, target)
        source, partial = hop.after, tuple(axis for axis in partial if axis not in hop.axes)
        if hops and hop.kind == hops[-1].kind == "all_gather" and hop.joined == hops[-1].joined:
            last = hops.pop()
            hop = hop._replace(axes=hop.axes + last.axes, before=last.before)
        hops.append(hop)
    return tuple(hops)


def _missing(own: Axes, wanted: Axes) -> Axes:
    """The axes that a dimension can gain now. It must first lose any that are wrong."""
    return wanted[len(own) :] if wanted[: len(own)] == own else ()


def _is_wrong(own: Axes, wanted: Axes) -> bool:
    return wanted[: len(own)] != own


def _cut(source: Sharding, target: Sharding, partial: Axes) -> Hop | None:
    used = set(axes_of(source))
    for kind, usable in (
        ("slice", lambda axis: axis not in used and axis not in partial),
        ("reduce_scatter", lambda axis: axis in partial),
    ):
        for dim, (own, wanted) in enumerate(zip(source, target, strict=True)):
            if axes := tuple(itertools.takewhile(usable, _missing(own, wanted))):
                return Hop(kind, axes, source, with_axes(source, dim, own + axes), cut=dim)
    return None


def _exchange(source: Sharding, target: Sharding) -> Hop | None:
    for joined, cut in itertools.permutations(range(len(source)), 2):
        missing = _missing(source[cut], target[cut])
        for count in range(len(missing), 0, -1):
            if (axes := missing[:count]) == source[joined][-count:]:
                after = with_axes(source, joined, source[joined][:-count])
                after = with_axes(after, cut, source[cut] + axes)
                return Hop("all_to_all", axes, source, after, cut, joined)
    return None


def _gather(source: Sharding, target: Sharding) -> Hop:
    """One axis, if possible one that would not have to be cut again."""
    wrong = [dim for dim in range(len(source)) if _is_wrong(source[dim], target[dim])]
    dim = min(wrong, key=lambda dim: source[dim][-1] in axes_of(target))
    after = with_axes(source, dim, source[dim][:-1])
    return Hop("all_gather", source[dim][-1:], source, after, joined=dim)
