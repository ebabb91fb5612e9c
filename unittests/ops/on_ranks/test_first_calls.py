"""The job's first collectives come from two threads, in another order on rank 1."""

import pytest
from support.jobs import JobWithoutLauncher
from support.ranks import ON_HOST, RANK, meet
from support.threads import in_turn

JOBS = [
    JobWithoutLauncher(2, "unused", shm_options="size=64m"),
    JobWithoutLauncher(3, "unused_on_two_hosts", hosts=((0, 2), (1,)), shm_options="size=64m"),
]
pytestmark = [pytest.mark.ranks(*JOBS), pytest.mark.slow, ON_HOST]


def test_neither_thread_gets_a_result():
    for outcome in in_turn([meet, meet], [1, 0] if RANK == 1 else [0, 1]):
        assert "from another thread" in str(outcome.exception())
