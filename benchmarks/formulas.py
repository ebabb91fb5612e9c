"""Six formulas, forward plus backward, beside the memory floor, Paddle's ops and torch.compile."""

from __future__ import annotations

import argparse
import ctypes
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from common import ROOT, compile_library, keep_freed_memory, median_ms, print_table
from results import Result

from paddle_ext_codegen.builder import ensure_built, find_paddle
from paddle_ext_codegen.builder.cmake import run_cmake
from paddle_ext_codegen.spec.model import Op
from paddle_ext_codegen.spec.reader import read_specs

THREADS = int(os.environ["OMP_NUM_THREADS"])  # which importing Paddle sets
SOURCE = Path(__file__).with_name("formula_ops")
FULL = (8, 512, 1024)
TABLES = ("cosine", "sine")
SHAPES = {"weight": (1024,), "bias": (1024,), **dict.fromkeys(TABLES, (512, 512))}
FLOOR, OURS = "Memory floor", "Our op"
EAGER, PEER = "Paddle's ops", "torch.compile"
Step = Callable[[], object]


def built_ops() -> Any:
    wheel = find_paddle()
    work = ROOT / "build" / f"bench-formulas-{wheel.build_id}"
    run_cmake(wheel, SOURCE, work, {"PADDLE_EXT_RUNTIME": ensure_built()})
    sys.path.append(str(work / "out"))
    return importlib.import_module("_bench_ops")


def arrays(spec: Op) -> tuple[dict[str, Any], list[Any]]:
    """The inputs, and the outputs' gradients."""
    normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    inputs = {
        tensor.name: normal(SHAPES.get(tensor.name, FULL)) for tensor in spec.signature.inputs
    }
    return inputs, [normal(FULL) for _ in spec.signature.outputs]


def spelled_in(library: Any, spec: Op) -> Callable[..., Any]:
    """The formula as a Python function of Paddle's or PyTorch's ops."""
    scope = {n: getattr(library, n) for n in ("erf", "exp", "log1p", "rsqrt", "tanh", "where")}
    scope |= {
        "sigmoid": library.nn.functional.sigmoid,
        "sum": lambda x: x.sum(-1, keepdim=True),
        "mean": lambda x: x.mean(-1, keepdim=True),
        "amax": lambda x: x.amax(-1, keepdim=True),
        "split": lambda x: x.chunk(2, -1),
        "concat": lambda *parts: library.concat(parts, -1),
    }
    if library is paddle:  # whose gradient of a maximum takes seconds. In a softmax it is 0
        scope["amax"] = lambda x: x.detach().amax(-1, keepdim=True)
    assert spec.compute is not None
    inputs = ", ".join(tensor.name for tensor in spec.signature.inputs)
    outputs = ", ".join(tensor.name for tensor in spec.signature.outputs)
    lines = [f"def {spec.name}({inputs}):", *spec.compute.value.splitlines(), f"return {outputs}"]
    exec("\n    ".join(lines), scope)
    function: Callable[..., Any] = scope[spec.name]
    return function


class RestOfModel(paddle.autograd.PyLayer):  # type: ignore[misc]
    """Hands back gradients as a next layer would. Given to `paddle.grad`, they would be copied."""

    @staticmethod
    def forward(context: Any, gradients: Callable[[], list[Any]], *_outputs: Any) -> Any:
        context.gradients = gradients
        return paddle.zeros([])

    @staticmethod
    def backward(context: Any, _: Any) -> Any:
        return tuple(context.gradients())


def in_paddle(ops: Any, spec: Op) -> dict[str, Step]:
    values, given = arrays(spec)
    inputs = [paddle.to_tensor(a, stop_gradient=name in TABLES) for name, a in values.items()]
    gradients = [paddle.to_tensor(array) for array in given]
    leaves = [tensor for tensor in inputs if not tensor.stop_gradient]
    op = getattr(ops, spec.name)

    def train(function: Callable[..., Any]) -> Any:
        outputs = paddle.utils.flatten(function(*inputs))
        return paddle.grad(RestOfModel.apply(lambda: gradients, *outputs), leaves)

    eager = spelled_in(paddle, spec)
    for ours, theirs in zip(train(op), train(eager), strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-3, atol=1e-3)
    return {OURS: partial(train, op), EAGER: partial(train, eager)}


def in_torch(spec: Op) -> Step:
    import torch

    torch.set_num_threads(THREADS)
    values, given = arrays(spec)
    inputs = [torch.tensor(a, requires_grad=name not in TABLES) for name, a in values.items()]
    gradients = [torch.tensor(array) for array in given]
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    compiled = torch.compile(spelled_in(torch, spec), fullgraph=True)
    return lambda: torch.autograd.grad(compiled(*inputs), leaves, gradients)


def floor(traffic: Any, spec: Op) -> Step:
    """Each pass reads and writes its large tensors once, and computes nothing."""
    large = sum(tensor.name not in SHAPES for tensor in spec.signature.inputs)
    counts = (large, len(spec.signature.outputs), len(spec.signature.outputs), large)
    inputs, outputs, given, gradients = ([paddle.ones(FULL) for _ in range(n)] for n in counts)

    def move(reads: list[Any], writes: list[Any]) -> None:
        a, b = ((ctypes.c_void_p * len(ts))(*(t.data_ptr() for t in ts)) for ts in (reads, writes))
        traffic(a, len(reads), b, len(writes), ctypes.c_int64(int(np.prod(FULL))), THREADS)

    def step() -> None:
        move(inputs, outputs)
        move(inputs + given, gradients)

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="of formulas; by default all")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    has_torch = importlib.util.find_spec("torch") is not None
    ops, traffic = built_ops(), compile_library("traffic.cc", "-fopenmp").traffic
    keep_freed_memory()
    times = {}
    for spec in read_specs([SOURCE / "ops.yaml"]):
        if spec.name in arguments.names or not arguments.names:
            contenders = {FLOOR: floor(traffic, spec), **in_paddle(ops, spec)}
            contenders |= {PEER: in_torch(spec)} if has_torch else {}
            times[spec.name] = median_ms(contenders, arguments.rounds, seconds=0.1)
    rows = ([name, *(f"{ms:.2f}" for ms in row.values())] for name, row in times.items())
    print_table(f"4096 x 1024 in float32, {THREADS} thread(s)", ["ms", *contenders], rows)
    if THREADS == 1 and (ms := times.get("swiglu")):
        figures = (ms[OURS], ms[EAGER], ms[FLOOR], ms.get(PEER))
        Result("SwiGLU from its formula", "ms", *figures, PEER).record()


if __name__ == "__main__":
    main()
