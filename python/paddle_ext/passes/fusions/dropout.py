"""Dropout on the CPU, with the residual that is added to it. The mask takes one bit an element."""

from __future__ import annotations

from typing import Any

import numpy as np

from paddle_ext import _ext_ops, _pir
from paddle_ext._pir.match.checks import Candidate, Refusal
from paddle_ext._pir.match.patterns import ANYTHING, constant, either, exactly, op, tensor
from paddle_ext._pir.match.search import Rule

from .. import _host_memory
from ..recompute.boundaries import inherit_mark

_DROPPED = op(
    "dropout",
    tensor("x"),
    None,
    p=constant("rate"),
    is_test=exactly(False),
    mode=constant("mode"),
    seed=ANYTHING,
    fix_seed=exactly(False),
)


def _check(found: Candidate) -> dict[str, Any]:
    dtypes = {term.dtype for term in (*found.data, *found.inputs.values())}
    if dtypes not in ({"float32"}, {"float64"}):
        raise Refusal(f"it is in {' and '.join(sorted(dtypes))}")
    if not 0 < np.float32(rate := found.constants["rate"]) < 1:
        raise Refusal(f"its rate is {rate:g}")
    if residual := found.inputs.get("residual"):
        if residual in found.steps:
            raise Refusal("it is the dropout's own result")
        if residual.shape != found.inputs["x"].shape or -1 in residual.shape:
            raise Refusal("the sum may broadcast")
    return {"original": next(step.op for step in found.steps if step.head == "dropout")}


def _replace(
    x: _pir.Value, rate: float, mode: str, original: _pir.Operation, residual: _pir.Value = None
) -> _pir.Value:
    keep = float(np.float32(1) - np.float32(rate)) if mode == "upscale_in_train" else 1.0
    bits = _ext_ops.draw_dropout(x, rate)
    bits.stop_gradient = True
    # The draw keeps its place among the random ops, which the executor would not know to do.
    (draw := bits.get_defining_op()).move_before(original)
    inherit_mark(draw, original)
    _host_memory.run_in_order([draw])
    return _ext_ops.dropout_add(x, bits, residual, keep)


RULE = Rule(
    "dropout",
    either(_DROPPED + tensor("residual"), _DROPPED),
    _replace,
    _check,
    notes={"residual": "without its residual"},
)
