"""Each pass of the formulas that fusions use, and of one that reduces its rows."""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import harness
import numpy as np
from support import formula_kernels, reference
from support.gpu.device import Device, emulator

from .timing import ELEMENTS, PLACE, Timing, beside, seconds

Shape = tuple[int, ...]

WIDTH, HEADS, HEAD, LENGTH = (64, 2, 8, 4) if emulator else (4096, 32, 128, 2048)
MATRIX = (ELEMENTS // WIDTH, WIDTH)
QUERIES = (ELEMENTS // (LENGTH * HEADS * HEAD), LENGTH, HEADS, HEAD)
TABLE = (LENGTH, 1, HEAD)
# Only the inputs that are as large as the first get gradients.
SHAPES: dict[str, list[Shape]] = {
    "gelu": [MATRIX],
    "gelu_tanh": [MATRIX],
    "swiglu": [MATRIX, MATRIX],
    "rotary": [QUERIES, TABLE, TABLE],
    "softmax": [MATRIX, ()],
}


class Prepared(formula_kernels.OnGpu):  # type: ignore[misc]
    """Fills each tensor with random numbers, and keeps the call in place of making it."""

    def put(self, array: np.ndarray) -> tuple[int, Callable[[], None]]:
        dtype = array.dtype.name.replace("uint16", "bfloat16")
        block = np.random.default_rng(0).standard_normal(min(array.size, 2**16))
        filled = self.device.repeat(reference.stored(block, dtype), array.size // block.size)
        return filled.address, lambda: None

    def run(self, *arguments: Any) -> None:
        self.call = functools.partial(super().run, *arguments)


def time_ours(name: str, dtype: str) -> dict[str, float]:
    formula, shapes = formula_kernels.TIMED[name], SHAPES[name]
    zero = reference.stored(np.zeros(1), dtype)[0]
    inputs = {n: np.broadcast_to(zero, s) for n, s in zip(formula.inputs, shapes, strict=True)}
    outputs = {n: inputs[formula.inputs[0]] if n == "out" else None for n in formula.outputs}
    given = {f"{n}_grad": array for n, array in outputs.items()}
    wanted = {f"{n}_grad": a if a.shape == shapes[0] else None for n, a in inputs.items()}
    passes = {
        "forward": (name, formula, inputs, outputs),
        "backward": (f"{name}_grad", formula, inputs | given, wanted),
    }
    times = {}
    for key, arguments in passes.items():
        with Device() as device:
            prepared = Prepared(ctypes.CDLL(harness.__file__), device)
            formula_kernels.launch(prepared, *arguments)
            times[key] = seconds(prepared.call, device.synchronize)
    return times


def torch_passes(torch: Any, name: str, dtype: str) -> dict[str, dict[str, Callable[[], object]]]:
    functional = torch.nn.functional

    def rotary(x: Any, cosine: Any, sine: Any) -> Any:
        first, second = x.chunk(2, -1)
        return x * cosine + torch.cat((-second, first), -1) * sine

    eager = {
        "gelu": lambda x: functional.gelu(x),
        "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
        "swiglu": lambda gate, value: functional.silu(gate) * value,
        "rotary": rotary,
        "softmax": lambda x, y: torch.softmax(x * y, -1),
    }[name]
    shapes, kind = SHAPES[name], getattr(torch, dtype)
    inputs = [torch.randn(shape, device=PLACE, dtype=kind) for shape in shapes]
    leaves = [x.requires_grad_() for x in inputs if x.shape == shapes[0]]
    plain, out_grad = [x.detach() for x in inputs], torch.randn_like(inputs[0])
    functions: dict[str, Any] = {"eager": eager}
    if not emulator:
        functions["compiled"] = torch.compile(eager, dynamic=False)
    passes: dict[str, dict[str, Callable[[], object]]] = {"forward": {}, "backward": {}}
    for peer, function in functions.items():
        passes["forward"][peer] = functools.partial(function, *plain)
        passes["backward"][peer] = functools.partial(
            torch.autograd.grad, function(*inputs), leaves, out_grad, retain_graph=True
        )
    return passes


def timings(torch: Any) -> Iterator[Timing]:
    for (name, shapes), dtype in itertools.product(SHAPES.items(), ("bfloat16", "float32")):
        large = shapes.count(shapes[0])
        # The gradient of a rotation does not depend on what was rotated.
        tensors = {"forward": large + 1, "backward": 2 if name == "rotary" else 2 * large + 1}
        theirs = torch_passes(torch, name, dtype) if torch else {}
        for key, ours in time_ours(name, dtype).items():
            moved = tensors[key] * ELEMENTS * reference.stored(np.zeros(1), dtype).itemsize
            yield beside(f"{name} {key}, {dtype}", ours, moved, torch, **theirs.get(key, {}))
