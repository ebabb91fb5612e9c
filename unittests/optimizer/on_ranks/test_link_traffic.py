"""Two hosts of two ranks, whose link carries nothing else."""

from pathlib import Path

import paddle
import pytest
from support.hosts import LINK, JobOnLinkedHosts
from support.ranks import meet

from paddle_ext import collectives

pytestmark = [pytest.mark.ranks(JobOnLinkedHosts(4, "linked")), pytest.mark.slow]

HOSTS, ELEMENTS, REPEATS = 2, 3_000_000, 5
ONE_CROSSING = ELEMENTS * (HOSTS - 1) / HOSTS  # in elements, from each host


def sent_by_a_host(action, repeats=REPEATS):
    """The mean of the two."""

    def total():
        meet()
        lines = Path("/proc/net/dev").read_text().splitlines()
        fields = next(line.split() for line in lines if line.split()[0] == f"{LINK}:")
        meet()
        return int(fields[1]) + int(fields[9])

    before = total()
    for _ in range(repeats):
        action()
    return (total() - before) / repeats / HOSTS


def parameter(dtype):
    weight = paddle.create_parameter([ELEMENTS], "float32")
    return paddle.base.framework.EagerParamBase.from_tensor(weight.astype(dtype))


# Gradients cross twice as float32, or once if they are sharded, and the weights once.
@pytest.mark.parametrize(
    ("dtype", "options", "bytes_of_an_element"),
    [
        ("float32", {}, 2 * 4 + 4),
        ("bfloat16", {}, 2 * 4 + 2),
        ("float32", {"shard_gradients": True}, 4 + 4),
        ("float32", {"nproc_per_node": 2}, 2 * 4),
        ("float32", {"nproc_per_node": 2, "use_hierarchical_allreduce": True}, 2 * 4),
    ],
)
def test_a_step(rule, dtype, options, bytes_of_an_element):
    weight = parameter(dtype)
    optimizer = rule.build(parameters=[weight], **options)

    def step():
        weight.astype("float32").sum().backward()
        optimizer.step()

    step()
    sent = sent_by_a_host(step)
    assert sent == pytest.approx(bytes_of_an_element * ONE_CROSSING, rel=0.02)


def test_the_first_weights_cross_once(rule):
    weights = [parameter("float32")]
    sent = sent_by_a_host(lambda: rule.build(parameters=weights), repeats=1)
    assert sent == pytest.approx(4 * ONE_CROSSING, rel=0.02)


@pytest.mark.parametrize(
    ("collective", "size"), [("reduce_scatter", ELEMENTS), ("all_gather", ELEMENTS // 4)]
)
def test_half_of_an_all_reduce_crosses_once(collective, size):
    sent = sent_by_a_host(lambda: getattr(collectives, collective)(paddle.ones([size])))
    assert sent == pytest.approx(4 * ONE_CROSSING, rel=0.02)
