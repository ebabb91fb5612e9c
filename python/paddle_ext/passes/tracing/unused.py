"""Follows which of a trace's results each gradient comes from. A set of them is an int, a bit each.

Paddle gives zeros for a result that the loss does not use, and a zero times an infinite derivative
would spoil the gradients of the others.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import paddle

from paddle_ext import _pir


def results_reached(program: _pir.Program, results: Sequence[_pir.Value]) -> dict[int, int]:
    """By a value's `key`, the results from which it gets a gradient."""
    reached: dict[int, int] = defaultdict(int)
    for index, result in enumerate(results):
        if not result.stop_gradient:
            reached[_pir.key(result)] |= 1 << index
    for op in reversed(program.global_block().ops):
        if behind := _union(reached, _pir.outputs(op)):
            for value in _read_by(op):
                if not (value.is_dense_tensor_type() and value.stop_gradient):
                    reached[_pir.key(value)] |= behind
    return reached


def mask_zeros(backward: Sequence[_pir.Operation], seeds: Sequence[_pir.Value]) -> None:
    """Where gradients from different results meet, clears those that stem only from zeros."""
    given = {_pir.key(x): 1 << i for i, x in enumerate(seeds) if not paddle.pir.is_fake_value(x)}
    if len(given) < 2:
        return
    sources = defaultdict(int, given)

    @functools.cache
    def are_zero(results: int) -> _pir.Value:
        first = results & -results
        if first != results:
            return paddle.logical_and(are_zero(first), are_zero(results - first))
        return paddle.logical_not(seeds[first.bit_length() - 1].astype("bool").any())

    for op in backward:
        together = _union(sources, _read_by(op))
        sources.update((_pir.key(result), together) for result in _pir.outputs(op))
        for operand in op.operands():
            if not (value := operand.source()).initialized() or _pir.key(value) in given:
                continue
            if sources[_pir.key(value)] not in (0, together) and _pir.holds_floats(value):
                with _pir.inserting_before(op):
                    operand.set_source(value.masked_fill(are_zero(sources[_pir.key(value)]), 0))


def _read_by(op: _pir.Operation) -> Iterator[_pir.Value]:
    return (value for each in _pir.with_nested(op) for value in _pir.inputs(each))


def _union(sets: dict[int, int], values: Iterable[_pir.Value]) -> int:
    return functools.reduce(int.__or__, (sets[_pir.key(value)] for value in values), 0)
