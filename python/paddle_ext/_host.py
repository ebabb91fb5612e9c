"""NumPy views of the memory behind Paddle's tensors, in any mode."""

from __future__ import annotations

import re
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle.base import core

Array = NDArray[Any]

_OLD_IR_NAMES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}


def dtype_name(dtype: Any) -> str:
    """One spelling for Paddle's two enumerations of dtypes."""
    name = re.sub(r".*\.", "", str(dtype)).lower()
    return _OLD_IR_NAMES.get(name, name)


def numpy_dtype(name: str) -> np.dtype[Any]:
    """NumPy has no bfloat16, so its bits are held as uint16, as Paddle holds them."""
    return np.dtype("uint16" if name == "bfloat16" else name)


def handle_of(tensor: Any) -> Any:
    """What `view` takes: a dygraph tensor itself, or the name of a graph's variable."""
    return tensor if isinstance(tensor, core.eager.Tensor) else tensor.name


def view(handle: Any) -> Array:
    """Writable, and without a copy. A name is looked up in the global scope."""
    if isinstance(handle, str):
        variable = paddle.static.global_scope().find_var(handle)
        dense = variable.get_tensor() if variable is not None else None
        if dense is None or not dense._is_initialized():
            raise RuntimeError(
                f"'{handle}' has no value in the global scope. Run the startup program first, "
                "and use paddle.static.scope_guard if you run it in a scope of your own"
            )
    else:
        dense = handle.get_tensor()
    dtype = numpy_dtype(dtype_name(dense._dtype()))
    if dense._numel() == 0:
        return np.empty(dense.shape(), dtype)
    if not dense._place().is_cpu_place():
        raise RuntimeError(f"only tensors on the CPU are supported, got one on {dense._place()}")
    strided = not isinstance(handle, str) and not handle.is_contiguous()
    owner = core.DenseTensor()  # keeps the memory alive even if the tensor moves on
    owner._share_data_nocheck_with(dense)
    interface = {
        "version": 3,
        "data": (dense._ptr(), False),
        "shape": tuple(dense.shape()),
        "strides": tuple(s * dtype.itemsize for s in handle.get_strides()) if strided else None,
        "typestr": dtype.str,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def widen(values: Array) -> Array:
    """float16 or bfloat16 as float32."""
    if values.dtype == np.uint16:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32)


def narrow(values: Array, dtype: np.dtype[Any]) -> Array:
    """float32 as `dtype`, rounded to nearest even."""
    if dtype != np.uint16:
        with np.errstate(over="ignore"):
            return values.astype(dtype)
    bits = values.view(np.uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16)
