"""Keeps `paddle.DataParallel` from reducing float16 on the CPU, where Gloo returns infinities.

The optimizer takes the same mean itself, so such a model runs as under `no_sync`.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import paddle

from paddle_ext import _patches

# By the id of each parameter, the ranks that it is averaged over, for as long as its owner lives.
_averaged: weakref.WeakKeyDictionary[object, dict[int, list[int]]] = weakref.WeakKeyDictionary()


def take_over(owner: object, params: Sequence[Any], ranks: Sequence[int]) -> None:
    """`owner` averages the gradients of `params` over these ranks of the job."""
    if any(map(_overflows, params)):
        _patch()
    _averaged[owner] = {id(param): list(ranks) for param in params}


def _overflows(param: Any) -> bool:
    return bool(param.dtype == paddle.float16 and param.place.is_cpu_place())


@functools.cache
def _patch() -> None:
    stock = paddle.DataParallel.__call__

    @functools.wraps(stock)
    def call(model: Any, *inputs: Any, **options: Any) -> Any:
        if not (model.grad_need_sync and _is_left_to_us(model)):
            return stock(model, *inputs, **options)
        with model.no_sync():
            return stock(model, *inputs, **options)

    _patches.replace(paddle.DataParallel, "__call__", call)


def _is_left_to_us(model: Any) -> bool:
    synced = [p for p in model.parameters() if p.trainable and not getattr(p, "no_sync", False)]
    ours = {key: ranks for params in _averaged.values() for key, ranks in params.items()}
    if model.group is None or not any(id(param) in ours and _overflows(param) for param in synced):
        return False
    for param in synced:
        if ours.get(id(param)) != model.group.ranks:
            raise ValueError(
                "DataParallel cannot average float16 gradients on the CPU, and no "
                f"DistributedFusedLamb averages '{param.name}' over the same ranks in its place. "
                "Give the optimizer all of the model's parameters"
            )
    return True
