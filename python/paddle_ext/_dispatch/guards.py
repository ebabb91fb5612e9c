"""Keeps Paddle's graph transformations from getting an in-place op wrong in silence.

They follow data flow alone. Backward would read the new values where it needs the old ones, PIR's
export would drop the op, and to_static would merge a tensor that the op changes with an equal one.
Each guard looks at the program, which may have been loaded, and lets any other pass untouched.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import paddle
from paddle.base import core

from paddle_ext import _paddle

from .schema import Schema


class _Writer(NamedTuple):
    name: str
    instead: str
    updates: dict[int, int]  # the operand that each result overwrites
    slots: tuple[str, ...]  # the same operands in the old IR
    guarded: bool  # whether backward refuses to read what it overwrites
    hidden: bool  # from the search for common subexpressions, which sees no write through a list


_writers: dict[str, _Writer] = {}  # by the op's name in either IR
_LIST = "builtin.combine"


def declare(schema: Schema, instead: str = "a copy") -> None:
    """`instead` is what a refusal suggests, unless the op is the in-place form of another."""
    updates = {i: slot.updates for i, slot in enumerate(schema.outputs) if slot.updates is not None}
    slots = [schema.inputs[index] for index in schema.updated]
    _writers[schema.type] = _writers[schema.pir_name] = writer = _Writer(
        schema.native.name,
        schema.out_of_place or instead,
        updates,
        tuple(slot.legacy_name for slot in slots),
        guarded=not schema.optimizer,
        hidden=not schema.optimizer and any(slot.is_list for slot in slots),
    )
    if writer.hidden and not _paddle.PADDLE2:
        _guard_merging()


def install() -> None:
    _guard_old_ir_backward()
    if not _paddle.PADDLE2:
        _guard_pir_backward()
        _guard_export()


@functools.cache
def guard_vjp() -> None:
    """It looks at every reader of every value, so it waits until a graph has such an op."""
    stock = core.call_vjp

    @functools.wraps(stock)
    def call_vjp(op: Any, inputs: Any, outputs: Any, *others: Any) -> Any:
        values = (value for slot in (*inputs, *outputs) for value in slot)
        overwritten = [(v, w, len(_readers(v))) for v in values if (w := _later_writer(op, v))]
        gradients = stock(op, inputs, outputs, *others)
        for value, writer, readers in overwritten:
            if len(_readers(value)) != readers:
                _refuse(op.name(), writer)
        return gradients

    core.call_vjp = call_vjp


def _guard_pir_backward() -> None:
    from paddle.autograd import ir_backward

    stock = ir_backward.append_backward_ops

    @functools.wraps(stock)
    def append_backward_ops(
        op: Any, inputs: Any, grads: Any, block: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if _holds(block, lambda writer: writer.guarded):
            guard_vjp()
        return stock(op, inputs, grads, block, *args, **kwargs)

    ir_backward.append_backward_ops = append_backward_ops


def _guard_old_ir_backward() -> None:
    stock, writes = core.get_grad_op_desc, _OldIrWrites()

    def get_grad_op_desc(op: Any, *others: Any) -> Any:
        result = stock(op, *others)
        if writers := writes.after(op):
            for name in (n for grad_op in result[0] for n in _read_by(grad_op) if n in writers):
                writes.forget()  # as the caller may now edit the block
                _refuse(op.type(), writers[name])
        return result

    core.get_grad_op_desc = get_grad_op_desc


@functools.cache
def _guard_merging() -> None:
    from paddle.jit.dy2static import pir_partial_program

    stock = pir_partial_program.apply_general_passes

    @functools.wraps(stock)
    def apply_general_passes(program: Any, **options: Any) -> None:
        if _holds(program.global_block(), lambda writer: writer.hidden):
            options["enable_cse"] = False
        stock(program, **options)

    pir_partial_program.apply_general_passes = apply_general_passes


def _guard_export() -> None:
    module = paddle.static.pir_io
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


def _holds(block: Any, counts: Callable[[_Writer], bool]) -> bool:
    for op in block.ops:
        if (writer := _writers.get(op.name())) and counts(writer):
            return True
        if op.num_regions() and any(_holds(inner, counts) for inner in op.blocks()):
            return True
    return False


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


class _OldIrWrites:
    """Reads a block once for a backward pass, which appends nothing until it has asked for all."""

    def __init__(self) -> None:
        self._ending: tuple[int, int] | None = None  # the block's size, and its last op's id
        self._positions: dict[int, int] = {}
        self._last: dict[str, tuple[int, _Writer]] = {}  # by variable

    def after(self, op: Any) -> dict[str, _Writer]:
        """The op's variables that a later one overwrites."""
        if not (block := op.block()) or not (size := block.op_size()):
            return {}
        if (ending := (size, block.op(size - 1).id())) != self._ending:
            self._read(block)
            self._ending = ending
        if not self._last:
            return {}
        position = self._positions.get(op.original_id(), -1)
        names = self._last.keys() & {*op.input_arg_names(), *op.output_arg_names()}
        return {name: self._last[name][1] for name in names if self._last[name][0] > position}

    def forget(self) -> None:
        self._ending = None

    def _read(self, block: Any) -> None:
        self._positions, self._last = {}, {}
        for position in range(block.op_size()):
            op = block.op(position)
            self._positions[op.original_id()] = position
            if (writer := _writers.get(op.type())) and writer.guarded:
                inputs = op.inputs()
                names = (name for slot in writer.slots for name in inputs.get(slot, ()))
                self._last |= dict.fromkeys(names, (position, writer))


def _read_by(op: Any) -> Iterable[str]:
    attributes = {name: op.attr(name) for name in op.attr_names()}
    unread = core.infer_no_need_buffer_slots(op.type(), op.inputs(), op.outputs(), attributes)
    return (name for slot, names in op.inputs().items() if slot not in unread for name in names)
