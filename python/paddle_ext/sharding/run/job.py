"""This process's place in a mesh, and whole arrays on the host."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import paddle.distributed as dist

from paddle_ext import _groups
from paddle_ext._host import Array
from paddle_ext._optimizer.distributed.ranks import Ranks

from ..mesh import Axes, Mesh, Shape, Sharding, axes_of


class Job:
    """On GPUs, making a group waits for its members, so all ranks must ask in the same order."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh, self.rank = mesh, dist.get_rank()
        self.place = mesh.place(self.rank)
        self._world = _groups.resolve(None)
        self._ids: dict[Axes, int] = {}
        size = len(mesh.ranks)
        self.everyone = Ranks(self.rank, size, size, (self._world.id,))

    def group_id(self, axes: Axes) -> int:
        if axes not in self._ids:
            members = self.mesh.members(self.place, axes)
            is_world = members == list(self._world.members)
            self._ids[axes] = self._world.id if is_world else self._world.subgroup(members)
        return self._ids[axes]

    def along(self, axes: Axes) -> Ranks:
        size = self.mesh.count(axes)
        return Ranks(self.mesh.index(self.place, axes), size, size, (self.group_id(axes),))

    def piece_of(self, values: Array, sharding: Sharding) -> Array:
        return np.asarray(values[self.mesh.box(values.shape, sharding, self.place)], order="C")

    def joined(self, piece: Array, shape: Shape, sharding: Sharding) -> Array:
        """The whole of which each rank has a piece."""
        if not (axes := axes_of(sharding)):
            return piece
        sizes: Sequence[int] = [
            size if cut and size >= 0 else own * self.mesh.count(cut)
            for size, own, cut in zip(shape, piece.shape, sharding, strict=True)
        ]
        result = np.empty(sizes, piece.dtype)
        parts = [
            result[self.mesh.box(sizes, sharding, p)] for p in self.mesh.peers(self.place, axes)
        ]
        rows = self.along(axes).gather_bytes(piece.tobytes(), max(part.nbytes for part in parts))
        for part, row in zip(parts, rows, strict=True):
            part[...] = np.frombuffer(row, piece.dtype, part.size).reshape(part.shape)
        return result
