"""A whole training step on two hosts with a slow link: its time, its traffic and its memory.

The hosts are network namespaces of this machine, which takes root and iproute2.
"""

from __future__ import annotations

import argparse
import gc
import importlib
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import paddle
import paddle.distributed as dist
from common import ROOT, example, print_table

import paddle_ext
from paddle_ext import collectives

sys.path.append(str(ROOT / "unittests"))
hosts = importlib.import_module("support.hosts")

WIDTH, WARM_UP, MIB = 512, 2, 1 << 20
CONTENDERS: dict[str, dict[str, Any] | None] = {
    "DataParallel and Paddle's AdamW": None,
    "ours, overlap_allreduce=False": {"overlap_allreduce": False},
    "ours": {},
    "ours, nproc_per_node=1": {"nproc_per_node": 1},
    "ours, shard_gradients=True": {"shard_gradients": True},
}


def bytes_on_link() -> int:
    """In both directions, once both ranks are here."""
    collectives.all_reduce(paddle.ones([1]))
    folder = Path("/sys/class/net", hosts.LINK, "statistics")
    return sum(int((folder / f"{way}_bytes").read_text()) for way in ("rx", "tx"))


def measure(options: dict[str, Any] | None, arguments: argparse.Namespace) -> list[float]:
    """Seconds before the step and in it, bytes from each host, and the peak of allocated bytes."""
    gc.collect()
    memory = paddle.base.core
    before = memory.host_memory_stat_current_value("Allocated", 0)
    memory.host_memory_stat_reset_peak_value("Allocated", 0)
    layer = paddle.nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, dropout=0.0)
    model = paddle.nn.TransformerEncoder(layer, arguments.layers)
    if options is None:
        optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
        model = paddle.DataParallel(model)
    else:
        optimizer = paddle_ext.DistributedFusedAdamW(parameters=model.parameters(), **options)
    batch, samples = paddle.randn([arguments.tokens // 64, 64, WIDTH]), []
    for _ in range(WARM_UP + arguments.steps):
        sent, start = bytes_on_link(), time.perf_counter()
        model(batch).square().mean().backward()
        middle = time.perf_counter()
        optimizer.step()
        optimizer.clear_grad()
        end = time.perf_counter()
        samples.append((end - start, end - middle, (bytes_on_link() - sent) / 2))
    medians = map(statistics.median, zip(*samples[WARM_UP:], strict=True))
    return [*medians, memory.host_memory_stat_peak_value("Allocated", 0) - before]


def work(arguments: argparse.Namespace) -> None:
    example("launch").join_ranks()
    results = {name: measure(options, arguments) for name, options in CONTENDERS.items()}
    if dist.get_rank() == 0:
        Path(os.environ["RESULTS"]).write_text(json.dumps(results))


def main(arguments: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder, hosts.Hosts() as pair:
        speed = "an unlimited link"
        if shutil.which("tc"):
            pair.limit_link(arguments.megabits)
            speed = f"a link of {arguments.megabits} Mbit/s"
        results = Path(folder, "results.json")
        os.environ.update(example("launch").worker_environment(), RESULTS=str(results))
        launchers = pair.launch(1, Path(folder), "--log_level", "ERROR", *sys.argv)
        if any(launcher.wait(900) for launcher in launchers):
            sys.exit("a rank failed")
        rows = [
            [name, *(f"{1e3 * s:.0f}" for s in row[:2]), *(f"{b / MIB:.0f}" for b in row[2:])]
            for name, row in json.loads(results.read_text()).items()
        ]
    title = f"{arguments.layers} layers of width {WIDTH}, {arguments.tokens} tokens a rank, {speed}"
    header = ["optimizer", "whole step, ms", "after backward, ms", "MiB sent a host", "peak MiB"]
    print_table(title, header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in {"layers": 8, "tokens": 256, "steps": 5, "megabits": 1000}.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    if example("launch").is_worker():
        work(parser.parse_args())
    else:
        try:
            main(parser.parse_args())
        except hosts.pytest.skip.Exception as reason:
            print(f"\nThe slow link was not measured: it {reason}.")
