"""Starts a benchmark on several ranks of this machine, and times them in step."""

from __future__ import annotations

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping

import paddle
import paddle.distributed as dist
from common import example

from paddle_ext import collectives

Repeat = Callable[[int], object]  # runs something that many times

_launch = example("launch")
_LONGEST_RUN_S = 900


def join(ranks: int, *, under_mpi: bool = False) -> None:
    """Returns in each rank. The process that started them exits."""
    if not _launch.is_worker():
        sys.exit(launch(ranks, sys.argv, under_mpi=under_mpi))
    dist.init_parallel_env()


def launch(ranks: int, script: list[str], *, under_mpi: bool = False) -> int:
    with tempfile.TemporaryDirectory() as logs:
        use_mpi = under_mpi and has_mpi()
        command = _mpirun(ranks, script) if use_mpi else _launch.command(ranks, logs, script)
        return subprocess.call(command, env=_launch.worker_environment(), timeout=_LONGEST_RUN_S)


def has_mpi() -> bool:
    return bool(shutil.which("ompi_info") and shutil.which("mpicxx"))


def _mpirun(ranks: int, script: list[str]) -> list[str]:
    command = ["mpirun", "--oversubscribe", "--bind-to", "none"]
    command += ["--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"]
    command += ["--allow-run-as-root"] * (os.geteuid() == 0)
    for environment in _launch.rank_environments(ranks):
        settings = [f"{name}={value}" for name, value in environment.items()]
        command += ["-n", "1", "env", *settings, sys.executable, *script, ":"]
    return command[:-1]


def repeated(action: Callable[[], object]) -> Repeat:
    def repeat(count: int) -> None:
        for _ in range(count):
            action()

    return repeat


def median_seconds(contenders: Mapping[str, Repeat], rounds: int = 15) -> dict[str, float]:
    """For one call on the slowest rank. The contenders take turns, in batches of about 30 ms."""
    counts = {}
    for name, repeat in contenders.items():
        repeat(1)
        counts[name] = 1
        while counts[name] * seconds_each(repeat, counts[name]) < 0.02:
            counts[name] *= 2
    times = [
        {name: seconds_each(repeat, counts[name]) for name, repeat in contenders.items()}
        for _ in range(rounds)
    ]
    return {name: statistics.median(sample[name] for sample in times) for name in contenders}


def seconds_each(repeat: Repeat, count: int) -> float:
    _slowest(0)
    start = time.perf_counter()
    repeat(count)
    return _slowest((time.perf_counter() - start) / count)


def _slowest(seconds: float) -> float:
    tensor = paddle.to_tensor(seconds, "float64")
    return float(collectives.all_reduce(tensor, collectives.ReduceOp.MAX).item())
