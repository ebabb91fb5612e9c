"""Tells an optimizer that a backward pass has produced a gradient, and the pass where to put it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import paddle

from paddle_ext import _native


class Listener(Protocol):
    # Whether it removes each gradient from its parameter.
    takes_gradients: bool

    def notice(self, index: int) -> None:
        """Autograd has added to the gradient of the parameter with this index."""

    def notice_from_trace(self, index: int, gradient: Any) -> None:
        """On an executor's thread. `gradient` has been added too, unless the listener takes it."""


class _Entry(NamedTuple):
    listener: weakref.ref[Listener] | None
    position: int


_entries: dict[int, _Entry] = {}  # by id, for each parameter that has our hook
# By a parameter's id, the room that an optimizer has for its gradient. Only until that has held
# one, since the user may keep a gradient after dropping it from its parameter.
homes: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def listen(param: Any, listener: Listener | None, index: int = 0) -> None:
    """Replaces the parameter's listener. It lasts while somebody else keeps it alive."""
    key = id(param)
    if key not in _entries:
        if listener is None or param.stop_gradient:  # Paddle refuses a frozen one's hook
            return
        hook = functools.partial(_native.call_and_raise_later, _notify, key)
        param._register_backward_hook(hook)  # which cannot be removed
        weakref.finalize(param, _entries.pop, key)
    _entries[key] = _Entry(None if listener is None else weakref.ref(listener), index)


def listener_of(param: Any) -> Listener | None:
    return _listener(id(param))


def is_taken(param: Any) -> bool:
    """Whether its gradients leave it during the backward pass."""
    return (listener := listener_of(param)) is not None and listener.takes_gradients


def receiver_in_trace(param: Any) -> Callable[[Any], None] | None:
    """None on a GPU, where the collectives of a listener must keep one order with the trace's."""
    if (listener := listener_of(param)) is None or not param.place.is_cpu_place():
        return None
    return functools.partial(listener.notice_from_trace, _entries[id(param)].position)


def move_in(param: Any, home: Any) -> None:
    """Makes `home` the gradient, with the values that it has now."""
    # A tensor of its own, because clear_gradient takes the memory from the one it gets.
    fresh = paddle.empty([0], home.dtype)
    fresh.get_tensor()._share_data_with(home.get_tensor())
    param._copy_gradient_from(fresh)
    homes.pop(id(param), None)


def _listener(key: int) -> Listener | None:
    entry = _entries.get(key)
    return entry.listener() if entry and entry.listener else None


def _notify(key: int) -> None:
    if listener := _listener(key):
        listener.notice(_entries[key].position)
