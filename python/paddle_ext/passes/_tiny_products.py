"""Tells when Paddle's batched product beats ours, which call a library for each matrix."""

import math
from collections.abc import Sequence

_MANY = _LARGE = 256  # matrices, and what an open size counts as
# The multiplications for each matrix, below which our product and our attention lose.
TINY_PRODUCT, TINY_HEAD = 4096, 8192


def are_many_and_tiny(shape: Sequence[int], depth: int, tiny: int = TINY_PRODUCT) -> bool:
    """For products with a result of that shape. One with open rows or columns is not tiny."""
    *stack, rows, columns = shape
    is_tiny = min(rows, columns, depth) > 0 and rows * columns * depth < tiny
    return is_tiny and math.prod(_LARGE if size < 0 else size for size in stack) >= _MANY
