"""The checks of single values. Each takes a name and a value, and returns the value or raises."""

from __future__ import annotations

import math
import numbers
from functools import partial
from typing import Any

import numpy as np

from ..rule import Check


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


def function(name: str, value: Any) -> Any:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be callable, got {value!r}")
    return value


ADAM_CHECKS: dict[str, Check] = {
    "beta1": beta,
    "beta2": beta,
    "epsilon": partial(number, minimum=0),
}
