"""The optimizer's arguments, checked before anything changes."""

from __future__ import annotations

import math
import numbers
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import paddle


@dataclass(frozen=True)
class Settings:
    learning_rate: float  # the first one; it is here for the ranks to compare
    lamb_weight_decay: float
    beta1: float
    beta2: float
    epsilon: float
    clip_norm: float | None
    clip_after_allreduce: bool
    is_grad_scaled_by_nranks: bool
    alignment: int
    use_master_param_norm: bool
    gradient_accumulation_steps: int
    use_master_acc_grad: bool

    def describe(self) -> list[str]:
        return [f"{name} = {value}" for name, value in asdict(self).items()]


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


def alignment(value: Any) -> int:
    checked = -1 if value is None else integer("alignment", value)
    if checked > 0 and checked & (checked - 1):
        raise ValueError(f"alignment must be a power of two, in bytes, got {value}")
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
