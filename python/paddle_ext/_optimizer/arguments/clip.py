"""Paddle's three kinds of gradient clip, as plain values."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from paddle import nn

from .checks import number

# The attributes that hold each kind's limits, in the order of its constructor's arguments.
_LIMITS = {
    "ClipGradByGlobalNorm": ("clip_norm",),
    "ClipGradByNorm": ("clip_norm",),
    "ClipGradByValue": ("max", "min"),
}


class Clip(NamedTuple):
    kind: str
    high: float
    low: float | None = None

    @property
    def is_global(self) -> bool:
        return self.kind == "ClipGradByGlobalNorm"

    def attributes(self) -> dict[str, Any]:
        """As the update op takes it."""
        if self.low is not None:
            return {"grad_bounds": [self.low, self.high]}
        return {"max_global_grad_norm" if self.is_global else "max_tensor_grad_norm": self.high}

    def as_object(self, present: Any) -> Any:
        """Changes `present` if it is of this kind, as the script may hold on to it."""
        limits = dict(zip(_LIMITS[self.kind], self[1:], strict=False))
        if not isinstance(present, getattr(nn, self.kind)):
            return getattr(nn, self.kind)(**limits)
        vars(present).update(limits)
        return present


def read_clip(grad_clip: Any) -> Clip | None:
    if grad_clip is None:
        return None
    kind = next((kind for kind in _LIMITS if isinstance(grad_clip, getattr(nn, kind))), None)
    if kind is None:
        raise TypeError(
            f"grad_clip must be one of paddle.nn's {', '.join(_LIMITS)}, got a "
            f"{type(grad_clip).__name__}"
        )
    if kind == "ClipGradByValue":
        if not grad_clip.min <= grad_clip.max:
            raise ValueError(f"grad_clip.min must be at most max, got {grad_clip}")
        return Clip(kind, float(grad_clip.max), float(grad_clip.min))
    limit = grad_clip.clip_norm
    is_off = limit == math.inf or number("grad_clip.clip_norm", limit) <= 0
    return None if is_off else Clip(kind, float(limit))
