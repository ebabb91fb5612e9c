"""Checks, times and tunes the CUDA kernels on this machine's GPU.

Needs nvcc, CMake, Jinja2, NumPy, pybind11, pytest and PyYAML, and uses PyTorch and NCCL if they are
there. It needs neither Paddle nor a network.
"""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "unittests"))

import gpu_sweep  # noqa: E402
import gpu_tables  # noqa: E402
from support import gpu_build  # noqa: E402

ONE_RANK = [
    "test_formulas.py",
    "test_init.py",
    "test_lamb.py",
    "test_loss.py",
    "test_masks.py",
    "test_norms.py",
]
TWO_RANKS = "test_collectives.py::test_all_reduce_by_our_kernels[2]"
LIMIT_SECONDS = 420  # for one command


class StageError(Exception):
    pass


@dataclass(frozen=True)
class Check:
    work: Path
    build: str
    selection: str  # of cases or of variants
    results: Path

    def record(self, text: str) -> None:
        print(text, flush=True)
        with self.results.open("a", encoding="utf-8") as file:
            print(text, file=file)

    def run(self, *command: str | Path, build: str = "") -> None:
        environment = gpu_build.environment_for(self.work, build or self.build, ROOT / "benchmarks")
        # In a session of its own, so that its ranks can be ended with it.
        process = subprocess.Popen(
            command, cwd=gpu_build.CASES, env=environment, start_new_session=True
        )
        try:
            if status := process.wait(LIMIT_SECONDS):
                raise StageError(f"exit status {status}")
        except subprocess.TimeoutExpired:
            raise StageError(f"not finished in {LIMIT_SECONDS} s") from None
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    def pytest(self, *arguments: str) -> list[str]:
        return list(gpu_build.pytest_command("--processes", "-k", self.selection, *arguments))

    def measure(self, timings: list[gpu_tables.Timing], *arguments: str, build: str = "") -> None:
        """Adds to `timings` what was measured, even if the run then failed."""
        output = self.work / "timings.jsonl"
        output.unlink(missing_ok=True)
        try:
            self.run(sys.executable, "-m", "on_gpu", output, *arguments, build=build)
        finally:
            timings += gpu_tables.read(output)


def smoke(check: Check) -> None:
    check.run(*check.pytest("-m", "not large", *ONE_RANK, TWO_RANKS))


def timings(check: Check) -> None:
    measured: list[gpu_tables.Timing] = []
    try:
        check.measure(measured)
    finally:
        check.record(gpu_tables.of_timings(measured))


def cases(check: Check) -> None:
    check.run(*check.pytest("--durations=10"))


def sanitize(tool: str, files: list[str], check: Check) -> None:
    options = [f"--tool={tool}", "--error-exitcode=1", "--target-processes=all"]
    # Polling a busy stream counts as an error of the API, and every call is checked anyway.
    options.append("--report-api-errors=no")
    sanitizer = gpu_build.require_program("compute-sanitizer")
    check.run(sanitizer, *options, *check.pytest("-m", "not large", *files))


def sweep(check: Check) -> None:
    variants = [variant for variant in gpu_sweep.VARIANTS if check.selection in variant.name]
    if not variants:
        raise StageError(f"no variant has '{check.selection}' in its name")
    script = gpu_sweep.write_script(check.work / "sweep", check.build, variants)
    gpu_build.configure(check.work, SWEEP=script)
    gpu_build.build(check.work, *(variant.name for variant in variants))
    failed = []
    for family in dict.fromkeys(variant.family for variant in variants):
        builds = [check.build, *(variant.name for variant in variants if variant.family == family)]
        runs: dict[str, list[gpu_tables.Timing]] = {build: [] for build in builds}
        for build, measured in runs.items():
            try:
                check.measure(measured, "--only", family, build=build)
            except StageError as error:
                failed.append(f"{build}: {error}")
        check.record(gpu_tables.of_sweep(runs))
    if failed:
        raise StageError(", ".join(failed))


STAGES: dict[str, Callable[[Check], None]] = {
    "smoke": smoke,
    "timings": timings,
    "cases": cases,
    "memcheck": partial(sanitize, "memcheck", [*ONE_RANK, TWO_RANKS]),
    "racecheck": partial(sanitize, "racecheck", ONE_RANK),
    "synccheck": partial(sanitize, "synccheck", ONE_RANK),
    "sweep": sweep,
}


def run_stage(check: Check, name: str) -> bool:
    check.record(f"## {name}\n")
    start, failure = time.monotonic(), None
    try:
        STAGES[name](check)
    except (StageError, FileNotFoundError, RuntimeError) as error:
        failure = error
    outcome = f"FAILED ({failure})" if failure else "passed"
    check.record(f"{name}: {outcome} in {time.monotonic() - start:.0f} s\n")
    return failure is None


def prepare(check: Check) -> None:
    print(f"Building in {check.work}", flush=True)
    nvcc = {"WITH_NVCC": True} if check.build == "gpu" else {}
    try:
        gpu_build.configure(check.work, SWEEP="", **nvcc)
        gpu_build.build(check.work, check.build)
    except (FileNotFoundError, RuntimeError) as error:
        sys.exit(str(error))
    environment = gpu_build.environment_for(check.work, check.build)
    probe = [sys.executable, "-c", "import harness; print(harness.describe_devices())"]
    found = subprocess.run(probe, env=environment, capture_output=True, text=True, check=False)
    if found.returncode != 0:
        sys.exit(f"No GPU can be used (`make test-cuda` needs none):\n{found.stderr}")
    check.record(f"# {found.stdout}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(STAGES)}")
    parser.add_argument("--build", type=Path, default=ROOT / "build" / "check-gpu", help="a folder")
    parser.add_argument("--results", type=Path, help="a file to add to (default: in that folder)")
    parser.add_argument("--emulator", action="store_true", help="tries this script without a GPU")
    parser.add_argument("-k", default="", help="selects cases as pytest does, or variants by name")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.stages if name not in STAGES]:
        parser.error(f"there is no stage '{unknown[0]}'. Choose from {', '.join(STAGES)}")
    work = arguments.build.resolve()
    results = arguments.results or work / "results.md"
    results.parent.mkdir(parents=True, exist_ok=True)
    check = Check(work, "plain" if arguments.emulator else "gpu", arguments.k, results)

    prepare(check)
    failed = [name for name in arguments.stages or STAGES if not run_stage(check, name)]
    print(f"Failed: {', '.join(failed)}." if failed else "All passed.", f"See {results}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
