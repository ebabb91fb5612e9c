"""Rewrites a program so that no op of Paddle's sees memory that an op of ours changes.

Paddle's passes take a value to be constant: they merge, fold and replay its readers, or hand an op
a converted copy of it. And a view in a graph is a copy. So each written memory gets a cell, which
only our ops touch, and which the executor keeps in order. Every other op reads a `snapshot` of the
cell, which is a new value after each write. A view is taken anew from that, and a write to a view
is copied back into the cell. Autograd sees no write, as in dygraph: `updated` passes the gradient
on.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import paddle
from paddle.base.libpaddle import pir

from paddle_ext._dispatch import schemas

from . import facts, lists
from .edit import clone, inserting_before
from .graph import Block, Operation, Program, Value, inputs, key, kind, nested, outputs, walk
from .views import View
from .writes import Writes, lasts, targets

_SNAPSHOT, _UPDATED = "ext_snapshot", "ext_updated"
_SCATTERED = ("FLOAT32", "FLOAT64", "INT32", "INT64")  # the dtypes that every device can scatter


def isolate_writes(program: Program) -> None:
    """For a program that Paddle's passes will run on."""
    _isolate(program, lambda _writes, _op, _target: True)


def follow_views(program: Program) -> None:
    """For an executor, which keeps a block's writes in order, and needs help only with the rest."""

    def needs_help(writes: Writes, op: Operation, target: Value) -> bool:
        if op.get_parent_block().parent_op.name() != "builtin.module":
            return True
        if writes.left_behind(op, target) or writes.perhaps_sharing(target):
            return True
        # A detached tensor does share memory in a graph, but nothing orders its readers.
        is_optimizer = (schema := facts.schema(op)) is not None and schema.optimizer
        if is_optimizer and lasts(target):
            return False
        return any(_made_by(value, facts.DETACH) for value in writes.sharing(target))

    _isolate(program, needs_help)


def _isolate(program: Program, wanted: Callable[[Writes, Operation, Value], bool]) -> None:
    ops = list(walk(program.global_block()))
    writes = Writes(ops)
    chosen = {
        writes.memory(target)
        for op in filter(facts.schema, ops)
        for target in targets(op)
        if wanted(writes, op, target)
    }
    if chosen:
        with inserting_before(ops[0]):
            _Rewriter(writes, chosen).run(program.global_block())
        for op in ops:
            if op.name() == lists.PACK and op.result(0).use_empty():
                op.get_parent_block().remove_op(op)
    copy_detached(program)


def copy_detached(program: Program) -> None:
    """Paddle overwrites a value at its last use, even if a detached one still shares its memory."""
    ops = list(walk(program.global_block()))
    if not (detaching := [op for op in ops if kind(op) == facts.DETACH]):
        return
    writes = Writes(ops)
    with inserting_before(ops[0]):
        for op in detaching:
            source = op.operand_source(0)
            if not source.is_dense_tensor_type():
                continue
            is_computed_with = any(user.num_results() for user in op.result(0).all_used_ops())
            is_at_risk = is_computed_with if lasts(source) else not source.has_one_use()
            if is_at_risk and writes.memory(source) not in writes.writers:  # or sharing is meant
                paddle.pir.set_insertion_point(op)
                op.operand(0).set_source(paddle._C_ops.assign(source))


