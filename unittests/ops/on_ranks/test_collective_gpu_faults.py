"""Faults that a GPU finds after the call has returned."""

import paddle
import pytest
from support.modes import ON_GPU
from support.ranks import RANK, TIMEOUT, forced, fresh_group, meet, timeout

from paddle_ext import collectives

pytestmark = [pytest.mark.ranks(2), pytest.mark.skipif(not ON_GPU, reason="only GPUs use NCCL")]


def test_a_mismatch_frees_a_rank_that_is_alone_in_nccl():
    """An empty tensor needs no sum, so nobody joins rank 1's."""
    meet()  # now, as a group's first use waits for the peers with no deadline of ours
    group = fresh_group()
    meet(group)
    with forced("paddle"), pytest.raises(RuntimeError, match="rank 1 called"):  # noqa: PT012
        collectives.all_reduce(paddle.ones([int(RANK == 1)]), group=group)
        collectives.synchronize()
    with timeout(TIMEOUT / 4):  # too short for rank 1 to get out by its own deadline
        meet()
