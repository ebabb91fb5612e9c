"""Two hosts on this machine: network namespaces joined by one link, each with its own /dev/shm."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest import mock

import pytest

from support.jobs import MAIN, Job

ADDRESSES = ["10.0.0.1", "10.0.0.2"]  # which exist only inside the namespaces
LINK = "link0"


def ip(*arguments):
    return subprocess.check_output(["ip", *arguments], text=True, stderr=subprocess.STDOUT)


class Hosts(ExitStack):
    def __enter__(self):
        self.names = [f"paddle-ext-{os.getpid()}-{host}" for host in range(2)]
        for name in self.names:
            try:
                ip("netns", "add", name)
            except (FileNotFoundError, subprocess.CalledProcessError):
                pytest.skip("needs iproute2, and the right to make network namespaces")
            self.callback(ip, "netns", "delete", name)
        peer = ["peer", LINK, "netns", self.names[1]]
        ip("-n", self.names[0], "link", "add", LINK, "type", "veth", *peer)
        for name, address in zip(self.names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", LINK)
            for device in ("lo", LINK):
                ip("-n", name, "link", "set", device, "up")
        return self

    def launch(self, ranks_per_host, logs, *script):
        """Starts Paddle's launcher on each host."""
        return [self._launch(host, ranks_per_host, logs / str(host), script) for host in range(2)]

    def _launch(self, host, ranks, logs, script):
        command = ["ip", "netns", "exec", self.names[host]]  # with mounts of its own
        command += ["sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && exec "$@"', "sh"]
        command += [sys.executable, "-m", "paddle.distributed.launch", "--log_dir", logs]
        command += ["--host", ADDRESSES[host], "--ips", ",".join(ADDRESSES)]
        command += ["--start_port", 29500, "--nproc_per_node", ranks, *script]
        settings = {"GLOO_SOCKET_IFNAME": LINK, "PADDLE_DISTRI_BACKEND": "gloo"}
        job = subprocess.Popen(list(map(str, command)), env={**os.environ, **settings})
        self.callback(_stop, job)
        return job

    def limit_link(self, megabits):
        """In each direction."""
        bucket = ["tbf", "rate", f"{megabits}mbit", "burst", "256kb", "latency", "20ms"]
        for name in self.names:
            subprocess.check_call(["tc", "-n", name, "qdisc", "add", "dev", LINK, "root", *bucket])

    def cut_link(self):
        ip("-n", self.names[0], "link", "set", LINK, "down")

    def bytes_sent(self, host):
        (link,) = json.loads(ip("-n", self.names[host], "-json", "-stats", "link", "show", LINK))
        return link["stats64"]["tx"]["bytes"]


def logs_in(folder):
    """Of two ranks on each host."""
    return [folder / f"{rank // 2}/workerlog.{rank % 2}" for rank in range(4)]


class JobOnLinkedHosts(Job):
    def run(self, folder, *files):
        with Hosts() as hosts, mock.patch.dict(os.environ, SHARED_FOLDER=str(folder)):
            launchers = hosts.launch(self.ranks // 2, folder, MAIN, *files)
            status = max(abs(launcher.wait(300)) for launcher in launchers)
        return status, [log.read_text() for log in logs_in(folder)]


def workers_of(launcher):
    children = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children")
    return sorted(map(int, children.read_text().split()))


def _stop(launcher):
    if launcher.poll() is not None:
        return
    for pid in [*workers_of(launcher), launcher.pid]:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    launcher.wait()
