"""Where tensors and ops are, as the runtime names it: a GPU's id, or None for the CPU."""

from __future__ import annotations

from typing import Any

import paddle
from paddle.base import core

from paddle_ext import _paddle

_HAS_CUDA = paddle.is_compiled_with_cuda()


def gpu_of(place: Any) -> int | None:
    if not place.is_gpu_place():
        return None
    return int(place.gpu_device_id())


def unpinned(x: Any) -> Any:
    """A DataLoader leaves its batches in pinned memory, and Paddle's ops copy them to the GPU."""
    is_pinned = _HAS_CUDA and isinstance(x, core.eager.Tensor) and x.place.is_cuda_pinned_place()
    return x.cuda(current_gpu()) if is_pinned else x


def current_gpu() -> int | None:
    """As `paddle.set_device` chose it."""
    place = core.Place()
    place.set_place(_paddle.default_place())
    return gpu_of(place)
