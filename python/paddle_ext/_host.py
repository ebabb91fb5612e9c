"""NumPy views of the memory behind Paddle's tensors, in any mode and on any device."""

from __future__ import annotations

import math
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle.base import core

from paddle_ext import _devices, _native, _paddle

Array = NDArray[Any]
# Each with the tensor that it came from, by GPU, address and size.
_Copies = dict[tuple[int, int, int], tuple[Array, Any]]
_edited: ContextVar[_Copies | None] = ContextVar("edited", default=None)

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


def outline(handle: Any) -> tuple[tuple[int, ...], str]:
    """The shape and dtype that it has now."""
    dense = _dense(handle)
    return tuple(dense.shape()), dtype_name(dense._dtype())


def view(handle: Any, elements: slice | None = None) -> Array:
    """The tensor, or these consecutive `elements` of it. A name is looked up in the global scope.

    On the CPU this is the memory itself. From a GPU it is a copy, read-only outside `editing`.
    Elements of a strided tensor are always a copy.
    """
    dense = _dense(handle)
    dtype, shape = numpy_dtype(dtype_name(dense._dtype())), tuple(dense.shape())
    if 0 in shape:
        return np.empty(shape if elements is None else 0, dtype)
    address, strides, extent = dense._ptr(), None, math.prod(shape)
    if not isinstance(handle, str) and not handle.is_contiguous():
        if elements is not None:
            return view(handle).reshape(-1)[elements]
        strides = tuple(step * dtype.itemsize for step in handle.get_strides())
        extent = 1 + sum((n - 1) * s for n, s in zip(shape, handle.get_strides(), strict=True))
    elif elements is not None:
        if not (chosen := range(extent)[elements]):
            return np.empty(0, dtype)
        address, shape, extent = address + chosen[0] * dtype.itemsize, (len(chosen),), len(chosen)

    owner = _paddle.alias(dense)  # keeps the memory alive even if the tensor moves on
    read_only = False
    if (gpu := _devices.gpu_of(dense._place())) is not None:
        owner = _stage(gpu, address, extent * dtype.itemsize, owner)
        address, read_only = owner.ctypes.data, not owner.flags.writeable
    elif not (dense._place().is_cpu_place() or dense._place().is_cuda_pinned_place()):
        raise RuntimeError(f"only the CPU and GPUs are supported, got a tensor on {dense._place()}")
    interface = {
        "version": 3,
        "data": (address, read_only),
        "shape": shape,
        "strides": strides,
        "typestr": dtype.str,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def checksum(tensor: Any) -> int:
    """Of a dygraph tensor's values, for ranks to compare."""
    return zlib.crc32(np.ascontiguousarray(view(tensor)).data) if tensor._is_initialized() else 0


@contextmanager
def editing() -> Iterator[None]:
    """Views made inside are writable. A GPU gets their values at the end, unless that is an error.

    Two of them must be of the same memory, or else not overlap.
    """
    copies: _Copies = {}
    token = _edited.set(copies)
    try:
        yield
    finally:
        _edited.reset(token)
    for (gpu, address, size), (copy, _) in copies.items():
        _native.upload(gpu, address, copy.ctypes.data, size)


def _stage(gpu: int, address: int, size: int, owner: Any) -> Array:
    copies = _edited.get()
    if copies is not None and (gpu, address, size) in copies:
        return copies[gpu, address, size][0]
    copy = np.empty(size, np.uint8)
    _native.download(gpu, copy.ctypes.data, address, size)
    if copies is None:
        copy.flags.writeable = False
    else:
        copies[gpu, address, size] = copy, owner
    return copy


def _dense(handle: Any) -> Any:
    if not isinstance(handle, str):
        return handle.get_tensor()
    variable = paddle.static.global_scope().find_var(handle)
    dense = variable.get_tensor() if variable is not None else None
    if dense is None or not dense._is_initialized():
        raise RuntimeError(
            f"'{handle}' has no value in the global scope. Run the startup program first, "
            "and use paddle.static.scope_guard if you run it in a scope of your own"
        )
    return dense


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