class _Rewriter:
    def __init__(self, writes: Writes, memories: set[int]) -> None:
        self._writes, self._memories = writes, memories
        self._cells: dict[int, Value] = {}
        # For each memory that exists by now: what holds the present elements of its values.
        self._now: dict[int, dict[int, Value]] = {}
        self._defined: set[int] = set()
        self._lost: dict[int, str] = {}  # the memories that have missed a write, with the reason
        self._position, self._depth = 0, 0

    def run(self, block: Block) -> None:
        self._define([*block.args(), *block.kwargs().values()])
        for op in block.ops:
            if op.name() != lists.PACK:  # a list is read where it is used
                self._visit(op)
            self._define(outputs(op))

    def _define(self, values: Iterable[Value]) -> None:
        for value in values:
            self._defined.add(key(value))
            if (memory := self._writes.memory(value)) not in self._memories:
                continue
            now = self._now.setdefault(memory, {})
            view = self._writes.views.get(key(value))
            if view is None and (lasts(value) or _made_by(value, _SNAPSHOT)):
                self._cells[memory] = value
            elif view is None or not (facts.schema(view.op) and facts.writes(view.op)):
                now[key(value)] = value

    def _visit(self, op: Operation) -> None:
        self._position = self._writes.position[op.id()]
        paddle.pir.set_insertion_point(op)
        updates, written = facts.writes(op), targets(op)
        results = {operand: result for result, operand in updates.items()}
        copies: list[tuple[Value, Value]] = []  # each target whose copy the op changes instead
        for index, operand in enumerate(op.operands_source()):
            old = lists.items(operand)
            if index in results:
                new = [
                    self._writable(op, value, copies, op.result(results[index])) for value in old
                ]
            else:
                new = [self._readable(op, value) for value in old]
            if list(map(key, new)) != list(map(key, old)):
                if (packer := lists.packer(operand)) is not None:
                    mapping = dict(zip(map(key, old), new, strict=True))
                    new = clone([packer], mapping)[0].results()
                op.operand(index).set_source(new[0])
        if op.num_regions():
            self._visit_blocks(op)
        paddle.pir.set_insertion_point_after(op)
        changed = {self._writes.memory(target) for target in written} & self._memories
        for target, copy in copies:
            self._outdate(changed)
            self._write_back(target, copy)
        self._outdate(changed)
        if schema := facts.schema(op):
            for target in written:
                self._note_missed(schema.native.name, target)

    def _visit_blocks(self, op: Operation) -> None:
        inner = nested(op)
        roots = {self._writes.memory(t): t for each in inner for t in targets(each)}
        changed = roots.keys() & self._now.keys()
        for memory in changed:
            self._cell(self._writes.root(roots[memory]))
        # The executor would not wait with a later write for a block that reads a cell.
        for value in (value for each in inner for value in inputs(each)):
            memory = self._writes.memory(value)
            if key(value) in self._defined and memory in self._now and memory not in changed:
                self._read(value)
        self._outdate(changed)
        outside = self._now
        self._depth += 1
        for block in op.blocks():
            self._now = {memory: dict(now) for memory, now in outside.items()}
            self.run(block)
            # The executor sees only a write that is directly in the block, and not through a list.
            for memory in changed if not block.empty() else ():
                paddle.pir.set_insertion_point(block.front())
                _call("ext_overwrite_", self._cells[memory], self._cells[memory])
        self._now = outside
        self._depth -= 1

    def _readable(self, op: Operation, value: Value) -> Value:
        memory = self._writes.memory(value)
        if memory not in self._now and memory not in self._lost:
            return value
        if op.is_no_need_buffer(value) and kind(op) != _UPDATED:
            return value
        if memory in self._lost:
            raise NotImplementedError(self._lost[memory])
        # An output that names a lasting tensor is that tensor.
        takes_cell = kind(op) in (_SNAPSHOT, _UPDATED, "builtin.shadow_output")
        if takes_cell and memory in self._cells and self._cells[memory].is_same(value):
            return value
        return self._read(value)

    def _writable(
        self, op: Operation, value: Value, copies: list[tuple[Value, Value]], result: Value
    ) -> Value:
        if (memory := self._writes.memory(value)) in self._lost:
            raise NotImplementedError(self._lost[memory])
        if memory not in self._now:
            return value
        cell = self._cell(self._writes.root(value))
        if facts.schema(op) and all(view.how == "same" for _, view in self._writes.path(value)):
            return cell
        copy = snapshot(self._read(value), like=value)
        # Paddle may give its own op yet another copy, so only the result tells what it wrote.
        by_result = not facts.schema(op) and result.initialized() and result.is_dense_tensor_type()
        copies.append((value, result if by_result else copy))
        return copy

    def _cell(self, root: Value) -> Value:
        if key(root) not in self._cells:
            self._cells[key(root)] = snapshot(root)
        return self._cells[key(root)]

    def _outdate(self, memories: Iterable[int]) -> None:
        for memory in memories:
            self._now[memory] = {}

    def _read(self, value: Value) -> Value:
        now = self._now[self._writes.memory(value)]
        if key(value) not in now:
            view = self._writes.views.get(key(value))
            now[key(value)] = self._read_view(value, view) if view else self._read_root(value)
        return now[key(value)]

    def _read_root(self, root: Value) -> Value:
        cell = self._cells[key(root)]
        if cell.is_same(root):
            return snapshot(root, like=root)
        last = self._writes.position[self._writes.writers[key(root)][-1].id()]
        is_final = self._depth == 0 and last < self._position  # so the cell can be given away
        return _call(_UPDATED, root, cell if is_final else snapshot(cell), like=root)

    def _read_view(self, value: Value, view: View) -> Value:
        base = self._read(view.base)
        if view.how == "same" or facts.in_place(view.op):
            if view.how != "same":
                base = _shaped_like(base, value)
            return _call(_UPDATED, value, snapshot(base), like=value)
        schema = facts.schema(view.op)
        operand = schema.outputs[view.result].views if schema else 0
        return _repeat(value, view, operand or 0, base)

    def _write_back(self, target: Value, copy: Value) -> None:
        root, path = self._writes.root(target), self._writes.path(target)
        if any(view.how == "selection" for _, view in path):
            whole = self._read(root)
            places = _shaped_like(paddle.arange(paddle.numel(whole), dtype="int64"), root)
            for value, view in path:
                if view.how == "selection":
                    # Or oneDNN would fuse it with a reshape, into an op that lacks this dtype.
                    places = snapshot(_repeat(value, view, 0, places, retype=True))
                elif view.how == "reshape":
                    places = _shaped_like(places, value)
            copy = _scattered(whole, places, snapshot(copy))
        _call("ext_overwrite_", self._cells[key(root)], copy)

    def _note_missed(self, writer: str, target: Value) -> None:
        for root, through in self._writes.perhaps_sharing(target):
            if key(root) not in self._defined:
                continue
            reason = (
                f"{writer} changes a tensor in place that may share memory "
                f"with another through {kind(through)}, which a graph cannot follow. "
                "Clone the tensor first"
            )
            if lasts(root):
                raise NotImplementedError(reason)
            self._lost[key(root)] = reason


