"""A PIR program as the stages see it: lists unpacked, and a new tensor for each in-place write."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import paddle

from paddle_ext import _host, _pir
from paddle_ext._pir import facts
from paddle_ext._pir.partitioned import MARK

from . import marks
from .mesh import Mesh, Shape, Sharding

_dtype_name = functools.cache(_host.dtype_name)


@dataclass(eq=False)
class Tensor:
    name: str
    shape: Shape  # empty if it is not dense
    dtype: str  # likewise
    pir_type: Any
    persistent: bool = False
    mark: Sharding | None = None
    twin: Tensor | None = None  # the tensor whose sharding it has
    storage: Tensor | None = None  # the first tensor in its memory, if it is written in place
    overwritten: bool = False
    users: list[Node] = field(default_factory=list, repr=False)

    @property
    def root(self) -> Tensor:
        return self.twin.root if self.twin else self

    @property
    def itemsize(self) -> int:
        return _itemsize(self.dtype)


class Slot(NamedTuple):
    """An operand or a result of an op. It has no tensor if that is absent."""

    tensors: Sequence[Tensor]
    is_list: bool = False


@dataclass(eq=False)
class Node:
    op: _pir.Operation
    kind: str
    inputs: list[Slot]  # the op's operands, and then `captured`
    outputs: list[Slot]
    captured: Sequence[_pir.Value] = ()  # what its blocks read from outside
    is_mark: bool = False

    @functools.cached_property
    def operands(self) -> list[Tensor]:
        return [tensor for slot in self.inputs for tensor in slot.tensors]

    @functools.cached_property
    def results(self) -> list[Tensor]:
        return [tensor for slot in self.outputs for tensor in slot.tensors]

    @functools.cached_property
    def attrs(self) -> dict[str, Any]:
        return dict(self.op.attrs())

    @functools.cached_property
    def slots(self) -> dict[str, Slot]:
        """By Paddle's names, inputs first. Only ops with a rule are sure to have those."""
        names = (*self.op.get_input_names(), *self.op.get_output_names())
        return dict(zip(names, (*self.inputs, *self.outputs), strict=True))

    @property
    def is_source(self) -> bool:
        return self.kind in marks.SOURCES

    def __str__(self) -> str:
        weights = [tensor.name for tensor in self.operands if tensor.persistent]
        result = f" {self.results[0].name}" if self.results else ""
        kind = "constrain" if self.is_mark else self.kind
        return f"{kind}{result}" + (f" ({weights[0]})" if weights else "")


@dataclass
class Graph:
    program: _pir.Program  # which owns the ops
    nodes: list[Node]
    fetches: list[Tensor]
    gradients: dict[Tensor, Tensor]  # by parameter; what our optimizer is to be given
    notes: list[str]
    slots: Mapping[int, Slot]  # by the `key` of the program's values

    def tensor_of(self, value: _pir.Value) -> Tensor | None:
        slot = self.slots.get(_pir.key(value))
        return slot.tensors[0] if slot and not slot.is_list else None

    @property
    def sources(self) -> list[Tensor]:
        return [node.results[0] for node in self.nodes if node.is_source]


def read(
    program: _pir.Program,
    mesh: Mesh,
    fetches: Sequence[_pir.Value],
    gradients: Iterable[tuple[_pir.Value, _pir.Value]] = (),
) -> Graph:
    """Leaves out the ops that nothing needs."""
    reader = _Reader(mesh)
    nodes = [node for op in program.global_block().ops if (node := reader.node(op))]
    pairs = {reader.latest(param).root: reader.latest(grad) for param, grad in gradients}
    for param, grad in pairs.items():
        if grad.twin is None and grad.mark is None:
            grad.twin = param
    results = [reader.latest(value) for value in fetches]
    nodes = _needed(nodes, {*results, *pairs.values()})
    for node in nodes:
        for tensor in node.operands:
            tensor.users.append(node)
        # Two pieces of one memory would not follow each other's changes.
        aliases = (*node.operands, *node.results) if node.kind == facts.DETACH else ()
        if any(t.overwritten and not t.root.persistent for t in aliases):
            raise NotImplementedError(
                "cannot partition a program that detaches a tensor and changes it in place; "
                "clone it first"
            )
    return Graph(program, nodes, results, pairs, reader.notes, reader.slots)


