"""Watches a call's backward pass, and refuses the gradients that a trace cannot give.

Those are second ones, those of a second pass, those of its inner tensors, and those that would read
a changed tensor.
"""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Container, Mapping, Sequence
from typing import Any

import paddle
import xxhash

from paddle_ext import _paddle, _paddle_grad

from .leaf_gradients import Pass
from .scopes import Lease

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


def watch(
    results: Sequence[Any],
    used_inside: Container[int],
    saved: Mapping[str, Any],
    read_again: Sequence[Any],
    lease: Lease,
    gradients: Pass,
) -> None:
    """Just before the pass, `gradients` learns which results have a gradient.

    `saved` has the tensors that the pass reads and the caller can change, by their descriptions.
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
        if index in seen:  # an earlier pass failed before it had reached them all
            seen.clear()
            gradients.begin()
        seen.add(index)
        if gradient is not None:
            gradients.receive(index)
        if len(seen) == len(watched):  # Paddle calls the hooks of unused results too
            lease.has_run |= goes_through
            gradients.agree()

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
