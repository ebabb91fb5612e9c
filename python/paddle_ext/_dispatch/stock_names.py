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

_always: dict[str, Replace] = {}
_if_untranslatable: dict[str, Replace] = {}  # for the types that Paddle's old IR has itself
_owners: dict[str, str] = {}


def claim(schema: Schema) -> None:
    """Whatever Paddle can do with the stock type, it goes on doing itself."""
    assert schema.stock is not None
    name, replace = schema.stock.type, functools.partial(_replace, schema)
    if _owners.get(name) == schema.type:
        return
    if name in _owners:
        raise ImportError(f"{schema.type} claims the name {name}, but {_owners[name]} has it")
    if name not in core.get_all_op_names():
        _declare(schema)
        stand_in(name, schema, replace)
        return
    _reserve(name, schema)
    _if_untranslatable[name] = replace
    warnings.warn(
        f"this Paddle has the op {name} itself, so {schema.type} takes its place only in a program "
        "that Paddle could not translate otherwise",
        RuntimeWarning,
        stacklevel=3,
    )


def stand_in(name: str, schema: Schema, replace: Replace) -> None:
    _reserve(name, schema)
    _always[name] = replace


def _reserve(name: str, schema: Schema) -> None:
    if not _owners:
        patches.wrap(executor, "_add_feed_fetch_ops", _add_feed_fetch_ops)
        for function in ("translate_to_pir", "translate_to_pir_with_param_map"):
            if not _paddle.PADDLE2:
                patches.wrap(paddle.pir, function, _translate)
    _owners[name] = schema.type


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
    if any(op.type in _always for block in program.blocks for op in block.ops):
        program = program.clone()
        _replace_all(program.desc, _always)
        for block in program.blocks:  # Paddle can list ops anew, but not follow an insertion
            block.ops.clear()
        program._sync_with_cpp()
    return stock(program, *args, **kwargs)


def _translate(stock: Any, legacy_program: Any) -> Any:
    if any(_stock_ops(legacy_program, _always | _if_untranslatable)):
        legacy_program = core.ProgramDesc(legacy_program)
        _replace_all(legacy_program, _always)
    if any(_stock_ops(legacy_program, _if_untranslatable)):
        lacking = paddle.base.libpaddle.pir.check_unregistered_ops(legacy_program)
        _replace_all(legacy_program, {n: r for n, r in _if_untranslatable.items() if n in lacking})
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
