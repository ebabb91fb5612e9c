"""Runs ../cases on the emulator."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from planted_bugs import BUGS
from support import gpu_build

SMALL = ["-m", "not large"]
# The sanitizers' runs have other seeds, and so other schedules. The last field is the fewest cases
# that must pass, so that a mistake in selecting them cannot pass for success.
RUNS = {
    "thread": ("thread", [*SMALL, "--seed=1"], 85),
    "plain": ("plain", [], 100),
    "address": ("address", [*SMALL, "--seed=2"], 85),
    "thread_on_8_ranks": ("thread", ["test_collectives.py::test_all_reduce_by_our_kernels[8]"], 1),
    "address_on_8_ranks": ("address", ["test_collectives.py", "-k", "by_our_kernels and 8"], 1),
    "traffic": ("traffic", ["-k", "bytes_that"], 2),
    **{
        f"schedules_{seed}": ("plain", ["-k", "by_our_kernels or peer", f"--seed={seed}"], 14)
        for seed in (3, 4)
    },
}


@pytest.fixture(scope="module")
def pool():
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        yield pool


@pytest.fixture(scope="module")
def runs(work, pool):
    gpu_build.build(work, "plain", "address", "thread", "traffic")
    return {
        name: pool.submit(gpu_build.run_emulated, work, build, *arguments, sanitizer=build)
        for name, (build, arguments, _) in RUNS.items()
    }


@pytest.fixture(scope="module")
def runs_with_bugs(work, pool):
    gpu_build.build(work, *BUGS)
    return {
        name: pool.submit(gpu_build.run_emulated, work, name, "-x", bug.case, sanitizer=bug.build)
        for name, bug in BUGS.items()
    }


@pytest.mark.parametrize("name", RUNS)
def test_the_cases_pass(runs, name):
    result = runs[name].result()
    assert result.returncode == 0, result.stdout
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) >= RUNS[name][2]


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_found(runs_with_bugs, name):
    result = runs_with_bugs[name].result()
    assert result.returncode != 0
    assert BUGS[name].symptom in result.stdout


ON_HOST_MEMORY = """
import threading, harness, numpy as np
harness.emulator.use_host_memory()
source, results = np.arange(20000, dtype="f") / 64, np.zeros((4, 20000), "f2")

def convert(target):
    harness.convert(*((a.ctypes.data, a.size, a.dtype.name) for a in (target, source)), 0)

for target in results:
    thread = threading.Thread(target=convert, args=(target,))
    thread.start()
    thread.join()
print((results == source.astype("f2")).all())
"""


def test_kernels_can_run_at_once_on_another_librarys_memory(work):
    gpu_build.build(work, "plain")
    environment = gpu_build.environment_for(work, "plain")
    command = [sys.executable, "-c", ON_HOST_MEMORY]
    assert subprocess.check_output(command, env=environment, text=True, timeout=60) == "True\n"
