"""The kernel of linear_cross_entropy, which turns logits into losses and their gradient."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import harness
import numpy as np
from support import reference
from support.gpu.device import Device, emulator

from .timing import ELEMENTS, PLACE, Timing, beside, seconds

CLASSES = [100] if emulator else [32000, 50257, 128256]


def torch_passes(
    torch: Any, rows: int, classes: int, dtype: str
) -> dict[str, Callable[[], object]]:
    logits = torch.randn((rows, classes), device=PLACE, dtype=getattr(torch, dtype))
    labels = torch.randint(classes, (rows,), device=PLACE)

    def loss(logits: Any, labels: Any) -> Any:
        return torch.nn.functional.cross_entropy(logits, labels)

    def both_passes(function: Callable[..., Any]) -> object:
        return torch.autograd.grad(function(logits.requires_grad_(), labels), logits)

    peers = (
        {"eager": loss}
        if emulator
        else {"eager": loss, "compiled": torch.compile(loss, dynamic=False)}
    )
    return {name: partial(both_passes, function) for name, function in peers.items()}


def timings(torch: Any) -> Iterator[Timing]:
    random = np.random.default_rng(0)
    for dtype, classes in itertools.product(("bfloat16", "float32"), CLASSES):
        rows = 4 * ELEMENTS // classes
        row = reference.stored(random.standard_normal(classes), dtype)
        with Device() as device:
            logits, losses = device.repeat(row, rows), device.empty(rows, "float32")
            labels, places = map(device.put, (random.integers(classes, size=rows), np.arange(rows)))
            lists = labels.address, losses.address, places.address
            call = partial(
                harness.softmax_slopes, logits.span, classes, 0, *lists, 0, -np.inf, device.stream
            )
            ours = seconds(call, device.synchronize)
        peers = torch_passes(torch, rows, classes, dtype) if torch else {}
        name = f"cross entropy, {dtype}, {classes:,} classes"
        yield beside(name, ours, 2 * rows * row.nbytes, torch, **peers)
