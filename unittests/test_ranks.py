"""Starts the tests of on_ranks/ under paddle.distributed.launch, on loopback."""

import os
import re
import signal
import subprocess
import sys

import pytest
from support import ROOT, launch, reference
from support.modes import Run, assert_close, mixed, randoms


def run_job(command, timeout=400, **environment):
    """Returns the exit status and the output."""
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env={**os.environ, **launch["ENVIRONMENT"], **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as job:
        try:
            output, _ = job.communicate(timeout=timeout)
        finally:
            job.send_signal(signal.SIGINT)  # the launcher then stops its workers
    return job.returncode, output


def run_on_ranks(ranks, folder, *selection):
    logs = folder / f"logs-{ranks}"
    script = [str(ROOT / "unittests" / "on_ranks" / "main.py"), *selection]
    status, _ = run_job(launch["command"](ranks, logs, script), SHARED_FOLDER=str(folder))
    return status, [(logs / f"workerlog.{rank}").read_text() for rank in range(ranks)]


def assert_passed(status, logs):
    report = "\n".join(f"==== rank {rank}\n{log[-5000:]}" for rank, log in enumerate(logs))
    assert status == 0, report
    assert all(re.search(r"\d+ passed", log) for log in logs), report


@pytest.mark.parametrize("ranks", [2, 3])
def test_training(ranks, tmp_path):
    assert_passed(*run_on_ranks(ranks, tmp_path, "training.py", "checkpoints.py"))


def test_two_nodes_of_two_ranks(tmp_path):
    assert_passed(*run_on_ranks(4, tmp_path, "nodes.py"))


def test_killed_rank_fails_its_peer_and_the_last_checkpoint_resumes_on_one(tmp_path):
    status, logs = run_on_ranks(2, tmp_path, "killed.py")
    assert status != 0, logs
    assert (tmp_path / "survivor raised").exists(), logs
    dtypes = mixed("bfloat16")
    run, expected = Run("dygraph", randoms(9, dtypes), dtypes), reference.Lamb(randoms(0, dtypes))
    run.optimizer.load(tmp_path / "checkpoint")
    for seed in (1, 3):
        expected.step(randoms(seed, dtypes))
    assert_close(run.train([3]).masters(), expected.weights)


def test_demo_learns_a_text(tmp_path):
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog. " * 30)
    demo = [
        sys.executable,
        "examples/train_gpt.py",
        "--text",
        str(tmp_path / "text"),
        "--steps",
        "120",
    ]
    status, output = run_job(demo)
    assert status == 0, output
    first, last = map(float, re.search(r"fell from ([\d.]+) to (\d+\.\d+)", output).groups())
    assert last < first / 10
    assert "lazy dog. the quick brown" in output
