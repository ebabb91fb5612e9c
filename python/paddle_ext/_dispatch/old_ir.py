"""Our ops in the old IR: their slots, their shapes while a program is built, and their gradients.

Paddle ships no headers for these parts of an old op, and its custom ops cannot have list outputs or
plain slot names. So the C++ registry holds only a shell (runtime/op/old_ir_registry.cc), and the
two functions through which Python asks it for shapes and gradients are wrapped. Other ops pass
through untouched.
"""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

import paddle
from paddle.base import core, unique_name
from paddle.base.framework import OpProtoHolder
from paddle.base.proto import framework_pb2

from paddle_ext._paddle import patches

from . import stored
from .schema import Attribute, Schema, Slot

# Each attribute type's name in the old IR, and the setter that stores a value as exactly that.
_ATTRIBUTE_TYPES = {
    "Bool": ("BOOLEAN", "_set_bool_attr"),
    "Int": ("INT", "_set_int32_attr"),
    "Long": ("LONG", "_set_int64_attr"),
    "Float": ("FLOAT", "_set_float32_attr"),
    "Double": ("FLOAT64", "_set_float64_attr"),
    "String": ("STRING", "_set_str_attr"),
    "Ints": ("INTS", "_set_int32s_attr"),
    "Longs": ("LONGS", "_set_int64s_attr"),
    "Floats": ("FLOATS", "_set_float32s_attr"),
    "Strings": ("STRINGS", "_set_strs_attr"),
}
# The executor runs independent ops in any order, which differs between ranks. Collectives and
# random ops all claim to write this variable, which keeps them in program order.
_ORDER = "paddle_ext.collective_order"
_ORDER_SLOT = "Order"
AFTER_SLOT = "After"  # by which an export keeps the predictor from folding an op

schemas: dict[str, Schema] = {}
claimed: dict[str, Schema] = {}  # by the stock types that Paddle lacks
_forwards: dict[str, Schema] = {}  # of each backward op
_stock_infer_shape = core.OpDesc.infer_shape
_stock_get_grad_op_desc = core.get_grad_op_desc


def declare(schema: Schema) -> None:
    proto = framework_pb2.OpProto(type=schema.type, comment="")
    for field, slots in ((proto.inputs, schema.inputs), (proto.outputs, schema.outputs)):
        for slot in slots:
            field.add(
                name=slot.legacy_name,
                comment="",
                duplicable=slot.is_list,
                dispensable=slot.optional,
            )
    for attribute in schema.attributes:
        proto.attrs.add(name=attribute.name, type=_ATTRIBUTE_TYPES[attribute.type][0], comment="")
    # The role, the call stack and the like, which every op carries.
    proto.attrs.extend(OpProtoHolder.instance().get_op_proto("relu").attrs)
    OpProtoHolder.instance().op_proto_map[schema.type] = proto
    schemas[schema.type] = schema
    if schema.backward:
        _forwards.setdefault(schema.backward.op.type, schema)


def append_op(schema: Schema, inputs: tuple[Any, ...], attributes: tuple[Any, ...]) -> list[Any]:
    metas = (s.map(lambda v: _meta(v.desc), x) for s, x in zip(schema.inputs, inputs, strict=True))
    inferred = schema.native.infer_old_ir(tuple(metas), attributes)
    block = paddle.static.default_main_program().current_block()
    stops_gradient = schema.backward is None or schema.out_of_place is not None

    def new_output(slot: Slot, meta: Any) -> Any:
        def new_variable(_: object) -> Any:
            name = unique_name.generate(f"{schema.type}.{slot.name}")
            return block.create_var(name=name, stop_gradient=stops_gradient)

        return slot.map(new_variable, meta) if slot.updates is None else inputs[slot.updates]

    outputs = [new_output(*pair) for pair in zip(schema.outputs, inferred, strict=True)]
    if schema.ordered and not block.has_var(_ORDER):  # `gradients` looks it up
        block.create_var(name=_ORDER, dtype="bool", stop_gradient=True)
    block.append_op(
        type=schema.type,
        inputs=_by_slot(schema.inputs, inputs),
        outputs=_by_slot(schema.outputs, outputs),
        attrs={a.name: value for a, value in zip(schema.attributes, attributes, strict=True)},
    )
    return outputs


