"""Refuses to work on a gradient that has left for the shards. Finding none would go unnoticed."""

from __future__ import annotations

import functools
import sys
import traceback
import weakref
from collections.abc import Sequence
from typing import Any

from paddle_ext import _arrivals
from paddle_ext._paddle import patches

from .sharded import ShardedGradients

_guarded: weakref.WeakSet[ShardedGradients] = weakref.WeakSet()


def guard(sharded: ShardedGradients, params: Sequence[Any]) -> None:
    _guarded.add(sharded)
    for kind in set(map(type, params)):
        _patch(kind)


def require_gradients(params: Sequence[Any]) -> None:
    """Costs nothing unless an optimizer shards its gradients."""
    for param in params if _guarded else ():
        _require_gradient(param)


@functools.cache
def _patch(kind: type) -> None:
    """The tensors' own attributes, since a clip may have been imported by name already."""
    for name in ("grad", "grad_"):
        if stock := getattr(kind, name, None):
            patches.replace(kind, name, _guarded_property(stock))
    patches.wrap(kind, "clear_gradient", _clear_gradient)


def _guarded_property(stock: Any) -> property:
    def read(param: Any) -> Any:
        _require_gradient(param)
        return stock.__get__(param)

    def write(param: Any, value: Any) -> None:
        _require_gradient(param)
        stock.__set__(param, value)

    return property(read, write, doc=stock.__doc__)


def _clear_gradient(stock: Any, param: Any, set_to_zero: bool = True) -> None:
    _require_gradient(param)
    stock(param, set_to_zero)
    if not set_to_zero and (taker := _taker(param)):
        taker.forget(param)


def _require_gradient(param: Any) -> None:
    if (taker := _taker(param)) and taker.holds(param) and not _is_in_backward():
        raise RuntimeError(
            f"the gradient of '{param.name}' has gone to an optimizer with shard_gradients=True, "
            "so nothing else can read, clip, scale or clear it before that one's step. Use its "
            "grad_clip, grad_norm and clear_grad, and turn off fleet's delay_scale_loss"
        )


def _taker(param: Any) -> ShardedGradients | None:
    listener = _arrivals.listener_of(param)
    return listener if isinstance(listener, ShardedGradients) else None


def _is_in_backward() -> bool:
    """Where hooks, such as `main_grad`'s, only ask whether there is a sum to add to.

    Paddle's own flag is cleared by a nested pass, as in `recompute`.
    """
    return any(
        frame.f_code.co_name == "backward"
        and frame.f_globals.get("__name__", "").startswith("paddle.")
        for frame, _ in traceback.walk_stack(sys._getframe())
    )
