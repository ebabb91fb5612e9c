"""A learning-rate scheduler's progress, restored wholly or not at all."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from paddle.optimizer.lr import LRScheduler

# CosineAnnealingWarmRestarts counts with these, but leaves them out of its state_dict.
_OMITTED = ("T_cur", "T_i")


def _nested(scheduler: Any) -> Iterator[Any]:
    """A warm-up wraps another scheduler."""
    while isinstance(scheduler, LRScheduler):
        yield scheduler
        scheduler = getattr(scheduler, "learning_rate", None)


def kind(scheduler: Any) -> str:
    names = [type(part).__name__ for part in _nested(scheduler)]
    return " of ".join(names) or "constant learning rate"


def omitted(scheduler: Any) -> dict[str, Any]:
    parts = list(_nested(scheduler))
    return {key: vars(part)[key] for part in parts for key in _OMITTED if key in vars(part)}


def plan_restore(
    scheduler: Any, state: Mapping[str, Any], extras: Mapping[str, Any]
) -> Callable[[], None]:
    """`extras` comes from `omitted`. Tries it on a copy, and returns the function that does it."""

    def restore(target: Any) -> None:
        target.set_state_dict(copy.deepcopy(state))
        for part in _nested(target):
            vars(part).update({key: extras[key] for key in extras if key in vars(part)})

    try:
        restore(copy.deepcopy(scheduler))
    except (KeyError, RuntimeError) as error:
        raise ValueError(
            f"its scheduler's state does not fit a {kind(scheduler)}: {error}"
        ) from None
    return lambda: restore(scheduler)
