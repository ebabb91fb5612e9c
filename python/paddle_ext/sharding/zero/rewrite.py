"""Makes a program take pieces of its weights, and give pieces of their mean gradients.

Each visit starts by receiving its layer's weights and asking for the next one's. It ends by sending
their gradients, whose mean is received a visit later. The executor frees a weight after its last
reader, as it does any other tensor.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import paddle

from paddle_ext import _ext_ops, _pir
from paddle_ext._pir import facts, lists

from .derived import derive_again, reads
from .visits import Touch, Visit, find_visits


class Piece(NamedTuple):
    """What this rank stores of a weight."""

    number: int  # of the weight in the model
    layer: str
    shape: Sequence[int]
    axis: int | None  # along which it is cut. None if all ranks of the data axis store all of it


class Call(NamedTuple):
    """A collective that the pass has added."""

    kind: str
    layer: str
    weights: list[int]  # their numbers
    bytes: int  # of those weights, whole along the data axis


@dataclass(frozen=True)
class Gathering:
    group_id: int  # of the data axis
    background_id: int  # the same ranks, for the collectives that run beside the program
    nranks: int

    def run(
        self,
        program: _pir.Program,
        inputs: Sequence[_pir.Value],
        pieces: Mapping[int, Piece],
        forward_end: int,
        gradients: list[Any],
    ) -> tuple[int, list[Call]]:
        """`pieces` are by position in `inputs`, and `gradients` are replaced at those positions.

        Returns where the forward pass ends now, and the collectives in their order.
        """
        block = program.global_block()
        ops = block.ops
        cut = {index: piece for index, piece in pieces.items() if piece.axis is not None}
        weights = {_pir.key(inputs[index]) for index in pieces}
        derive_again(ops[:forward_end], ops[_backward_start(ops, forward_end) :], weights)
        boundary = ops[forward_end].id() if forward_end < len(ops) else None

        def end_of_forward() -> int:
            return [*(op.id() for op in block.ops), None].index(boundary)

        rewrite = _Rewrite(self, block.ops, end_of_forward(), inputs, cut)
        rewrite.run(gradients)
        calls = [rewrite.calls[op.id()] for op in block.ops if op.id() in rewrite.calls]
        return end_of_forward(), calls


class _Message(NamedTuple):
    """A collective that has been started."""

    weights: list[int]
    buffer: _pir.Value


class _Rewrite:
    """Weights are known by their positions in `inputs`."""

    def __init__(
        self,
        group: Gathering,
        ops: Sequence[_pir.Operation],
        forward_end: int,
        inputs: Sequence[_pir.Value],
        pieces: Mapping[int, Piece],
    ) -> None:
        self._group, self._ops, self._forward_end = group, ops, forward_end
        self._values, self._pieces = inputs, pieces
        self._shapes = {index: list(inputs[index].shape) for index in pieces}
        self._indices = {_pir.key(inputs[index]): index for index in pieces}
        self._operands: dict[Touch, list[Any]] = defaultdict(list)
        self._bytes = {index: _bytes(inputs[index]) for index in pieces}
        self.calls: dict[int, Call] = {}  # by the id of an op

    def run(self, gradients: list[Any]) -> None:
        sums = [gradients[i] for i in self._pieces if gradients and _is_present(gradients[i])]
        terms = list(self._terms(gradients)) if sums else []
        for touch, operand in self._uses():
            self._operands[touch].append(operand)
        touches = self._operands.keys()
        forward = find_visits(t for t in touches if t.position < self._forward_end)
        backward = find_visits([*(t for t in touches if t.position >= self._forward_end), *terms])
        for index, piece in self._pieces.items():
            value = self._values[index]
            value.set_type(paddle.pir.create_shaped_type(value.type(), list(piece.shape)))

        # Whole layers, so that a rank's own choice of what to recompute changes no collective.
        layers = [{touch.weight for touch in visit.reads} for visit in forward]
        self._gather(forward, layers)
        backward_reads = [visit for visit in backward if visit.reads]
        wanted = [{touch.weight for touch in visit.reads} for visit in backward_reads]
        self._gather(
            backward_reads, [own.union(*filter(own.intersection, layers)) for own in wanted]
        )
        self._scatter([visit for visit in backward if visit.terms], gradients)
        _pir.erase_unused(sums, lambda op: _pir.kind(op) in ("add_n", lists.PACK))

    def _uses(self) -> Iterator[tuple[Touch, Any]]:
        """With the operand. One that a gradient op takes for its shape is replaced right here."""
        for position, outer in enumerate(self._ops):
            is_late = position >= self._forward_end
            for op in _pir.with_nested(outer):
                for operand in op.operands():
                    value = operand.source()
                    index = self._indices.get(_pir.key(value)) if value.initialized() else None
                    if index is None:
                        continue
                    if is_late and not reads(op, value):
                        with _pir.inserting_before(outer):
                            operand.set_source(paddle.empty(self._shapes[index], value.dtype))
                        continue
                    recomputes = is_late and facts.is_pure(op) and not facts.is_gradient(op)
                    layer = self._pieces[index].layer
                    yield Touch(position, layer, index, None, recomputes), operand

    def _terms(self, gradients: Sequence[Any]) -> Iterator[Touch]:
        """A tied weight's travel apart, or the first would be held until the last is ready."""
        positions = {op.id(): position for position, op in enumerate(self._ops)}
        first = _backward_start(self._ops, self._forward_end) - 1
        for index, piece in self._pieces.items():
            if _is_present(gradient := gradients[index]):
                op = gradient.get_defining_op()
                is_sum = _pir.kind(op) == "add_n"
                for term in lists.items(op.operand_source(0)) if is_sum else [gradient]:
                    position = max(positions[term.get_defining_op().id()], first)
                    yield Touch(position, piece.layer, index, term)

    def _gather(self, visits: Sequence[Visit], weights: Sequence[set[int]]) -> None:
        starts = [visit.reads[0].position for visit in visits]
        order = sorted(range(len(visits)), key=starts.__getitem__)

        def fetch(turn: int) -> list[_Message]:
            groups = self._groups(weights[order[turn]]) if turn < len(order) else []
            return [self._start("fetch_weights", each, self._stored(each)) for each in groups]

        for turn, number in enumerate(order):
            with _pir.inserting_before(self._ops[starts[number]]):
                if turn == 0:
                    messages = fetch(0)
                whole = dict(self._finish("receive_weights", messages))
                messages = fetch(turn + 1)
            for touch in visits[number].reads:
                for operand in self._operands[touch]:
                    operand.set_source(whole[touch.weight])

    def _scatter(self, visits: Sequence[Visit], gradients: list[Any]) -> None:
        means: dict[int, list[_pir.Value]] = defaultdict(list)
        messages: list[_Message] = []
        block = self._ops[0].get_parent_block()
        ends: dict[int, _pir.Operation] = {}  # what has been added last behind an op
        for visit in sorted(visits, key=lambda visit: visit.terms[-1].position):
            terms = defaultdict(list)
            for touch in visit.terms:
                terms[touch.weight].append(touch.term)
            end = visit.terms[-1].position
            with _pir.inserting_after(ends.get(end, self._ops[end])):
                for index, mean in self._finish("receive_gradients", messages):
                    means[index].append(mean)
                messages = [
                    self._start("send_gradients", each, [_sum(terms[index]) for index in each])
                    for each in self._groups(terms)
                ]
            ends[end] = messages[-1].buffer.get_defining_op()
        with _pir.inserting_after(block.back()):
            for index, mean in self._finish("receive_gradients", messages):
                means[index].append(mean)
            for index, parts in means.items():
                gradients[index] = _sum(parts)

    def _groups(self, weights: Iterable[int]) -> list[list[int]]:
        return _by_dtype(sorted(weights, key=self._pieces.__getitem__), self._values)

    def _stored(self, weights: Iterable[int]) -> list[_pir.Value]:
        return [self._values[index] for index in weights]

    def _attributes(self, weights: Sequence[int]) -> tuple[list[Any], list[int], int, int]:
        axes: list[Any] = [self._pieces[index].axis for index in weights]
        lengths = [self._shapes[index][axis] for index, axis in zip(weights, axes, strict=True)]
        return axes, lengths, self._group.background_id, self._group.nranks

    def _start(self, name: str, weights: list[int], tensors: Sequence[_pir.Value]) -> _Message:
        buffer = getattr(_ext_ops, name)(tensors, *self._attributes(weights))
        numbers = [self._pieces[index].number for index in weights]
        kind = "all_gather" if name == "fetch_weights" else "reduce_scatter"
        layer, size = self._pieces[weights[0]].layer, sum(self._bytes[i] for i in weights)
        self.calls[buffer.get_defining_op().id()] = Call(kind, layer, numbers, size)
        return _Message(weights, buffer)

    def _finish(self, name: str, messages: Iterable[_Message]) -> Iterator[tuple[int, _pir.Value]]:
        for weights, buffer in messages:
            results = getattr(_ext_ops, name)(
                buffer, self._stored(weights), *self._attributes(weights)
            )
            yield from zip(weights, results, strict=True)


def _backward_start(ops: Sequence[_pir.Operation], forward_end: int) -> int:
    """Between the passes lie stand-ins for the results' gradients, which Paddle removes."""
    stores = (i for i in range(forward_end, len(ops)) if ops[i].name() in facts.STORES)
    return max(stores, default=forward_end - 1) + 1


def _is_present(gradient: Any) -> bool:
    return gradient is not None and not paddle.pir.is_fake_value(gradient)


def _bytes(value: _pir.Value) -> int:
    return int(math.prod(value.shape) * paddle.base.core.size_of_dtype(value.dtype))


def _by_dtype(indices: Iterable[int], values: Sequence[_pir.Value]) -> list[list[int]]:
    groups = defaultdict(list)
    for index in indices:
        groups[values[index].dtype].append(index)
    return list(groups.values())


def _sum(terms: list[_pir.Value]) -> _pir.Value:
    return terms[0] if len(terms) == 1 else paddle._C_ops.add_n(terms)
