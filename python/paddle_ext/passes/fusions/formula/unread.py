"""Frees the inputs that a formula's backward op takes only for their shapes.

A rotary embedding with fixed tables would otherwise keep its queries and keys for nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

from paddle_ext import _pir
from paddle_ext._pir import facts
from paddle_ext_codegen.formula.derivative import derivative
from paddle_ext_codegen.formula.graph import Formula, ordered


def release_unread_inputs(backward: Iterable[_pir.Operation]) -> None:
    """The incoming gradient takes their place, where it is sure to have the same shape."""
    unread = functools.cache(_unread)
    for op in backward:
        if not (formula := facts.formula(op)) or not facts.is_gradient(op):
            continue
        *inputs, gradient = op.operands_source()
        if len(formula.outputs) > 1 or not gradient.initialized():
            continue
        for index in unread(formula, tuple(each.initialized() for each in op.results())):
            x, others = inputs[index], inputs[:index] + inputs[index + 1 :]
            is_alike = (x.shape, x.dtype) == (gradient.shape, gradient.dtype)
            if is_alike and x.shape[-1:] != [-1] and not any(_may_widen(y, x) for y in others):
                op.operand(index).set_source(gradient)


def _unread(formula: Formula, wanted: tuple[bool, ...]) -> list[int]:
    gradients = derivative(formula).outputs
    results = [gradients[f"{x}_grad"] for x, on in zip(formula.inputs, wanted, strict=True) if on]
    read = {each.value for each in ordered(results) if each.op == "input"}
    return [index for index, x in enumerate(formula.inputs) if x not in read]


def _may_widen(other: _pir.Value, x: _pir.Value) -> bool:
    """An unknown size may turn out to be 1."""
    sizes = zip(reversed(other.shape), reversed(x.shape), strict=False)
    return any(size < 0 and its != 1 for its, size in sizes)
