"""Keeps `paddle.DataParallel` from reducing float16 on the CPU, where Gloo returns infinities.

The optimizer takes the same mean itself, so such a model runs as under `no_sync`.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import paddle

from paddle_ext._paddle import patches

from ..arguments.groups import Groups, is_expert

_optimizers: list[tuple[weakref.WeakMethod[Callable[[], Groups]], list[int]]] = []


def take_over(groups: Callable[[], Groups], ranks: Sequence[int]) -> None:
    """An optimizer averages over these ranks of the job the `groups` that its method returns.

    Each forward pass asks again, as a parameter may be added, unfrozen or cast before the step.
    """
    if not _optimizers:  # only before the first
        patches.wrap(paddle.DataParallel, "__call__", _call)
    _optimizers[:] = [entry for entry in _optimizers if entry[0]() is not None]
    _optimizers.append((weakref.WeakMethod(groups), list(ranks)))


def _overflows(param: Any) -> bool:
    return bool(param.dtype == paddle.float16 and param.place.is_cpu_place())


def _call(stock: Any, model: Any, /, *inputs: Any, **options: Any) -> Any:
    with model.no_sync() if model.grad_need_sync and _is_left_to_us(model) else nullcontext():
        return stock(model, *inputs, **options)


def _is_left_to_us(model: Any) -> bool:
    held = [(get().parameters or (), ranks) for method, ranks in _optimizers if (get := method())]
    if not any(any(map(_overflows, params)) for params, _ in held):
        return False
    synced = [p for p in model.parameters() if p.trainable and not is_expert(p)]
    ours = {id(param): ranks for params, ranks in held for param in params}
    if model.group is None or not any(id(param) in ours and _overflows(param) for param in synced):
        return False
    for param in synced:
        if ours.get(id(param)) != model.group.ranks:
            raise ValueError(
                "DataParallel cannot average float16 gradients on the CPU, and no "
                f"optimizer of ours averages '{param.name}' over the same ranks in its place. "
                "Give the optimizer all of the model's parameters"
            )
    return True
