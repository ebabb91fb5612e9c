"""Workloads, timing and tables for the benchmarks."""

from __future__ import annotations

import ctypes
import importlib
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from paddle_ext_codegen.builder.environment import find_compiler

ROOT = Path(__file__).resolve().parents[1]
Shape = tuple[int, ...]


def example(name: str) -> Any:
    """A module of `examples`."""
    sys.path.append(str(ROOT / "examples"))
    return importlib.import_module(name)


def bert_base() -> list[Shape]:
    """110 M parameters in 199 tensors."""
    width, inner = 768, 3072
    norm: list[Shape] = [(width,), (width,)]
    dense: list[Shape] = [(width, width), (width,)]
    layer = [*dense * 4, *norm, (width, inner), (inner,), (inner, width), (width,), *norm]
    return [(30522, width), (512, width), (2, width), *norm, *layer * 12, *dense]


def many_small(count: int) -> list[Shape]:
    return [(64, 64), (64,)] * (count // 2)


def parameters(shapes: Iterable[Shape], dtype: str = "float32") -> list[Any]:
    """Random parameters, each with a gradient."""
    random = np.random.default_rng(0)

    def tensor(shape: Shape) -> Any:
        return paddle.to_tensor(random.random(shape, np.float32) * 0.02 - 0.01).astype(dtype)

    params = []
    for shape in shapes:
        param = paddle.base.framework.EagerParamBase.from_tensor(tensor(shape))
        param._copy_gradient_from(tensor(shape))
        params.append(param)
    return params


def compile_library(source: str, *flags: str) -> ctypes.CDLL:
    """From a file of this folder, tuned for this machine."""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "library.so")
        compiler = [*shlex.split(find_compiler()), "-O3", "-march=native", "-fPIC", "-shared"]
        subprocess.run(
            [*compiler, Path(__file__).with_name(source), *flags, "-o", library], check=True
        )
        return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


def keep_freed_memory() -> None:
    """After this, the outputs that a library allocates at each call cost no page faults."""
    trim_threshold, mmap_max = -1, -4  # as in glibc's malloc.h
    libc = ctypes.CDLL(None)
    libc.mallopt(mmap_max, 0)
    libc.mallopt(trim_threshold, 1 << 30)


def median_ms(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 7, seconds: float = 0.3
) -> dict[str, float]:
    """Times the contenders in turn, round after round, so that all see the same neighbours."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for run in contenders.values():
        run()
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(0.25)  # until the previous one's OpenMP threads stop spinning
            deadline = time.perf_counter() + seconds
            while (start := time.perf_counter()) < deadline:
                run()
                times[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(samples) for name, samples in times.items()}


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    table = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in table)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n{title}\n\n{markdown_table(header, rows)}", flush=True)
