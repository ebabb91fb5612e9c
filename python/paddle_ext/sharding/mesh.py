"""A mesh of ranks, and which part of a tensor each of them holds."""

from __future__ import annotations

import itertools
import math
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

Axes = tuple[str, ...]  # major first
Sharding = tuple[Axes, ...]  # for each dimension
Shape = tuple[int, ...]  # -1 is a size that only a run will tell
Place = Mapping[str, int]  # a rank's coordinates

NOMINAL_SIZE = 128  # what an unknown size counts as when bytes are compared or shown


def whole(ndim: int) -> Sharding:
    return ((),) * ndim


def axes_of(sharding: Iterable[Axes]) -> Axes:
    return tuple(axis for axes in sharding for axis in axes)


def with_axes(sharding: Sharding, dim: int, axes: Axes) -> Sharding:
    return (*sharding[:dim], axes, *sharding[dim + 1 :])


def show(sharding: Sharding) -> str:
    return "(" + ",".join("*".join(axes) or "-" for axes in sharding) + ")"


@dataclass(frozen=True)
class Mesh:
    sizes: OrderedDict[str, int]  # so that meshes with their axes in another order differ
    ranks: Sequence[int]  # in row-major order

    @classmethod
    def of(cls, mesh: Any) -> Mesh:
        if not isinstance(mesh, paddle.distributed.ProcessMesh):
            raise TypeError(
                f"mesh must be a paddle.distributed.ProcessMesh, got a {type(mesh).__name__}"
            )
        sizes = OrderedDict(zip(mesh.dim_names, mesh.shape, strict=True))
        return cls(sizes, list(mesh.process_ids))

    def __str__(self) -> str:
        return ", ".join(f"{axis}={size}" for axis, size in self.sizes.items())

    def ordered(self, axes: Iterable[str]) -> Axes:
        """Those of `axes` that have several ranks, in the mesh's order."""
        chosen = set(axes)
        return tuple(axis for axis, size in self.sizes.items() if axis in chosen and size > 1)

    def replicating(self, shardings: Iterable[Sharding]) -> Axes:
        """The axes that cut none of these."""
        return self.ordered(self.sizes.keys() - {a for each in shardings for a in axes_of(each)})

    def count(self, axes: Iterable[str]) -> int:
        return math.prod(self.sizes[axis] for axis in axes)

    def place(self, rank: int) -> Place:
        coordinates = np.unravel_index(self.ranks.index(rank), tuple(self.sizes.values()))
        return dict(zip(self.sizes, map(int, coordinates), strict=True))

    def index(self, place: Place, axes: Iterable[str]) -> int:
        """Its position among its `peers` along these axes."""
        index = 0
        for axis in axes:
            index = index * self.sizes[axis] + place[axis]
        return index

    def peers(self, place: Place, axes: Axes) -> list[Place]:
        """The places that differ from this one along these axes only, and itself."""
        choices = itertools.product(*(range(self.sizes[axis]) for axis in axes))
        return [{**place, **dict(zip(axes, choice, strict=True))} for choice in choices]

    def members(self, place: Place, axes: Axes) -> list[int]:
        return [self.ranks[self.index(peer, self.sizes)] for peer in self.peers(place, axes)]

    def span(self, size: int, axes: Axes, place: Place) -> range:
        """Each axis cuts what the one before it left, as numpy.array_split does.

        So gathering the last axis gives exactly the piece of the others.
        """
        start = 0
        for axis in axes:
            share, extra = divmod(size, self.sizes[axis])
            start += share * place[axis] + min(extra, place[axis])
            size = share + (place[axis] < extra)
        return range(start, start + size)

    def box(self, shape: Sequence[int], sharding: Sharding, place: Place) -> tuple[slice, ...]:
        spans = (self.span(size, axes, place) for size, axes in zip(shape, sharding, strict=True))
        return tuple(slice(span.start, span.stop) for span in spans)

    def local_shape(self, shape: Shape, sharding: Sharding, place: Place) -> list[int]:
        return [
            len(self.span(size, axes, place)) if axes and size > 0 else size
            for size, axes in zip(shape, sharding, strict=True)
        ]

    def largest_piece(self, shape: Shape, sharding: Sharding) -> int:
        """In elements."""
        return math.prod(
            -(-(NOMINAL_SIZE if size < 0 else size) // self.count(axes))
            for size, axes in zip(shape, sharding, strict=True)
        )
