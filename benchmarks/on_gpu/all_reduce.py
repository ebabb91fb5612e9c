"""Our routes on float16, with a GPU for each rank."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import harness
import numpy as np
from support.gpu import ranks
from support.gpu.calls import call_of
from support.gpu.device import emulator

from .timing import Timing, beside, seconds

BYTES = [4096] if emulator else [4096, 65536, 500_000, 1_000_000, 8_000_000]


def time_on_rank(rank: Any, report: Path) -> None:
    group, times = rank.group(outbox=0), []
    for size in BYTES:
        values = np.random.default_rng(rank.index).standard_normal(size // 2).astype("float16")
        source, target = (rank.device.put(values).address for _ in range(2))
        call = partial(group.run, call_of("all_reduce", values), source, target)
        for route in ("one_shot", "two_shot"):
            rank.settings.force(route)
            times.append((route, size, seconds(call, group.synchronize)))
    if rank.index == 0:
        report.write_text(json.dumps(times))


def timings(torch: Any) -> Iterator[Timing]:
    count = 2 if emulator else min(harness.device_count(), 8)
    if count < 2:
        print("The all-reduce is not timed: ranks that share a GPU only take turns.")
        return
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "times.json")
        (ranks.as_emulated_ranks if emulator else ranks.as_processes)(count, time_on_rank, report)
        for route, size, ours in json.loads(report.read_text()):
            yield beside(f"{route} of {size:,} bytes on {count} GPUs", ours, 2 * size, torch)
