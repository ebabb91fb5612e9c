"""The arguments that hold for all parameters."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from ..rule import Rule
from .checks import flag, integer
from .clip import Clip


@dataclass(frozen=True)
class Settings:
    rule: Rule
    learning_rate: float  # the first one; it is here for the ranks to compare
    clip: Clip | None
    clip_after_allreduce: bool
    is_grad_scaled_by_nranks: bool
    alignment: int
    gradient_accumulation_steps: int
    use_master_acc_grad: bool
    shard_gradients: bool = False
    overlap_allreduce: bool = True

    def __post_init__(self) -> None:
        for name, check in _CHECKS.items():
            object.__setattr__(self, name, check(name, getattr(self, name)))
        if self.clip and not (self.clip.is_global or self.clip_after_allreduce):
            raise ValueError(f"a {self.clip.kind} needs clip_after_allreduce=True")
        if self.shard_gradients and not self.clip_after_allreduce:
            raise ValueError("shard_gradients=True needs clip_after_allreduce=True")

    def describe(self) -> list[str]:
        own = {item.name: getattr(self.rule, item.name) for item in fields(self.rule) if item.repr}
        values = {**vars(self), "rule": self.rule.name, **own}
        return [f"{name} = {value}" for name, value in values.items()]


def _alignment(name: str, value: Any) -> int:
    checked = -1 if value is None else integer(name, value)
    if checked > 0 and checked & (checked - 1):
        raise ValueError(f"{name} must be a power of two, in bytes, got {value}")
    return checked


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "clip_after_allreduce": flag,
    "is_grad_scaled_by_nranks": flag,
    "alignment": _alignment,
    "gradient_accumulation_steps": partial(integer, minimum=1),
    "use_master_acc_grad": flag,
    "shard_gradients": flag,
    "overlap_allreduce": flag,
}
