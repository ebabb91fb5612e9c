"""Float32 gradients of half parameters are not rounded on their way between ranks."""

import paddle
import pytest
from paddle.distributed import fleet
from support import fleet as divided
from support.master_grad import Job, by_both_means, own_amp_state  # noqa: F401
from support.modes import (
    assert_same,
)
from support.ranks import RANK, SIZE

import paddle_ext

pytestmark = [pytest.mark.ranks(2), by_both_means]


@pytest.mark.parametrize("wrap", [paddle.nn.Sequential, paddle.DataParallel, paddle_ext.to_static])
def test_matches_float64(rule, means, wrap):
    job = Job(rule, means, wrap=wrap, ranks=(RANK, SIZE))
    job.step(1).check()
    job.step(2, 3).check()
    job.step(4, 5, set_to_zero=False).check()
    job.step(6).check()


def test_resumes_within_an_accumulation(rule, means, folder):
    job, resumed = (
        Job(rule, means, ranks=(RANK, SIZE), gradient_accumulation_steps=2) for _ in "ab"
    )
    job.step(1, 2).optimizer.save(folder)
    job.step(3).check()
    resumed.optimizer.load(folder)
    assert_same(resumed.step(3).weights(), job.weights())


def test_under_fleets_wrapper(rule, means):
    with divided.initialised(dp=SIZE):
        job = Job(rule, means, ranks=(RANK, SIZE))
        job.optimizer = fleet.distributed_optimizer(job.optimizer)
        job.step(1, 2).check()
        job.step(3, 4).check()
