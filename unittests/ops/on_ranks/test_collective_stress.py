"""Calls back to back, with ranks that run ahead of each other at random."""

import time

import numpy as np
import paddle
import pytest
from support.modes import PLACE
from support.ranks import ON_HOST, RANK, SIZE, forced

from paddle_ext import collectives

pytestmark = [pytest.mark.ranks(2, 3, 4), ON_HOST]

RAMP = np.arange(400_000, dtype="f") % 1021


def stress(calls):
    common, own = np.random.default_rng(0), np.random.default_rng(1 + RANK)
    for call in range(calls):
        size = int(2 ** common.uniform(0, 18.6 if call % 20 == 0 else 13))
        ramp = RAMP[:size]
        x = paddle.Tensor((RANK + 1) * ramp + call, PLACE)
        if own.random() < 0.02:  # some beyond the time for which a peer spins
            time.sleep(own.uniform(0, 0.002))
        if common.random() < 0.8:
            result, wanted = collectives.all_reduce(x), SIZE * ((SIZE + 1) / 2 * ramp + call)
        else:
            result = collectives.all_gather(x)
            wanted = np.concatenate([(rank + 1) * ramp + call for rank in range(SIZE)])
        assert np.array_equal(result.numpy(), wanted), f"call {call} of {size} elements"


def test_ten_thousand_calls():
    stress(10_000)


@pytest.mark.parametrize("route", ["one_shot", "two_shot", "paddle"])
def test_one_route(route):
    with forced(route):
        stress(500)
