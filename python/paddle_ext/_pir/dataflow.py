"""A block as plain Python objects, for the passes that read a whole program many times.

Reading it asks Paddle a few questions about each op and value, and after that none. Lists are
opened: an op reads and makes the tensors in them, and the ops that only pack or unpack a list are
nodes without operands or results. An op with blocks is one node, which reads whatever they read.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from paddle.base import core

from paddle_ext import _host

from . import facts, lists
from .graph import Operation, Type, Value, captured, key, kind
from .partitioned import MARK


@dataclass(eq=False, slots=True)
class Tensor:
    shape: tuple[int, ...] = ()  # -1 where unknown, and empty unless it is dense
    dtype: str = ""  # likewise empty
    itemsize: int = 0  # likewise 0
    name: str = ""
    type: Type = None
    value: Value = None  # None while it is only planned, or only inside a list
    producer: Node | None = field(default=None, repr=False)  # None for one from outside the block
    readers: list[Node] = field(default_factory=list, repr=False)  # see `Graph.note_readers`
    given: bool = False  # a feed, a parameter or other state: it outlives a run
    persistent: bool = False  # a parameter or other state, which has its name in the scope
    exported: bool = False  # it is kept until the run ends
    indirect: bool = False  # an item of a list that some op reaches without its `value`
    alias_of: Tensor | None = None  # the result of an in-place op is its operand's memory
    storage: Tensor | None = None  # see `Graph.follow_writes`
    overwritten: bool = False  # likewise

    @property
    def memory(self) -> Tensor:
        return self.alias_of or self

    @property
    def floating(self) -> bool:
        return "float" in self.dtype

    @property
    def numel(self) -> int | None:
        return None if -1 in self.shape else math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return (self.numel or 0) * self.itemsize

    @property
    def position(self) -> int:
        return -1 if self.producer is None else self.producer.position

    def another(self) -> Tensor:
        """One of its shape and dtype, for an op that is yet to be added."""
        return Tensor(self.shape, self.dtype, self.itemsize)


class Slot(NamedTuple):
    """An operand or a result of an op. It has no tensor if that is absent."""

    tensors: Sequence[Tensor]
    value: Value
    is_list: bool = False
    packer: Operation | None = None


@dataclass(eq=False)
class Node:
    op: Operation
    kind: str
    position: int
    inputs: Sequence[Slot] = ()  # the op's operands, and then `captured`
    outputs: Sequence[Slot] = ()
    operands: list[Tensor] = field(default_factory=list)  # the tensors in `inputs`
    results: list[Tensor] = field(default_factory=list)  # and in `outputs`
    captured: Sequence[Value] = ()  # what its blocks read from outside

    @functools.cached_property
    def reads(self) -> list[Tensor]:
        """The operands of which it needs the elements, and not just the shapes."""
        present = (slot for slot in self.inputs if slot.tensors)
        return _tensors(
            s for s in present if self.captured or not self.op.is_no_need_buffer(s.value)
        )

    @functools.cached_property
    def attrs(self) -> dict[str, Any]:
        return dict(self.op.attrs())

    @functools.cached_property
    def slots(self) -> dict[str, Slot]:
        """By Paddle's names, inputs first. Built-in ops and control flow have none."""
        inputs = zip(self.op.get_input_names(), self.inputs, strict=False)
        return dict([*inputs, *zip(self.op.get_output_names(), self.outputs, strict=True)])

    @functools.cached_property
    def is_gradient(self) -> bool:
        return facts.is_gradient(self.op)

    @functools.cached_property
    def is_mark(self) -> bool:
        """Whether `constrain` added it."""
        return not self.is_input and self.op.has_attr(MARK)

    @property
    def is_input(self) -> bool:
        return self.kind in facts.INPUTS

    @property
    def forward_kind(self) -> str:
        """`relu` for `relu`, `relu_` and `relu_grad`."""
        return self.kind.rstrip("_").removesuffix("_grad")

    @property
    def draws_mask(self) -> bool:
        return self.kind == "dropout" and not self.attrs["is_test"]

    def __str__(self) -> str:
        weights = [tensor.name for tensor in self.operands if tensor.persistent]
        result = f" {self.results[0].name}" if self.results else ""
        title = "constrain" if self.is_mark else self.kind
        return f"{title}{result}" + (f" ({weights[0]})" if weights else "")


