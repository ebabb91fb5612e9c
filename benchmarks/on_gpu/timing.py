from __future__ import annotations

import functools
import importlib.util
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import harness
import numpy as np
from support.gpu.device import Device, emulator

PLACE = "cpu" if emulator else "cuda"  # of PyTorch's tensors
# Far more than a GPU's cache holds, or as little as the emulator can bear.
ELEMENTS = 2**10 if emulator else 2**26
BATCHES, CALLS = (1, 1) if emulator else (5, 30)


@dataclass(frozen=True)
class Timing:
    name: str
    seconds: float
    moved: int  # the bytes read and written
    copy_seconds: float  # of a copy that moves as many
    peers: dict[str, float] = field(default_factory=dict)


def seconds(call: Callable[[], object], synchronize: Callable[[], object]) -> float:
    """The median of several batches after a first, the host's time included."""
    times = []
    for _ in range(1 + BATCHES):
        synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        synchronize()
        times.append((time.perf_counter() - start) / CALLS)
    return statistics.median(times[1:])


@functools.cache
def copy_seconds(moved: int) -> float:
    block = np.random.default_rng(0).integers(256, size=1021, dtype="uint8")
    with Device() as device:
        source = device.repeat(block, moved // 2 // block.size + 1)
        target = device.empty(moved // 2, "uint8")
        copy = functools.partial(
            harness.copy, target.address, source.address, target.size, device.stream
        )
        return seconds(copy, device.synchronize)


def beside(name: str, ours: float, moved: int, torch: Any, **peers: Callable[[], object]) -> Timing:
    """`peers` are calls of PyTorch."""
    times = {peer: seconds(call, getattr(torch, PLACE).synchronize) for peer, call in peers.items()}
    return Timing(name, ours, moved, copy_seconds(moved), times)


def usable_torch() -> Any:
    """None if there is none."""
    if importlib.util.find_spec("torch") is None:
        print("PyTorch is not installed, so it is not compared.")
        return None
    import torch

    if not (emulator or torch.cuda.is_available()):
        print("This PyTorch cannot use the GPU, so it is not compared.")
        return None
    import torch._functorch.config

    torch._functorch.config.donated_buffer = False  # or a compiled backward pass runs only once
    return torch
