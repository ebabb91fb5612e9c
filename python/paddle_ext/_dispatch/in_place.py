"""Keeps Paddle's graph transformations from getting an in-place op wrong in silence.

They follow data flow alone. Backward would read the new values where it needs the old ones, and
PIR's export would drop the op. Programs without one pass through untouched.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import paddle
from paddle.base import core
from paddle.framework import in_pir_mode

from .schema import Schema


class _Writer(NamedTuple):
    name: str
    instead: str
    updates: dict[int, int]  # the operand that each result overwrites
    slots: tuple[str, ...]  # the same operands in the old IR
    guarded: bool  # whether backward refuses to read what it overwrites


_writers: dict[str, _Writer] = {}  # by the op's name in either IR
_LIST = "builtin.combine"
# These run before the forward pass or after backward, so their users need not pay for a guard.
_OPTIMIZER = ("ext_distributed_fused_lamb", "ext_broadcast_parameters")
_INSTEAD = {"ext_all_reduce": "all_reduced, or reduce a copy"}


def declare(schema: Schema) -> None:
    """When the op is registered, since a loaded program may have it too."""
    updates = {i: slot.updates for i, slot in enumerate(schema.outputs) if slot.updates is not None}
    slots = tuple(schema.inputs[index].legacy_name for index in updates.values())
    instead = schema.out_of_place or _INSTEAD.get(schema.type, "a copy")
    guarded = not schema.type.startswith(_OPTIMIZER)
    writer = _Writer(schema.native.name, instead, updates, slots, guarded)
    _writers[schema.type] = _writers[schema.pir_name] = writer


def admit(schema: Schema, inputs: tuple[Any, ...]) -> None:
    """Lets an in-place op into a graph, which keeps no old values to differentiate with."""
    if schema.out_of_place and paddle.is_grad_enabled():
        for slot, value in zip(schema.inputs, inputs, strict=True):
            if not all(item.stop_gradient for item in slot.items(value)):
                raise RuntimeError(
                    f"{schema.native.name}: {slot.name} needs a gradient, which an in-place op has "
                    f"only in dygraph; use {schema.out_of_place}"
                )
    if schema.type.startswith(_OPTIMIZER):
        return
    if hides_from_autograd(schema):
        require_leaves(schema, inputs)
    guard_gradients()
    if in_pir_mode() and any(s.is_list and s.updates is not None for s in schema.outputs):
        # to_static would merge equal expressions, as it does not see a write through a list.
        paddle.set_flags({"FLAGS_enable_cse_in_dy2st": False})


def hides_from_autograd(schema: Schema) -> bool:
    """A collective does so by design, as Paddle's do."""
    exempt = schema.out_of_place or schema.native.collective or schema.type.startswith(_OPTIMIZER)
    return schema.in_place and not exempt


def require_leaves(schema: Schema, inputs: tuple[Any, ...]) -> None:
    """A parameter may be updated, but a computed tensor would keep its old values' gradient."""
    if not paddle.is_grad_enabled():
        return
    for index in (slot.updates for slot in schema.outputs if slot.updates is not None):
        slot = schema.inputs[index]
        for position, tensor in enumerate(slot.items(inputs[index])):
            if not getattr(tensor, "stop_gradient", True) and _is_computed(tensor):
                raise RuntimeError(
                    f"{schema.native.name}: {slot.label(position)} would keep the gradient of its "
                    "old values, as the op has none; detach it, or call the op under no_grad"
                )


def _is_computed(tensor: Any) -> bool:
    if isinstance(tensor, core.eager.Tensor):
        return not tensor.is_leaf
    if not in_pir_mode():
        return not (tensor.persistable or tensor.is_data)
    source = tensor.get_defining_op()
    return source is not None and source.name() not in ("builtin.parameter", "pd_op.data")


def with_inputs_as_results(
    schema: Schema, inputs: tuple[Any, ...], outputs: list[Any]
) -> list[Any]:
    """Of two values for the same memory, PIR would overwrite one while the other is needed."""
    pairs = zip(schema.outputs, outputs, strict=True)
    return [
        value if slot.updates is None or value is None else inputs[slot.updates]
        for slot, value in pairs
    ]


