"""Collectives that work in every mode, run in program order, and raise rather than hang.

Every rank of a group makes the same calls in the same order, with the same shapes and dtypes.
`group` comes from `paddle.distributed.new_group`, and None means all ranks. A gradient is that of
the sum of all ranks' losses.
"""

from __future__ import annotations

import math
import numbers
from enum import IntEnum
from typing import Any, Literal, NamedTuple

import paddle
from paddle import Tensor
from paddle.base import core

from paddle_ext import _devices, _ext_ops, _groups, _host, _native, _paddle
from paddle_ext._dispatch import in_place as _in_place
from paddle_ext._to_static import as_op as _as_op
from paddle_ext._to_static import outside_graph as _outside_graph

__all__ = [
    "ReduceOp",
    "Route",
    "all_gather",
    "all_reduce",
    "all_reduced",
    "all_to_all",
    "force_route",
    "reduce_scatter",
    "route",
    "set_timeout",
    "synchronize",
]


class ReduceOp(IntEnum):
    """The values of `paddle.distributed.ReduceOp`, which is accepted too."""

    SUM = 0
    MAX = 1
    MIN = 2
    AVG = 4
    MEAN = AVG


class Route(NamedTuple):
    """The way that a collective travels, and why it was chosen."""

    name: str
    reason: str


_REDUCTIONS: dict[Any, str] = {0: "sum", 1: "max", 2: "min", 4: "mean"}
_COLLECTIVES = ("all_reduce", "all_reduced", "reduce_scatter", "all_gather", "all_to_all")

_in_place.alternatives[_ext_ops._all_reduce_op.schema.pir_name] = "all_reduced, or reduce a copy"


@_as_op
def all_reduce(x: Tensor, op: int = ReduceOp.SUM, group: Any = None) -> Tensor:
    """Combine `x` over the ranks in place, and return it.

    As with Paddle's, autograd does not see this. `all_reduced` is the differentiable form.
    """
    arguments = (_reduction(op), *_locate(group))
    if not (isinstance(x, core.eager.Tensor) and paddle.in_dynamic_mode()):
        _ext_ops.all_reduce_(x, *arguments)
        return x
    source = _devices.unpinned(x)
    if source is x and (x.is_contiguous() or not x.is_dense()):
        _ext_ops.all_reduce_(x, *arguments)
    else:
        reduced = _host.view(_ext_ops.all_reduced(source.detach(), *arguments))
        with _host.editing():
            _host.view(x)[...] = reduced
        x._bump_inplace_version()  # so that a gradient that needs the old values is refused
    return x


@_as_op
def all_reduced(x: Tensor, op: int = ReduceOp.SUM, group: Any = None) -> Tensor:
    """`x` combined over the ranks."""
    return _ext_ops.all_reduced(_devices.unpinned(x), _reduction(op), *_locate(group))


@_as_op
def reduce_scatter(x: Tensor, axis: int = 0, op: int = ReduceOp.SUM, group: Any = None) -> Tensor:
    """This rank's part of `x` combined over the ranks, whose number must divide `axis`."""
    return _ext_ops.reduce_scatter(_devices.unpinned(x), axis, _reduction(op), *_locate(group))


@_as_op
def all_gather(x: Tensor, axis: int = 0, group: Any = None) -> Tensor:
    """Every rank's `x`, joined along `axis` in rank order. 0-d tensors give a vector."""
    return _ext_ops.all_gather(_devices.unpinned(x), axis, *_locate(group))


@_as_op
def all_to_all(x: Tensor, split_axis: int, concat_axis: int, group: Any = None) -> Tensor:
    """This rank's part of `split_axis` from every rank's `x`, joined along `concat_axis`."""
    return _ext_ops.all_to_all(_devices.unpinned(x), split_axis, concat_axis, *_locate(group))


@_outside_graph
def synchronize(group: Any = None) -> None:
    """Connect `group` if need be, wait for all collectives queued on the GPU, and raise any fault.

    On the CPU there is nothing to wait for: a collective raises by itself.
    """
    _groups.resolve(group)
    _native.finish_collectives(_devices.current_gpu())


@_outside_graph
def set_timeout(seconds: float) -> None:
    """How long this process waits for a peer before it raises. The default is 30 minutes."""
    if not isinstance(seconds, numbers.Real) or isinstance(seconds, bool):
        raise TypeError(f"seconds must be a number, got {seconds!r}")
    if not 0 < float(seconds) < math.inf:
        raise ValueError(f"seconds must be positive and finite, got {seconds!r}")
    _native.set_timeout(float(seconds))


@_outside_graph
def route(
    x: Tensor, op: int = ReduceOp.SUM, group: Any = None, *, collective: str = "all_reduce"
) -> Route:
    """The route that a collective on `x` would take, and why.

    If this is the group's first use, it waits for the other ranks to use the group too.
    """
    if not isinstance(x, _paddle.TENSORS):
        raise TypeError(f"x must be a Tensor, got a {type(x).__name__}")
    if min(x.shape, default=0) < 0:
        raise ValueError(f"a route depends on the size, but x has shape {list(x.shape)}")
    if collective not in _COLLECTIVES:
        raise ValueError(f"collective must be one of {_COLLECTIVES}, got {collective!r}")
    dtypes = getattr(_ext_ops, f"_{collective}_op").schema.native.dtypes
    if (dtype := _host.dtype_name(x.dtype)) not in dtypes:
        raise TypeError(f"x has dtype {dtype}, which is not supported; use {', '.join(dtypes)}")
    reduction, (group_id, nranks) = _reduction(op), _locate(group)
    if nranks == 1:
        return Route("none", "the group has one rank")
    eager = isinstance(x, core.eager.Tensor)
    gpu = _devices.gpu_of(_devices.unpinned(x).place) if eager else _devices.current_gpu()
    kind, size = collective.removesuffix("d"), math.prod(x.shape)
    return Route(*_native.explain_route(gpu, group_id, kind, dtype, size, reduction))


@_outside_graph
def force_route(name: Literal["one_shot", "two_shot", "hierarchical", "paddle"] | None) -> None:
    """Send this process's collectives by one route, or with None let the router choose again.

    All ranks must force the same. A collective raises if its group cannot take the route.
    """
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a str or None, got {name!r}")
    _native.force_route(name)


def _reduction(op: Any) -> str:
    if isinstance(op, int) and not isinstance(op, bool) and op in _REDUCTIONS:
        return _REDUCTIONS[op]
    # On a TypeError, to_static's bytecode tracer stops treating an int that changes as a tensor.
    kind = TypeError if isinstance(op, paddle.pir.Value) else ValueError
    raise kind(f"op must be ReduceOp.SUM, AVG, MAX or MIN, got {op!r}")


def _locate(group: Any) -> tuple[int, int]:
    resolved = _groups.resolve(group)
    return resolved.id, len(resolved.members)
