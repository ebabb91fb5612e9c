"""Training on 2 hosts of 2 ranks, under Paddle's launcher."""

import os
import re
import signal
import time

import numpy as np
import pytest
from support.finetune import command, losses, tiny_job, wait_for_step
from support.hosts import Hosts, logs_in, workers_of
from support.jobs import run_job

pytestmark = pytest.mark.slow
STEPS, DEADLINE = 120, 10


@pytest.fixture
def hosts():
    with Hosts() as hosts:
        yield hosts


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Its arguments, and the losses of one undisturbed rank."""
    folder = tmp_path_factory.mktemp("model")
    arguments = [*tiny_job(folder)[0], "--steps", STEPS, "--save-every", 5, "--rate", 0.002]
    status, output = run_job(command(*arguments, "--output", folder, "--ranks", 1))
    assert status == 0, output
    return arguments, losses(folder)


@pytest.mark.parametrize("fault", ["killed rank", "cut link"])
def test_survivors_say_why_they_end_and_fewer_ranks_resume(hosts, job, tmp_path, fault):
    arguments, expected = [*job[0], "--output", tmp_path], job[1]
    launchers = hosts.launch(2, tmp_path, *arguments, "--timeout", DEADLINE)
    wait_for_step(tmp_path, 12, *launchers)
    if fault == "cut link":
        hosts.cut_link()
        survivors, cause = 4, rf"timed out after {DEADLINE} s waiting for rank \d"
    else:
        os.kill(workers_of(launchers[1])[1], signal.SIGKILL)
        survivors, cause = 3, "rank 3 has died"
    latest = time.time() + 1.8 * DEADLINE  # room for a step, but not for a second wait
    assert all(launcher.wait(DEADLINE + 60) != 0 for launcher in launchers)

    for log in logs_in(tmp_path)[:survivors]:
        assert re.search(rf"RuntimeError: .*{cause}", log.read_text()), log.read_text()
        assert log.stat().st_mtime < latest

    status, output = run_job(command(*arguments, "--ranks", 2))
    assert status == 0, output
    assert 10 <= int(re.search(r"Resuming after step (\d+)", output)[1]) < STEPS
    np.testing.assert_allclose(losses(tmp_path), expected, rtol=1e-4)


def test_a_host_sends_what_the_formula_says(hosts, tmp_path):
    arguments, parameters = tiny_job(tmp_path, width=256)

    def sent(steps):
        before, output = hosts.bytes_sent(1), tmp_path / str(steps)
        launchers = hosts.launch(2, output, *arguments, "--steps", steps, "--output", output)
        assert [launcher.wait(300) for launcher in launchers] == [0, 0]
        return hosts.bytes_sent(1) - before

    host_count = 2
    formula = 3 * 4 * parameters * (host_count - 1) / host_count
    measured = (sent(21) - sent(1)) / 20
    print(f"{measured / formula:.4f} of the formula's {formula:.0f} bytes")
    assert measured == pytest.approx(formula, rel=0.02)
