"""Watches a call's backward pass, and refuses the gradients that a trace cannot give.

Those are second ones, those of its inner tensors, and those recomputed from a changed tensor.
"""

from __future__ import annotations

import ctypes
import functools
import math
import threading
from collections.abc import Callable, Container, Sequence
from typing import Any

import paddle
import xxhash
from paddle.base import core

from paddle_ext import _paddle
from paddle_ext._paddle import patches

_current = threading.local()


def watch(
    results: Sequence[Any],
    used_inside: Container[int],
    read_again: Sequence[Any],
    receive: Callable[[int], None],
) -> None:
    """Just before the pass, `receive` gets the index of each result that has a gradient."""
    unchanged = list(zip(read_again, _digests(read_again), strict=True)) if read_again else []

    def start(index: int, gradient: Any) -> None:
        _current.passes = getattr(_current, "passes", 0) + 1
        if unchanged:
            _require_unchanged(unchanged)
            unchanged.clear()
        if gradient is not None:
            receive(index)

    for index, result in enumerate(results):
        if not result.stop_gradient:
            _watch_paddle_grad()
            result.register_hook(functools.partial(start, index))
            if index in used_inside:
                result.register_hook = result.retain_grads = _refuse_inner_gradient


def is_in_paddle_grad() -> bool:
    return getattr(_current, "is_in_grad", False)


def _refuse_inner_gradient(*_: Any, **__: Any) -> None:
    raise NotImplementedError(
        "the model computes other results from this one, and paddle_ext.to_static does not expose "
        "that part of its gradient. For register_hook, retain_grads or paddle.grad on it, call the "
        "model after paddle.jit.enable_to_static(False)"
    )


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


def _require_unchanged(tensors: Sequence[tuple[Any, int]]) -> None:
    for (tensor, old), new in zip(tensors, _digests([x for x, _ in tensors]), strict=True):
        if new != old:
            raise RuntimeError(
                f"'{tensor.name}' was changed between a call and its backward pass, which "
                "recomputes layers from it. Change it after backward(), or give to_static "
                "recompute=False"
            )


def _digests(tensors: Sequence[Any]) -> list[Any]:
    """Paddle's version counters miss `set_value` and optimizers, so this reads the elements."""
    with paddle.no_grad(), _paddle.without_casts():
        # One transfer for all that are on a device.
        sums = [x.astype("float32").sum() for x in tensors if not x.place.is_cpu_place()]
        found = iter(paddle.stack(sums).numpy().view("int32").tolist() if sums else ())
        return [_hash(x.contiguous()) if x.place.is_cpu_place() else next(found) for x in tensors]


def _hash(tensor: Any) -> int:
    if not (size := math.prod(tensor.shape) * tensor.element_size()):
        return 0
    memory = (ctypes.c_char * size).from_address(tensor.data_ptr())
    return xxhash.xxh3_64_intdigest(memoryview(memory))
