"""Starts a script on several ranks of this machine, over loopback."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

LOOPBACK = "127.0.0.1"
INTERRUPTED = 130  # the status after Ctrl-C, from when on the launcher relays no output
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "PADDLE_DISTRI_BACKEND": "gloo"}


def is_worker() -> bool:
    return "PADDLE_TRAINER_ID" in os.environ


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
    if {"AuthenticAMD", "avx2", "fma"} <= set(Path("/proc/cpuinfo").read_text().split()):
        # Otherwise Paddle's MKL multiplies matrices there with SSE2, at a third of the speed.
        defaults["MKL_DEBUG_CPU_TYPE"] = "5"
    return {**defaults, **os.environ, **ENVIRONMENT}


def start_workers(ranks: int, *options: str) -> int:
    """Runs this script again on each rank, with `options` after its own."""
    # The launcher relays a worker's output line by line, so a live bar goes around it.
    terminal = ["--terminal", os.ttyname(sys.stderr.fileno())] if sys.stderr.isatty() else []
    with tempfile.TemporaryDirectory() as logs:
        launcher = command(ranks, Path(logs), [*sys.argv, *options, *terminal])
        with subprocess.Popen(launcher, env=worker_environment()) as job:
            try:
                return job.wait()
            except KeyboardInterrupt:
                job.wait()  # it got the signal too, and stops the workers
                return INTERRUPTED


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
