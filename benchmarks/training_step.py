"""A whole training step with AdamW beside stock Paddle and PyTorch: its time and peak memory.

Each contender runs in a process of its own, on as many cores as OMP_NUM_THREADS says.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from results import Result
from step_workloads import WORKLOADS, Workload, batches

OURS, OURS_WITHOUT_RECOMPUTE, STOCK = "paddle_ext", "recompute=False", "stock Paddle"
PEERS = ("PyTorch", "torch.compile")
FLOOR = "floor"
CONTENDERS = (OURS, OURS_WITHOUT_RECOMPUTE, STOCK, *PEERS, FLOOR)
THREADS = int(os.environ.setdefault("OMP_NUM_THREADS", "1"))
WARM_UP = 2  # steps, in which traces are made and allocators settle


def step_of(contender: str, workload: Workload) -> Callable[..., float]:
    """A process imports only its own framework, which counts towards its memory."""
    if contender in PEERS:
        import step_torch

        return step_torch.training_step(workload, compiles=contender == "torch.compile")
    import step_paddle

    if contender == FLOOR:
        return step_paddle.products_alone(workload)
    options = None if contender == STOCK else {"recompute": contender == OURS}
    return step_paddle.training_step(workload, options)


def work(name: str, contender: str, steps: int) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-THREADS:])
    step, data = step_of(contender, WORKLOADS[name]), batches(WORKLOADS[name])
    losses, seconds = [step(*next(data)) for _ in range(WARM_UP)], []
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far, such as a compiler's
    for _ in range(steps):
        batch, start = next(data), time.perf_counter()
        losses.append(step(*batch))
        seconds.append(time.perf_counter() - start)
    (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    print(json.dumps({"losses": losses, "seconds": seconds, "mib": int(peak) / 1024}))


def measure(name: str, contender: str, steps: int) -> Any:
    options = ["--workloads", name, "--steps", str(steps), "--job", contender]
    output = subprocess.check_output([sys.executable, __file__, *options], timeout=900)
    return json.loads(output.splitlines()[-1])


def compare(name: str, contenders: list[str], rounds: int, steps: int) -> None:
    from common import print_table

    reports: dict[str, list[Any]] = {each: [] for each in contenders}
    for _ in range(rounds):  # in turn, so that all see the same neighbours
        for contender, found in reports.items():
            found.append(measure(name, contender, steps))
    losses = {each: found[0]["losses"] for each, found in reports.items() if each != FLOOR}
    tolerance = 1e-2 if WORKLOADS[name].dropout else 1e-4  # each draws masks of its own
    if not all(
        np.allclose(each, next(iter(losses.values())), tolerance) for each in losses.values()
    ):
        sys.exit(f"the contenders do not train alike on {name}: {losses}")
    ms = {
        contender: 1e3 * statistics.median(s for each in found for s in each["seconds"])
        for contender, found in reports.items()
    }
    mib = {contender: max(each["mib"] for each in found) for contender, found in reports.items()}
    rows = ([each, f"{ms[each]:,.0f}", f"{mib[each]:,.0f}" * (each != FLOOR)] for each in reports)
    print_table(f"{name}, threads: {THREADS}", ["Step", "ms", "Peak RSS, MiB"], rows)
    if THREADS == 1 and {OURS_WITHOUT_RECOMPUTE, STOCK, FLOOR} <= ms.keys():
        peer = min(ms.keys() & PEERS, key=ms.__getitem__, default="")
        figures = ms[OURS_WITHOUT_RECOMPUTE], ms[STOCK], ms[FLOOR], ms.get(peer), peer
        Result(f"Step of {name} without recompute", "ms", *figures).record()


if __name__ == "__main__":
    usable = [x for x in CONTENDERS if x not in PEERS or importlib.util.find_spec("torch")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=usable, default=usable)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--steps", type=int, default=3, help="timed in a round")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    args = parser.parse_args()
    for each in args.workloads:
        if args.job:
            work(each, args.job, args.steps)
        else:
            compare(each, args.contenders, args.rounds, args.steps)
