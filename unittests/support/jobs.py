"""The ways of starting rank_main.py in several processes of this machine."""

import os
import shlex
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import pytest

from support import ROOT, launch

MAIN = str(ROOT / "unittests" / "rank_main.py")
JOB_TIMEOUT = 1500  # each case has a shorter limit of its own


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


@dataclass(frozen=True)
class Job:
    """Ranks under paddle.distributed.launch, on loopback.

    Cases with equal jobs share their processes, so those that need their own give a `name`.
    """

    ranks: int
    name: str = ""
    environment: dict = field(default_factory=dict, hash=False)
    killed: int | None = None  # a rank that the job's last case kills

    def __str__(self):
        return f"{self.ranks}_ranks_{self.name}".rstrip("_")

    def run(self, folder, *files):
        """Returns the exit status and each rank's output."""
        logs, nccl = folder / "logs", self._backend()
        command = launch["command"](self.ranks, logs, [MAIN, *files], on_gpus=bool(nccl))
        settings = {"SHARED_FOLDER": str(folder), **nccl, **self.environment}
        status, _ = run_job(command, JOB_TIMEOUT, **settings)
        return status, [(logs / f"workerlog.{rank}").read_text() for rank in range(self.ranks)]

    def _backend(self):
        """With Gloo, Paddle puts the ranks on the CPU."""
        import paddle

        if not paddle.get_device().startswith("gpu"):
            return {}
        if paddle.device.cuda.device_count() < self.ranks:
            pytest.skip(f"needs {self.ranks} GPUs")
        return {"PADDLE_DISTRI_BACKEND": "nccl", "NCCL_SOCKET_IFNAME": "lo"}


@dataclass(frozen=True)
class JobWithoutLauncher(Job):
    """Nothing stops the other ranks when one dies.

    `hosts` lists the ranks of each. With `shm_options`, each mounts a /dev/shm of its own.
    """

    hosts: tuple = ()
    shm_options: str = ""

    def run(self, folder, *files):
        isolate, mount = [], ""
        if self.shm_options:
            isolate = ["unshare", "--map-root-user", "--mount"]
            mount = f"mount -t tmpfs -o {self.shm_options} tmpfs /dev/shm || exit;"
            if run_job(["sh", "-c", shlex.join([*isolate, "sh", "-c", mount])])[0] != 0:
                pytest.skip("needs mount namespaces")
        environments = launch["rank_environments"](self.ranks)
        logs = [folder / f"rank-{rank}.log" for rank in range(self.ranks)]

        def start(rank):
            settings = [f"{name}={value}" for name, value in environments[rank].items()]
            command = ["timeout", "-sKILL", "300", "env", *settings, sys.executable, MAIN, *files]
            return f"{shlex.join(command)} > {shlex.quote(str(logs[rank]))} 2>&1 & rank{rank}=$!;"

        def run_host(ranks):
            waits = [f"wait $rank{rank} || status=$?;" for rank in ranks if rank != self.killed]
            script = " ".join(
                [mount, *map(start, ranks), "status=0;", *waits, "wait; exit $status"]
            )
            command = [*isolate, "sh", "-c", script]
            return run_job(command, SHARED_FOLDER=str(folder), **self.environment)[0]

        hosts = self.hosts or [range(self.ranks)]
        with ThreadPoolExecutor(len(hosts)) as pool:
            status = max(pool.map(run_host, hosts), key=abs)
        return status, [log.read_text() for log in logs]
