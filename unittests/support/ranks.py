"""For tests that run on several ranks."""

import functools
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist

from support import launch, reference
from support.modes import assert_close, assert_same, randoms

RANK, SIZE = dist.get_rank(), dist.get_world_size()


def grads_of(rank, step, dtypes=None):
    return randoms((rank, step), dtypes, scale=1 + rank)


def mean(grads_by_rank, dtypes=None):
    """Rounded to each dtype. A missing gradient counts as zero unless all are missing."""
    result = []
    for i, grads in enumerate(zip(*grads_by_rank, strict=True)):
        present = [grad for grad in grads if grad is not None]
        dtype = dtypes[i] if dtypes else "float64"
        result.append(reference.rounded(sum(present) / len(grads), dtype) if present else None)
    return result


def assert_ranks_agree(arrays, group=None):
    if group is not None and len(group.ranks) == 1:
        return
    parts = []
    dist.all_gather(
        parts, paddle.to_tensor(np.concatenate([np.ravel(a) for a in arrays])), group=group
    )
    assert_same([part.numpy() for part in parts], [parts[0].numpy()] * len(parts))


def assert_weights(run, expected, group=None):
    """A half weight may be one rounding step off, where its master lies near a tie."""
    ulps = {"float32": 0, "float16": 2**-10, "bfloat16": 2**-7}
    for weight, wanted, dtype in zip(run.weights(), expected, run.dtypes, strict=True):
        assert_close(
            [weight], [wanted], atol=1e-6 if dtype == "float32" else 1e-4, rtol=ulps[dtype]
        )
    assert_ranks_agree(run.weights(), group)


@functools.cache
def all_but_the_first():
    """A real paddle.distributed.new_group, made so that it cannot meet stale addresses.

    Every Gloo group publishes them under the same keys, so this one gets a store of its own.
    """
    ports = []
    dist.all_gather(ports, paddle.to_tensor([launch["free_port"]()]))
    store = RANK and paddle.base.core.TCPStore(
        "127.0.0.1", ports[1].item(), RANK == 1, SIZE - 1, 60
    )
    with mock.patch("paddle.distributed.collective._default_store", store):
        group = dist.new_group(list(range(1, SIZE)))
    dist.barrier()
    group.store = store  # it must outlive the slowest rank's connection
    return group
