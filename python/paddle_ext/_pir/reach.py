"""Which of a program's results each gradient comes from. A set of them is an int, a bit each."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from .graph import Operation, Program, Value, inputs, key, outputs, with_nested


def results_reached(program: Program, results: Sequence[Value]) -> dict[int, int]:
    """By a value's `key`, the results from which it gets a gradient."""
    reached: dict[int, int] = defaultdict(int)
    for index, result in enumerate(results):
        if not result.stop_gradient:
            reached[key(result)] |= 1 << index
    for op in reversed(program.global_block().ops):
        if behind := union(reached, outputs(op)):
            for value in read_by(op):
                if not (value.is_dense_tensor_type() and value.stop_gradient):
                    reached[key(value)] |= behind
    return reached


def read_by(op: Operation) -> Iterator[Value]:
    return (value for each in with_nested(op) for value in inputs(each))


def union(sets: dict[int, int], values: Iterable[Value]) -> int:
    return functools.reduce(int.__or__, (sets[key(value)] for value in values), 0)
