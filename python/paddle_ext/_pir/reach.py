"""Which of a program's results each gradient comes from. A set of them is an int, a bit each."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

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


def depends_on_a_branch(
    program: Program, leaves: Sequence[Value], results: Sequence[Value]
) -> bool:
    """Whether an `if` decides which of the leaves get a gradient from one of the results."""
    # By a value's `key`, the leaves to which it passes a gradient in every run, and in some.
    always = defaultdict(int, {key(x): 1 << i for i, x in enumerate(leaves) if not x.stop_gradient})
    ever = always.copy()

    def follow(block: Block) -> None:
        for op in block.ops:
            is_branch = kind(op) == "if"
            for inner in op.blocks() if is_branch else ():
                follow(inner)
            for index, result in enumerate(op.results()):
                if not result.initialized() or _stops_gradient(result):
                    continue
                if is_branch:
                    one, other = (key(x.back().operand_source(index)) for x in op.blocks())
                    always[key(result)] = always[one] & always[other]
                    ever[key(result)] = ever[one] | ever[other]
                else:
                    always[key(result)] |= union(always, _differentiated_by(op))
                    ever[key(result)] |= union(ever, _differentiated_by(op))

    follow(program.global_block())
    return any(always[key(result)] != ever[key(result)] for result in results)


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