class _Reader:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self.slots: dict[int, Slot] = {}
        self._versions: dict[Tensor, Tensor] = {}  # the newest, by storage
        self._count = 0
        self.notes: list[str] = []

    def latest(self, value: _pir.Value) -> Tensor:
        return self._read(value).tensors[0]

    def node(self, op: _pir.Operation) -> Node | None:
        if marks.is_for_a_parameter(op):
            return None
        kind = _pir.kind(op)
        inputs = [self._read(value) for value in op.operands_source()]
        if kind == "builtin.combine":
            items = [tensor for slot in inputs for tensor in slot.tensors]
            self.slots[_pir.key(op.result(0))] = Slot(items, is_list=True)
            return None
        if kind in ("builtin.split", "builtin.slice"):
            first = op.attrs()["index"] if kind == "builtin.slice" else 0
            for value, tensor in zip(op.results(), inputs[0].tensors[first:], strict=False):
                self.slots[_pir.key(value)] = Slot([tensor])
            return None

        captured = paddle.base.libpaddle.pir.get_used_external_value(op) if op.num_regions() else []
        captured = [value for value in captured if value.initialized()]
        inputs += map(self._read, captured)
        node = Node(op, kind, inputs, [self._define(value) for value in op.results()], captured)
        if node.is_source:
            node.results[0].name = op.result(0).name
            node.results[0].persistent = kind == "builtin.parameter" or op.result(0).persistable
        for output, source in facts.writes(op).items():
            for new, old in zip(node.outputs[output].tensors, inputs[source].tensors, strict=False):
                self._overwrite(old, new, kind)
        if (holder := marks.holder(op)) is not None:
            self._mark(node, holder)
        if op.num_regions():
            self._note_inner_marks(node)
        return node

    def _overwrite(self, old: Tensor, new: Tensor, kind: str) -> None:
        storage = new.storage = old.storage or old
        old.overwritten = True
        self._versions[storage] = new
        if new.shape == storage.shape:
            new.twin = storage
        elif storage.persistent:
            raise NotImplementedError(f"cannot partition {kind}, which reshapes '{storage.name}'")

    def _read(self, value: _pir.Value) -> Slot:
        if not value.initialized():
            return Slot(())
        if (slot := self.slots.get(_pir.key(value))) is None:
            raise ValueError(
                f"{marks.describe(value)} is used in the program, but is not a part of it. "
                "Build the whole model under one program_guard, and before any pass runs"
            )
        return Slot([self._versions.get(t.storage or t, t) for t in slot.tensors], slot.is_list)

    def _define(self, value: _pir.Value) -> Slot:
        if not value.initialized():
            return Slot(())
        if value.is_dense_tensor_type():
            slot = Slot([self._tensor(value.type(), tuple(value.shape), _dtype_name(value.dtype))])
        elif items := _items(value):
            tensors = [self._tensor(t, tuple(t.shape), _dtype_name(t.dtype)) for t in items]
            slot = Slot(tensors, is_list=True)
        else:
            slot = Slot([self._tensor(value.type(), (), "")])
        self.slots[_pir.key(value)] = slot
        return slot

    def _tensor(self, pir_type: Any, shape: Shape, dtype: str) -> Tensor:
        self._count += 1
        return Tensor(f"%{self._count}", shape, dtype, pir_type)

    def _mark(self, node: Node, holder: _pir.Operation) -> None:
        (result,) = node.results
        result.mark, note = marks.resolve(holder, result.shape, self._mesh)
        self.notes += [note] * bool(note)
        if result.dtype.startswith("complex") and any(result.mark):
            raise TypeError(
                f"{marks.describe(node.op.result(0))} is complex, and cannot be sharded"
            )
        if not node.is_source:
            node.is_mark = True
            if (marked := node.operands[0].root).mark is None:
                marked.mark = result.mark

    def _note_inner_marks(self, node: Node) -> None:
        for op in _pir.nested(node.op):
            if op.has_attr(MARK):
                sharding, _ = marks.resolve(op, tuple(op.result(0).shape), self._mesh)
                if any(sharding):
                    name = marks.describe(op.result(0))
                    self.notes.append(f"{name} is replicated despite its mark: it is inside {node}")


def _items(value: _pir.Value) -> list[Any]:
    """The types in a list of tensors."""
    vector = value.type().as_vec_type() if str(value.type()).startswith("vec[") else None
    return list(vector.as_list()) if vector else []


def _needed(nodes: Sequence[Node], wanted: set[Tensor]) -> list[Node]:
    kept = []
    for node in reversed(nodes):
        lasts = any((tensor.storage or tensor).persistent for tensor in node.results)
        if lasts or not wanted.isdisjoint(node.results) or facts.acts_unseen(node.op):
            wanted.update(node.operands)
            kept.append(node)
    return kept[::-1]


@functools.cache
def _itemsize(dtype: str) -> int:
    bits = "".join(filter(str.isdigit, dtype.partition("_")[0]))
    return int(bits or 8) // 8
