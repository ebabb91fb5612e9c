"""Hosts of three ranks, one and two, numbered across each other. The last test kills rank 5."""

import os
import signal
import threading

import numpy as np
import paddle
import pytest
from support.collectives import DTYPES, assert_identical, inputs_in_eighths
from support.jobs import JobWithoutLauncher
from support.ranks import (
    ON_HOST,
    RANK,
    SIZE,
    check_long_messages,
    check_reduce_to_each_rank,
    every_collective,
    fresh_group,
    meet,
    timeout,
)

import paddle_ext
from paddle_ext import collectives

JOBS = [
    JobWithoutLauncher(6, name, killed=5, hosts=((0, 3, 4), (1,), (2, 5)), shm_options=options)
    for name, options in [("ample_shm", "size=64m"), ("shm_for_two", "size=900k")]
]
pytestmark = [pytest.mark.ranks(*JOBS), pytest.mark.slow, ON_HOST]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("last", [0, 6])
def test_every_collective(dtype, last):
    arrays = inputs_in_eighths(0, SIZE, (SIZE, 2 * SIZE, last), dtype)
    x = paddle.to_tensor(arrays[RANK])
    assert collectives.route(x, collective="all_gather").name == "hierarchical"
    for result, array in every_collective(x, arrays):
        assert_identical(result.numpy(), array)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_long_messages(dtype):
    check_long_messages(None, dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_long_reduce(dtype):
    check_reduce_to_each_rank(dtype, 1_100_001)


def test_the_first_ranks_weights_reach_all():
    values = np.arange(700_001, dtype="f")
    weight = paddle.create_parameter(values.shape, "float32")
    weight.set_value(values + RANK)
    paddle_ext.DistributedFusedLamb(parameters=[weight])
    assert_identical(weight.numpy(), values)


def gather_until(victim, number, group=None):
    x = paddle.ones([1 << 21])
    if victim == RANK:
        threading.Timer(0.5, os.kill, (os.getpid(), number)).start()
    while True:
        collectives.all_gather(x, group=group)


def test_a_stall_in_the_middle_of_a_gather_ends_it_on_every_host():
    if collectives.route(paddle.ones([1]), group=fresh_group()).name != "hierarchical":
        pytest.skip("there is no shared memory left for another group")
    stalled = collectives.all_gather(paddle.to_tensor([os.getpid()]))[1].item()

    def rank_5_blames_another_host():
        meet(group := fresh_group())
        with timeout(2 if RANK == 5 else 3), pytest.raises(RuntimeError, match="timed out") as end:
            gather_until(1, signal.SIGSTOP, group)
        if RANK == 0:
            os.kill(stalled, signal.SIGCONT)
        blames = "may itself be waiting for another host" in str(end.value)
        return collectives.all_gather(paddle.to_tensor([int(blames)]))[5].item()

    # The signal may also land between two calls, where rank 5 waits for rank 1 itself.
    assert any(rank_5_blames_another_host() for _ in range(8))


def test_a_death_in_the_middle_of_a_gather_is_named_on_every_host():
    with pytest.raises(RuntimeError, match=r"rank 5 ha(s|ve) died"):
        gather_until(5, signal.SIGKILL)
