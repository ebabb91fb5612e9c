"""Casts an op's inputs under `paddle.amp.auto_cast`, alike in dygraph and in PIR.

Paddle does this in the generated code of each of its own ops. The casts are ordinary ops, so
autograd returns each gradient in its input's dtype.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import paddle
from paddle.base import core

from paddle_ext import _paddle

from .schema import Schema

_NAMES = {
    **{getattr(core.DataType, n.upper()): n for n in ("float32", "float16", "bfloat16")},
    core.VarDesc.VarType.FP32: "float32",
    core.VarDesc.VarType.FP16: "float16",
    core.VarDesc.VarType.BF16: "bfloat16",
}


def cast(schema: Schema, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    if schema.amp is None or (state := _paddle.amp_state()) is None:
        return inputs
    if state._amp_dtype == "float32" or state._amp_level == core.AmpLevel.O0:
        return inputs
    mode, indices = schema.amp
    present = (_dtype(item) for i in indices for item in schema.inputs[i].items(inputs[i]))
    wanted, kernels = _wanted(schema.type, mode, state, present), schema.native.dtypes

    def converted(item: Any) -> Any:
        if (dtype := _dtype(item)) is None:
            return item
        choices = (wanted or dtype, "float32", state._amp_dtype)
        target = next((choice for choice in choices if choice in kernels), dtype)
        return item if target == dtype else paddle.cast(item, target)

    def argument(index: int, value: Any) -> Any:
        if index not in indices:
            return value
        is_list = isinstance(value, (list, tuple))
        return [converted(item) for item in value] if is_list else converted(value)

    return tuple(argument(*pair) for pair in enumerate(inputs))


def _wanted(op_type: str, mode: str, state: Any, present: Iterable[str | None]) -> str | None:
    """None leaves each input as it is."""
    white, black = _paddle.amp_lists()
    if op_type in white or op_type in black:
        mode = "half" if op_type in white else "float32"
    if mode == "promote":  # as for an op of Paddle's that is in neither list
        promotes = state._amp_level != core.AmpLevel.O2 or state._use_promote
        is_wide = state._amp_level == core.AmpLevel.OD or (promotes and "float32" in present)
        mode = "float32" if is_wide else "half"
    return {"half": state._amp_dtype, "float32": "float32"}.get(mode)


def _dtype(item: Any) -> str | None:
    """None for whatever is never cast. The call itself refuses what is not a tensor."""
    return _NAMES.get(item.dtype) if isinstance(item, _paddle.TENSORS) else None
