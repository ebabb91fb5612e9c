"""Markdown tables of what benchmarks/on_gpu has measured."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Timing = dict[str, Any]  # as in benchmarks/on_gpu/timing.py


def read(path: Path) -> list[Timing]:
    """As much as a run has written, even if it then failed."""
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def table(head: list[str], rows: Iterable[list[str]]) -> str:
    rule = ["---", *["---:"] * (len(head) - 1)]
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, rule, *rows))


def share(timing: Timing) -> str:
    return f"{timing['copy_seconds'] / timing['seconds']:.0%}"


def of_timings(timings: list[Timing]) -> str:
    def row(timing: Timing) -> list[str]:
        ours = timing["seconds"]
        peers = (f"{name} {time / ours:.2f}x" for name, time in timing["peers"].items())
        speed = f"{timing['moved'] / ours / 1e9:,.0f}"
        return [timing["name"], f"{ours * 1e6:,.1f}", speed, share(timing), "; ".join(peers)]

    return table(["Kernel", "µs", "GB/s", "Of a copy", "PyTorch's time"], map(row, timings))


def of_sweep(runs: dict[str, list[Timing]]) -> str:
    """Each kernel's share of a copy's bandwidth, with a column for each run."""
    shares = [{timing["name"]: share(timing) for timing in run} for run in runs.values()]
    return table(
        ["Kernel", *runs], ([name, *(run.get(name, "") for run in shares)] for name in shares[0])
    )
