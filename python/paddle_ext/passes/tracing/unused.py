"""Keeps the results that a loss does not use out of the backward pass, as eager mode does.

A trace is one node of the autograd graph. Paddle gives that node zeros for such a result. Weights
behind it would get gradients of zero, and so decay, and a zero times an infinite derivative would
spoil the gradients of the others. A set of results is an int here, with a bit for each.
"""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import paddle

from paddle_ext import _pir

from .report import MisfitError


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


@contextlib.contextmanager
def gating(given: list[Any], reached: Sequence[int]) -> Iterator[list[Any]]:
    """Around a run, which must take `given` as this leaves it, and add its results to the list."""
    everything, partly = functools.reduce(int.__or__, reached, 0), []
    for index, behind in enumerate(reached):
        if behind == everything or given[index].stop_gradient:
            continue
        if not behind:
            given[index] = given[index].detach()
        elif given[index].is_leaf:
            partly.append(index)
        else:  # the node that made it would crash on a missing gradient
            raise MisfitError("only some of its results depend on a tensor that it is given")
    results: list[Any] = []
    if not partly:
        yield results
        return
    gate = _Gate([reached[index] for index in partly])
    for index, view in zip(partly, _Gated.apply(gate, *(given[i] for i in partly)), strict=True):
        given[index] = view
    yield results
    for index, result in enumerate(results):
        if not result.stop_gradient:
            result.register_hook(functools.partial(gate.note, 1 << index))


@dataclass
class _Gate:
    reached: list[int]  # by each leaf
    used: int = 0

    def note(self, result: int, gradient: Any) -> None:
        if gradient is not None:
            self.used |= result


class _Gated(paddle.autograd.PyLayer):  # type: ignore[misc]
    """A leaf that passes through it gets a gradient only from results that got one."""

    @staticmethod
    def forward(context: Any, gate: _Gate, *leaves: Any) -> Any:
        context.gate = gate
        # Paddle would take a detached tensor for one that was changed in place.
        return [paddle._C_ops.view_shape(x.contiguous(), x.shape) for x in leaves]

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        pairs = zip(gradients, context.gate.reached, strict=True)
        return tuple(gradient if context.gate.used & each else None for gradient, each in pairs)


def _read_by(op: _pir.Operation) -> Iterator[_pir.Value]:
    return (value for each in (op, *_pir.nested(op)) for value in _pir.inputs(each))


def _union(sets: dict[int, int], values: Iterable[_pir.Value]) -> int:
    return functools.reduce(int.__or__, (sets[_pir.key(value)] for value in values), 0)
