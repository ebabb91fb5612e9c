"""For tests that run on several ranks."""

import functools
import itertools
import socket
from contextlib import contextmanager
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed.communication.group import Group

from paddle_ext import _native, collectives
from support import collectives as expected
from support import launch, reference
from support.modes import assert_close, assert_same, cpu_only, randoms

# The process that starts the jobs imports the tests too, only to list them.
RANK, SIZE = (dist.get_rank(), dist.get_world_size()) if launch["is_worker"]() else (0, 2)
TIMEOUT = 120  # so that a rank whose test failed does not hold up the others for long
ON_HOST = cpu_only("about shared memory, Gloo or the order of sums; a GPU's cases are in cuda/")
OPS = {name: collectives.ReduceOp[name.upper()] for name in expected.REDUCTIONS}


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


def assert_weights(run, weights, group=None):
    """A half weight may be one rounding step off, where its master lies near a tie."""
    ulps = {"float32": 0, "float16": 2**-10, "bfloat16": 2**-7}
    for weight, wanted, dtype in zip(run.weights(), weights, run.dtypes, strict=True):
        assert_close(
            [weight], [wanted], atol=1e-6 if dtype == "float32" else 1e-4, rtol=ulps[dtype]
        )
    assert_ranks_agree(run.weights(), group)


def visit_store(port):
    """Paddle's store logs that a client has left. The first time takes a lock, and aborts at exit.

    The tests' stores are never freed, so they may still be serving when a faster rank ends.
    """
    socket.create_connection(("127.0.0.1", port)).close()


def own_store(port, serves, size=1):
    store = paddle.base.core.TCPStore("127.0.0.1", port, serves, size, 60)
    if serves:
        visit_store(port)
    return store


@functools.cache
def all_but_the_first():
    """A real paddle.distributed.new_group, made so that it cannot meet stale addresses.

    Every Gloo group publishes them under the same keys, so this one gets a store of its own.
    """
    ports = []
    dist.all_gather(ports, paddle.to_tensor([launch["free_port"]()]))
    store = RANK and own_store(ports[1].item(), RANK == 1, SIZE - 1)
    with mock.patch("paddle.distributed.collective._default_store", store):
        group = dist.new_group(list(range(1, SIZE)))
    dist.barrier()
    group.store = store  # it must outlive the slowest rank's connection
    return group


_fresh_ids = itertools.count(1 << 20)


def fresh_group(members=range(SIZE)):
    """One that a test may break. All ranks call this, and those outside it get None."""
    group_id, members = next(_fresh_ids), list(members)
    if RANK not in members:
        return None
    _native.define_group(group_id, 0, members, members)
    return Group(members.index(RANK), group_id, members)


@contextmanager
def forced(route):
    collectives.force_route(route)
    try:
        yield
    finally:
        collectives.force_route(None)


@contextmanager
def timeout(seconds):
    collectives.set_timeout(seconds)
    try:
        yield
    finally:
        collectives.set_timeout(TIMEOUT)


def every_collective(x, arrays, rank=RANK, group=None):
    """Pairs of a result and what it must be, for an input with three axes."""
    reduced = {name: expected.all_reduce(arrays, name) for name in OPS}
    for name, op in OPS.items():
        yield collectives.all_reduced(x, op, group), reduced[name]
    for axis, name in enumerate(["sum", "mean", "max"]):
        yield (
            collectives.reduce_scatter(x, axis, OPS[name], group),
            np.split(reduced[name], len(arrays), axis)[rank],
        )
        yield collectives.all_gather(x, axis - 3, group), expected.all_gather(arrays, axis)
        for joined in range(3):
            yield (
                collectives.all_to_all(x, axis, joined, group),
                expected.all_to_all(arrays, rank, axis, joined),
            )


def check_long_messages(group, dtype):
    """Each part takes two chunks on the hierarchical route, which end within a row."""
    rank, size = (RANK, SIZE) if group is None else (group.rank, group.nranks)
    part = (1 << 20) // size // 4 + 1
    arrays = expected.inputs_in_eighths(0, size, (5, size * part), dtype)
    wanted = np.split(expected.all_reduce(arrays, "mean"), size, 1)
    result = collectives.reduce_scatter(paddle.to_tensor(arrays[rank]), 1, OPS["mean"], group)
    expected.assert_identical(result.numpy(), wanted[rank])
    for axis in (0, 1):
        whole = collectives.all_gather(result, axis, group)
        expected.assert_identical(whole.numpy(), expected.all_gather(wanted, axis))


def check_reduce_to_each_rank(dtype, size):
    """The collective that only the optimizer calls."""
    arrays = expected.inputs_in_eighths(0, SIZE, (size,), dtype)
    for owner in range(SIZE):
        values = paddle.to_tensor(arrays[RANK])
        _native.reduce(None, 0, (values.data_ptr(), size, dtype), "mean", owner)
        if owner == RANK:
            expected.assert_identical(values.numpy(), expected.all_reduce(arrays, "mean"))


def meet(group=None):
    """A barrier that checks its sum."""
    total = collectives.all_reduce(paddle.ones([1]), group=group).item()
    assert total == (SIZE if group is None else group.nranks)