class Graph:
    def __init__(self, ops: Iterable[Operation]) -> None:
        self._slots: dict[int, Slot] = {}  # by the `key` of their values
        self._latest: dict[Tensor, Tensor] = {}  # by storage
        self._count = 0
        self.nodes = [self._add(op, position) for position, op in enumerate(ops)]

    def find(self, value: Value) -> Tensor | None:
        slot = self._slots.get(key(value))
        return slot.tensors[0] if slot and not slot.is_list else None

    def tensor(self, value: Value) -> Tensor:
        """For a dense value that is known to be in the block."""
        return self._slots[key(value)].tensors[0]

    def note_readers(self, counted: Callable[[Node], Iterable[Tensor]]) -> None:
        """Fills `readers` in, in program order. A pass says which of a node's operands count."""
        for node in self.nodes:
            for tensor in dict.fromkeys(counted(node)):
                tensor.readers.append(node)

    def follow_writes(self) -> None:
        """After an in-place write, ops read its result, whichever value the program gives them.

        The tensor that it replaces is `overwritten`, and its `storage` is the first of them all.
        """
        for node in self.nodes:
            if self._latest and any(self.latest(t) is not t for t in node.operands):
                node.inputs = [
                    s._replace(tensors=[*map(self.latest, s.tensors)]) for s in node.inputs
                ]
                node.operands = _tensors(node.inputs)
            if node.kind.endswith("_"):
                for old, new in _paired(node, facts.writes(node.op)):
                    new.storage, old.overwritten = old.storage or old, True
                    self._latest[new.storage] = new

    def latest(self, tensor: Tensor) -> Tensor:
        """What its memory holds after the writes that have been followed."""
        return self._latest.get(tensor.storage or tensor, tensor)

    def _add(self, op: Operation, position: int) -> Node:
        node = Node(op, kind(op), position)
        inputs = list(map(self._read, op.operands_source()))
        if node.kind == lists.PACK:
            value = op.result(0)
            self._slots[key(value)] = Slot(_tensors(inputs), value, True, op)
            return node
        if node.kind in lists.UNPACK:
            self._unpack(op, inputs[0].tensors)
            return node
        node.captured = captured(op)
        node.inputs = [*inputs, *map(self._read, node.captured)]
        node.outputs = [self._define(value, node) for value in op.results()]
        node.operands, node.results = _tensors(node.inputs), _tensors(node.outputs)
        for tensor in _tensors(s for s in node.inputs if s.is_list and s.packer is None):
            tensor.indirect = True
        if node.is_input:
            (tensor,), is_parameter = node.results, node.kind == facts.PARAMETER
            tensor.name = op.str_attr("parameter_name" if is_parameter else "name")
            tensor.persistent = is_parameter or tensor.value.persistable
        elif node.kind in facts.EXPORTS:
            for tensor in node.operands:
                tensor.exported = True
        elif node.kind.endswith("_"):
            for old, new in _paired(node, facts.in_place(op)):
                new.alias_of = old.memory
        return node

    def _read(self, value: Value) -> Slot:
        known = self._slots.get(key(value)) if value.initialized() else None
        return known or self._define(value, None)

    def _define(self, value: Value, producer: Node | None) -> Slot:
        if not value.initialized():
            return Slot((), value)
        whole, is_dense = value.type(), value.is_dense_tensor_type()
        if not is_dense and (items := lists.item_types(whole)):
            slot = Slot([self._tensor(*item, producer) for item in items], value, is_list=True)
        else:
            slot = Slot([tensor := self._tensor(whole, is_dense, producer)], value)
            _attach(tensor, value)
        self._slots[key(value)] = slot
        return slot

    def _tensor(self, pir_type: Type, is_dense: bool, producer: Node | None) -> Tensor:
        self._count += 1
        tensor = Tensor(name=f"%{self._count}", type=pir_type, producer=producer)
        tensor.given = producer is None or producer.kind in facts.SOURCES
        if is_dense:
            tensor.shape = tuple(max(size, -1) for size in pir_type.shape)
            tensor.dtype, tensor.itemsize = _name_and_size(pir_type.dtype)
        return tensor

    def _unpack(self, op: Operation, items: Sequence[Tensor]) -> None:
        for index, value in lists.taken_by(op):
            if value.initialized() and index < len(items):
                self._slots[key(value)] = Slot([tensor := items[index]], value)
                tensor.indirect |= tensor.value is not None
                if not tensor.indirect:
                    _attach(tensor, value)


def _attach(tensor: Tensor, value: Value) -> None:
    tensor.value = value
    tensor.given = tensor.given or bool(tensor.dtype and value.persistable)


def _tensors(slots: Iterable[Slot]) -> list[Tensor]:
    return [tensor for slot in slots for tensor in slot.tensors]


def _paired(node: Node, in_place: Mapping[int, int]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each operand, with the result that is on its memory."""
    for result, operand in in_place.items():
        yield from zip(node.inputs[operand].tensors, node.outputs[result].tensors, strict=False)


@functools.cache
def _name_and_size(dtype: Any) -> tuple[str, int]:
    return _host.dtype_name(dtype), core.size_of_dtype(dtype)
