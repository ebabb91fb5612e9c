"""Hosts of three ranks, one and two, numbered across each other. The last test kills rank 5."""

import os
import signal
import threading

import numpy as np
import paddle
import pytest
from support.collectives import DTYPES, assert_identical, inputs_in_eighths
from support.ranks import (
    RANK,
    SIZE,
    check_long_messages,
    every_collective,
    fresh_group,
    meet,
    timeout,
)

import paddle_ext
from paddle_ext import collectives


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("last", [0, SIZE])
def test_every_collective(dtype, last):
    arrays = inputs_in_eighths(0, SIZE, (SIZE, 2 * SIZE, last), dtype)
    x = paddle.to_tensor(arrays[RANK])
    assert collectives.route(x, collective="all_gather").name == "hierarchical"
    for result, array in every_collective(x, arrays):
        assert_identical(result.numpy(), array)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_long_messages(dtype):
    check_long_messages(None, dtype)


def test_the_first_ranks_weights_reach_all():
    values = np.arange(700_001, dtype="f")
    weight = paddle.create_parameter(values.shape, "float32")
    weight.set_value(values + RANK)
    paddle_ext.DistributedFusedLamb(parameters=[weight])
    assert_identical(weight.numpy(), values)


def gather_until_rank_5_gets(number, group):
    x = paddle.ones([1 << 21])
    if RANK == 5:
        threading.Timer(0.5, os.kill, (os.getpid(), number)).start()
    while True:
        collectives.all_gather(x, group=group)


def test_a_stall_in_the_middle_of_a_gather_ends_it_on_every_host():
    group = fresh_group()
    last = collectives.all_gather(paddle.to_tensor([os.getpid()]), group=group)[5].item()
    with timeout(3), pytest.raises(RuntimeError, match="timed out after 3 s") as caught:
        gather_until_rank_5_gets(signal.SIGSTOP, group)
    if RANK == 0:
        os.kill(last, signal.SIGCONT)
    meet()
    if "waiting for rank 0" in str(caught.value):  # which is healthy
        assert "may itself be waiting for another host" in str(caught.value)


def test_a_death_in_the_middle_of_a_gather_is_named_on_every_host():
    with pytest.raises(RuntimeError, match=r"rank 5 ha(s|ve) died"):
        gather_until_rank_5_gets(signal.SIGKILL, None)