def _by_slot(slots: tuple[Slot, ...], values: Any) -> dict[str, list[Any]]:
    return {s.legacy_name: list(s.items(v)) for s, v in zip(slots, values, strict=True)}


def _meta(variable: Any) -> tuple[list[int], int]:
    return variable.shape(), int(variable.dtype())


def set_attribute(op: Any, attribute: Attribute, value: Any) -> None:
    getattr(op, _ATTRIBUTE_TYPES[attribute.type][1])(attribute.name, value)


def retype(op: Any, schema: Schema) -> None:
    """Makes our op of a stock one."""
    assert schema.stock is not None
    stock_type = op.type()
    for slots, given in ((schema.inputs, op.inputs()), (schema.outputs, op.outputs())):
        known = {_ORDER_SLOT, AFTER_SLOT, *(slot.legacy_name for slot in slots)}
        if extra := sorted(name for name, names in given.items() if names and name not in known):
            raise ValueError(
                f"{stock_type} has the slot {extra[0]}, which the spec of {schema.native.name} "
                "lacks; add it there, or correct legacy_names"
            )
    values = {name: op.attr(name) for name, _ in schema.stock.attributes if op.has_attr(name)}
    for name in values:
        op.remove_attr(name)
    op.set_type(schema.type)
    for attribute, (name, form) in zip(schema.attributes, schema.stock.attributes, strict=True):
        if name in values:
            value = _as_stored(values[name], attribute, form, f"{stock_type}: {name}")
            set_attribute(op, attribute, value)


def _as_stored(value: Any, attribute: Attribute, form: str, label: str) -> Any:
    def plain(item: Any) -> Any:
        return item.value() if isinstance(item, core.Scalar) else item

    value = list(map(plain, value)) if isinstance(value, list) else plain(value)
    if form == "DataType":
        return stored.data_type(core.VarDesc.VarType(value) if value >= 0 else None, label)
    if form == "Scalar" and attribute.type == "String":
        return stored.scalar(value, label)
    lists = {"Scalars": stored.scalars, "Bools": stored.bools, "Doubles": stored.doubles}
    return lists[form](value, label) if form in lists else value


def _as_ours(stock_op: Any) -> Any:
    op = core.OpDesc()
    op.copy_from(stock_op)
    retype(op, claimed[stock_op.type()])
    _set_defaults(op, claimed[stock_op.type()])
    return op


def _set_defaults(op: Any, schema: Schema) -> None:
    for attribute in schema.attributes:
        if op.has_attr(attribute.name):
            continue
        if attribute.default is None:
            raise ValueError(f"{schema.native.name}: the attribute {attribute.name} is missing")
        set_attribute(op, attribute, attribute.default)


def _infer_shape(op: Any, block: Any) -> None:
    """Runs for every op that is appended, whether by our function, by hand or by backward."""
    if op.type() in claimed:
        _infer_shape(ours := _as_ours(op), block)
        if claimed[op.type()].ordered:
            op.set_output(_ORDER_SLOT, ours.output(_ORDER_SLOT))
        return
    schema = schemas.get(op.type())
    if schema is None:
        _stock_infer_shape(op, block)
        return
    if schema.ordered:
        block.var(_ORDER.encode()).set_dtype(core.VarDesc.VarType.BOOL)
        op.set_output(_ORDER_SLOT, [_ORDER])
        _claim_order_outside(block)
    _set_defaults(op, schema)
    if not schema.has_shapes:
        for name in [name for name, names in op.outputs().items() if not names]:
            op.remove_output(name)
        return

    def variables(slot: Slot, names: dict[str, list[str]]) -> list[Any]:
        return [block.find_var_recursive(name.encode()) for name in names.get(slot.legacy_name, ())]

    inferred = schema.native.infer_old_ir(
        tuple(
            slot.pack([_meta(v) for v in variables(slot, op.inputs())]) for slot in schema.inputs
        ),
        tuple(op.attr(attribute.name) for attribute in schema.attributes),
    )
    for slot, metas in zip(schema.outputs, inferred, strict=True):
        targets = variables(slot, op.outputs())
        if metas is None or not targets:
            op.remove_output(slot.legacy_name)  # an empty slot would translate to an empty list
        for variable, (shape, dtype) in zip(targets, slot.items(metas), strict=False):
            variable.set_shape(shape)
            variable.set_dtype(core.VarDesc.VarType(dtype))


