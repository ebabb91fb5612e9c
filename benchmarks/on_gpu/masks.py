"""What recompute does with a dropout's mask."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import harness
import numpy as np
from support import reference
from support.gpu.device import Device

from .timing import ELEMENTS, Timing, beside, seconds

KEEP = 0.9
BLOCK = 1024


def timings(torch: Any) -> Iterator[Timing]:
    random, size = np.random.default_rng(0), 4 * ELEMENTS
    with Device() as device:
        mask = device.repeat((random.random(BLOCK) < KEEP).astype("uint8"), size // BLOCK)
        bits = device.empty(size // 8, "uint8")
        for name, to, source in (("pack_mask", bits, mask), ("unpack_mask", mask, bits)):
            call = partial(getattr(harness, name), to.address, source.address, size, device.stream)
            yield beside(name, seconds(call, device.synchronize), size + bits.size, torch)

        for dtype in ("bfloat16", "float32"):
            values = reference.stored(random.standard_normal(BLOCK), dtype)
            x, out = device.repeat(values, size // BLOCK), device.empty(size, dtype)
            call = partial(
                harness.replay_dropout, out.span, x.span, bits.address, KEEP, device.stream
            )
            moved = 2 * size * values.itemsize + bits.size
            yield beside(
                f"replay_dropout, {dtype}", seconds(call, device.synchronize), moved, torch
            )
