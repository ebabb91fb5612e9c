"""Tells the gradient that a partitioned trace has for a leaf from that of any other use.

Autograd adds up a leaf's terms before a hook sees them. So the trace puts its term aside and sends
zeros, which the leaf's first hook replaces, as Paddle lets no hook make a gradient out of none.
Whatever else reaches the hook is from another use.
"""

from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import paddle
from paddle.base import core

from paddle_ext import _native, _paddle
from paddle_ext._paddle import patches

_PROBES = "paddle_ext_probes"  # on a leaf: how many of its hooks' numbers are ours


@dataclass(eq=False)
class Term:
    """One call's. It ends with that call's graph, so a failed pass leaves nothing behind."""

    gradient: Any = None

    def put_aside(self, gradient: Any) -> Any:
        self.gradient = gradient
        return paddle.zeros(gradient.shape, gradient.dtype)


class _Reservation(NamedTuple):
    terms: list[weakref.ref[Term]]
    error: str


_reservations: dict[int, _Reservation] = {}  # by the leaf's id


def reserve(leaf: Any, error: str) -> None:
    """A pass that brings it any other gradient raises `error` at its end."""
    _watch_paddle_grad()
    _reservations[id(leaf)] = reservation = _Reservation([], error)
    weakref.finalize(leaf, _reservations.pop, id(leaf))
    is_frozen, leaf.stop_gradient = leaf.stop_gradient, False
    number = leaf._register_grad_hook(functools.partial(_hook, reservation))
    leaf.stop_gradient = is_frozen
    setattr(leaf, _PROBES, number + 1)


def is_reserved(leaf: Any) -> bool:
    return id(leaf) in _reservations and not leaf.stop_gradient and 0 not in leaf.shape


def new_term(leaf: Any) -> Term:
    terms = _reservations[id(leaf)].terms
    terms[:] = [*(each for each in terms if each()), weakref.ref(term := Term())]
    return term


def has_hooks(leaf: Any) -> bool:
    """Paddle does not list a tensor's hooks, but it numbers them. All but ours count."""
    number = leaf._register_grad_hook(print)
    leaf._remove_grad_hook(number)
    probes = vars(leaf).get(_PROBES, 0) if number else 0
    setattr(leaf, _PROBES, probes + 1)
    return bool(number != probes)


def _hook(reservation: _Reservation, arrived: Any) -> Any:
    own, is_foreign = _sort_out(reservation, arrived)
    if is_foreign is not False:  # only the end of the pass reads it, since that waits for a GPU
        check = functools.partial(_refuse_if, reservation.error)
        at_the_end = functools.partial(_native.call_and_raise_later, check, is_foreign)
        core.eager._add_backward_final_hook(at_the_end)
    return own


@functools.cache
def _watch_paddle_grad() -> None:
    patches.wrap(core.eager, "run_partial_grad", _differentiate)


def _differentiate(stock: Any, outputs: Any, inputs: Any, *rest: Any) -> Any:
    """`paddle.grad` runs no hook of a leaf."""
    gradients, checks = list(stock(outputs, inputs, *rest)), []
    for index, leaf in enumerate(inputs):
        if reservation := _reservations.get(id(leaf)):
            own, is_foreign = _sort_out(reservation, gradients[index])
            gradients[index] = gradients[index] if own is None else own
            checks.append((reservation.error, is_foreign))
    for check in checks:
        _refuse_if(*check)
    return gradients


@_paddle.without_casts()
def _sort_out(reservation: _Reservation, arrived: Any) -> tuple[Any, Any]:
    """The sum of the terms that were put aside, and whether anything else has arrived."""
    if arrived is None or not arrived._is_initialized() or 0 in arrived.shape:
        return None, False
    own = []
    for term in filter(None, (each() for each in reservation.terms)):
        own += [] if term.gradient is None else [term.gradient]
        term.gradient = None
    if not (own and arrived.is_dense()):
        return None, True
    return functools.reduce(_sum, own), arrived.detach().astype("bool").any()


def _refuse_if(error: str, is_foreign: Any) -> None:
    if is_foreign:
        raise RuntimeError(error)


def _sum(first: Any, second: Any) -> Any:
    """A CPU cannot add half precision."""
    is_half = first.dtype in (paddle.float16, paddle.bfloat16)
    if is_half:
        return (first.astype("float32") + second.astype("float32")).astype(first.dtype)
    return first + second
