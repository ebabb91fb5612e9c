"""Paddle's process groups, as our ops name them."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import paddle.distributed as dist
from paddle.distributed.communication.group import Group as PaddleGroup

from paddle_ext import _native

ALONE = -1  # in place of the id of a group of one, which Paddle cannot make


class Group(NamedTuple):
    id: int
    members: Sequence[int]  # their ranks in the job

    def subgroup(self, members: Sequence[int]) -> int:
        """The id of a group of some members, which only our ops can use. Just they call this."""
        if len(members) == 1:
            return ALONE
        # The same on all of them with no exchange, and far above Paddle's own ids.
        group_id = 1 << 30 | zlib.crc32(repr(list(members)).encode()) >> 2
        places = [self.members.index(member) for member in members]
        _native.define_group(group_id, self.id, places, members)
        return group_id


# Paddle reads its environment to find a rank, which takes longer than a small all-reduce.
_resolved: dict[Any, Group] = {}


def resolve(group: Any) -> Group:
    """None stands for all ranks. This rank must be a member."""
    if group is not None and not isinstance(group, PaddleGroup):
        raise TypeError(f"group must come from paddle.distributed.new_group, got {group!r}")
    if known := _resolved.get(group):
        return known
    members = list(range(dist.get_world_size()) if group is None else group.ranks)
    if dist.get_rank() not in members:
        raise ValueError(f"group has the ranks {members}, but this is rank {dist.get_rank()}")
    if len(members) == 1:
        return Group(ALONE, members)
    if not dist.is_initialized():
        raise RuntimeError(
            f"this job has {len(members)} ranks, but no process group. Call "
            "paddle.distributed.init_parallel_env() first, before paddle.enable_static()"
        )
    group_id = 0 if group is None else group.id
    _native.define_group(group_id, group_id, range(len(members)), members)
    return _resolved.setdefault(group, Group(group_id, members))
