"""Where tensors and ops are, as the runtime names it: a GPU's id, or None for the CPU."""

from __future__ import annotations

from typing import Any

from paddle.base import core

from paddle_ext import _paddle


def gpu_of(place: Any) -> int | None:
    if not place.is_gpu_place():
        return None
    return int(place.gpu_device_id())


def current_gpu() -> int | None:
    """As `paddle.set_device` chose it."""
    place = core.Place()
    place.set_place(_paddle.default_place())
    return gpu_of(place)
