"""Tells when Paddle's batched product beats ours, which call a library for each matrix."""

import math
from collections.abc import Sequence

_MANY, _TINY = 256, 1024  # matrices, and multiplications in each


def are_many_and_tiny(shape: Sequence[int], depth: int) -> bool:
    """For products with a result of that shape. An unknown size counts against it."""
    *stack, rows, columns = shape
    is_tiny = min(rows, columns, depth) > 0 and rows * columns * depth < _TINY
    return is_tiny and abs(math.prod(stack)) >= _MANY
