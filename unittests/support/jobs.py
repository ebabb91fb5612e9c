"""Runs the tests of on_ranks/ in several processes, on loopback."""

import os
import re
import shlex
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import paddle
import pytest

from support import ROOT, launch

MAIN = str(ROOT / "unittests" / "on_ranks" / "main.py")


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


def backend_for(ranks):
    """With Gloo, Paddle puts the ranks on the CPU."""
    if not paddle.get_device().startswith("gpu"):
        return {}
    if paddle.device.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    return {"PADDLE_DISTRI_BACKEND": "nccl", "NCCL_SOCKET_IFNAME": "lo"}


def run_on_ranks(ranks, folder, *selection):
    """Under paddle.distributed.launch. Returns the exit status and each rank's output."""
    logs = folder / f"logs-{ranks}"
    nccl = backend_for(ranks)
    command = launch["command"](ranks, logs, [MAIN, *selection], on_gpus=bool(nccl))
    status, _ = run_job(command, SHARED_FOLDER=str(folder), **nccl)
    return status, [(logs / f"workerlog.{rank}").read_text() for rank in range(ranks)]


def assert_passed(status, logs):
    report = "\n".join(f"==== rank {rank}\n{log[-5000:]}" for rank, log in enumerate(logs))
    assert status == 0, report
    assert all(re.search(r"^\d+ passed", log, re.MULTILINE) for log in logs), report


def run_on_hosts(hosts, folder, *selection, shm_options=None):
    """Returns each rank's output. No launcher stops the others when one dies.

    `hosts` lists the ranks of each. With `shm_options`, each mounts a /dev/shm of its own.
    """
    isolate = ["unshare", "--map-root-user", "--mount"] if shm_options else []
    mount = f"mount -t tmpfs -o {shm_options} tmpfs /dev/shm || exit;" if shm_options else ""
    if isolate and run_job(["sh", "-c", shlex.join([*isolate, "sh", "-c", mount])])[0] != 0:
        pytest.skip("needs mount namespaces")
    environments = launch["rank_environments"](sum(map(len, hosts)))
    logs = [folder / f"rank-{rank}.log" for rank in range(len(environments))]

    def start(rank):
        settings = [f"{name}={value}" for name, value in environments[rank].items()]
        command = ["timeout", "-sKILL", "300", "env", *settings, sys.executable, MAIN, *selection]
        return f"{shlex.join(command)} > {shlex.quote(str(logs[rank]))} 2>&1 &"

    def run_host(ranks):
        script = " ".join([mount, *map(start, ranks), "wait"])
        run_job([*isolate, "sh", "-c", script], SHARED_FOLDER=str(folder))

    with ThreadPoolExecutor(len(hosts)) as pool:
        list(pool.map(run_host, hosts))
    return [log.read_text() for log in logs]
