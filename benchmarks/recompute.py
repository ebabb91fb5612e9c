"""Memory and time of a 12-layer GPT's step with recompute, beside Paddle's hand annotation."""

from __future__ import annotations

import argparse
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import paddle
from common import print_table
from paddle import nn
from paddle.base import core
from paddle.distributed.fleet.utils import recompute as fleet_recompute
from results import Result

import paddle_ext
from paddle_ext import passes

LAYERS, BATCH, LENGTH, WIDTH, HEADS, VOCABULARY = 12, 4, 256, 64, 2, 64
TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, (BATCH, LENGTH))
MIB = 1 << 20


class Model(nn.Layer):  # type: ignore[misc]
    def __init__(self, dropout: float, layers: int = LAYERS, by_hand: bool = False) -> None:
        super().__init__()
        self.by_hand = by_hand
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.LayerList(
            nn.TransformerEncoderLayer(
                WIDTH, HEADS, 4 * WIDTH, dropout, "gelu", act_dropout=0, normalize_before=True
            )
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens: Any) -> Any:
        mask = paddle.triu(paddle.full([LENGTH, LENGTH], -1e9), 1)
        x = self.embed(tokens)
        for layer in self.layers:
            x = fleet_recompute(layer, x, mask) if self.by_hand else layer(x, mask)
        return nn.functional.cross_entropy(self.head(x), tokens)


class Contender(NamedTuple):
    step: Callable[[], object]
    predicted: int | None = None


def peak_bytes(step: Callable[[], object]) -> int:
    """Paddle's own peak misses what several threads add up to, so a thread samples the sum too."""
    samples, done = [0], threading.Event()

    def sample() -> None:
        while not done.wait(2e-4):
            samples.append(core.host_memory_stat_current_value("Allocated", 0))

    time.sleep(0.02)  # Paddle frees memory on a thread of its own
    base: int = core.host_memory_stat_current_value("Allocated", 0)
    core.host_memory_stat_reset_peak_value("Allocated", 0)
    sampler = threading.Thread(target=sample)
    sampler.start()
    step()
    done.set()
    sampler.join()
    return max(*samples, int(core.host_memory_stat_peak_value("Allocated", 0))) - base


def build(dropout: float, layers: int = LAYERS, backward: bool = True) -> tuple[Any, Any, Any]:
    """With a dynamic batch size."""
    main, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(main, startup):
        loss = Model(dropout, layers)(paddle.static.data("tokens", [-1, LENGTH], "int64"))
        if backward:
            paddle_ext.DistributedFusedLamb().minimize(loss)
    return main, startup, loss


def in_program(dropout: float, policy: Any = None, backward: bool = True) -> Contender:
    with paddle.pir_utils.IrGuard():
        main, startup, loss = build(dropout, backward=backward)
        executor, scope, predicted = paddle.static.Executor(), paddle.static.Scope(), None
        executor.run(startup, scope=scope)
        if backward:
            target, shapes = main if policy else main.clone(), {"tokens": TOKENS.shape}
            report = passes.recompute_layers(target, policy or "layer", feed_shapes=shapes)
            predicted = report.peak_bytes if policy else report.peak_bytes_before

    def step() -> None:
        with paddle.pir_utils.IrGuard():
            executor.run(main, {"tokens": TOKENS}, [loss], scope=scope)

    return Contender(step, predicted)


def in_dygraph(model: Any) -> Contender:
    tokens = paddle.to_tensor(TOKENS)
    optimizer = paddle_ext.DistributedFusedLamb(parameters=model.parameters())

    def step() -> None:
        model(tokens).backward()
        optimizer.step()
        optimizer.clear_grad()

    step()
    reports = getattr(model.forward, "reports", None)
    return Contender(step, reports[-1].recompute.peak_bytes if reports else None)


def compare(dropout: float, rounds: int) -> None:
    contenders = {
        "program": in_program(dropout),
        "program, every layer": in_program(dropout, "layer"),
        "program, selective": in_program(dropout, "selective"),
        "program, forward only": in_program(dropout, backward=False),
        "paddle.jit.to_static": in_dygraph(paddle.jit.to_static(Model(dropout), full_graph=True)),
        "paddle_ext.to_static": in_dygraph(paddle_ext.to_static(Model(dropout), fuse=False)),
        "eager, fleet.recompute": in_dygraph(Model(dropout, by_hand=True)),
    }
    samples: dict[str, list[tuple[float, ...]]] = {name: [] for name in contenders}
    for each in contenders.values():
        each.step()
    for _ in range(rounds):  # in turn, so that all see the same neighbours
        for name, each in contenders.items():
            wall, cpu = time.perf_counter(), time.process_time()
            each.step()
            wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
            samples[name].append((peak_bytes(each.step) / MIB, 1e3 * wall, 1e3 * cpu))
    medians = {name: np.median(each, axis=0) for name, each in samples.items()}
    rows = []
    for name, (peak, wall, cpu) in medians.items():
        predicted = f"{size / MIB:.1f}" if (size := contenders[name].predicted) else ""
        rows.append([name, f"{peak:.1f}", predicted, f"{wall:.0f}", f"{cpu:.0f}"])
    print_table(f"Dropout {dropout}", ["Step", "Peak MiB", "Predicted", "ms", "CPU ms"], rows)
    if dropout:
        mib = {name: float(each[0]) for name, each in medians.items()}
        Result(
            "Activations of 12 layers",
            "MiB",
            mib["program, every layer"],
            mib["program"],
            mib["program, forward only"],
            mib["eager, fleet.recompute"],
            "fleet.recompute",
        ).record()
    print()
    for ours, stock in (
        ("program, every layer", "program"),
        ("paddle_ext.to_static", "paddle.jit.to_static"),
    ):
        _, wall, cpu = medians[ours] / (medians[stock] + medians["program, forward only"])
        print(
            f"{ours}: {medians[ours][0] / medians[stock][0]:.0%} of the memory, and "
            f"{medians[ours][0] / medians['eager, fleet.recompute'][0]:.2f}x fleet.recompute's. "
            f"{wall:.2f}x the time of a step and a forward pass ({cpu:.2f}x the CPU time)"
        )


def time_the_pass(depths: list[int]) -> None:
    rows = []
    for layers in depths:
        with paddle.pir_utils.IrGuard():
            main = build(0.1, layers)[0]
            ops, start = main.num_ops(), time.process_time()
            report = passes.recompute_layers(main, feed_shapes={"tokens": TOKENS.shape})
        rows.append([str(len(report.layers)), str(ops), f"{time.process_time() - start:.2f}"])
    print_table("The pass", ["Layers found", "Ops", "CPU seconds"], rows)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="paddle\\.")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dropout", type=float, nargs="*", default=[0.0, 0.1])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--depths", type=int, nargs="*", default=[24, 96])
    arguments = parser.parse_args()
    for rate in arguments.dropout:
        compare(rate, arguments.rounds)
    if arguments.depths:
        time_the_pass(arguments.depths)
