"""Refuses the gradients that a trace cannot give: second ones, and those of its inner tensors."""

from __future__ import annotations

import functools
import threading
from collections.abc import Container, Sequence
from typing import Any

from paddle.base import core

from paddle_ext._paddle import patches

_current = threading.local()


def guard(outputs: Sequence[Any], used_inside: Container[int]) -> None:
    """Call it after adding our own hooks."""
    for index, output in enumerate(outputs):
        if not output.stop_gradient:
            _watch_paddle_grad()
            output.register_hook(_count)
            if index in used_inside:
                output.register_hook = output.retain_grads = _refuse_inner_gradient


def is_in_paddle_grad() -> bool:
    return getattr(_current, "is_in_grad", False)


def _refuse_inner_gradient(*_: Any, **__: Any) -> None:
    raise NotImplementedError(
        "the model computes other results from this one, and paddle_ext.to_static does not expose "
        "that part of its gradient. For register_hook, retain_grads or paddle.grad on it, call the "
        "model after paddle.jit.enable_to_static(False)"
    )


def _count(_: Any) -> None:
    _current.passes = getattr(_current, "passes", 0) + 1


@functools.cache
def _watch_paddle_grad() -> None:
    stock = core.eager.run_partial_grad

    def run(outputs: Any, inputs: Any, grads: Any, retain: bool, create: bool, *rest: Any) -> Any:
        if any(each.retain_grads is _refuse_inner_gradient for each in inputs):
            _refuse_inner_gradient()
        before, was_in_grad = getattr(_current, "passes", 0), is_in_paddle_grad()
        _current.is_in_grad = True
        try:
            gradients = stock(outputs, inputs, grads, retain, create, *rest)
        finally:
            _current.is_in_grad = was_in_grad
        # Not from the hook: an error inside `paddle.grad` would break the trace's later calls.
        if create and getattr(_current, "passes", 0) != before:
            raise NotImplementedError(
                "a call through paddle_ext.to_static has no second derivative. Use "
                "create_graph=True only on a model that is not converted"
            )
        return gradients

    patches.replace(core.eager, "run_partial_grad", run)
