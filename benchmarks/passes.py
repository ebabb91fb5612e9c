"""The CPU time of fuse_norms itself, and of a norm's two passes with and without it."""

from __future__ import annotations

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import paddle
from common import print_table

import paddle_ext
from paddle_ext import passes


def rms_norm(x: Any, scale: Any) -> Any:
    return x * paddle.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * scale


def layer_norm(x: Any, scale: Any) -> Any:
    return rms_norm(x - x.mean(-1, keepdim=True), scale)


def stock_norm(x: Any, scale: Any) -> Any:
    return paddle.nn.functional.layer_norm(x, x.shape[-1], scale)


class Block(paddle.nn.Layer):  # type: ignore[misc]
    def __init__(self, norm: Callable[[Any, Any], Any], width: int) -> None:
        super().__init__()
        self.norm = norm
        ones = paddle.nn.initializer.Constant(1.0)
        self.first, self.second = (
            self.create_parameter([width], default_initializer=ones) for _ in range(2)
        )
        self.attention = paddle.nn.MultiHeadAttention(width, 4)
        self.up, self.down = paddle.nn.Linear(width, 4 * width), paddle.nn.Linear(4 * width, width)

    def forward(self, x: Any) -> Any:
        x = x + self.attention(self.norm(x, self.first))
        return x + self.down(paddle.nn.functional.relu(self.up(self.norm(x, self.second))))


def pass_seconds(ops: int, only_norms: bool) -> tuple[float, int]:
    with paddle.pir_utils.IrGuard(), paddle.static.program_guard(paddle.static.Program()):
        program = paddle.static.default_main_program()
        x, scale = paddle.static.data("x", [-1, 16, 8]), paddle.static.data("scale", [8])
        layer = functools.partial(rms_norm, scale=scale) if only_norms else Block(rms_norm, 8)
        before = program.num_ops()
        x = layer(x)
        for _ in range(ops // (program.num_ops() - before) - 1):
            x = layer(x)
        start = time.process_time()
        report = passes.fuse_norms(program)
        return time.process_time() - start, len(report.fused)


def time_the_pass() -> None:
    rows = []
    for name, only_norms in (("Transformer", False), ("Nothing but norms", True)):
        for ops in (5_000, 20_000):
            seconds, norms = pass_seconds(ops, only_norms)
            rows.append([name, f"{ops:,}", f"{norms:,}", f"{seconds:.2f}"])
    print_table("fuse_norms", ["Program", "Ops", "Norms", "Seconds"], rows)


def step_ms(model: Any, x: Any) -> float:
    start = time.process_time()
    model(x).mean().backward()
    model.clear_gradients(set_to_zero=False)
    return 1e3 * (time.process_time() - start)


class Norm(paddle.nn.Layer):  # type: ignore[misc]
    def __init__(self, norm: Callable[[Any, Any], Any], width: int) -> None:
        super().__init__()
        self.norm, self.scale = norm, self.create_parameter([width])

    def forward(self, x: Any) -> Any:
        return self.norm(x, self.scale)


def time_steps() -> None:
    rows, x = [], paddle.randn([1024, 1024])
    x.stop_gradient = False
    for norm in (rms_norm, layer_norm, stock_norm):
        models = [
            paddle.jit.to_static(Norm(norm, 1024), full_graph=True),
            paddle_ext.to_static(Norm(norm, 1024), recompute=False),
        ]
        rounds = [[step_ms(model, x) for model in models] for _ in range(6)]
        stock, fused = map(statistics.median, zip(*rounds[1:], strict=True))
        rows.append([norm.__name__, f"{stock:.1f}", f"{fused:.1f}", f"{stock / fused:.2f}"])
    header = ["Norm", "paddle.jit.to_static", "paddle_ext.to_static", "Speed-up"]
    print_table("Forward and backward, ms", header, rows)


if __name__ == "__main__":
    parts = {"pass": time_the_pass, "steps": time_steps}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for part in [only] if only else parts:
        parts[part]()
