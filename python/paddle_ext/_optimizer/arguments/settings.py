"""The arguments that hold for all parameters, and the checks of single values."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import paddle

from ..rule import Rule


@dataclass(frozen=True)
class Settings:
    rule: Rule
    learning_rate: float  # the first one; it is here for the ranks to compare
    clip_norm: float | None
    clip_after_allreduce: bool
    is_grad_scaled_by_nranks: bool
    alignment: int
    gradient_accumulation_steps: int
    use_master_acc_grad: bool

    def __post_init__(self) -> None:
        for name, check in _CHECKS.items():
            object.__setattr__(self, name, check(name, getattr(self, name)))

    def describe(self) -> list[str]:
        values = {**vars(self), **vars(self.rule), "rule": self.rule.name}
        return [f"{name} = {value}" for name, value in values.items()]


def number(name: str, value: Any, minimum: float = -math.inf) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return float(value)


def integer(name: str, value: Any, minimum: float = -math.inf) -> int:
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, got {value!r}")
    return int(number(name, value, minimum))


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_, numbers.Integral)) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def beta(name: str, value: Any) -> float:
    checked = number(name, value)
    if not (0 <= checked < 1 and np.float32(checked) < 1):
        raise ValueError(f"{name} must be in [0, 1), also as a float32, got {value}")
    return checked


def _alignment(name: str, value: Any) -> int:
    checked = -1 if value is None else integer(name, value)
    if checked > 0 and checked & (checked - 1):
        raise ValueError(f"{name} must be a power of two, in bytes, got {value}")
    return checked


def clip_norm(grad_clip: Any) -> float | None:
    if grad_clip is None:
        return None
    if not isinstance(grad_clip, paddle.nn.ClipGradByGlobalNorm):
        raise TypeError(
            f"grad_clip must be a paddle.nn.ClipGradByGlobalNorm, got a {type(grad_clip).__name__}"
        )
    limit = grad_clip.clip_norm
    return None if limit == math.inf or number("grad_clip.clip_norm", limit) <= 0 else float(limit)


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "clip_after_allreduce": flag,
    "is_grad_scaled_by_nranks": flag,
    "alignment": _alignment,
    "gradient_accumulation_steps": partial(integer, minimum=1),
    "use_master_acc_grad": flag,
}
