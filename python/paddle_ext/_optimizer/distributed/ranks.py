"""The ranks that train together, and how the state is spread over them."""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_ext import _devices, _ext_ops, _groups, _native, _paddle
from paddle_ext._host import Array

from ..arguments.checks import integer

_T = TypeVar("_T")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    nshards: int = 1  # ranks that hold one copy of the state between them
    ring_ids: tuple[int, ...] = ()  # as the op takes them

    @property
    def shard(self) -> int:
        return self.rank % self.nshards

    @property
    def hierarchical(self) -> bool:
        return len(self.ring_ids) == 3

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, which travels as JSON."""
        data = json.dumps(value).encode()
        if self.size == 1:
            return [json.loads(data)]
        longest = int(self._all_gather(np.array([len(data)])).max())
        return [json.loads(part) for part in self.gather_bytes(data, longest)]

    def gather_bytes(self, data: bytes, longest: int) -> list[bytes]:
        """Every rank's `data`, padded with spaces."""
        return [part.tobytes() for part in self._all_gather(_words(data, longest))]

    def from_first(self, values: Array) -> Array:
        """The first rank's `values`, bit for bit. All have the same shape and dtype."""
        if self.size == 1:
            return values
        words = _words(values.tobytes(), values.nbytes)
        words = self._sum(np.zeros_like(words) if self.rank else words)
        return np.frombuffer(words.tobytes(), values.dtype, values.size).reshape(values.shape)

    def together(self, action: Callable[[], _T]) -> _T:
        """Runs `action` on every rank. If it raises on any, it raises on all, so none waits."""
        try:
            result = action()
        except Exception as error:
            self.gather([type(error).__name__, isinstance(error, OSError), str(error)])
            raise
        for rank, failure in enumerate(self.gather(None)):
            if failure is not None:
                name, is_os_error, message = failure
                kind = (
                    OSError if is_os_error else ValueError if name == "ValueError" else RuntimeError
                )
                raise kind(f"rank {rank} failed: {message}")
        return result

    def sum_over_shards(self, values: Array) -> Array:
        if self.nshards == 1:
            return values
        return self._sum(values if self.rank < self.nshards else np.zeros_like(values))

    def _sum(self, values: Array) -> Array:
        return self._run(_ext_ops.all_reduce_, values, "sum")

    def _all_gather(self, values: Array) -> Array:
        """A row for each rank."""
        return self._run(_ext_ops.all_gather, values[None], 0)

    def _run(self, collective: Callable[..., Any], values: Array, how: Any) -> Array:
        """As the optimizer's, so that it never pairs with one of the program's own."""
        before = _native.call_for_optimizer(True)
        try:
            with dygraph():
                tensor = paddle.empty([0], values.dtype)  # to_tensor leaks in each call
                tensor.get_tensor().set(values, paddle.CPUPlace())
                tensor = tensor._copy_to(_paddle.default_place(), True)
                result = collective(tensor, how, self.ring_ids[0], self.size)
                _native.finish_collectives(_devices.gpu_of(result.place))
                return np.asarray(result)
        finally:
            _native.call_for_optimizer(before)


def connect(group: Any, nproc_per_node: Any, hierarchical: bool) -> Ranks:
    """Collective when `nproc_per_node` is given."""
    parent = _groups.resolve(group)
    members, size = parent.members, len(parent.members)
    per_node = size if nproc_per_node is None else integer("nproc_per_node", nproc_per_node, 1)
    if size % per_node:
        raise ValueError(f"nproc_per_node must divide the {size} ranks, got {nproc_per_node}")
    if size == 1:
        return Ranks()
    world = Ranks(members.index(dist.get_rank()), size, size, (parent.id,))
    if nproc_per_node is None:
        return world
    if len(choices := {tuple(choice) for choice in world.gather([per_node, hierarchical])}) > 1:
        raise ValueError(
            f"the ranks differ in (nproc_per_node, use_hierarchical_allreduce): {sorted(choices)}"
        )
    if per_node == size:
        return world

    place = world.rank % per_node
    ring_ids = [*world.ring_ids, parent.subgroup(members[world.rank - place :][:per_node])]
    if hierarchical:
        ring_ids.append(parent.subgroup(members[place::per_node]))
    return Ranks(world.rank, size, per_node, tuple(ring_ids))


def _words(data: bytes, longest: int) -> Array:
    return np.frombuffer(data.ljust(4 * (longest // 4 + 1)), np.int32)


def dygraph() -> Any:
    """A context for ops that must run at once."""
    return nullcontext() if paddle.in_dynamic_mode() else paddle.base.dygraph.guard()
