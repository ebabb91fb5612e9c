"""Lets ops of ours stand for types of Paddle's old IR.

A program keeps the stock type, with Paddle's names and forms for the attributes. The copy of it
that is run or translated has our op in that place, so the runtime need not know of stock names.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import paddle
from paddle.base import core, executor
from paddle.base.framework import OpProtoHolder
from paddle.base.proto import framework_pb2

from paddle_ext import _native, _paddle
from paddle_ext._paddle import patches

from . import old_ir
from .schema import Schema

# Takes a block and the position of a stock op in it, and puts ours there.
Replace = Callable[[Any, int], None]

# The old IR's type for an attribute that we store as another.
_STOCK_TYPES = {"DataType": "INT", "Bools": "BOOLEANS", "Doubles": "FLOAT64S", "Scalars": "SCALARS"}

_to_run: dict[str, Replace] = {}
_to_translate: dict[str, Replace] = {}
_owners: dict[str, str] = {}


def claim(schema: Schema) -> None:
    """Our op does whichever of running and translating Paddle cannot do for the stock type."""
    assert schema.stock is not None
    name = schema.stock.type
    if _owners.get(name, schema.type) != schema.type:
        raise ImportError(f"{schema.type} claims the name {name}, but {_owners[name]} has it")
    if name in _owners:
        return
    in_old_ir = name in core.get_all_op_names()
    if in_old_ir and (_paddle.PADDLE2 or _is_translatable(name)):
        warnings.warn(
            f"{schema.type} does not get the name {name}, because this Paddle has that op itself",
            RuntimeWarning,
            stacklevel=4,
        )
        return
    if not in_old_ir:
        _declare(schema)
    stand_in(name, schema, functools.partial(_replace, schema), to_run=not in_old_ir)


def stand_in(name: str, schema: Schema, replace: Replace, *, to_run: bool = True) -> None:
    if not _owners:
        patches.wrap(executor, "_add_feed_fetch_ops", _add_feed_fetch_ops)
        for function in ("translate_to_pir", "translate_to_pir_with_param_map"):
            if hasattr(paddle.pir, function):
                patches.wrap(paddle.pir, function, _translate)
    _owners[name], _to_translate[name] = schema.type, replace
    if to_run:
        _to_run[name] = replace


def _is_translatable(name: str) -> bool:
    """Paddle looks for an in-place op if a variable is both an input and an output."""
    for variables in ([], ["x"]):
        program = core.ProgramDesc()
        op = program.block(0).append_op()
        op.set_type(name)
        op.set_input("X", variables)
        op.set_output("Out", variables)
        if not paddle.base.libpaddle.pir.check_unregistered_ops(program):
            return True
    return False


def _declare(schema: Schema) -> None:
    """So that `append_op` accepts the type."""
    assert schema.stock is not None
    protos = OpProtoHolder.instance().op_proto_map
    proto = type(protos[schema.type])()
    proto.CopyFrom(protos[schema.type])
    proto.type = schema.stock.type
    for attribute, (name, form) in zip(proto.attrs, schema.stock.attributes, strict=False):
        attribute.name = name
        if form == "Scalar" and attribute.type == framework_pb2.STRING:  # of no fixed type
            attribute.type = "SCALAR"
        elif form in _STOCK_TYPES:
            attribute.type = _STOCK_TYPES[form]
    _native.register_old_ir_type(proto.type)
    protos[proto.type] = proto
    old_ir.claimed[proto.type] = schema


def _replace(schema: Schema, block: Any, position: int) -> None:
    op = block.op(position)
    old_ir.retype(op, schema)
    op.infer_shape(block)


def _add_feed_fetch_ops(stock: Any, program: Any, *args: Any, **kwargs: Any) -> Any:
    if any(op.type in _to_run for block in program.blocks for op in block.ops):
        program = program.clone()
        _replace_all(program.desc, _to_run)
        for block in program.blocks:  # Paddle can list ops anew, but not follow an insertion
            block.ops.clear()
        program._sync_with_cpp()
    return stock(program, *args, **kwargs)


def _translate(stock: Any, legacy_program: Any) -> Any:
    if any(_stock_ops(legacy_program, _to_translate)):
        legacy_program = core.ProgramDesc(legacy_program)
        _replace_all(legacy_program, _to_translate)
    return stock(legacy_program)


def _stock_ops(program: Any, types: Mapping[str, Replace]) -> Iterator[tuple[Any, int]]:
    """Each one's block and position, from the last, so that ops can be added after it."""
    for block in map(program.block, range(program.num_blocks())):
        for position in reversed(range(block.op_size())):
            if block.op(position).type() in types:
                yield block, position


def _replace_all(program: Any, types: Mapping[str, Replace]) -> None:
    for block, position in _stock_ops(program, types):
        types[block.op(position).type()](block, position)
    program.flush()
