"""The even ranks share one /dev/shm, and the odd ranks another."""

from pathlib import Path

import numpy as np
import paddle
import pytest
from support import reference
from support.collectives import DTYPES, FLOATS, assert_identical, inputs
from support.modes import Run, randoms
from support.ranks import (
    RANK,
    SIZE,
    assert_weights,
    every_collective,
    forced,
    fresh_group,
    grads_of,
    mean,
    meet,
    timeout,
)

from paddle_ext import collectives


def test_routes():
    x = paddle.ones([4])
    assert collectives.route(x).name == "hierarchical"
    assert collectives.route(x, collective="all_gather").name == "paddle"
    for members, route in (([0, 2], "one_shot"), ([0, 1], "paddle")):
        if group := fresh_group(members):
            assert collectives.route(x, group=group).name == route


@pytest.mark.parametrize("members", [[0, 1, 2, 3], [1, 2, 3]])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_collective(members, dtype):
    """In eighths, so that float32 sums are exact in any order and half sums are not."""
    if (group := fresh_group(members)) is None:
        return
    arrays = inputs(0, len(members), (12, 12, 12), dtype)
    if dtype in FLOATS:
        arrays = [reference.stored(np.rint(reference.loaded(a) * 999) / 8, dtype) for a in arrays]
    x = paddle.to_tensor(arrays[group.rank])
    for result, array in every_collective(x, arrays, group.rank, group):
        assert_identical(result.numpy(), array)


def test_all_ranks_get_the_same_bits_of_a_long_message():
    arrays = inputs(1, SIZE, 2_500_001, "float32")
    result = collectives.all_reduce(paddle.to_tensor(arrays[RANK])).numpy()
    assert_identical(result, (arrays[0] + arrays[2]) + (arrays[1] + arrays[3]))


def test_a_host_sends_what_one_rank_would():
    def received():
        lines = Path("/proc/net/dev").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.split()[0] == "lo:")

    def traffic(route):
        meet()
        before = received()
        with forced(route):
            collectives.all_reduce(paddle.ones([1 << 22]))
        meet()
        return received() - before

    # Two copies of the message against six. Other programs may use loopback too.
    assert min(traffic(None) for _ in range(3)) < 0.5 * traffic("paddle")


def test_lamb():
    run, expected = Run("dygraph", randoms(0), clip=1.0), reference.Lamb(randoms(0), clip=1.0)
    for step in range(3):
        run.step(grads_of(RANK, step))
        expected.step(mean([grads_of(rank, step) for rank in range(SIZE)]))
    assert_weights(run, expected.weights)


def test_a_mismatch_on_the_other_host_is_named():
    with pytest.raises(RuntimeError, match=r"rank 3 called all_reduce\(float32\[2\]"):
        collectives.all_reduce(paddle.ones([1 + (RANK == 3)]), group=fresh_group())
    meet()


def test_a_stall_on_the_other_host_is_named():
    group = fresh_group()
    meet(group)
    if RANK != 3:
        with timeout(0.5), pytest.raises(RuntimeError, match="waiting for rank 3 "):
            meet(group)
    meet()
