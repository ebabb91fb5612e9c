"""Checks that kernels write all of their outputs, and nothing around them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from paddle_ext import _native
from paddle_ext.testing._arrays import MismatchError
from paddle_ext.testing._case import Case
from paddle_ext.testing._gradients import Gradients

# As floats these are NaN and nearly the largest number, so adding to them leaves them as they are.
_FILLS = (0xFF, 0x7F)
_OUT_OF_BOUNDS = "the kernel writes out of bounds"


@contextmanager
def watching_memory() -> Iterator[None]:
    """Meanwhile, a kernel that writes around an output raises, and corrupts nothing."""
    _native.watch_memory(_FILLS[0])
    try:
        yield
    finally:
        _native.watch_memory(None)


def check_memory(case: Case, with_gradients: bool) -> None:
    """An element is unwritten if it keeps whichever fill it is given."""
    first, second = (_still_filled(case, fill, with_gradients) for fill in _FILLS)
    for (run, op, output, shape), elements in first.items():
        if unwritten := elements & second.get((run, op, output, shape), set()):
            index = [int(each) for each in np.unravel_index(min(unwritten), shape)]
            raise MismatchError(
                f"the kernel of {op} leaves {len(unwritten)} of the {np.prod(shape, dtype=int)} "
                f"elements of {output} unwritten, first at {index}. Alloc does not clear memory, "
                "so set every element, also before you add to it"
            )


def _still_filled(
    case: Case, fill: int, with_gradients: bool
) -> dict[tuple[int, str, str, tuple[int, ...]], set[int]]:
    _native.watch_memory(fill)
    try:
        case.op(case.tensors_with_margins())
        if with_gradients:
            Gradients(case).exist(order=2)  # which runs both backward ops
    except Exception as failure:
        if _OUT_OF_BOUNDS in str(failure):  # the other checks report the rest
            raise
    finally:
        found = _native.watch_memory(_FILLS[0])
    return {(run, op, output, tuple(shape)): set(at) for run, op, output, shape, at in found}
