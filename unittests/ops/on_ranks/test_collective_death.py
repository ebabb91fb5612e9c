"""Rank 1 is killed. The short deadline would show in the message if its death went unnoticed."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.jobs import JobWithoutLauncher
from support.modes import Run, randoms
from support.ranks import ON_HOST, RANK, forced, fresh_group, meet, timeout

pytestmark = [pytest.mark.ranks(JobWithoutLauncher(3, "one_dies", killed=1)), ON_HOST]


def test_every_survivor_names_the_dead_rank():
    shared, networked, idle, survivors = (*(fresh_group() for _ in range(3)), fresh_group([0, 2]))
    run = Run("pir", randoms(0)).train([1])
    for group in (shared, networked, idle):
        meet(group)
    if RANK == 1:
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)

    def expect_death(action, *arguments):
        with pytest.raises(RuntimeError, match="rank 1 has died"):
            action(*arguments)

    with timeout(2.5), ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(expect_death, meet, shared)
        time.sleep(0.2)
        with forced("paddle"):
            expect_death(meet, networked)
        waiting.result()
        expect_death(meet, idle)
        expect_death(meet, fresh_group())
        expect_death(run.train, [2])
    meet(survivors)
