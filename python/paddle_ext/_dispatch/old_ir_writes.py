"""Mends or refuses what the old IR gets wrong about an in-place op, as it follows names alone."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import paddle
from paddle.base import core

from paddle_ext._paddle import patches

from . import old_ir
from .in_place import overwritten_error
from .schema import Schema

# The old names of the ops that give a view in dygraph, each with the slot of its base.
_VIEWS = {
    **dict.fromkeys(("reshape2", "flatten_contiguous_range", "squeeze2", "unsqueeze2"), "X"),
    **dict.fromkeys(("transpose2", "unbind", "share_data"), "X"),
    **dict.fromkeys(("slice", "strided_slice", "diagonal"), "Input"),
}


def guard_backward() -> None:
    stock, writes = core.get_grad_op_desc, _OldIrWrites()

    def get_grad_op_desc(op: Any, *others: Any) -> Any:
        result = stock(op, *others)
        if writers := writes.after(op):
            for name in (n for grad_op in result[0] for n in _read_by(grad_op) if n in writers):
                writes.forget()  # as the caller may now edit the block
                raise overwritten_error(op.type(), writers[name])
        return result

    patches.replace(core, "get_grad_op_desc", get_grad_op_desc)


def require_no_write_through_views(program: Any) -> None:
    """A view is a copy here, so whatever else is on a written tensor's memory misses the write."""
    memories: dict[str, set[str]] = {}  # each variable's, as the names that are on it
    missed: dict[str, Schema] = {}
    block = program.global_block()
    if not any(op.type in old_ir.schemas and _written(op.desc)[1] for op in block.ops):
        return
    for op in (block.desc.op(position) for position in range(block.desc.op_size())):
        if not missed.keys().isdisjoint(op.input_arg_names()) and (
            stale := missed.keys() & set(_read_by(op))
        ):
            raise _missed_error(missed[stale.pop()])
        writer, written = _written(op)
        for name in set(op.output_arg_names()) - set(op.input_arg_names()):
            missed.pop(name, None)
            memories.pop(name, set()).discard(name)
        for base, view in _views(op):
            memories[view] = memories.setdefault(base, {base})
            memories[view].add(view)
        for other in (other for name in written for other in memories.get(name, set()) - {name}):
            assert writer is not None
            if block.var(other).persistable:
                raise _missed_error(writer)
            missed[other] = writer


def prune(stock: Any, program: Any, feeded_var_names: Any, targets: Any) -> Any:
    """An export keeps only the ops that lead to a target, and the predictor folds constant ones."""
    if not any(_schema(op) for block in program.blocks for op in block.ops):
        return stock(program, feeded_var_names, targets)
    feeds, targets = map(paddle.utils.flatten, (feeded_var_names, targets))
    pruned = stock(program, feeds, targets + _lasting_writes(program, feeds))
    block = pruned.global_block()
    for op in block.ops:
        schemas = map(_schema, _with_nested(op))
        if any(schema and (schema.in_place or schema.tag != "pure") for schema in schemas):
            op.desc.set_input(old_ir.AFTER_SLOT, list(filter(block.has_var, feeds))[:1])
    return pruned


def _schema(op: Any) -> Schema | None:
    return old_ir.schemas.get(op.type) or old_ir.claimed.get(op.type)


def _lasting_writes(program: Any, feeds: Iterable[str]) -> list[Any]:
    """The ops that need no other input, and write to a feed, a persistable variable or nothing."""
    block, found = program.global_block(), []
    state = {*feeds, *(name for name, variable in block.vars.items() if variable.persistable)}
    available = set(state)
    for op in block.ops:
        trains = op._is_backward_op() or op._is_optimize_op()
        if not trains and available.issuperset(op.input_arg_names):
            available.update(op.output_arg_names)
            for each in _with_nested(op):
                writer, written = _written(each.desc)
                if (schema := _schema(each)) and not schema.outputs:
                    writer = schema
                elif writer is None or state.isdisjoint(written):
                    continue
                if each is not op:  # the predictor would drop the block once it has translated it
                    raise NotImplementedError(
                        f"{writer.native.name} changes lasting state inside a branch or "
                        "a loop, which an export of the old IR can lose. Use PIR"
                    )
                found.append(op)
    return found


def _with_nested(op: Any) -> Iterator[Any]:
    yield op
    if op.has_attr("sub_block"):
        for inner in op.block.program.block(op._block_attr_id("sub_block")).ops:
            yield from _with_nested(inner)


def _views(op: Any) -> list[tuple[str, str]]:
    """Each base, with a view of it."""
    if schema := old_ir.schemas.get(op.type()):
        views = (slot for slot in schema.outputs if slot.views is not None)
        slots = [(schema.inputs[slot.views or 0].legacy_name, slot.legacy_name) for slot in views]
    else:
        slots = [(_VIEWS[op.type()], "Out")] if op.type() in _VIEWS else []
    return [
        (base, view)
        for source, result in slots
        for base in op.inputs().get(source, ())
        for view in op.outputs().get(result, ())
    ]


def _missed_error(writer: Schema) -> NotImplementedError:
    return NotImplementedError(
        f"{writer.native.name} changes a tensor in place that shares memory with a view, which "
        "the old IR cannot follow. Clone the tensor first, or use PIR"
    )


def _written(op: Any) -> tuple[Schema | None, list[str]]:
    """An optimizer's writes do not count: nothing that comes before it runs again."""
    schema = old_ir.schemas.get(op.type()) or old_ir.claimed.get(op.type())
    if schema is None or schema.optimizer:
        return None, []
    slots = (schema.inputs[index].legacy_name for index in schema.updated)
    return schema, [name for slot in slots for name in op.inputs().get(slot, ())]


class _OldIrWrites:
    """Reads a block once for a backward pass, which appends nothing until it has asked for all."""

    def __init__(self) -> None:
        self._ending: tuple[int, int] | None = None  # the block's size, and its last op's id
        self._positions: dict[int, int] = {}
        self._last: dict[str, tuple[int, Schema]] = {}  # by variable

    def after(self, op: Any) -> dict[str, Schema]:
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
            writer, names = _written(op)
            if writer:
                self._last |= dict.fromkeys(names, (position, writer))


def _read_by(op: Any) -> Iterable[str]:
    attributes = {name: op.attr(name) for name in op.attr_names()}
    unread = core.infer_no_need_buffer_slots(op.type(), op.inputs(), op.outputs(), attributes)
    return (name for slot, names in op.inputs().items() if slot not in unread for name in names)
