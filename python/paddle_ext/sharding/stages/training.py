"""Adds the backward pass and the optimizer.

Backward is built on the single-device program, and partitioned with it. So is one of Paddle's
optimizers. Ours communicates by itself, so it is added to each rank's program afterwards.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import paddle

from paddle_ext import _pir
from paddle_ext._optimizer.graph import parameters_in_order
from paddle_ext._optimizer.lamb import DistributedFusedLamb
from paddle_ext._optimizer.part import Part, Region
from paddle_ext._pir import Program, Value

from ..emit import program as emit
from ..graph import Graph, Tensor
from ..mesh import Axes, Mesh, Sharding, axes_of, show
from ..run.job import Job
from . import backward
from .lower import Collective
from .steps import Steps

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


def parameters(optimizer: Any, program: Program, startup: Program) -> list[Value]:
    with paddle.pir.core.program_guard(program, startup):
        own = parameters_in_order()
    if not optimizer._parameter_list:
        return own
    keys = set(map(_pir.key, own))
    for index, param in enumerate(optimizer._parameter_list):
        if not isinstance(param, paddle.pir.Value) or _pir.key(param) not in keys:
            raise ValueError(f"the optimizer's parameters[{index}] is not one of this program's")
    return list(optimizer._parameter_list)


def add_backward(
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
    if not with_state(optimizer).isdisjoint(copy.name for copy, _ in pairs):
        _refuse_second_use()
    if optimizer._dtype is None:  # as its own `backward` would see to
        optimizer._dtype = loss.dtype
    optimizer._apply_optimize(loss, startup, pairs)
    return []


def guard_state(optimizer: Any, planned_loss: Value, before: set[str]) -> None:
    """Its new state is in our copy of the program. It may still serve other parameters."""
    if not (taken := with_state(optimizer) - before):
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


def with_state(optimizer: Any) -> set[str]:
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


def lamb_collectives(steps: Steps, replicas: Axes, mesh: Mesh) -> list[Collective]:
    """The two large ones. Those of the norms have 24 bytes for each parameter."""
    if not replicas:
        return []
    size = sum(
        mesh.largest_piece(param.shape, piece.sharding) * param.itemsize
        for param, piece in steps.gradients.items()
    )
    return [
        Collective("all_reduce", replicas, size, "DistributedFusedLamb (gradients)", "sum"),
        Collective("all_gather", replicas, size, "DistributedFusedLamb (weights)"),
    ]


def add_lamb(
    lamb: Lamb,
    graph: Graph,
    steps: Steps,
    state: Mapping[Tensor, Sharding],
    local: emit.RankProgram,
    job: Job,
) -> Program:
    """Returns the program that creates its state, once each parameter has been cut."""
    mesh, replicas = job.mesh, replica_axes(state, job.mesh)
    parts = mesh.ordered(mesh.sizes.keys() - set(replicas))
    regions = {
        tensor.name: Region(
            tensor.shape,
            tuple((cut.start, cut.stop) for cut in mesh.box(tensor.shape, sharding, job.place)),
            is_copy=any(job.place[axis] for axis in parts if axis not in axes_of(sharding)),
            index=index,
        )
        for index, (tensor, sharding) in enumerate(state.items())
    }
    layout = f"{mesh} {mesh.ranks} " + " ".join(map(show, state.values()))
    part = Part(job.everyone, job.group_id(parts) if parts else None, regions, layout, len(regions))

    startup = paddle.pir.Program()
    with emit.building(graph, local.program, startup):
        grads = {}
        for param, piece in steps.gradients.items():
            # The optimizer sums over all replicas, also those that have the same gradient.
            repeats = mesh.count(axis for axis in replicas if axis not in piece.partial)
            grads[param.name] = emit.scaled(local.gradients[param.name], 1 / repeats)
        pairs = [(param, grads[param.name]) for param in lamb.params if param.name in grads]
        lamb.optimizer._apply_to_part(part, job.along(replicas), lamb.params, pairs, local.sources)
    return startup
