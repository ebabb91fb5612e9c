"""The memory that ranks share is whole pages, and lasts until the last of them lets go."""

from __future__ import annotations

import gc
import os
import resource
import signal
from collections.abc import Callable
from multiprocessing import get_context
from pathlib import Path
from queue import Queue

import harness
import numpy as np
import pytest
from support.gpu.calls import all_reduce, call_of
from support.gpu.device import Device, emulator
from support.gpu.ranks import Rank, as_processes
from test_faults import ONES, assert_spoiled, connected

PAGE = 2 << 20


def outliving_a_peer(rank: Rank, before: int) -> None:
    connected(rank, outbox=PAGE // 2)  # two outboxes fill a page, and the posts need another
    assert emulator.shared_bytes() - before == 2 * 2 * PAGE
    rank.barrier()
    if rank.index == 1:
        rank.groups.clear()
    rank.barrier()
    if rank.index == 0:
        assert emulator.shared_bytes() - before == 2 * 2 * PAGE
        group = rank.groups.pop()
        assert_spoiled(group, [all_reduce(rank, group, ONES)], "rank 11 has failed or exited")


@pytest.mark.emulator
@pytest.mark.peers
def test_a_mailbox_outlasts_its_owner_and_ends_with_its_last_user(on_ranks: Callable) -> None:
    gc.collect()
    before, descriptors = emulator.shared_bytes(), set(Path("/proc/self/fd").iterdir())
    on_ranks(2, outliving_a_peer, before)
    gc.collect()
    assert emulator.shared_bytes() == before
    assert set(Path("/proc/self/fd").iterdir()) == descriptors


def die_once_connected(inboxes: list[Queue]) -> None:
    harness.use_device_of_rank(1)
    rank = Rank(1, inboxes, Device())
    connected(rank)
    os.kill(os.getpid(), signal.SIGKILL)


def survive(inboxes: list[Queue]) -> None:
    harness.use_device_of_rank(0)
    with Device() as device:
        rank = Rank(0, inboxes, device)
        group = connected(rank)
        assert group.explain(call_of("all_reduce", ONES))[0] == "one_shot"
        assert inboxes[0].get() == ("ended", None)
        rank.settings.set_timeout(0.5)
        assert_spoiled(group, [all_reduce(rank, group, ONES)], "timed out waiting for rank 11")
        group.close()
        assert (device.put(ONES).read() == 1).all()  # a fault of the GPU's would be sticky


@pytest.mark.gpu  # emulated ranks cannot end alone
def test_writing_to_a_peer_that_was_killed_harms_nothing() -> None:
    context = get_context("spawn")
    with context.Manager() as manager:
        inboxes = [manager.Queue() for _ in range(2)]
        peer = context.Process(target=die_once_connected, args=(inboxes,))
        survivor = context.Process(target=survive, args=(inboxes,))
        try:
            peer.start()
            survivor.start()
            peer.join(40)
            assert peer.exitcode == -signal.SIGKILL
            inboxes[0].put(("ended", None))
            survivor.join(20)
            assert survivor.exitcode == 0
        finally:
            for process in (peer, survivor):
                process.kill()
                process.join()


def short_of_descriptors(rank: Rank) -> None:
    rank.barrier()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    group, values = rank.group(names=[10, 11]), np.ones(5, "f")
    if rank.index == 1:
        os.close(free := os.dup(0))
        resource.setrlimit(resource.RLIMIT_NOFILE, (free + 1, limits[1]))  # for its socket alone
    route, reason = group.explain(call_of("all_reduce", values))
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert route == "paddle"
    assert reason.startswith("rank 11 cannot share its GPU's memory (")
    assert (all_reduce(rank, group, values).read() == 2).all()


@pytest.mark.emulator
@pytest.mark.large
def test_one_rank_that_cannot_export_sends_all_to_the_vendor() -> None:
    as_processes(2, short_of_descriptors)
