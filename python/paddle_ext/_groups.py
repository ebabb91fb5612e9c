"""Paddle's process groups, as our ops name them."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import paddle.distributed as dist
from paddle.base import core
from paddle.distributed.communication.group import Group as PaddleGroup

from paddle_ext import _devices, _native

ALONE = -1  # in place of the id of a group of one, which Paddle cannot make


class Group(NamedTuple):
    id: int
    members: Sequence[int]  # their ranks in the job
    on_gpus: bool = False

    def subgroup(self, members: Sequence[int]) -> int:
        """The id of a group of some members, which only our ops can use. Just they call this."""
        if len(members) == 1:
            return ALONE
        # The same on all of them with no exchange, and far above Paddle's own ids.
        group_id = 1 << 30 | zlib.crc32(repr(list(members)).encode()) >> 2
        places = [self.members.index(member) for member in members]
        _define(group_id, self, places)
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
        return Group(0 if group is None else ALONE, members)
    if not dist.is_initialized():
        raise RuntimeError(
            f"this job has {len(members)} ranks, but no process group. Call "
            "paddle.distributed.init_parallel_env() first, before paddle.enable_static()"
        )
    backend = dist.get_backend(group if group is not None and group.process_group else None)
    resolved = Group(0 if group is None else group.id, members, backend == "NCCL")
    _define(resolved.id, resolved, range(len(members)))
    return _resolved.setdefault(group, resolved)


def _define(group_id: int, parent: Group, places: Sequence[int]) -> None:
    """On GPUs, this waits for the other members."""
    members = [parent.members[place] for place in places]
    _native.define_group(group_id, parent.id, places, members)
    if parent.on_gpus:
        if (gpu := _devices.current_gpu()) is None:
            raise RuntimeError("the group uses NCCL, but paddle.set_device has chosen no GPU")
        _define_nccl(group_id, members.index(dist.get_rank()), len(members))
        _leave_at_exit(gpu, os.getpid())


@functools.cache
def _define_nccl(group_id: int, rank: int, size: int) -> None:
    """Paddle's own communicators are blocking ones, which cannot be aborted after a fault."""
    store, key = core.create_or_get_global_tcp_store(), f"paddle_ext/nccl/{group_id}"
    if rank == 0:
        store.set(key, _native.make_nccl_id())
    _native.define_nccl(group_id, store.get(key), rank, size)
    if rank != 0:
        store.set(f"{key}/{rank}", "read")
        return
    for peer in range(1, size):  # the store may end with this process
        store.wait(f"{key}/{peer}")


@functools.cache
def _leave_at_exit(gpu: int, pid: int) -> None:
    """Queued work may still be needed by a peer, and a fault in it must not pass for success."""

    def leave() -> None:
        if os.getpid() != pid:
            return
        try:
            _native.leave_groups(gpu)
        except RuntimeError as error:
            print(f"paddle_ext: a collective failed: {error}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(1)  # the only way for an exit handler to set the status

    atexit.register(leave)
