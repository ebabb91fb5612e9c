"""Proves the CUDA kernels on this machine's GPU: builds them, runs the cases, runs
compute-sanitizer, and benchmarks.

Needs nvcc, CMake, NumPy, pybind11 and pytest, and uses PyTorch if it is there. It needs neither
Paddle nor a network.
"""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "unittests"))

from support import gpu_build  # noqa: E402

ONE_RANK = ["test_init.py", "test_lamb.py", "test_norms.py"]
SANITIZED = {
    "memcheck": [*ONE_RANK, "test_collectives.py::test_all_reduce_by_our_kernels[2]"],
    "racecheck": ONE_RANK,
    "synccheck": ONE_RANK,
}


@dataclass(frozen=True)
class Stage:
    name: str
    command: list[str] | None  # None if its tool is missing
    limit_seconds: int


def plan(emulator: bool, selection: list[str]) -> list[Stage]:
    cases = gpu_build.pytest_command("--processes", *selection)
    stages = [Stage("cases", cases, 600)]
    sanitizer = gpu_build.find_program("compute-sanitizer")
    for tool, files in SANITIZED.items():
        options = [f"--tool={tool}", "--error-exitcode=1", "--target-processes=all"]
        # Polling a busy stream counts as an error of the API, and every call is checked anyway.
        command = [sanitizer, *options, "--report-api-errors=no", *cases, "-m", "not large", *files]
        stages.append(Stage(tool, command if sanitizer else None, 300))
    benchmarks = [sys.executable, str(ROOT / "benchmarks" / "gpu.py"), *["--tiny"] * emulator]
    return [*stages, Stage("benchmarks", benchmarks, 300)]


def run(stage: Stage, environment: dict[str, str]) -> str:
    if stage.command is None:
        return "NOT RUN, as compute-sanitizer was not found"
    print(f"\n== {stage.name}", flush=True)
    start = time.monotonic()
    # In a session of its own, so that its ranks can be ended with it.
    process = subprocess.Popen(
        stage.command, cwd=gpu_build.CASES, env=environment, start_new_session=True
    )
    try:
        status = process.wait(stage.limit_seconds)
    except subprocess.TimeoutExpired:
        return f"FAILED to finish in {stage.limit_seconds} s"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    return f"{'FAILED' if status else 'passed'} in {time.monotonic() - start:.0f} s"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build" / "check-gpu", help="a folder")
    parser.add_argument("--emulator", action="store_true", help="tries this script without a GPU")
    parser.add_argument("-k", metavar="EXPRESSION", help="selects cases, as pytest does")
    arguments = parser.parse_args()
    work, target = arguments.build.resolve(), "plain" if arguments.emulator else "gpu"

    print(f"Building in {work}", flush=True)
    try:
        gpu_build.configure(work, **({} if arguments.emulator else {"WITH_NVCC": True}))
        gpu_build.build(work, target)
    except (FileNotFoundError, RuntimeError) as error:
        sys.exit(str(error))
    environment = gpu_build.environment_for(work, target)
    probe = [sys.executable, "-c", "import harness; harness.use_device_of_rank(0)"]
    found = subprocess.run(probe, env=environment, capture_output=True, text=True, check=False)
    if found.returncode != 0:
        sys.exit(f"No GPU can be used (`make test-cuda` needs none):\n{found.stderr}")

    selection = ["-k", arguments.k] if arguments.k else []
    outcomes = {s.name: run(s, environment) for s in plan(arguments.emulator, selection)}
    print("", *(f"{name}: {outcome}" for name, outcome in outcomes.items()), sep="\n")
    return 0 if all(outcome.startswith("passed") for outcome in outcomes.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