@functools.cache
def guard_gradients() -> None:
    """Called when a graph first gets such an op, so that no other process pays for it."""
    stock_vjp, stock_grad_op_desc = core.call_vjp, core.get_grad_op_desc

    def call_vjp(op: Any, inputs: Any, outputs: Any, *others: Any) -> Any:
        values = (value for slot in (*inputs, *outputs) for value in slot)
        overwritten = [(v, w, len(_readers(v))) for v in values if (w := _later_writer(op, v))]
        gradients = stock_vjp(op, inputs, outputs, *others)
        for value, writer, readers in overwritten:
            if len(_readers(value)) != readers:
                _refuse(op.name(), writer)
        return gradients

    def get_grad_op_desc(op: Any, *others: Any) -> Any:
        result = stock_grad_op_desc(op, *others)
        writers = _written_after(op)
        if names := writers.keys() & {*op.input_arg_names(), *op.output_arg_names()}:
            for name in names.intersection(n for grad_op in result[0] for n in _read_by(grad_op)):
                _refuse(op.type(), writers[name])
        return result

    core.call_vjp, core.get_grad_op_desc = call_vjp, get_grad_op_desc


def guard_export() -> None:
    if (module := getattr(paddle.static, "pir_io", None)) is None:  # Paddle 2
        return
    stock = module.pir_prune_with_input

    @functools.wraps(stock)
    def prune(program: Any, feed_vars: Any, target_vars: Any) -> None:
        needed, kept = module.ValueSet(target_vars), []
        ops = program.global_block().ops
        # Paddle makes the same walk, so ours ends at the first op that it could keep.
        first = next((i for i, op in enumerate(ops) if op.name() in _writers), len(ops))
        for op in reversed(ops[first:]):
            updates = _writers[op.name()].updates if op.name() in _writers else {}
            results = [
                op.result(result)
                for result, operand in updates.items()
                if any(value in needed for value in _items(op.operand_source(operand)))
            ]
            kept += results
            if results or module.some_in_set(module.get_real_op_outputs(op), needed):
                needed.update(module.ValueSet(module.get_real_op_inputs(op)))
        stock(program, feed_vars, [*target_vars, *kept])

    module.pir_prune_with_input = prune


def _refuse(op_name: str, writer: _Writer) -> None:
    raise RuntimeError(
        f"the gradient of {op_name} needs a tensor that {writer.name} then changes in place. "
        f"Use {writer.instead}"
    )


def _later_writer(op: Any, value: Any) -> _Writer | None:
    if value is None or not value.initialized():
        return None
    for user in value.all_used_ops():
        if user.name() == _LIST and (writer := _later_writer(op, user.result(0))):
            return writer
        writer = _writers.get(user.name())
        if writer and writer.guarded and user.id() > op.id():
            operands = (user.operand_source(index) for index in writer.updates.values())
            if any(value.is_same(operand) for operand in operands):
                return writer
    return None


def _items(operand: Any) -> list[Any]:
    """The tensors that an operand stands for."""
    if not operand.initialized():
        return []
    source = operand.get_defining_op()
    return list(source.operands_source()) if source and source.name() == _LIST else [operand]


def _readers(value: Any) -> list[Any]:
    return [user for user in value.all_used_ops() if not user.is_no_need_buffer(value)]


def _written_after(op: Any) -> dict[str, _Writer]:
    block = op.block()
    names: dict[str, _Writer] = {}
    for index in reversed(range(block.op_size() if block else 0)):
        if (later := block.op(index)).original_id() == op.original_id():
            break
        if (writer := _writers.get(later.type())) and writer.guarded:
            inputs = later.inputs()
            names |= {name: writer for slot in writer.slots for name in inputs.get(slot, ())}
    return names


def _read_by(op: Any) -> Iterable[str]:
    attributes = {name: op.attr(name) for name in op.attr_names()}
    unread = core.infer_no_need_buffer_slots(op.type(), op.inputs(), op.outputs(), attributes)
    return (name for slot, names in op.inputs().items() if slot not in unread for name in names)
