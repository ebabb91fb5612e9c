"""A whole training step with AdamW beside stock Paddle and PyTorch: its time and its memory.

Each contender runs in a process of its own, on as many cores as OMP_NUM_THREADS says.
"""

from __future__ import annotations

import argparse
import ctypes
import importlib.util
import json
import os
import re
import statistics
import subprocess
import sys
import time
import timeit
from pathlib import Path
from typing import Any

import numpy as np
from results import Step
from step_workloads import WORKLOADS, Trainer, Workload, batches

OURS, OURS_WITHOUT_RECOMPUTE, STOCK = "paddle_ext", "recompute=False", "stock Paddle"
PEERS = ("PyTorch", "torch.compile")
CONTENDERS = (OURS, OURS_WITHOUT_RECOMPUTE, *PEERS, STOCK)
THREADS = int(os.environ.setdefault("OMP_NUM_THREADS", "1"))
MODELS = Path(__file__).resolve().parents[1] / "build" / "models"  # where PaddleNLP is
MIB = 1 << 20
MEMORY = {"peak": "Peak RSS, MiB", "files": "Libraries in that", "activations": "Activations, MiB"}


def trainer_of(contender: str, workload: Workload) -> Trainer:
    """A process imports only its own framework, which counts towards its memory."""
    if contender in PEERS:
        import step_torch

        return step_torch.trainer(workload, compiles=contender == "torch.compile")
    sys.path.insert(0, str(MODELS))
    import step_paddle

    options = None if contender == STOCK else {"recompute": contender == OURS}
    return step_paddle.trainer(workload, options)


def work(name: str, contender: str, steps: int) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-THREADS:])
    step, data = trainer_of(contender, WORKLOADS[name]), batches(WORKLOADS[name])
    losses, seconds = [step(*next(data))], []  # this step traces or compiles
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far, such as a compiler's
    for _ in range(steps):
        batch, before, start = next(data), step.allocated(), time.perf_counter()
        loss = step.forward(*batch)
        forward_seconds = time.perf_counter() - start
        activations, start = step.allocated() - before, time.perf_counter()
        losses.append(step.update(loss))
        del loss
        seconds.append(forward_seconds + time.perf_counter() - start)
    status = Path("/proc/self/status").read_text()
    peak, files = (int(kib) / 1024 for kib in re.findall(r"(?:VmHWM|RssFile):\s*(\d+)", status))
    memory = {"peak": peak, "files": files, "activations": activations / MIB}
    print(json.dumps({"losses": losses, "seconds": seconds, **memory}), flush=True)


def measure(name: str, contender: str, steps: int) -> Any:
    steps = 1 if contender == STOCK else steps  # it is slow, and never a close call
    options = ["--workloads", name, "--steps", str(steps), "--job", contender]
    output = subprocess.check_output([sys.executable, __file__, *options], timeout=1800)
    return json.loads(output.splitlines()[-1])


def peak_rate() -> float:
    """The most floating-point operations that one core does in a second."""
    from common import compile_library

    run = compile_library("fma_peak.cc").MultiplyAndAdd
    run.restype = ctypes.c_int64

    def operations() -> int:
        return int(run(ctypes.c_int64(10**7), ctypes.byref(ctypes.c_float(0.5))))

    return operations() / min(
        timeit.repeat(operations, timer=time.thread_time, number=1, repeat=20)
    )


def require_same_losses(name: str, reports: dict[str, list[Any]]) -> None:
    losses = {each: found[0]["losses"] for each, found in reports.items()}
    longest = max(losses.values(), key=len)
    tolerance = 1e-2 if WORKLOADS[name].dropout else 1e-4  # each draws masks of its own
    if not all(np.allclose(each, longest[: len(each)], tolerance) for each in losses.values()):
        sys.exit(f"the contenders do not train alike on {name}: {losses}")


def compare(name: str, contenders: list[str], rounds: int, steps: int, rate: float) -> None:
    from common import print_table

    reports: dict[str, list[Any]] = {each: [] for each in contenders}
    for _ in range(rounds):  # in turn, so that all see the same neighbours
        for contender, found in reports.items():
            found.append(measure(name, contender, steps))
    require_same_losses(name, reports)
    figures = {
        contender: {
            "ms": 1e3 * statistics.median(s for each in found for s in each["seconds"]),
            **{part: max(each[part] for each in found) for part in MEMORY},
        }
        for contender, found in reports.items()
    }
    floor = 1e3 * WORKLOADS[name].operations() / (rate * THREADS)
    rows = [[each, *(f"{x:,.0f}" for x in figures[each].values())] for each in figures]
    rows.append([f"floor, at {rate / 1e9:.0f} GFLOP/s a core", f"{floor:,.0f}", "", "", ""])
    print_table(f"{name}, threads: {THREADS}", ["Step", "ms", *MEMORY.values()], rows)
    Step(name, THREADS, floor, figures).record()


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None or (MODELS / package).is_dir()


def can_run(contender: str, workload: Workload) -> bool:
    needed = ("torch", "transformers") if contender in PEERS else ("paddle", "paddlenlp")
    return all(map(is_installed, needed[: 1 + workload.is_from_library]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    usual = CONTENDERS if THREADS == 1 else CONTENDERS[:-1]
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=usual)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--steps", type=int, default=3, help="timed in a round")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        work(args.workloads[0], args.job, args.steps)
        sys.exit()
    rate = peak_rate()
    for name in args.workloads:
        usable = [each for each in args.contenders if can_run(each, WORKLOADS[name])]
        if usable != list(args.contenders):
            print(f"\n{name} leaves out the contenders whose libraries are not installed")
        if usable:
            compare(name, usable, args.rounds, args.steps, rate)
