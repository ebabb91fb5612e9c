"""Watches a call's backward pass, and refuses the gradients that a trace cannot give.

Those are second ones, those of a second pass, those of its inner tensors, and those that would read
a changed tensor.
"""

from __future__ import annotations

import ctypes
import functools
import math
import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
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


@dataclass(eq=False)
class Lease:
    """One call's use of a scope. It lives as long as that call's node in the autograd graph."""

    scope: Any
    is_over: bool = False
    has_run: bool = False  # whether a backward pass has gone through the call

    def is_spent(self) -> bool:
        """Whether the call has lost its activations."""
        return self.is_over or bool(self.scope._can_reused)


class Scopes:
    """Where a runner keeps each call's activations. A backward pass frees one for a later call."""

    def __init__(self, runner: Any) -> None:
        self._cache, self._find = runner._scope_cache, runner._get_scope
        self._leases: weakref.WeakSet[Lease] = weakref.WeakSet()
        self._latest: Any = None
        runner._get_scope = self._take

    def count_waiting(self) -> int:
        """The calls whose backward pass is yet to come. Each has executors of its own."""
        return sum(not scope._can_reused for scopes in self._cache.values() for scope in scopes)

    def lease_latest(self) -> Lease:
        self._leases.add(lease := Lease(self._latest))
        return lease

    def _take(self, *args: Any, **options: Any) -> Any:
        for lease in [each for each in self._leases if each.is_spent()]:
            self._leases.remove(lease)
            lease.is_over = True
            # `paddle.grad` has freed it with a copy of the node. A node that has not run frees it
            # again when it dies, so no other call may have it until then.
            if not lease.has_run:
                lease.scope._can_reused = False
        self._latest = self._find(*args, **options)
        return self._latest


def watch(
    results: Sequence[Any],
    used_inside: Container[int],
    saved: Mapping[str, Any],
    read_again: Sequence[Any],
    lease: Lease,
    begin: Callable[[], None],
    receive: Callable[[int], None],
    finish: Callable[[], None],
) -> None:
    """Just before the pass, `receive` gets the index of each result that has a gradient.

    `begin` is called before that, again if a pass failed early, and `finish` after it. `saved` has
    the tensors that the pass reads and the caller can change, by their descriptions.
    """
    watched = [index for index, result in enumerate(results) if not result.stop_gradient]
    unchanged = list(zip(read_again, _digests(read_again), strict=True)) if read_again else []
    # Detached, since a result would keep its own hook alive.
    versions = [(what, x.detach(), x.inplace_version) for what, x in saved.items()]
    seen: set[int] = set()

    def start(index: int, gradient: Any) -> None:
        goes_through = not _paddle_grad.asks_only_for(names)
        if goes_through and lease.is_spent():
            raise RuntimeError(
                "a call through paddle_ext.to_static can have only one backward pass, even with "
                "retain_graph, and any paddle.grad of a loss that depends on it counts as one. Add "
                "the losses and call backward() once, or call the model again"
            )
        _paddle_grad.note("", _NO_SECOND)
        if unchanged:
            _require_unchanged(unchanged)
            unchanged.clear()
        _require_versions(versions)
        versions.clear()
        if index in seen:
            seen.clear()
            begin()
        seen.add(index)
        if gradient is not None:
            receive(index)
        if len(seen) == len(watched):  # Paddle calls the hooks of unused results too
            lease.has_run |= goes_through
            finish()

    names = {results[index].name for index in watched}
    for index in watched:
        _paddle_grad.watch()
        (result := results[index]).register_hook(functools.partial(start, index))
        if index in used_inside:
            result.register_hook = result.retain_grads = _NO_INNER


def _require_versions(versions: Sequence[tuple[str, Any, int]]) -> None:
    for what, tensor, version in versions:
        if tensor.inplace_version != version:
            raise RuntimeError(
                f"{what} was changed in place between a call through paddle_ext.to_static and its "
                "backward pass, which needs the old values. Change a clone, or change it after "
                "backward()"
            )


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
