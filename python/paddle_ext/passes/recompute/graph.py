"""A plain Python copy of a program's global block, which the other stages read many times."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from paddle.base import core

from paddle_ext import _pir
from paddle_ext._pir import facts
from paddle_ext._pir.writes import Writes

_EXPORTS = frozenset({"fetch", "builtin.shadow_output", "builtin.set_parameter"})


def kinds(names: str) -> frozenset[str]:
    return frozenset(names.split())


@dataclass(eq=False, slots=True)
class Tensor:
    value: _pir.Value | None  # None for one that a plan has yet to add
    shape: tuple[int, ...] = ()  # -1 where unknown
    itemsize: int = 0  # 0 unless it is a dense tensor
    floating: bool = False
    producer: Node | None = None
    readers: list[Node] = field(default_factory=list)  # of its elements, in program order
    given: bool = False  # a feed, a parameter or other state: it outlives the step
    exported: bool = False  # it is kept until the step ends
    alias_of: Tensor | None = None  # the result of an in-place op is its operand's memory

    @property
    def memory(self) -> Tensor:
        return self.alias_of or self

    @property
    def numel(self) -> int | None:
        return None if -1 in self.shape else math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return (self.numel or 0) * self.itemsize

    @property
    def position(self) -> int:
        return -1 if self.producer is None else self.producer.position

    def twin(self) -> Tensor:
        return Tensor(None, self.shape, self.itemsize, self.floating)


@dataclass(eq=False, slots=True)
class Node:
    op: _pir.Operation
    kind: str
    position: int
    inputs: list[Tensor] = field(default_factory=list)  # with lists and sub-blocks opened
    reads: list[Tensor] = field(default_factory=list)  # the inputs of which it needs the elements
    results: list[Tensor] = field(default_factory=list)

    @property
    def is_gradient(self) -> bool:
        return facts.is_gradient(self.op)

    @property
    def is_pure(self) -> bool:
        return facts.is_pure(self.op)


class Graph:
    """`forward` ends where the backward pass starts, and `backward` before the optimizer.

    Paddle may have decomposed the gradient ops of a traced function, so its tracer tells us where
    they start, and which values are the `seeds` that flow into them.
    """

    def __init__(
        self,
        program: _pir.Program,
        forward_end: int | None = None,
        seeds: Iterable[_pir.Value] = (),
    ) -> None:
        self._tensors: dict[int, Tensor] = {}
        self.nodes = [self._add(op, at) for at, op in enumerate(program.global_block().ops)]
        self.seeds = [tensor for seed in seeds if (tensor := self.find(seed))]
        end = len(self.nodes)
        if forward_end is None:
            gradients = [node.position for node in self.nodes if node.is_gradient]
            forward_end, end = (gradients[0], gradients[-1] + 1) if gradients else (end, end)
        self.forward, self.backward = self.nodes[:forward_end], self.nodes[forward_end:end]
        step = (*self.forward, *self.backward)
        self._writes = Writes([op for node in step for op in (node.op, *_pir.nested(node.op))])
        # A loop's body may overwrite the values that it starts from.
        self._looped = {t for node in self.forward if node.kind == "while" for t in node.inputs}

    def is_overwritten(self, tensor: Tensor, after: Node) -> bool:
        """Whether an op changes it in place, later than `after` and before the optimizer."""
        if tensor in self._looped:
            return True
        return self._writes.after(tensor.value, [after.op]) is not None

    def find(self, value: _pir.Value) -> Tensor | None:
        return self._tensors.get(_pir.key(value))

    def opened(self, value: _pir.Value) -> list[Tensor]:
        """The tensors in an operand, which may be a list or absent."""
        if not value.initialized():
            return []
        if (tensor := self.find(value)) is None:
            tensor = self._tensor(value, None)
        if tensor.producer is not None and tensor.producer.kind == "builtin.combine":
            return tensor.producer.inputs
        return [tensor]

    def _add(self, op: _pir.Operation, position: int) -> Node:
        node = Node(op, _pir.kind(op), position)
        for value in _pir.inputs(op):
            node.inputs += (tensors := self.opened(value))
            if node.kind != "builtin.combine" and not op.is_no_need_buffer(value):
                node.reads += tensors
        for value in (value for each in _pir.nested(op) for value in _pir.inputs(each)):
            if self.find(value):
                node.inputs += self.opened(value)
                node.reads += self.opened(value)
        for tensor in dict.fromkeys(node.reads):
            tensor.readers.append(node)
            tensor.exported |= node.kind in _EXPORTS
        node.results = [self._tensor(value, node) for value in _pir.outputs(op)]
        if node.kind.endswith("_"):
            self._note_aliases(node)
        return node

    def _tensor(self, value: _pir.Value, producer: Node | None) -> Tensor:
        tensor = self._tensors[_pir.key(value)] = Tensor(value, producer=producer)
        tensor.given = producer is None or producer.kind in facts.SOURCES
        if value.is_dense_tensor_type():
            tensor.shape = tuple(max(size, -1) for size in value.shape)
            tensor.itemsize = core.size_of_dtype(value.dtype)
            tensor.floating = "FLOAT" in value.dtype.name
            tensor.given |= value.persistable
        return tensor

    def _note_aliases(self, node: Node) -> None:
        for result, operand in facts.in_place(node.op).items():
            targets = self.opened(node.op.operand_source(operand))
            if len(targets) == 1 and (alias := self.find(node.op.result(result))):
                alias.alias_of = targets[0].memory
