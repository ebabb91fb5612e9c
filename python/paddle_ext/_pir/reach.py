"""Which of a program's results each gradient comes from. A set of them is an int, a bit each."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set

from paddle.base import core

from .graph import Block, Operation, Program, Value, inputs, key, kind, outputs, with_nested

_SHAPED_LIKE = {"full_like": 0, "empty_like": 0, "expand_as": 1}  # that operand's index


def results_reached(program: Program, results: Sequence[Value]) -> dict[int, int]:
    """By a value's `key`, the results from which it gets a gradient."""
    reached: dict[int, int] = defaultdict(int)
    for index, result in enumerate(results):
        if not result.stop_gradient:
            reached[key(result)] |= 1 << index
    for op in reversed(program.global_block().ops):
        if behind := union(reached, outputs(op)):
            for value in _differentiated_by(op):
                if not _stops_gradient(value):
                    reached[key(value)] |= behind
    return reached


def behind_leaves(program: Program, leaves: Sequence[Value]) -> set[int]:
    """The `key` of each value, also in a branch, that passes a gradient on to one of the leaves."""
    found = {key(x) for x in leaves if not x.stop_gradient}

    def follow(block: Block) -> None:
        for op in block.ops:
            for inner in op.blocks() if op.num_regions() else ():
                follow(inner)
            if any(key(x) in found for x in _differentiated_by(op)):
                found.update(key(x) for x in outputs(op) if not _stops_gradient(x))

    follow(program.global_block())
    return found


def reached_from(value: Value, ops: Sequence[Operation], among: Set[int]) -> set[int]:
    """The `key` of each value to which that one passes a gradient, by way of these ops."""
    found = {key(value)}
    for op in reversed(ops):
        if not found.isdisjoint(map(key, outputs(op))):
            found.update(key(x) for x in _differentiated_by(op) if key(x) in among)
    return found


def _stops_gradient(value: Value) -> bool:
    return bool(value.is_dense_tensor_type() and value.stop_gradient)


def _differentiated_by(op: Operation) -> Iterator[Value]:
    """What it reads, except for an index or a shape. Paddle leaves `stop_gradient` off on those."""
    for each in with_nested(op):
        if not _finds_indices(each):
            skipped, operands = _SHAPED_LIKE.get(kind(each)), enumerate(each.operands_source())
            yield from (x for index, x in operands if index != skipped and x.initialized())


def _finds_indices(op: Operation) -> bool:
    """As `argmax` does. A cast to integers passes a gradient on, also in eager mode."""
    if not op.name().startswith("pd_op.") or not (results := outputs(op)):
        return False
    are_integers = all(x.is_dense_tensor_type() and x.dtype.name[:3] == "INT" for x in results)
    return are_integers and not core.has_vjp(op)


def read_by(op: Operation) -> Iterator[Value]:
    return (value for each in with_nested(op) for value in inputs(each))


def union(sets: dict[int, int], values: Iterable[Value]) -> int:
    return functools.reduce(int.__or__, (sets[key(value)] for value in values), 0)
