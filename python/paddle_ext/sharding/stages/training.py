"""Adds the backward pass and the optimizer.

It takes the copy of a program that computes a loss, and leaves the backward pass in it, to be
partitioned with the rest. One of Paddle's optimizers is added too. Ours communicates by itself, so
this only finds its gradients, and `run/optimizer.py` adds it to each rank's program.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import paddle

from paddle_ext import _pir
from paddle_ext._optimizer.base import FusedOptimizer
from paddle_ext._optimizer.modes.graph import parameters_in_order
from paddle_ext._pir import Program, Value

from . import backward
from .source import Source

_PARAMETER_SETTINGS = ("optimize_attr", "regularizer", "need_clip")


class Fused(NamedTuple):
    """What an optimizer of ours needs later."""

    optimizer: FusedOptimizer
    params: Sequence[Value]  # of the user's program
    gradients: Sequence[tuple[Value, Value]]  # each with its parameter, in our copy


def require_usable(optimizer: Any, program: Program, loss: Value) -> None:
    if not isinstance(optimizer, paddle.optimizer.Optimizer):
        raise TypeError(
            f"optimizer must be a paddle.optimizer.Optimizer, got a {type(optimizer).__name__}"
        )
    if _pir.has_backward(program):
        raise ValueError(
            "the program has a backward pass already, and partition adds one for its optimizer. "
            "Do not call minimize or append_backward first, or else leave out optimizer="
        )
    if math.prod(loss.shape) != 1 or -1 in loss.shape:
        raise ValueError(
            f"with an optimizer, fetch_list[0] must be the loss, but has shape {list(loss.shape)}"
        )
    if isinstance(optimizer, FusedOptimizer):
        optimizer._require_partitionable()
    elif type(optimizer).minimize is not paddle.optimizer.Optimizer.minimize:
        raise TypeError(
            f"{type(optimizer).__name__} has a minimize of its own, which partition would skip. "
            "Call that first, and leave out optimizer="
        )


def add(
    optimizer: Any, source: Source, loss: Value, startup: Program
) -> tuple[Program, Fused | None]:
    """Returns the startup program to run."""
    is_ours = isinstance(optimizer, FusedOptimizer)
    with _pir.inserting_after(source.copy.global_block().back()):
        params = _parameters(optimizer, source.program, startup)
        trained = [(param, source.in_copy(param)) for param in params if not param.stop_gradient]
        if not is_ours:  # Paddle's optimizers add their state to it
            original, startup = startup, startup.clone()
            startup.set_parameters_from(original)
        with paddle.pir.core.program_guard(source.copy, startup):
            copies = [copy for _, copy in trained]
            grads = zip(copies, backward.gradients(source.in_copy(loss), copies), strict=True)
            if not (pairs := [(copy, grad) for copy, grad in grads if grad is not None]):
                raise ValueError("the loss, fetch_list[0], depends on no trainable parameter")
            if is_ours:
                if sparse := [copy.name for copy, grad in pairs if not grad.is_dense_tensor_type()]:
                    raise TypeError(f"the gradient of '{sparse[0]}' is sparse; use sparse=False")
                return startup, Fused(optimizer, params, pairs)
            for (param, copy), name in itertools.product(trained, _PARAMETER_SETTINGS):
                setattr(copy, name, getattr(param, name))
            if not (before := _with_state(optimizer)).isdisjoint(copy.name for copy, _ in pairs):
                _refuse_second_use()
            if optimizer._dtype is None:  # as its own `backward` would see to
                optimizer._dtype = loss.dtype
            optimizer._apply_optimize(source.in_copy(loss), startup, pairs)
    _guard_state(optimizer, loss, before)
    return startup, None


def _parameters(optimizer: Any, program: Program, startup: Program) -> list[Value]:
    with paddle.pir.core.program_guard(program, startup):
        own = parameters_in_order()
    if not optimizer._parameter_list:
        return own
    keys = set(map(_pir.key, own))
    for index, param in enumerate(optimizer._parameter_list):
        if not isinstance(param, paddle.pir.Value) or _pir.key(param) not in keys:
            raise ValueError(f"the optimizer's parameters[{index}] is not one of this program's")
    return list(optimizer._parameter_list)


def _guard_state(optimizer: Any, planned_loss: Value, before: set[str]) -> None:
    """Its new state is in our copy of the program. It may still serve other parameters."""
    if not (taken := _with_state(optimizer) - before):
        return
    stock_minimize, stock_pass = optimizer.minimize, optimizer._pir_create_optimization_pass

    def minimize(loss: Any, *args: Any, **options: Any) -> Any:
        if loss is planned_loss:  # before the program gets a backward pass
            _refuse_second_use()
        return stock_minimize(loss, *args, **options)

    def add_updates(pairs: Any, *args: Any, **options: Any) -> Any:
        listed = pairs["params"] if isinstance(pairs, dict) else pairs
        if not taken.isdisjoint(param.name for param, _ in listed):
            _refuse_second_use()
        return stock_pass(pairs, *args, **options)

    optimizer.minimize, optimizer._pir_create_optimization_pass = minimize, add_updates


def _with_state(optimizer: Any) -> set[str]:
    """The names of the parameters that one of Paddle's optimizers has state for."""
    return set(optimizer._master_weights).union(*optimizer._accumulators.values())


def _refuse_second_use() -> NoReturn:
    raise RuntimeError(
        "this optimizer has its state for these parameters in a program already. Create one for "
        "each call of minimize or partition; partition with optimizer= replaces minimize"
    )
