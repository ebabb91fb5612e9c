"""Finds which values share memory and where ops overwrite it, which a graph's edges do not show.

Memory is shared as it is in dygraph: a view is on the memory of its base.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence

from . import facts, lists, views
from .graph import Operation, Value, key, kind, nested, outputs, producer
from .views import View


def targets(op: Operation) -> list[Value]:
    """The tensors that it overwrites."""
    operands = (op.operand_source(index) for index in facts.writes(op).values())
    return [each for operand in operands for each in lists.items(operand)]


def lasts(value: Value) -> bool:
    """Whether its memory is there before a run, and afterwards."""
    if (source := producer(value)) is None:
        return False
    return kind(source) in facts.SOURCES or bool(value.persistable)


class Writes:
    def __init__(self, ops: Sequence[Operation]) -> None:
        """`ops` is the whole program, as `walk` gives it."""
        self.ops = ops
        self.views: dict[int, View] = {}  # by `key`
        self.writers: dict[int, list[Operation]] = {}  # by memory, in program order
        self.position: dict[int, int] = {}  # by the op's id
        self._roots: dict[int, Value] = {}
        self._members: dict[int, list[Value]] = defaultdict(list)
        # What a memory may be a part of, in a way that cannot be followed.
        self._origins: dict[int, list[tuple[Value, Operation]]] = defaultdict(list)
        self._heirs: dict[int, list[tuple[Value, Operation]]] = defaultdict(list)
        if not any(op.name().endswith("_") for op in ops):
            return
        for position, op in enumerate(ops):
            self.position[op.id()] = position
            self._note_views(op)
            for memory in dict.fromkeys(map(self.memory, targets(op))):
                self.writers.setdefault(memory, []).append(op)
        for op in ops:
            if op.num_regions():
                self._note_passed_through(op)

    def root(self, value: Value) -> Value:
        """The value that owns its memory."""
        return self._roots.get(key(value), value)

    def memory(self, value: Value) -> int:
        return key(self.root(value))

    def sharing(self, value: Value) -> list[Value]:
        """Every value on its memory, the owner first."""
        return [self.root(value), *self._members.get(self.memory(value), ())]

    def path(self, value: Value) -> list[tuple[Value, View]]:
        """The views that lead from its root to it."""
        steps = []
        while view := self.views.get(key(value)):
            steps.append((value, view))
            value = view.base
        return steps[::-1]

    def perhaps_sharing(self, value: Value) -> list[tuple[Value, Operation]]:
        """The roots of other memories that may overlap its own, each with the op that does that."""
        above = list(self._reach([self.root(value)], self._origins))
        below = self._reach([self.root(value), *(root for root, _ in above)], self._heirs)
        return [*above, *below]

    def left_behind(self, op: Operation, target: Value, kept: Container[int] = ()) -> bool:
        """Whether a value misses this write if views are copies, and is then read or `kept`."""
        at, place = self.position[op.id()], self._last_view(target)
        for value in self.sharing(target):
            view = self._last_view(value)
            if view is place or (view and self.position[view.op.id()] > at):
                continue
            readers = (self.position[user.id()] for user in value.all_used_ops())
            if lasts(value) or key(value) in kept or max(readers, default=-1) > at:
                return True
        return False

    def index(self, op: Operation) -> int:
        """In `ops`, also in a program without writes."""
        self.position = self.position or {op.id(): index for index, op in enumerate(self.ops)}
        return self.position[op.id()]

    def after(
        self,
        value: Value,
        ops: Sequence[Operation],
        counts: Callable[[Operation], bool] = lambda _: True,
    ) -> Operation | None:
        """An op that overwrites `value`, or a view of it, later than the first of `ops`."""
        if not self.writers:
            return None
        roots = [value, *(root for root, _ in self.perhaps_sharing(value))]
        for root in roots:
            writer = next(filter(counts, reversed(self.writers.get(self.memory(root), ()))), None)
            if writer and self.position[writer.id()] > min(self.position[op.id()] for op in ops):
                return writer
        return None

    def _last_view(self, value: Value) -> View | None:
        """The result of a write is its operand in a graph too, so it does not count."""
        return next((v for _, v in reversed(self.path(value)) if not facts.writes(v.op)), None)

    def _reach(
        self, start: list[Value], edges: dict[int, list[tuple[Value, Operation]]]
    ) -> Iterator[tuple[Value, Operation]]:
        seen, pending = set(map(key, start)), list(start)
        while pending:
            for value, op in edges.get(key(pending.pop()), ()):
                if key(value) not in seen:
                    seen.add(key(value))
                    pending.append(value)
                    yield value, op

    def _note_views(self, op: Operation) -> None:
        name = kind(op).removesuffix("_")
        if name in facts.RESHAPES:
            self._note_reshape(op, op.operand_source(0), 0)
        elif name == "assign" and op.has_attr(views.CONTIGUOUS):
            base = op.operand_source(0)
            self._add(op.result(0), View(base, op, 0, "same", self._layout(base)))
        elif name in facts.SELECTIONS and op.operand_source(0).is_dense_tensor_type():
            base = op.operand_source(0)
            for index, result in lists.dense_items(op.result(0)):
                layout = views.selected(self._layout(base), op, result)
                self._add(result, View(base, op, index, "selection", layout))
        elif name in facts.REINTERPRETATIONS:
            self._note_unclear(op.result(0), op.operand_source(0), op)
        for index, operand in facts.writes(op).items():
            written = lists.items(op.operand_source(operand))
            for item, result in lists.dense_items(op.result(index)):
                if item < len(written) and written[item].is_dense_tensor_type():
                    layout = self._layout(written[item])
                    self._add(result, View(written[item], op, index, "same", layout))
        for index, slot in enumerate(ours.outputs if (ours := facts.schema(op)) else ()):
            if slot.views is not None and op.operand_source(slot.views).initialized():
                base, result = op.operand_source(slot.views), op.result(index)
                if result.initialized() and result.dtype != base.dtype:
                    self._note_unclear(result, base, op)
                elif result.initialized() and views.is_contiguous(self._layout(base)):
                    self._note_reshape(op, base, index)

    def _note_reshape(self, op: Operation, base: Value, index: int) -> None:
        result = op.result(index)
        if not (base.is_dense_tensor_type() and result.is_dense_tensor_type()):
            return
        if kind(op).startswith("share_data"):
            self._add(result, View(base, op, index, "same", self._layout(base)))
        elif views.depends_on_sizes(self._layout(base), op, base, result):
            self._note_unclear(result, base, op)
        elif (layout := views.reshaped(self._layout(base), op, result)) is not None:
            self._add(result, View(base, op, index, "reshape", layout))
        elif facts.in_place(op):
            self._note_unclear(result, base, op)

    def _note_passed_through(self, op: Operation) -> None:
        """A result of `if` or `while` may be a tensor from outside, depending on the run."""
        inner = {key(value) for each in nested(op) for value in outputs(each)}
        for block in op.blocks():
            if block.empty() or block.back().name() != "cf.yield":
                continue
            # A loop takes and yields its condition first.
            skip = int(kind(op) == "while")
            outside = {}
            for argument, start in zip(block.args(), op.operands_source()[skip:], strict=False):
                outside[key(argument)] = start
                self._note_unclear(argument, start, op)
            yielded = block.back().operands_source()[skip:]
            for result, value in zip(op.results(), yielded, strict=False):
                if value.initialized() and self.memory(value) not in inner:
                    self._note_unclear(result, outside.get(self.memory(value), value), op)

    def _note_unclear(self, value: Value, base: Value, op: Operation) -> None:
        if value.initialized() and value.is_dense_tensor_type():
            self._origins[key(value)].append((self.root(base), op))
            self._heirs[self.memory(base)].append((value, op))

    def _add(self, value: Value, view: View) -> None:
        if view.op.has_attr(views.CONTIGUOUS) and not views.is_contiguous(view.layout):
            return
        self.views[key(value)] = view
        self._roots[key(value)] = root = self.root(view.base)
        self._members[key(root)].append(value)

    def _layout(self, value: Value) -> views.Layout:
        view = self.views.get(key(value))
        return view.layout if view else views.dense(value)
