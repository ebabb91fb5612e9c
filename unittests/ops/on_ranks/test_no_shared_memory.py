"""/dev/shm is too small, or cannot be written."""

import warnings

import paddle
import pytest
from support.collectives import DTYPES, assert_identical, inputs
from support.jobs import JobWithoutLauncher
from support.ranks import ON_HOST, RANK, SIZE, every_collective, forced, fresh_group, meet

from paddle_ext import collectives

JOBS = [
    JobWithoutLauncher(2, "small_shm", shm_options="size=64k"),
    JobWithoutLauncher(2, "read_only_shm", shm_options="ro"),
]
pytestmark = [pytest.mark.ranks(*JOBS), ON_HOST]


def test_one_warning_for_all_groups():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for group in (None, fresh_group(), None):
            meet(group)
    (warning,) = caught
    assert "fall back" in str(warning.message)
    assert "/dev/shm" in str(warning.message)


def test_the_route_says_why():
    name, reason = collectives.route(paddle.ones([1]))
    assert name == "paddle"
    assert "rank 0 has no shared memory" in reason
    with forced("one_shot"), pytest.raises(ValueError, match="forced, but rank 0 has no shared"):
        meet()


@pytest.mark.parametrize("dtype", DTYPES)
def test_same_bits(dtype):
    arrays = inputs(0, SIZE, (SIZE, 30 * SIZE, 100 * SIZE), dtype)
    for result, array in every_collective(paddle.to_tensor(arrays[RANK]), arrays):
        assert_identical(result.numpy(), array)
