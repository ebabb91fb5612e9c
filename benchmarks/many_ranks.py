"""A rank's memory and traffic in each way to train: predicted, and checked on 2 and 4 ranks.

It fails if a run is further from its prediction than TOLERANCE, or if sharded parameters miss their
target. Then it predicts for a large model on many ranks.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import json
import os
import socket
import struct
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import paddle
import paddle.distributed as dist
import step_paddle
from common import example, print_table
from ranks import launch
from step_workloads import Workload, batches

import paddle_ext
from paddle_ext import collectives, sharding

SMALL = Workload("llama", 64, 8, 768, 8, 2048, batch=1, length=16)
LARGE = Workload("llama", 32000, 32, 4096, 32, 11008, batch=1, length=4096)
TOLERANCE, MIB, GIB = 0.1, 1 << 20, 1 << 30


class Way(NamedTuple):
    sharded: str  # what the data ranks divide: "moments", also "gradients", or also "parameters"
    tensor: int = 1  # ranks that share each product

    def __str__(self) -> str:
        option = "" if self.sharded == "moments" else f"`shard_{self.sharded}=True`"
        parts = [f"Tensor parallelism over {self.tensor}" * (self.tensor > 1), option]
        return " and ".join(filter(None, parts)) or "The optimizer alone"


def ways(tensor: int) -> list[Way]:
    alone = [Way("moments"), Way("gradients"), Way("parameters")]
    return [*alone, Way("moments", tensor), Way("parameters", tensor)]


def sizes(model: Workload) -> tuple[int, int]:
    """The bytes of all weights, and of the largest layer's, in float32."""
    layer = 4 * model.width * (4 * model.width + 3 * model.inner)
    words = 4 * model.words * model.width
    return model.layers * layer + 2 * words, max(layer, words)


def predict(model: Workload, way: Way, ranks: int) -> tuple[float, float]:
    """The bytes that a rank holds apart from activations, and those that it sends in a step."""
    data = ranks // way.tensor
    weights, layer = (size / way.tensor for size in sizes(model))
    held, crossings = {
        "moments": (2 * weights + 2 * weights / data, 3),
        "gradients": (weights + 3 * weights / data, 2),
        "parameters": (4 * weights / data + 4 * layer * (data > 1), 3),
    }[way.sharded]
    # The ranks that share a product have one batch between them, of all their tokens.
    activation = 4 * model.batch * way.tensor * model.length * model.width
    all_reduces = 4 * model.layers * 2 * activation * (way.tensor - 1) / way.tensor
    return held, crossings * weights * (data - 1) / data + all_reduces


def bytes_received() -> int:
    """On all TCP connections of this process. On average a rank sends as many."""
    collectives.all_reduce(paddle.ones([1]))
    total = 0
    for name in os.listdir("/proc/self/fd"):  # noqa: PTH208
        with contextlib.suppress(OSError, struct.error):
            if Path("/proc/self/fd", name).is_socket():
                with socket.socket(fileno=os.dup(int(name))) as link:
                    info = link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
                total += struct.unpack_from("Q", info, 128)[0]  # tcpi_bytes_received
    return total


def measure(way: Way) -> list[float]:
    gc.collect()
    core, ranks = paddle.base.core, dist.get_world_size()
    before = core.host_memory_stat_current_value("Allocated", 0)
    model = paddle_ext.to_static(step_paddle.build(SMALL), recompute=False)
    for block in model.h if way.tensor > 1 else ():
        for linear in (block.q, block.k, block.v, block.gate, block.up):
            sharding.constrain(linear.weight, (None, "mp"))
        for linear in (block.o, block.down):
            sharding.constrain(linear.weight, ("mp", None))
    if way.tensor > 1 or way.sharded == "parameters":
        grid = [list(range(first, first + way.tensor)) for first in range(0, ranks, way.tensor)]
        mesh = dist.ProcessMesh(grid, dim_names=["dp", "mp"])
        sharding.parallelize(model, mesh, "dp", shard_parameters=way.sharded == "parameters")
    optimizer = paddle_ext.DistributedFusedAdamW(
        parameters=model.parameters(),
        shard_gradients=way.sharded == "gradients",
        overlap_allreduce=False,  # which over a network takes another copy of the gradients
    )
    step, batch = (
        step_paddle.stepping(model, optimizer),
        next(batches(SMALL._replace(batch=way.tensor))),
    )
    for _ in range(2):
        step(*batch)
    core.host_memory_stat_reset_peak_value("Allocated", 0)
    received = bytes_received()
    step(*batch)
    received = bytes_received() - received
    held = core.host_memory_stat_peak_value("Allocated", 0) - before
    rows = collectives.all_gather(paddle.to_tensor([[held, received]], "float64"), 0).numpy()
    return [rows[:, 0].max(), rows[:, 1].mean()]


def checked_ways(ranks: int) -> list[Way]:
    return [way for way in ways(2) if ranks > way.tensor]


def work(report: Path) -> None:
    example("launch").join_ranks()
    collectives.force_route("paddle")  # so that every byte crosses a socket
    results = [measure(way) for way in checked_ways(dist.get_world_size())]
    if dist.get_rank() == 0:
        report.write_text(json.dumps(results))


def check() -> list[str]:
    """Returns what is wrong."""
    rows, faults = [], []
    for ranks in (2, 4):
        with tempfile.NamedTemporaryFile("r") as report:
            if launch(ranks, [__file__, "--job", report.name]) != 0:
                sys.exit(f"the job of {ranks} ranks failed")
            results: list[Any] = json.load(report)
        for way, measured in zip(checked_ways(ranks), results, strict=True):
            pairs = list(zip(measured, predict(SMALL, way, ranks), strict=True))
            if any(abs(found / predicted - 1) > TOLERANCE for found, predicted in pairs):
                faults.append(f"{way} on {ranks} ranks is not as predicted")
            target = ""
            if way.sharded == "parameters":
                weights, layer = sizes(SMALL)
                # Weights, gradients and two moments, and two layers' weights and gradients.
                limit = 1.15 * 4 * weights / ranks + 2 * 2 * layer / way.tensor
                faults += [f"{way} on {ranks} ranks misses its target"] * (measured[0] > limit)
                target = f"{limit / MIB:.0f}"
            figures = [f"{size / MIB:.0f}" for pair in pairs for size in pair]
            rows.append([str(way), str(ranks), *figures[:2], target, *figures[2:]])
    header = ["Way", "Ranks", "Peak, MiB", "Predicted", "Target", "Sent, MiB", "Predicted"]
    print_table(f"A Llama with {sizes(SMALL)[0] / MIB:.0f} MiB of weights", header, rows)
    return faults


def extrapolate() -> None:
    counts = (8, 16, 64, 256, 1024)
    for column, title in enumerate(("GiB that a rank holds", "GiB that a rank sends in a step")):
        rows = [
            [str(way), *(f"{predict(LARGE, way, n)[column] / GIB:.1f}" for n in counts)]
            for way in ways(8)
        ]
        header = ["Ranks", *(f"{n:,}" for n in counts)]
        print_table(f"{title}, with {sizes(LARGE)[0] / GIB:.1f} GiB of weights", header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", type=Path, help=argparse.SUPPRESS)
    if job := parser.parse_args().job:
        work(job)
    else:
        wrong = check()
        extrapolate()
        sys.exit("\n".join(wrong) or None)
