"""Faults that leave every process alive. Rank 1 is always the culprit."""

import os
import re
import signal
import threading
import time
from pathlib import Path

import numpy as np
import paddle
import pytest
from support.modes import Session
from support.ranks import ON_HOST, RANK, SIZE, forced, fresh_group, meet, timeout

from paddle_ext import collectives
from paddle_ext.collectives import ReduceOp

pytestmark = [pytest.mark.ranks(3), ON_HOST]


def ones(*shape, dtype="float32"):
    return paddle.ones(shape, dtype)


def reduce_in(mode, group, size):
    session, value = Session(mode), np.ones(size, "f")
    with session.build():
        y = collectives.all_reduced(session.input("x", value), group=group)
    return session.fetch([y], {"x": value})


@pytest.fixture
def group():
    group = fresh_group()
    meet(group)
    yield group
    meet()  # other groups still work


@pytest.fixture(params=[None, "paddle"])
def route(request, group):
    with forced(request.param):
        yield request.param


def assert_refused(group):
    with pytest.raises(RuntimeError, match="cannot be used after an earlier error"):
        meet(group)


MISMATCHES = {
    r"float32\[7\]": lambda g: collectives.all_reduce(ones(7), group=g),
    r"float32\[0\]": lambda g: collectives.all_reduce(ones(0), group=g),
    r"float32\[3000000\]": lambda g: collectives.all_reduce(ones(3_000_000), group=g),
    r"float32\[3, 2\]": lambda g: collectives.all_reduce(ones(3, 2), group=g),
    r"int32\[2, 3\]": lambda g: collectives.all_reduce(ones(2, 3, dtype="int32"), group=g),
    "max": lambda g: collectives.all_reduce(ones(2, 3), ReduceOp.MAX, g),
    "all_gather": lambda g: collectives.all_gather(ones(2, 3), group=g),
}


@pytest.mark.parametrize("difference", MISMATCHES)
def test_another_call(group, route, difference):
    x = ones(2, 3)
    call = MISMATCHES[difference] if RANK == 1 else lambda g: collectives.all_reduce(x, group=g)
    with pytest.raises(RuntimeError, match=f"rank 1 called [^)]*{difference}[^)]*\\), but rank 0"):
        call(group)
    assert x.sum().item() == 6
    assert_refused(group)


@pytest.mark.parametrize("other", ["two_shot", "paddle"])
def test_another_route(group, other):
    with (
        forced(other if RANK == 1 else None),
        pytest.raises(RuntimeError, match=f"rank 1 called .* by the route {other}"),
    ):
        meet(group)


def test_another_size_in_a_program(group, mode):
    with pytest.raises(RuntimeError, match="rank 1 called"):
        reduce_in(mode, group, 2 + (RANK == 1))


def test_errors_name_ranks_as_the_job_does():
    group = fresh_group([1, 2])
    if group is not None:
        with pytest.raises(RuntimeError, match=r"rank 2 called .*\[2\].* rank 1 called .*\[1\]"):
            collectives.all_reduce(ones(RANK), group=group)


def stall(group):
    """Rank 1 calls only once the others have given up, and must fail too."""
    if RANK == 1:
        meet()
    with timeout(0.3), pytest.raises(RuntimeError, match=r"after 0\.3 s waiting for rank 1 "):
        meet(group)
    if RANK != 1:
        meet()
    assert_refused(group)


def test_stalled_peer(group):
    stall(group)


def test_stalled_peer_on_paddles_connections(group):
    """What the others sent before they gave up may complete one call of the late rank."""
    with forced("paddle"):
        if RANK != 1:
            with timeout(0.3), pytest.raises(RuntimeError, match="waiting for rank 1 "):
                meet(group)
        meet()
        with pytest.raises(RuntimeError, match="waiting for rank 1 "):  # noqa: PT012
            meet(group)
            meet(group)


def test_peer_that_never_joins():
    stall(fresh_group())


def test_one_ranks_deadline_ends_the_others_wait(group):
    if RANK != 1:
        with timeout(0.3 if RANK == 0 else 100), pytest.raises(RuntimeError, match="for rank 1 "):
            meet(group)


def test_the_segment_has_no_name_that_could_outlive_the_job(group):
    mappings = Path("/proc/self/maps").read_text().splitlines()
    segments = [line for line in mappings if " /dev/shm/" in line]
    assert segments
    assert all(re.search(r" /dev/shm/#\d+ \(deleted\)$", line) for line in segments)


def test_late_peer_at_start_up_and_later():
    group = fresh_group()
    for _ in range(2):
        time.sleep(0.4 * (RANK == 1))
        meet(group)


@pytest.mark.parametrize("mode", ["dygraph", "pir", "old_ir"])
def test_ctrl_c(group, route, mode):
    if RANK != 0:
        return
    threading.Timer(0.7, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        reduce_in(mode, group, 2)
    assert_refused(group)


def test_a_signal_that_the_program_handles_does_not_end_the_wait(group):
    seen = []
    previous = signal.signal(signal.SIGINT, lambda *_: seen.append(True))
    timer = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    time.sleep(0.5 * (RANK == 1))
    meet(group)
    timer.join()
    signal.signal(signal.SIGINT, previous)
    assert seen == [True]


def test_a_signal_handler_cannot_use_the_group_whose_wait_it_interrupts(group):
    refusals = []

    def handler(*_):
        with pytest.raises(RuntimeError, match="another collective is in progress") as refusal:
            meet(group)
        refusals.append(refusal)
        meet()

    if RANK != 0:
        meet()
        meet(group)
        return
    previous = signal.signal(signal.SIGUSR1, handler)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGUSR1)).start()
    meet(group)
    signal.signal(signal.SIGUSR1, previous)
    assert refusals


def test_forked_child_is_refused(group):
    if (child := os.fork()) == 0:
        try:
            meet(group)
        except RuntimeError as error:
            os._exit(0 if "forked process" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    meet(group)


def test_bad_argument_sends_nothing(group):
    if RANK == 1:
        with pytest.raises(ValueError, match=f"evenly over {SIZE} ranks"):
            collectives.reduce_scatter(ones(SIZE + 1), group=group)
    meet(group)
