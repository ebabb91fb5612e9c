"""The norms' forward plus backward beside PyTorch, stock Paddle and the memory floor."""

from __future__ import annotations

import argparse
import ctypes
import importlib.util
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import paddle
from common import ROOT, compile_library, keep_freed_memory, median_ms, print_table
from results import Result

import paddle_ext
from paddle_ext_codegen.builder import ensure_built

THREADS = int(os.environ["OMP_NUM_THREADS"])  # which importing Paddle sets
WIDTHS = (64, 1024, 8192)
SIZE = 4096 * 1024
OURS, STOCK, PEER = "paddle_ext.layer_norm", "Paddle's layer_norm", "PyTorch's layer_norm"
FLOOR = "Memory floor"
Contenders = dict[str, Callable[[], object]]


def arrays(width: int) -> list[Any]:
    """x, the output's gradient, the scale and the bias."""
    random = np.random.default_rng(0)
    shapes = [(SIZE // width, width)] * 2 + [(width,)] * 2
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def spelled_out(x: Any, scale: Any) -> Any:
    return x * paddle.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * scale


def through_paddle(width: int) -> Contenders:
    x, out_grad, scale, bias = (paddle.to_tensor(a, stop_gradient=False) for a in arrays(width))

    def train(function: Callable[..., Any], *inputs: Any) -> Callable[[], object]:
        return lambda: paddle.grad([function(*inputs)], inputs, [out_grad])

    def stock(x: Any, scale: Any, bias: Any) -> Any:
        return paddle.nn.functional.layer_norm(x, width, scale, bias)

    return {
        OURS: train(paddle_ext.layer_norm, x, scale, bias),
        "paddle_ext.rms_norm": train(paddle_ext.rms_norm, x, scale),
        "relu": train(paddle.nn.functional.relu, x),
        STOCK: train(stock, x, scale, bias),
        "RMSNorm spelled out": train(spelled_out, x, scale),
    }


def torch_kernels(width: int) -> Contenders:
    import torch

    torch.set_num_threads(THREADS)
    x, out_grad, scale, bias = (torch.from_numpy(a).clone() for a in arrays(width))

    def layer_norm() -> object:
        out, *statistics = torch.ops.aten.native_layer_norm(x, [width], scale, bias, 1e-5)
        arguments = (out_grad, x, [width], *statistics, scale, bias, [True] * 3)
        return out, torch.ops.aten.native_layer_norm_backward(*arguments)

    return {PEER: layer_norm}


def on_existing_buffers(loops: Any, width: int) -> Contenders:
    x, out_grad, scale, bias = arrays(width)
    tensors = [paddle.to_tensor(a) for a in (x, out_grad, x, x, np.stack([scale, bias] * 2))]

    def call(loop: Any, count: int, *numbers: int) -> None:
        loop(
            *(ctypes.c_void_p(t.data_ptr()) for t in tensors[:count]), *map(ctypes.c_int64, numbers)
        )

    return {
        OURS: partial(call, loops.ours, 5, SIZE, width, True),
        "paddle_ext.rms_norm": partial(call, loops.ours, 5, SIZE, width, False),
        FLOOR: partial(call, loops.traffic, 4, SIZE, THREADS),
        **(torch_kernels(width) if importlib.util.find_spec("torch") else {}),
    }


def compare(
    title: str, contenders_at: Callable[[int], Contenders], rounds: int
) -> dict[str, float]:
    """Returns the middle column."""
    times = [median_ms(contenders_at(width), rounds, seconds=0.1) for width in WIDTHS]
    rows = ([name, *(f"{column[name]:.2f}" for column in times)] for name in times[0])
    header = ["ms", *(f"{SIZE // width} x {width}" for width in WIDTHS)]
    print_table(f"{title}, {THREADS} thread(s)", header, rows)
    return times[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--kernels", action="store_true", help="only on existing buffers")
    arguments = parser.parse_args()
    whole = {} if arguments.kernels else compare("Through Paddle", through_paddle, arguments.rounds)
    if importlib.util.find_spec("torch"):
        importlib.import_module("torch")  # or it would bind to Paddle's symbols, made global below
    runtime = str(ensure_built() / "libpaddle_ext_runtime.so")
    loops = compile_library("norm_loops.cc", "-fopenmp", f"-I{ROOT}", runtime)
    keep_freed_memory()
    ms = compare("On existing buffers", partial(on_existing_buffers, loops), arguments.rounds)
    if THREADS == 1 and whole:
        Result("Layer norm through Paddle", "ms", whole[OURS], whole[STOCK], ms[FLOOR]).record()
        Result(
            "Layer norm's kernels", "ms", ms[OURS], None, ms[FLOOR], ms.get(PEER), "PyTorch"
        ).record()


if __name__ == "__main__":
    main()
