"""The user's marks: how `constrain` records one, and what it means on a mesh."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.base import core, framework

from paddle_ext import _pir
from paddle_ext._optimizer.distributed.layout import layout_of
from paddle_ext._pir import facts
from paddle_ext._pir.partitioned import MARK
from paddle_ext._to_static import as_op
from paddle_ext.passes.tracing.watch import is_watching

from .mesh import Axes, Mesh, Shape, Sharding, axes_of

_keeps_uses = ContextVar("keeps_uses", default=False)


@as_op
def constrain(x: paddle.Tensor, spec: Sequence[Any]) -> paddle.Tensor:
    """Marks how `x` must be spread over the mesh, and returns a tensor of the same value.

    `spec` has, for each dimension, None, a mesh axis or a tuple of axes, major first. Or it has a
    `Shard` or `Replicate` placement for each axis of the mesh.

    In a static graph, the first mark on a parameter or a feed says how it is stored, and returns
    `x` itself. In dygraph, a parameter keeps its latest mark for `parallelize`. Without that or
    `partition`, a mark changes nothing.
    """
    _pir.require_paddle_3("constrain")
    if isinstance(x, core.eager.Tensor):
        text = _encode(spec, f"'{x.name}'", len(x.shape))
        if isinstance(x, framework.EagerParamBase):
            if layout_of(x) and getattr(x, MARK, None) != text:
                raise RuntimeError(f"'{x.name}' is parallelized already. Mark it before that")
            setattr(x, MARK, text)
        return x
    if not isinstance(x, paddle.pir.Value) or not x.is_dense_tensor_type():
        raise TypeError(f"x must be a dense tensor of dygraph or PIR, got a {type(x).__name__}")
    x = _pir.current(paddle.pir.core.default_main_program(), x)
    text = _encode(spec, describe(x), len(x.shape))
    _pir.warn_if_partitioned(x.block.program, "constrain", "Mark tensors before partition")
    if not (keeps_uses := _keeps_uses.get()) and is_watching():
        return x  # an op for it would only stand in the way of `to_static`'s fusions
    op = _pir.producer(x)
    if keeps_uses or op is None or _pir.kind(op) not in facts.INPUTS or holder(op) is not None:
        x = paddle.assign(x)
        op = x.get_defining_op()
    elif op.name() == facts.PARAMETER:
        # Paddle could not save one with another attribute, so a cheap op beside it holds the mark.
        with _pir.inserting_after(op):
            op = paddle._C_ops.numel(x).get_defining_op()
    op.set_str_attr(MARK, text)
    return x


@contextlib.contextmanager
def on_uses(are_kept: bool) -> Iterator[None]:
    """For a trace whose inputs are stored already: a mark holds only for what reads its result."""
    token = _keeps_uses.set(are_kept)
    try:
        yield
    finally:
        _keeps_uses.reset(token)


def holder(op: _pir.Operation) -> _pir.Operation | None:
    """The op that has the mark on this one's result, if there is a mark."""
    if op.name() == facts.PARAMETER:
        return next(filter(is_for_a_parameter, op.result(0).all_used_ops()), None)
    return op if op.has_attr(MARK) else None


def is_for_a_parameter(op: _pir.Operation) -> bool:
    return bool(op.has_attr(MARK)) and _pir.kind(op) == "numel"


def describe(value: _pir.Value) -> str:
    """A name for errors. Most values of a graph have none of their own."""
    if (op := _pir.producer(value)) is None:
        return f"the block argument of shape {list(value.shape)}"
    if _pir.kind(op) in facts.INPUTS:
        return f"'{value.name}'"
    if op.has_attr(MARK):
        return describe(op.operand_source(0))
    return f"the result of {_pir.kind(op)}, of shape {list(value.shape)},"


def resolve(op: _pir.Operation, shape: Shape, mesh: Mesh) -> tuple[Sharding, str]:
    return decode(op.str_attr(MARK), describe(op.result(0)), shape, mesh)


def decode(text: str, name: str, shape: Shape, mesh: Mesh) -> tuple[Sharding, str]:
    """A mark, and a note if the mesh is too large to honour all of it."""
    mark = json.loads(text)
    dimensions = mark.get("dimensions")
    if dimensions is None:
        if len(mark["placements"]) != len(mesh.sizes):
            raise ValueError(
                f"{name} has {len(mark['placements'])} placements, "
                f"but the mesh ({mesh}) needs one for each of its {len(mesh.sizes)} axes"
            )
        cuts = list(zip(mesh.sizes, mark["placements"], strict=True))
        dimensions = [[axis for axis, cut in cuts if cut == dim] for dim in range(len(shape))]
    for axis in axes_of(dimensions):
        if axis not in mesh.sizes:
            raise ValueError(
                f"{name} is marked with the unknown axis '{axis}'; the mesh has {mesh}"
            )
    sharding, note = [], ""
    for dim, (size, marked) in enumerate(zip(shape, dimensions, strict=True)):
        axes: Axes = tuple(axis for axis in marked if mesh.sizes[axis] > 1)
        while axes and 0 <= size < mesh.count(axes):  # Paddle's kernels mishandle empty tensors
            note = (
                f"{name} is repeated along '{axes[-1]}': dimension {dim} has only {size} elements"
            )
            axes = axes[:-1]
        sharding.append(axes)
    return tuple(sharding), note


def _encode(spec: Any, name: str, ndim: int) -> str:
    if not isinstance(spec, (tuple, list)):
        raise TypeError(f"{name} needs a tuple as its spec, such as ('dp', None), got {spec!r}")
    if any(isinstance(entry, dist.Placement) for entry in spec):
        return json.dumps({"placements": [_cut_dimension(entry, name, ndim) for entry in spec]})
    if len(spec) != ndim:
        raise ValueError(
            f"{name} has rank {ndim}, but its spec {tuple(spec)} has {len(spec)} entries; "
            "give one for each dimension"
        )
    dimensions = [_axes(entry, name) for entry in spec]
    used = axes_of(dimensions)
    for axis in used:
        if used.count(axis) > 1:
            raise ValueError(f"{name} has the axis '{axis}' repeated in its spec {tuple(spec)}")
    return json.dumps({"dimensions": dimensions})


def _axes(entry: Any, name: str) -> Axes:
    axes = () if entry is None else (entry,) if isinstance(entry, str) else entry
    if not isinstance(axes, (tuple, list)) or not all(isinstance(axis, str) for axis in axes):
        raise TypeError(
            f"{name} has {entry!r} in its spec; expected None, an axis's name or a tuple of names"
        )
    return tuple(axes)


def _cut_dimension(placement: Any, name: str, ndim: int) -> int | None:
    if isinstance(placement, dist.Replicate):
        return None
    if not isinstance(placement, dist.Shard):
        raise TypeError(f"{name} has {placement!r} among its placements; use Shard and Replicate")
    dim: int = placement.get_dim()
    if not -ndim <= dim < ndim:
        raise ValueError(f"{name} has rank {ndim}, so it cannot be placed as Shard({dim})")
    return dim % ndim
