"""Watches a call's backward pass, and refuses the gradients that a trace cannot give.

Those are second ones, those of a second pass, those of its inner tensors, and those recomputed
from a changed tensor.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Container, Sequence
from typing import Any

import paddle
import xxhash

from paddle_ext import _paddle, _paddle_grad

_NO_SECOND = _paddle_grad.Limit(
    0,
    "a call through paddle_ext.to_static has no second derivative. Use create_graph=True only on a "
    "model that is not converted",
)
_NO_INNER = _paddle_grad.Withheld(
    "the model computes other results from this one, and paddle_ext.to_static does not expose "
    "that part of its gradient. For register_hook, retain_grads or paddle.grad on it, call the "
    "model after paddle.jit.enable_to_static(False)"
)


class Scopes:
    """Where a runner keeps each call's activations. A backward pass frees one for a later call."""

    def __init__(self, runner: Any) -> None:
        self._cache, self._find = runner._scope_cache, runner._get_scope
        self._uses: Counter[int] = Counter()
        self._latest: Any = None
        runner._get_scope = self._take

    def count_waiting(self) -> int:
        """The calls whose backward pass is yet to come. Each has executors of its own."""
        return sum(not scope._can_reused for scopes in self._cache.values() for scope in scopes)

    def is_latest_spent(self) -> Callable[[], bool]:
        """Tells at any later time whether the latest call has lost its activations."""
        scope, use = self._latest, self._uses[id(self._latest)]
        return lambda: scope._can_reused or self._uses[id(scope)] != use

    def _take(self, *args: Any, **options: Any) -> Any:
        self._latest = self._find(*args, **options)
        self._uses[id(self._latest)] += 1
        return self._latest


def watch(
    results: Sequence[Any],
    used_inside: Container[int],
    read_again: Sequence[Any],
    is_spent: Callable[[], bool],
    receive: Callable[[int], None],
    finish: Callable[[], None],
) -> None:
    """Just before the pass, `receive` gets the index of each result that has a gradient.

    Then `finish` is called.
    """
    watched = [index for index, result in enumerate(results) if not result.stop_gradient]
    unchanged = list(zip(read_again, _digests(read_again), strict=True)) if read_again else []

    def start(index: int, gradient: Any) -> None:
        if is_spent() and not _paddle_grad.asks_only_for(names):
            raise RuntimeError(
                "a call through paddle_ext.to_static can have only one backward pass, even with "
                "retain_graph. Add the losses and call backward() once, or call the model again"
            )
        _paddle_grad.note("", _NO_SECOND)
        if unchanged:
            _require_unchanged(unchanged)
            unchanged.clear()
        if gradient is not None:
            receive(index)
        if next(calls) % len(watched) == 0:  # Paddle calls the hooks of unused results too
            finish()

    calls, names = itertools.count(1), {results[index].name for index in watched}
    for index in watched:
        _paddle_grad.watch()
        (result := results[index]).register_hook(functools.partial(start, index))
        if index in used_inside:
            result.register_hook = result.retain_grads = _NO_INNER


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