def snapshot(value: Value, like: Value | None = None) -> Value:
    return _call(_SNAPSHOT, value, like=like)


def _made_by(value: Value, name: str) -> bool:
    return (op := value.get_defining_op()) is not None and kind(op) == name


def _call(name: str, *operands: Value, like: Value | None = None) -> Value:
    """The result needs a gradient if `like` does."""
    (result,) = schemas[f"pd_op.{name}"].native.build_pir(operands, ())
    result.stop_gradient = True if like is None else like.stop_gradient
    return result


def _repeat(value: Value, view: View, operand: int, base: Value, retype: bool = False) -> Value:
    """The same view of another base, which has another dtype if `retype`."""
    (op,) = clone([view.op], {key(view.op.operand_source(operand)): base})
    made = [op]
    if not view.op.results()[0].is_dense_tensor_type() and not facts.schema(view.op):
        made += clone([value.get_defining_op()], {key(view.op.result(0)): op.result(0)})
    if retype:
        types = [pir.create_shaped_type(base.type(), each.shape) for each in made[-1].results()]
        for each, new in zip(made[-1].results(), types, strict=True):
            each.set_type(new)
            each.stop_gradient = True
        if len(made) > 1:
            op.result(0).set_type(pir.create_vec_type(types))
    return made[-1].result(view.result)


def _shaped_like(value: Value, like: Value) -> Value:
    shape: Any = list(like.shape)
    if -1 not in shape and math.prod(shape):
        return paddle._C_ops.reshape(value, shape)
    result = paddle._C_ops.reshape(value, paddle.shape(like))
    result.set_type(pir.create_shaped_type(result.type(), shape))
    return result


def _scattered(whole: Value, places: Value, values: Value) -> Value:
    flat = [paddle._C_ops.reshape(each, [-1]) for each in (whole, places, values)]
    if whole.dtype.name not in _SCATTERED:
        # Scatter the elements' numbers instead, and pick the elements by those.
        count = paddle.numel(whole)
        numbers = paddle.arange(count + paddle.numel(values), dtype="int64")
        picks = paddle.scatter(numbers[:count], flat[1], numbers[count:].reshape(flat[1].shape))
        return paddle.index_select(paddle.concat([flat[0], flat[2]]), picks)
    return paddle.scatter(*flat)
