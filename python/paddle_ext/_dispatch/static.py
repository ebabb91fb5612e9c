"""Checks the tensors given to an op while a graph is built, in either IR."""

from __future__ import annotations

from typing import Any

import paddle
from paddle.base import core
from paddle.base.dygraph.base import in_to_static_mode, param_guard
from paddle.framework import in_pir_mode

from paddle_ext import _devices, _paddle

from . import in_place
from .schema import Schema, Slot


def has_kernel(schema: Schema) -> bool:
    """For Paddle's current device."""
    is_on_gpu = schema.native.on_gpu and _devices.current_gpu() is not None
    return bool(paddle.get_device() == "cpu" or is_on_gpu)


def checked_inputs(schema: Schema, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    op = schema.native.name
    if not has_kernel(schema):
        # An executor would run the kernel on copies, and lose what it changes in place.
        raise RuntimeError(f"{op} has no kernel for Paddle's device, '{paddle.get_device()}'")
    checked = tuple(_checked(op, *pair) for pair in zip(schema.inputs, inputs, strict=True))
    if schema.in_place:
        in_place.admit(schema, checked)
    return checked


def _checked(op: str, slot: Slot, value: Any) -> Any:
    if value is None and slot.optional:
        return None
    if slot.is_list and not isinstance(value, (list, tuple)):
        raise TypeError(
            f"{op}: {slot.name} must be a list of tensors, got a {type(value).__name__}"
        )
    items = [_captured(item) for item in (value if slot.is_list else [value])]
    kind = paddle.pir.Value if in_pir_mode() else paddle.static.Variable
    for index, item in enumerate(items):
        if not isinstance(item, kind):
            found = "None" if item is None else f"a {type(item).__name__}"
            raise TypeError(f"{op}: {slot.label(index)} must be a {kind.__name__}, got {found}")
        if not in_pir_mode() and item.type.name not in _paddle.DENSE_TYPES:
            raise TypeError(
                f"{op}: {slot.label(index)} is a {item.type.name}, "
                "but only dense tensors are supported, not sparse ones"
            )
    return items if slot.is_list else items[0]


def _captured(item: Any) -> Any:
    """Under to_static, a layer's parameters are still dygraph tensors."""
    if not (isinstance(item, core.eager.Tensor) and in_to_static_mode()):
        return item
    if in_pir_mode():
        return paddle.jit.dy2static.convert_operators.convert_load(item)
    holder = {"item": item}
    with param_guard(holder):
        return holder["item"]
