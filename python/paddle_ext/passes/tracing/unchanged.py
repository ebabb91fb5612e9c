"""Raises if a tensor that is too large to copy changes between a call and its backward pass."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import paddle
import xxhash


def until_backward(tensors: Sequence[Any], outputs: Sequence[Any]) -> None:
    pending = list(zip(tensors, _digests(tensors), strict=True))

    def check(_: Any) -> None:
        for (tensor, old), new in zip(pending, _digests([x for x, _ in pending]), strict=True):
            if new != old:
                raise RuntimeError(
                    f"'{tensor.name}' was changed between a call and its backward pass, which "
                    "recomputes layers from it. Change it after backward(), or give to_static "
                    "recompute=False"
                )
        pending.clear()

    for output in outputs:
        if not output.stop_gradient:
            output.register_hook(check)


def _digests(tensors: Sequence[Any]) -> list[Any]:
    """Paddle's version counters miss `set_value` and optimizers, so this reads the elements."""
    with paddle.no_grad(), paddle.amp.auto_cast(enable=False):
        # One transfer for all that are on a device.
        sums = [x.astype("float32").sum() for x in tensors if not x.place.is_cpu_place()]
        found = iter(paddle.stack(sums).numpy().view("int32").tolist() if sums else ())
        return [_hash(x.contiguous()) if x.place.is_cpu_place() else next(found) for x in tensors]


def _hash(tensor: Any) -> int:
    if not (size := math.prod(tensor.shape) * tensor.element_size()):
        return 0
    memory = (ctypes.c_char * size).from_address(tensor.data_ptr())
    return xxhash.xxh3_64_intdigest(memoryview(memory))