def _claim_order_outside(block: Any) -> None:
    """An `if` or `while` that holds an ordered op claims the variable too, and so is in order."""
    program = paddle.base.framework.default_main_program()
    # A gradient's block is not the current one, and its op takes the claim from the forward op.
    if block.parent >= 0 and program.current_block().desc is block:
        # Paddle lists those of a body's outputs that exist outside it among its op's own.
        program.global_block().create_var(name=_ORDER, dtype="bool", stop_gradient=True)
        _patch_control_flow()


@functools.cache
def _patch_control_flow() -> None:
    patches.wrap(core.OpDesc, "set_block_attr", _move_claim_to_its_slot)
    patches.wrap(core, "get_grad_op_desc", _pass_claim_to_gradient)


def _move_claim_to_its_slot(stock: Any, op: Any, attribute: str, block: Any) -> None:
    """Anywhere else, the op would look for the variable's values, and it has none."""
    stock(op, attribute, block)
    if _ORDER in op.output_arg_names():
        for slots, set_slot in ((op.inputs(), op.set_input), (op.outputs(), op.set_output)):
            for slot, names in slots.items():
                set_slot(slot, [name for name in names if name != _ORDER])
        op.set_output(_ORDER_SLOT, [_ORDER])


def _pass_claim_to_gradient(stock: Any, op: Any, no_grad: Any, sub_blocks: Any) -> Any:
    grad_ops, grad_to_var = stock(op, no_grad, sub_blocks)
    if sub_blocks and _ORDER in op.output_arg_names():
        for grad_op in grad_ops:
            grad_op.set_output(_ORDER_SLOT, [_ORDER])
    return grad_ops, grad_to_var


def _get_grad_op_desc(
    op: Any, no_grad: Collection[str], sub_blocks: Any
) -> tuple[list[Any], dict[str, str]]:
    if op.type() in claimed:
        op = _as_ours(op)
    schema = schemas.get(op.type())
    if schema is None:
        return _stock_get_grad_op_desc(op, no_grad, sub_blocks)  # type: ignore[no-any-return]
    backward = schema.backward
    if schema.out_of_place:  # in_place.admit saw that it needs none
        return [], {}
    suffix = core.grad_var_suffix()
    if backward is None:
        forward = _forwards.get(schema.type)
        is_wanted = any(name + suffix not in no_grad for name in op.input_arg_names())
        if is_wanted and schema.sends_gradient_by:
            raise schema.unsent_gradient()
        if is_wanted and forward:
            raise ValueError(f"{forward.native.name} has no second derivative")
        return [], {}

    inputs = [op.inputs().get(slot.legacy_name, []) for slot in schema.inputs]
    outputs = [op.outputs().get(slot.legacy_name, []) for slot in schema.outputs]
    sides = {
        "Input": inputs,
        "Output": outputs,
        "OutputGrad": [[name + suffix for name in names] for names in outputs],
    }
    grad_op = core.OpDesc()
    grad_op.set_type(backward.op.type)
    for slot, (kind, index) in zip(backward.op.inputs, backward.sources, strict=True):
        grad_op.set_input(slot.legacy_name, sides[kind][index])
    for attribute in backward.op.attributes:
        set_attribute(grad_op, attribute, op.attr(attribute.name))

    # A gradient that nobody wants goes to a spare name, unless the kernel can do without it.
    grad_to_var = {}
    for slot, index in zip(backward.op.outputs, backward.gradient_of, strict=True):
        wanted = {name + suffix: name for name in inputs[index] if name + suffix not in no_grad}
        if slot.if_wanted and not wanted:
            continue
        grad_to_var.update(wanted)
        names = [name + suffix for name in inputs[index]]
        spare = f"{backward.op.type}.unwanted"
        grad_op.set_output(
            slot.legacy_name, [n if n in wanted else unique_name.generate(spare) for n in names]
        )
    if not grad_to_var:
        return [], {}
    # As Paddle's own ops do: the old IR's to_static finds its results' gradients by this.
    return [grad_op], grad_to_var | {name + suffix: name for names in outputs for name in names}


patches.replace(core.OpDesc, "infer_shape", _infer_shape)
patches.replace(core, "get_grad_op_desc", _get_grad_op_desc)
