"""Starts a script on several ranks of this machine, over loopback."""

from __future__ import annotations

import io
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Sequence
from contextlib import redirect_stderr
from pathlib import Path

LOOPBACK = "127.0.0.1"
INTERRUPTED = 130  # the status after Ctrl-C
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "PADDLE_DISTRI_BACKEND": "gloo"}
BAR_COLUMNS = "PROGRESS_BAR_COLUMNS"  # set for the workers if their output ends up on a terminal

warnings.filterwarnings("ignore", "No ccache found")  # which importing Paddle says


def is_worker() -> bool:
    return "PADDLE_TRAINER_ID" in os.environ


def join_ranks() -> None:
    """init_parallel_env, without its list of the flags that Paddle itself has changed."""
    import paddle.distributed as dist

    with redirect_stderr(io.StringIO()):
        dist.init_parallel_env()


def command(ranks: int, logs: Path, script: Sequence[str], *, on_gpus: bool = False) -> list[str]:
    """Run it with ENVIRONMENT. Without these options the launcher picks an outside address."""
    # Where it sees GPUs it wants one for each rank, so a rank on the CPU is given a missing one.
    sees_gpus = "CUDA_VISIBLE_DEVICES" in os.environ or Path("/dev/nvidiactl").exists()
    hide = ["env", f"CUDA_VISIBLE_DEVICES={','.join(['-1'] * ranks)}"]
    return [
        *(hide if sees_gpus and not on_gpus else ()),
        *(sys.executable, "-m", "paddle.distributed.launch"),
        *("--host", LOOPBACK, "--ips", LOOPBACK, "--start_port", str(free_port())),
        *("--nproc_per_node", str(ranks), "--log_dir", str(logs), "--log_level", "ERROR"),
        *script,
    ]


def worker_environment() -> dict[str, str]:
    defaults = {"GLOG_minloglevel": "2", "PYTHONWARNINGS": "ignore::UserWarning"}
    return {**defaults, **os.environ, **ENVIRONMENT}


def start_workers(ranks: int, *options: str) -> int:
    """Runs this script again on each rank, with `options` after its own.

    Shows the first rank's output as it comes, and every rank's after a failure. The launcher would
    show only one failed rank's, which may just say that it lost the rank with the real error.
    """
    environment = worker_environment()
    if sys.stdout.isatty():
        environment[BAR_COLUMNS] = str(shutil.get_terminal_size().columns)
    with tempfile.TemporaryDirectory() as folder:
        first, *others = (Path(folder, f"workerlog.{rank}") for rank in range(ranks))
        launcher = command(ranks, Path(folder), ["--log_level", "CRITICAL", *sys.argv, *options])
        with subprocess.Popen(launcher, env=environment, stdout=subprocess.DEVNULL) as job:
            try:
                status = _relay(first, job)
            except KeyboardInterrupt:
                job.wait()  # it got the signal too, and stops the workers
                return INTERRUPTED
        if status != 0:
            for rank, log in enumerate(others, 1):
                if log.exists() and (output := log.read_text(errors="replace").strip()):
                    print(f"\nRank {rank} wrote:\n{output}", file=sys.stderr)
            print(f"\nA rank failed, with exit status {status}.", file=sys.stderr)
        return status


def _relay(log: Path, job: subprocess.Popen[bytes]) -> int:
    log.touch()
    with log.open("rb") as output:
        while True:
            status = job.poll()
            sys.stdout.buffer.write(output.read())
            sys.stdout.flush()
            if status is not None:
                return status
            time.sleep(0.1)


def rank_environments(ranks: int) -> list[dict[str, str]]:
    """What the launcher would set for each rank, to start them some other way."""
    endpoints = [f"{LOOPBACK}:{free_port()}" for _ in range(ranks)]
    return [
        {
            **ENVIRONMENT,
            "PADDLE_TRAINER_ID": str(rank),
            "PADDLE_TRAINERS_NUM": str(ranks),
            "PADDLE_CURRENT_ENDPOINT": endpoint,
            "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        }
        for rank, endpoint in enumerate(endpoints)
    ]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])
