"""A whole training step on two ranks beside stock Paddle: its time, and a rank's peak memory."""

from __future__ import annotations

import argparse
import functools
import json
import resource
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import paddle
import paddle.distributed as dist
from common import example, print_table
from paddle.distributed.fleet.utils import recompute
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients
from ranks import launch, seconds_each

import paddle_ext
from paddle_ext import _ext_ops

gpt2 = example("gpt2")
RANKS, MIB = 2, 1 << 20


class Workload(NamedTuple):
    config: Any
    batch: int  # on each rank
    length: int


WORKLOADS = {
    "distilgpt2": Workload(gpt2.Config(50257, 1024, n_embd=768, n_head=12, n_layer=6), 2, 128),
    "long GPT": Workload(gpt2.Config(1024, 512, n_embd=256, n_head=4, n_layer=12), 2, 512),
}
OURS, OURS_WITHOUT_RECOMPUTE = "paddle_ext, everything on", "paddle_ext, recompute off"
OURS_EAGER = "paddle_ext, only the optimizer"
STOCK, STOCK_TRACED, STOCK_RECOMPUTED = "DataParallel", "with to_static", "with fleet.recompute"
CONTENDERS = (OURS, OURS_WITHOUT_RECOMPUTE, OURS_EAGER, STOCK, STOCK_TRACED, STOCK_RECOMPUTED)
FLOOR = "floor"


def training_step(contender: str, workload: Workload) -> Callable[[], float]:
    paddle.seed(0)
    model = gpt2.GPT2(workload.config)
    params = model.parameters()
    settings = {"parameters": params, "grad_clip": paddle.nn.ClipGradByGlobalNorm(1.0)}
    if contender in (OURS, OURS_WITHOUT_RECOMPUTE, OURS_EAGER):
        optimizer = paddle_ext.DistributedFusedLamb(1e-3, **settings)
    else:
        optimizer = paddle.optimizer.Lamb(1e-3, always_adapt=True, **settings)
    if contender in (OURS, OURS_WITHOUT_RECOMPUTE):
        model = paddle_ext.to_static(model, recompute=contender == OURS)
    if contender == STOCK_TRACED:
        model = paddle.jit.to_static(model, full_graph=True)
    if contender in (STOCK, STOCK_TRACED):
        model = paddle.DataParallel(model)
    if contender == STOCK_RECOMPUTED:
        for block in model.h:
            block.forward = functools.partial(recompute, block.forward)
    random = np.random.default_rng(dist.get_rank())

    def step() -> float:
        batch = random.integers(
            workload.config.vocab_size, size=(workload.batch, workload.length + 1)
        )
        loss = model(paddle.to_tensor(batch[:, :-1]), paddle.to_tensor(batch[:, 1:]))
        loss.backward()
        if contender == STOCK_RECOMPUTED:  # which DataParallel does not support
            fused_allreduce_gradients(params, None)
        optimizer.step()
        optimizer.clear_grad()
        return float(loss)

    return step


def products_alone(workload: Workload) -> Callable[[], None]:
    """The step's matrix products: one for each in the forward pass, and two in the backward."""
    config, length = workload.config, workload.length
    tokens, width, heads = workload.batch * length, config.n_embd, workload.batch * config.n_head
    head = width // config.n_head
    layer = [(1, tokens, width, n * width) for n in (3, 1, 4)] + [(1, tokens, 4 * width, width)]
    layer += [(heads, length, head, length), (heads, length, length, head)]
    sizes = [*layer * config.n_layer, (1, tokens, width, config.vocab_size)]
    operands = {
        (b, m, k, n): [paddle.rand(shape) for shape in ([b, m, k], [b, k, n], [b, m, n])]
        for b, m, k, n in set(sizes)
    }

    def step() -> None:
        for x, y, gradient in map(operands.__getitem__, sizes):
            _ext_ops.product(x, y)
            _ext_ops.product(gradient, y, transpose_y=True)
            _ext_ops.product(x, gradient, transpose_x=True)

    return step


def peak_rss_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def work(name: str, contender: str, steps: int, report: Path) -> None:
    dist.init_parallel_env()
    workload, idle = WORKLOADS[name], peak_rss_mib()
    step = products_alone(workload) if contender == FLOOR else training_step(contender, workload)
    losses = [step()]
    seconds = [seconds_each(lambda _: losses.append(step()), 1) for _ in range(steps)]
    mine = {"losses": losses, "seconds": seconds, "peak": peak_rss_mib(), "idle": idle}
    (report / f"{dist.get_rank()}.json").write_text(json.dumps(mine))


def measure(name: str, contender: str, steps: int) -> list[dict[str, Any]]:
    """In a job of its own, since a process never forgets its peak."""
    with tempfile.TemporaryDirectory() as folder:
        options = ["--workloads", name, "--steps", str(steps), "--job", contender, folder]
        if launch(RANKS, [__file__, *options]) != 0:
            sys.exit(f"{contender} failed on {name}")
        return [json.loads(file.read_text()) for file in sorted(Path(folder).iterdir())]


def compare(name: str, rounds: int, steps: int) -> None:
    reports: dict[str, list[dict[str, Any]]] = {each: [] for each in (*CONTENDERS, FLOOR)}
    for _ in range(rounds):  # in turn, so that all see the same neighbours
        for contender, found in reports.items():
            found += measure(name, contender, steps)
    for contender in CONTENDERS:
        if not np.allclose(reports[contender][0]["losses"], reports[STOCK][0]["losses"], rtol=1e-4):
            sys.exit(f"{contender} does not train as {STOCK} does on {name}")
    ms = {
        contender: 1e3 * statistics.median(s for each in found for s in each["seconds"])
        for contender, found in reports.items()
    }
    mib = {contender: max(each["peak"] for each in found) for contender, found in reports.items()}
    with paddle.LazyGuard():
        size = sum(4 * p.size for p in gpt2.GPT2(WORKLOADS[name].config).parameters()) / MIB
    # Paddle itself, the weights, their gradients, and a rank's share of the two moments.
    mib[FLOOR] = reports[FLOOR][0]["idle"] + size * (2 + 2 / RANKS)
    rows = ([each, f"{ms[each]:,.0f}", f"{mib[each]:,.0f}"] for each in reports)
    print_table(f"{name}, {RANKS} ranks of 1 thread", ["Step", "ms", "Peak RSS, MiB"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=3, help="timed in a round, after a first one")
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    for each in args.workloads:
        if args.job:
            work(each, args.job[0], args.steps, Path(args.job[1]))
        else:
            compare(each, args.rounds, args.steps)
