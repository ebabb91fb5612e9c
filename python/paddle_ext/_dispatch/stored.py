"""Turns a Scalar, an IntArray, a dtype and the like into the plain value that graphs store.

runtime/op/attributes.cc says why, and reads them back. `label` names the op and the argument.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import paddle
from paddle.base import core
from paddle.base.data_feeder import convert_dtype

from paddle_ext._paddle import TENSORS

Scalar: TypeAlias = bool | int | float | complex | paddle.Tensor
IntArray: TypeAlias = Sequence[int | paddle.Tensor] | paddle.Tensor
DataType: TypeAlias = str | paddle.dtype | np.dtype[Any] | type[np.generic]
DataLayout: TypeAlias = str
Place: TypeAlias = str | core.Place | paddle.CPUPlace | paddle.CUDAPlace

_Item = TypeVar("_Item")
_BOOLS = (bool, np.bool_)


def number(value: Any, label: str) -> Any:
    """For a Scalar with an element type, which the runtime checks."""
    if not isinstance(value, TENSORS):
        return value
    values = _values(value, label)
    if len(values) != 1:
        raise ValueError(f"{label} must be one number, got a Tensor of shape {[*value.shape]}")
    return values[0]


def scalar(value: Any, label: str) -> str:
    value = number(value, label)
    if isinstance(value, _BOOLS):
        return str(bool(value))
    if isinstance(value, numbers.Integral):
        if not -(2**63) <= int(value) < 2**63:
            raise TypeError(f"{label} must fit in 64 bits, got {value}")
        return str(int(value))
    if isinstance(value, numbers.Real):
        return repr(float(value))
    if isinstance(value, numbers.Complex):
        return f"{float(value.real)!r},{float(value.imag)!r}"
    raise _mistyped(label, "a number", value)


def scalars(value: Any, label: str) -> list[str]:
    return _each(scalar, value, label)


def int_array(value: Any, label: str) -> list[Any]:
    if isinstance(value, TENSORS):
        if len(value.shape) > 1:
            raise ValueError(f"{label} must have one axis, got a Tensor of shape {[*value.shape]}")
        return _values(value, label)
    return [value] if isinstance(value, numbers.Integral) else _each(number, value, label)


def bools(value: Any, label: str) -> list[int]:
    def flag(item: Any, label: str) -> int:
        if not isinstance(item, _BOOLS):
            raise _mistyped(label, "a bool", item)
        return int(item)

    return _each(flag, value, label)


def doubles(value: Any, label: str) -> list[str]:
    def real(item: Any, label: str) -> str:
        if not isinstance(item, numbers.Real):
            raise _mistyped(label, "a number", item)
        return repr(float(item))

    return _each(real, value, label)


def data_type(value: Any, label: str) -> str:
    if value is None or (type(value) is core.DataType and value == core.DataType.UNDEFINED):
        return ""
    try:
        name = convert_dtype(value)
    except (TypeError, ValueError, KeyError):
        raise _mistyped(label, "a dtype", value) from None
    return "bfloat16" if name == "uint16" else str(name)  # as NumPy holds it


def data_layout(value: Any, label: str) -> str:
    if value is not None and not isinstance(value, str):
        raise _mistyped(label, "a str such as 'NCHW'", value)
    return value or ""


def place(value: Any, label: str) -> str:
    if value is None or isinstance(value, str):
        return "gpu:0" if value == "gpu" else value or ""
    general = core.Place()
    try:
        general.set_place(value)
    except TypeError:
        raise _mistyped(label, "a place", value) from None
    if general.is_gpu_place():
        return f"gpu:{general.gpu_device_id()}"
    return "cpu" if general.is_cpu_place() else str(value)


def _values(tensor: Any, label: str) -> list[Any]:
    if not (isinstance(tensor, core.eager.Tensor) and paddle.in_dynamic_mode()):
        raise TypeError(
            f"{label} is fixed when the graph is built, so it cannot be a Tensor there, nor a size "
            "that is unknown; pass Python numbers"
        )
    if paddle.is_grad_enabled() and not tensor.stop_gradient:
        raise ValueError(f"{label} gets no gradient, but this Tensor needs one; detach it")
    if tensor.dtype == paddle.bfloat16:
        tensor = tensor.astype("float32")
    values: list[Any] = tensor.numpy().ravel().tolist()
    return values


def _each(convert: Callable[[Any, str], _Item], value: Any, label: str) -> list[_Item]:
    if isinstance(value, TENSORS):
        value = _values(value, label)
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise _mistyped(label, "a list", value)
    return [convert(item, f"{label}[{index}]") for index, item in enumerate(value)]


def _mistyped(label: str, expected: str, value: Any) -> TypeError:
    is_brief = value is None or isinstance(value, (str, numbers.Number))
    found = repr(value) if is_brief else f"a {type(value).__name__}"
    return TypeError(f"{label} must be {expected}, got {found}")
