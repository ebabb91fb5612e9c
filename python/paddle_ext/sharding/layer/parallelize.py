"""Shards a Layer with one call."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.jit.dy2static.program_translator import StaticFunction

from paddle_ext import _lazy, _pir
from paddle_ext._optimizer.arguments import checks
from paddle_ext._optimizer.arguments.groups import is_distributed, is_expert
from paddle_ext._optimizer.distributed.layout import layout_of
from paddle_ext.passes.tracing.call import Call
from paddle_ext.passes.tracing.dispatch import is_inside_trace
from paddle_ext.passes.tracing.report import OPTIONS
from paddle_ext.passes.tracing.static_function import to_static

from ..mesh import Mesh
from . import guards, optimizers, reads
from .averaging import Averaging
from .dispatch import Dispatcher
from .gather import Gatherer
from .partition import Partitioner
from .weights import Weights


def parallelize(
    model: nn.Layer,
    mesh: dist.ProcessMesh,
    data_axis: str | None = None,
    shard_parameters: bool = False,
) -> nn.Layer:
    """Shards a dygraph Layer by its `constrain` marks, in place, and returns it.

    Every rank calls this, before it builds the optimizer. Each parameter becomes this rank's piece
    of the first rank's values. Those from `paddle.LazyGuard` are created one at a time. The model
    is traced as by `paddle_ext.to_static`, and with the options of that if it has been converted
    already. `forward.reports` has each trace's plan.

    Args:
        model: A model for a single device.
        mesh: It has all ranks of the job, and the axes that the marks name.
        data_axis: Along this axis each rank feeds its own batch, and gradients are averaged. Along
            the others, ranks feed the same batch and get whole results.
        shard_parameters: Also stores each weight in pieces along `data_axis` (ZeRO stage 3).
    """
    _pir.require_paddle_3("parallelize")
    grid = Mesh.of(mesh)
    _require_usable(model, grid, data_axis)
    if checks.flag("shard_parameters", shard_parameters) and data_axis is None:
        raise ValueError("shard_parameters=True needs the data_axis to shard them along")
    weights = Weights(model, grid, data_axis, shard_parameters)
    if len(grid.ranks) > 1:
        weights.job.everyone.together(lambda: _require_untouched(model, weights))
        weights.cut()
        optimizers.fit_paddle()
        guards.guard_paddle()
        guards.guard_layers(model, weights)
        guards.guard_gradients(weights)
        reads.guard_reads(model, weights)
        model.set_state_dict = model.set_dict = model.load_dict = weights.set_state_dict
    else:
        _lazy.require_reproducible(model.parameters())
        list(_lazy.created(model.parameters()))
    if not isinstance(model.forward, StaticFunction):
        to_static(model)
    averaging = Averaging(model, weights)
    model.forward, model.no_sync = _Forward(model, weights, averaging), averaging.no_sync
    return model


def whole_state_dict(model: nn.Layer) -> dict[str, paddle.Tensor]:
    """The `state_dict` that a parallelized model would have on one device, on the CPU.

    Every rank calls this, and gets all of it.
    """
    if not isinstance(forward := getattr(model, "forward", None), _Forward):
        raise TypeError("whole_state_dict takes a model that parallelize has returned")
    try:
        return forward.weights.whole_state_dict()
    except RuntimeError as error:
        raise RuntimeError(
            f"whole_state_dict, which every rank must call, failed: {error}"
        ) from None


class _Forward(functools.partial[Any]):
    """A `partial`, which `to_static` takes for a sublayer that is converted already."""

    weights: Weights

    def __new__(cls, model: nn.Layer, weights: Weights, averaging: Averaging) -> _Forward:
        converted = run = model.forward
        reports = converted.reports
        if weights.parts:  # or else each rank runs the whole model, and may do so in eager mode
            options = converted._kwargs[OPTIONS]
            fuse = replace(options.fuse, before_partition=bool(weights.model_axes))
            options = replace(options, fuse=fuse, partition=Partitioner(weights))
            if (axis := weights.data_axis) in weights.parts:
                options = replace(options, gather=Gatherer(model, weights, axis))
            dispatcher = Dispatcher(model, converted.dygraph_function, weights, options)
            run, reports = functools.partial(_dispatch, dispatcher, converted), dispatcher.reports
        self = super().__new__(cls, _call, averaging, run)
        signature = inspect.signature(converted.dygraph_function)
        vars(self).update(weights=weights, reports=reports, __signature__=signature)
        vars(self).update(__name__="forward", whole_state_dict=weights.whole_state_dict)
        vars(self).update(__wrapped__=_refuse_trace)  # which Paddle's tracer would translate
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a parallelized model cannot be copied. Build another, and give it "
            "sharding.whole_state_dict(model)"
        )


def _call(averaging: Averaging, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if is_inside_trace():
        _refuse_trace()
    averaging.prepare()
    return run(*args, **kwargs)


def _refuse_trace(*args: Any, **kwargs: Any) -> NoReturn:
    raise TypeError(
        "a parallelized model cannot be part of another trace. To export it, load "
        "sharding.whole_state_dict(model) into a model that is not parallelized"
    )


paddle.jit.not_to_static(_call)


def _dispatch(dispatcher: Dispatcher, converted: Any, /, *args: Any, **kwargs: Any) -> Any:
    call: Call = converted.describe_call(args, kwargs)
    return dispatcher(call)


def _require_untouched(model: nn.Layer, weights: Weights) -> None:
    optimizers.require_no_earlier_optimizer(weights)
    guards.require_no_hooks(weights)
    _lazy.require_reproducible(model.parameters())


def _require_usable(model: Any, mesh: Mesh, data_axis: Any) -> None:
    if not isinstance(model, nn.Layer):
        raise TypeError(f"model must be a paddle.nn.Layer, got a {type(model).__name__}")
    if not paddle.in_dynamic_mode():
        raise RuntimeError("parallelize is for dygraph; for a static program, use partition")
    if data_axis is not None and data_axis not in tuple(mesh.sizes):
        raise ValueError(f"data_axis must be an axis of the mesh ({mesh}), got {data_axis!r}")
    if sorted(mesh.ranks) != list(range(dist.get_world_size())):
        raise ValueError(
            f"the mesh ({mesh}) has the ranks {sorted(mesh.ranks)}, but the world size is "
            f"{dist.get_world_size()}. Start one process for each with paddle.distributed.launch"
        )
    for layer in model.sublayers(include_self=True):
        if isinstance(layer, guards.WRAPPERS):
            raise TypeError(
                f"parallelize takes the place of {type(layer).__name__}: give it the model itself, "
                "and a data_axis"
            )
        if isinstance(layer.forward, _Forward):
            raise ValueError(f"this {type(layer).__name__} is parallelized already")
    if isinstance(model.forward, StaticFunction) and OPTIONS not in model.forward._kwargs:
        raise TypeError("parallelize takes a model that paddle.jit.to_static has not converted")
    for name, param in model.named_parameters():
        if layout_of(param):
            raise ValueError(f"'{name}' belongs to a model that is parallelized already")
        if is_distributed(param) or is_expert(param) or param.is_dist():
            raise ValueError(
                f"'{name}' is distributed already, but parallelize takes a model for one device"
            )
