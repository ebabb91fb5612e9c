"""Keeps the results that a loss does not use out of a trace's gradients.

Paddle gives zeros for a result that the loss does not use, and a zero times an infinite derivative
would spoil the gradients of the others.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence

import paddle

from paddle_ext import _pir
from paddle_ext._pir.reach import read_by, union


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
        together = union(sources, read_by(op))
        sources.update((_pir.key(result), together) for result in _pir.outputs(op))
        for operand in op.operands():
            if not (value := operand.source()).initialized() or _pir.key(value) in given:
                continue
            if sources[_pir.key(value)] not in (0, together) and _pir.holds_floats(value):
                with _pir.inserting_before(op):
                    operand.set_source(value.masked_fill(are_zero(sources[_pir.key(value)]), 0))
