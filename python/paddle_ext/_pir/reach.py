"""Which of a program's results each gradient comes from. A set of them is an int, a bit each."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from .graph import Block, Operation, Program, Value, inputs, key, kind, outputs, with_nested


def results_reached(program: Program, results: Sequence[Value]) -> dict[int, int]:
    """By a value's `key`, the results from which it gets a gradient."""
    reached: dict[int, int] = defaultdict(int)
    for index, result in enumerate(results):
        if not result.stop_gradient:
            reached[key(result)] |= 1 << index
    for op in reversed(program.global_block().ops):
        if behind := union(reached, outputs(op)):
            for value in read_by(op):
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
                    always[key(result)] |= union(always, read_by(op))
                    ever[key(result)] |= union(ever, read_by(op))

    follow(program.global_block())
    return any(always[key(result)] != ever[key(result)] for result in results)


def _stops_gradient(value: Value) -> bool:
    return bool(value.is_dense_tensor_type() and value.stop_gradient)


def read_by(op: Operation) -> Iterator[Value]:
    return (value for each in with_nested(op) for value in inputs(each))


def union(sets: dict[int, int], values: Iterable[Value]) -> int:
    return functools.reduce(int.__or__, (sets[key(value)] for value in values), 0)
