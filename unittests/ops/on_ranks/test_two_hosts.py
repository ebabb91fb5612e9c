"""The even ranks share one /dev/shm, and the odd ranks another."""

from pathlib import Path

import paddle
import pytest
from support import reference
from support.collectives import DTYPES, assert_identical, inputs, inputs_in_eighths
from support.jobs import JobWithoutLauncher
from support.modes import Run, randoms
from support.ranks import (
    ON_HOST,
    RANK,
    SIZE,
    assert_weights,
    check_long_messages,
    check_reduce_to_each_rank,
    every_collective,
    fresh_group,
    grads_of,
    mean,
    meet,
    timeout,
)

from paddle_ext import collectives

JOB = JobWithoutLauncher(4, "two_hosts", hosts=((0, 2), (1, 3)), shm_options="size=64m")
pytestmark = [pytest.mark.ranks(JOB), ON_HOST]


def test_routes():
    x = paddle.ones([4])
    for collective in ("all_reduce", "reduce_scatter", "all_gather"):
        assert collectives.route(x, collective=collective).name == "hierarchical"
    assert collectives.route(x, collective="all_to_all").name == "paddle"
    for members, route in (([0, 2], "one_shot"), ([0, 1], "paddle")):
        if group := fresh_group(members):
            assert collectives.route(x, group=group).name == route


@pytest.mark.parametrize("members", [[0, 1, 2, 3], [1, 2, 3]])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_collective(members, dtype):
    if (group := fresh_group(members)) is None:
        return
    arrays = inputs_in_eighths(0, len(members), (12, 12, 12), dtype)
    x = paddle.to_tensor(arrays[group.rank])
    for result, array in every_collective(x, arrays, group.rank, group):
        assert_identical(result.numpy(), array)


def test_all_ranks_get_the_same_bits_of_a_long_message():
    arrays = inputs(1, SIZE, 2_500_001, "float32")
    result = collectives.all_reduce(paddle.to_tensor(arrays[RANK])).numpy()
    assert_identical(result, (arrays[0] + arrays[2]) + (arrays[1] + arrays[3]))


def test_long_messages_between_hosts_of_unequal_size():
    if group := fresh_group([1, 2, 3]):
        check_long_messages(group, "float32")


@pytest.mark.parametrize(
    ("collective", "copies"), [("all_reduce", 2), ("reduce_scatter", 1), ("all_gather", JOB.ranks)]
)
def test_a_host_sends_what_one_rank_would(collective, copies):
    def received():
        lines = Path("/proc/net/dev").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.split()[0] == "lo:")

    def traffic():
        meet()
        before = received()
        getattr(collectives, collective)(x)
        meet()
        return received() - before

    x = paddle.ones([(1 << 22) // copies])
    # Rank by rank it is three times as much. Other programs may use loopback too.
    assert any(traffic() < 1.5 * copies * x.size * 4 for _ in range(5))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_long_reduce(dtype):
    check_reduce_to_each_rank(dtype, 1_100_001)


def test_lamb():
    run, expected = Run("dygraph", randoms(RANK), clip=1.0), reference.Lamb(randoms(0), clip=1.0)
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
