"""Computes again, in the backward pass, what the forward one has derived from weights alone.

A weight's cast or transpose is as large as the weight, so keeping them would keep the whole model.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from paddle_ext import _pir
from paddle_ext._pir import facts, lists
from paddle_ext._pir.writes import Writes


def derive_again(
    forward: Sequence[_pir.Operation], backward: Sequence[_pir.Operation], weights: Container[int]
) -> None:
    """`weights` has the `key` of each."""
    makers = _makers(forward, backward, weights)
    again: dict[int, _pir.Value] = {}
    replaced = []

    def build(value: _pir.Value) -> None:
        if (key := _pir.key(value)) in makers and key not in again:
            for operand in _pir.inputs(makers[key]):
                build(operand)
            _pir.clone([makers[key]], again)

    for op in backward if makers else ():
        for operand in (each for inner in _pir.with_nested(op) for each in inner.operands()):
            value = operand.source()
            if value.initialized() and _pir.key(value) in makers and reads(operand.owner(), value):
                with _pir.inserting_before(op):
                    build(value)
                operand.set_source(again[_pir.key(value)])
                replaced.append(value)
    made = {op.id() for op in makers.values()}
    _pir.erase_unused(replaced, lambda op: op.id() in made)


def reads(op: _pir.Operation, value: _pir.Value) -> bool:
    """Whether it needs the elements, and not just the shape."""
    is_plain = op.name().startswith("pd_op.") and not op.num_regions()
    return not (is_plain and op.is_no_need_buffer(value))


def _makers(
    forward: Sequence[_pir.Operation], backward: Sequence[_pir.Operation], weights: Container[int]
) -> dict[int, _pir.Operation]:
    """By the `key` of each derived value."""
    writes = Writes([inner for op in (*forward, *backward) for inner in _pir.with_nested(op)])
    makers: dict[int, _pir.Operation] = {}
    constants: set[int] = set()
    for op in forward:
        varying = [key for key in map(_pir.key, _pir.inputs(op)) if key not in constants]
        if not all(key in weights or key in makers for key in varying):
            continue
        results = _pir.outputs(op)
        is_pure = op.name() == lists.PACK or facts.is_pure(op)
        if is_pure and all(writes.after(result, [op]) is None for result in results):
            if varying:
                makers.update(dict.fromkeys(map(_pir.key, results), op))
            else:
                constants.update(map(_pir.key, results))
    return makers
