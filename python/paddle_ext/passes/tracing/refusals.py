"""Refuses `create_graph` through a trace, whose gradients Paddle would take for constants."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from typing import Any

from paddle.base import core

from paddle_ext import _patches

_current = threading.local()


def only(outputs: Sequence[Any]) -> None:
    for output in outputs:
        if not output.stop_gradient:
            _watch_paddle_grad()
            output.register_hook(_count)


def _count(_: Any) -> None:
    _current.passes = getattr(_current, "passes", 0) + 1


@functools.cache
def _watch_paddle_grad() -> None:
    stock = core.eager.run_partial_grad

    def run(outputs: Any, inputs: Any, grads: Any, retain: bool, create: bool, *rest: Any) -> Any:
        before = getattr(_current, "passes", 0)
        gradients = stock(outputs, inputs, grads, retain, create, *rest)
        # Not from the hook: an error inside `paddle.grad` would break the trace's later calls.
        if create and getattr(_current, "passes", 0) != before:
            raise NotImplementedError(
                "a call through paddle_ext.to_static has no second derivative. Use "
                "create_graph=True only on a model that is not converted"
            )
        return gradients

    _patches.replace(core.eager, "run_partial_grad", run)
