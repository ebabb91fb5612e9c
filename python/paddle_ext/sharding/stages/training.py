"""Adds the backward pass and the optimizer.

It takes the copy of a program that computes a loss, and leaves the backward pass in it, to be
partitioned with the rest. One of Paddle's optimizers is added too. Ours communicates by itself, so
this only finds its gradients, and `run/optimizer.py` adds it to each rank's program.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import paddle

from paddle_ext import _pir
from paddle_ext._optimizer.lamb import DistributedFusedLamb
from paddle_ext._optimizer.modes.graph import parameters_in_order
from paddle_ext._pir import Program, Value
from paddle_ext._pir.dataflow import Tensor

from ..mesh import Axes, Mesh, Sharding, axes_of
from . import backward
from .source import Source

_PARAMETER_SETTINGS = ("optimize_attr", "regularizer", "need_clip")


@dataclass(frozen=True)
class Lamb:
    optimizer: DistributedFusedLamb
    params: Sequence[Value]  # of the user's program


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
    if isinstance(optimizer, DistributedFusedLamb):
        optimizer._require_partitionable()
    elif type(optimizer).minimize is not paddle.optimizer.Optimizer.minimize:
        raise TypeError(
            f"{type(optimizer).__name__} has a minimize of its own, which partition would skip. "
            "Call that first, and leave out optimizer="
        )


def add(
    optimizer: Any, source: Source, loss: Value, startup: Program
) -> tuple[Program, Lamb | None, list[tuple[Value, Value]]]:
    """Returns the startup program to run, and for our optimizer what it needs later."""
    with _pir.inserting_after(source.copy.global_block().back()):
        params = _parameters(optimizer, source.program, startup)
        lamb = Lamb(optimizer, params) if isinstance(optimizer, DistributedFusedLamb) else None
        if lamb is None:  # Paddle's optimizers add their state to it
            original, startup = startup, startup.clone()
            startup.set_parameters_from(original)
        with paddle.pir.core.program_guard(source.copy, startup):
            copies, before = list(map(source.in_copy, params)), _with_state(optimizer)
            gradients = _add_backward(optimizer, source.in_copy(loss), params, copies, startup)
            _guard_state(optimizer, loss, before)
    return startup, lamb, gradients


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


def _add_backward(
    optimizer: Any, loss: Value, params: Sequence[Value], copies: Sequence[Value], startup: Program
) -> list[tuple[Value, Value]]:
    """`loss` and `copies` are in our copy of the program. Returns our optimizer's gradients."""
    trained = [(p, copy) for p, copy in zip(params, copies, strict=True) if not p.stop_gradient]
    grads = backward.gradients(loss, [copy for _, copy in trained])
    pairs = [(c, grad) for (_, c), grad in zip(trained, grads, strict=True) if grad is not None]
    if not pairs:
        raise ValueError("the loss, fetch_list[0], depends on no trainable parameter")
    if isinstance(optimizer, DistributedFusedLamb):
        for param, grad in pairs:
            if not grad.is_dense_tensor_type():
                raise TypeError(f"the gradient of '{param.name}' is sparse; use sparse=False")
        return pairs
    for param, copy in trained:
        for name in _PARAMETER_SETTINGS:
            setattr(copy, name, getattr(param, name))
    if not _with_state(optimizer).isdisjoint(copy.name for copy, _ in pairs):
        _refuse_second_use()
    if optimizer._dtype is None:  # as its own `backward` would see to
        optimizer._dtype = loss.dtype
    optimizer._apply_optimize(loss, startup, pairs)
    return []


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


def replica_axes(state: Mapping[Tensor, Sharding], mesh: Mesh) -> Axes:
    """The axes along which ranks hold the same parameters."""
    cutting = {axis for sharding in state.values() for axis in axes_of(sharding)}
    return mesh.ordered(mesh.sizes.keys() - cutting)
