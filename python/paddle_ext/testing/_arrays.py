"""NumPy arrays as Paddle reads them, and how two of them differ."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from paddle_ext._host import Array as Array

_DEFAULT_RTOL = {"float64": 1e-10, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
_PARTS = {"complex64": "float32", "complex128": "float64"}


class MismatchError(AssertionError):
    """What the op did is not what the reference says."""


def dtype_of(array: Array) -> str:
    """NumPy has no bfloat16, so Paddle keeps its bits in uint16."""
    return "bfloat16" if array.dtype == np.uint16 else str(array.dtype.name)


def is_float(array: Array) -> bool:
    return dtype_of(array) in _DEFAULT_RTOL


def widened(array: Array) -> Array:
    """A copy, in double precision if it holds real or complex floats."""
    if dtype_of(array) in _PARTS:
        return np.array(array, np.complex128)
    if array.dtype == np.uint16:
        array = np.asarray(array.astype(np.uint32) << np.uint32(16)).view(np.float32)
    return np.array(array, np.float64 if is_float(array) else None)


def narrowed(values: Array, dtype: str) -> Array:
    if dtype == "bfloat16":
        return np.asarray(np.asarray(values, np.float32).view(np.uint32) >> 16, np.uint16)
    return np.asarray(values, dtype)


def largest(array: Array) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


@dataclass(frozen=True)
class Tolerance:
    rtol: float | None
    atol: float | None
    # How far the expected values themselves may be off.
    least_rtol: float = 0.0
    least_atol: float = 0.0

    def require_close(self, label: str, actual: Array, expected: Array) -> None:
        if actual.shape != expected.shape:
            raise MismatchError(
                f"{label} has shape {list(actual.shape)}, expected {list(expected.shape)}"
            )
        values, limits = widened(actual), ""
        if usual := _DEFAULT_RTOL.get(_PARTS.get(dtype_of(actual), dtype_of(actual))):
            rtol = max(usual if self.rtol is None else self.rtol, self.least_rtol)
            # A real result must not pass for a complex one whose imaginary part was dropped.
            expected = np.asarray(expected, np.result_type(expected, np.float64))
            atol = rtol * largest(expected) if self.atol is None else self.atol
            atol = max(atol, self.least_atol)
            wrong = ~np.isclose(values, expected, rtol, atol, equal_nan=True)
            limits = f" (rtol {rtol:.3g}, atol {atol:.3g})"
        else:
            wrong = values != expected
        if wrong.any():
            first = tuple(np.argwhere(wrong)[0].tolist())
            raise MismatchError(
                f"{label} differs in {wrong.sum()} of {wrong.size} elements{limits}, first at "
                f"{list(first)}: got {values[first].item()}, expected {expected[first].item()}"
            )
