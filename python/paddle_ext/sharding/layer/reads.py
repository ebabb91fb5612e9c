"""Refuses a layer's method that would compute with a piece of a weight, outside a trace.

Paddle has no hook for an op's operands, and a stand-in for the weight would change what `is` and
`isinstance` say. So this looks at the instruction that takes the attribute's value. The reader
gets the parameter itself or an error, and `parameters()` gives pieces to code that wants them.
"""

from __future__ import annotations

import dis
import functools
import sys
from collections import OrderedDict
from types import CodeType, FrameType
from typing import Any

from paddle import nn

from .weights import Weights

_ACCESSORS = ("__getattr__", "__getitem__")  # of a `Layer` and a `ParameterList`
_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_CONST", "LOAD_GLOBAL")
_WITHOUT_VALUES = (
    *("shape", "ndim", "dim", "size", "dtype", "place", "name", "is_distributed"),
    *("stop_gradient", "trainable", "grad", "main_grad", "clear_gradient", "register_hook"),
)


def guard_reads(model: nn.Layer, weights: Weights) -> None:
    class Parameters(OrderedDict[str, Any]):
        def __getitem__(self, name: str) -> Any:
            weight, frame = weights.of(param := super().__getitem__(name)), sys._getframe(1)
            is_outside = not weights.seem_whole and frame.f_code.co_name in _ACCESSORS
            if is_outside and weight and any(weight.stored):
                _require_harmless(frame, weight.name)
            return param

    for layer in model.sublayers(include_self=True):
        if any(any(w.stored) for w in map(weights.of, layer._parameters.values()) if w):
            vars(layer)["_parameters"] = Parameters(layer._parameters)


def _require_harmless(frame: FrameType, name: str) -> None:
    while frame.f_back and (frame.f_code.co_name in _ACCESSORS or _use(frame) == "return"):
        frame = frame.f_back
    if _use(frame) != "harmless" and (method := _enclosing_method(frame)):
        raise RuntimeError(
            f"'{name}' is used outside the model's forward, in {method}, where it is only this "
            "rank's piece. Compute with it inside forward, and initialize it before parallelize. "
            "To work on pieces, take them from parameters()"
        )


def _enclosing_method(frame: FrameType | None) -> str | None:
    """The innermost that is a layer's, unless our own code has been called since."""
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] != "paddle_ext":
        code = frame.f_code
        owner = frame.f_locals.get("self") if code.co_varnames[:1] == ("self",) else None
        if isinstance(owner, nn.Layer):
            return f"{type(owner).__name__}.{code.co_name}"
        frame = frame.f_back
    return None


def _use(frame: FrameType) -> str:
    """What it does with the value that it waits for: "return", "harmless" or else "unknown"."""
    return _use_after(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=1024)
def _use_after(code: CodeType, offset: int) -> str:
    ops = list(dis.get_instructions(code))
    done = sum(op.offset <= offset for op in ops)
    done += ops[done - 1].opname == "PRECALL"  # where Python 3.11 may make the call itself
    above = 0  # values on the stack
    for op in ops[done:]:
        kind, left = op.opname, above + dis.stack_effect(op.opcode, op.arg)
        if kind == "EXTENDED_ARG":
            continue
        if "JUMP" in kind or left <= 0 or not (above or kind.startswith(_LOADS)):
            break
        above = left  # it has not reached the value
    if kind in ("IS_OP", "STORE_ATTR"):
        return "harmless" if above <= 1 else "unknown"
    if above:
        return "unknown"
    is_attribute = kind in ("LOAD_ATTR", "LOAD_METHOD") and op.argval in _WITHOUT_VALUES
    if is_attribute or kind.startswith(("POP_JUMP", "TO_BOOL")):  # also after `hasattr`
        return "harmless"
    return "return" if kind == "RETURN_VALUE" else "unknown"
