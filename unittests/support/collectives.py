"""What each collective must give, from every rank's input. Nothing here uses Paddle.

Arrays are in their stored form: bfloat16 is uint16.
"""

import functools

import numpy as np

from support import reference

FLOATS = ["float32", "float64", "float16", "bfloat16"]
DTYPES = [*FLOATS, "int32", "int64"]
REDUCTIONS = ["sum", "mean", "max", "min"]


def inputs(seed, ranks, shape, dtype):
    """Integers span their whole range, so that sums wrap."""
    random = np.random.default_rng(seed)
    if dtype in FLOATS:
        arrays = (reference.stored(random.standard_normal(shape), dtype) for _ in range(ranks))
    else:
        limits = np.iinfo(dtype)
        arrays = (random.integers(limits.min, limits.max, shape, dtype) for _ in range(ranks))
    return [np.asarray(array) for array in arrays]


def inputs_in_eighths(seed, ranks, shape, dtype):
    """Their float32 sums are exact in any order, and their half sums are not."""
    arrays = inputs(seed, ranks, shape, dtype)
    if dtype not in FLOATS:
        return arrays
    return [reference.stored(np.rint(reference.loaded(a) * 999) / 8, dtype) for a in arrays]


def integer_mean(arrays):
    """Rounded toward zero. Dividing first keeps it exact where the sum would wrap."""
    quotients, remainders = np.divmod(np.stack(arrays), len(arrays))
    carry, left = np.divmod(remainders.sum(0), len(arrays))
    floor = np.sum([*quotients, carry], 0)
    return np.asarray(floor + ((floor < 0) & (left != 0))).astype(arrays[0].dtype)


def all_reduce(arrays, reduction):
    """In rank order. Half types add in float32 and are rounded once."""
    dtype = arrays[0].dtype.name.replace("uint16", "bfloat16")
    combine = {"max": np.maximum, "min": np.minimum}.get(reduction, np.add)
    if dtype not in FLOATS and reduction == "mean":
        return integer_mean(arrays)
    with np.errstate(over="ignore", invalid="ignore"):
        if dtype not in FLOATS:
            return np.asarray(functools.reduce(combine, arrays))
        wide = "float64" if dtype == "float64" else "float32"
        total = functools.reduce(combine, (reference.loaded(a).astype(wide) for a in arrays))
        if reduction == "mean":
            total = total / np.asarray(len(arrays), wide)
        return np.asarray(reference.stored(total, dtype))


def reduce_scatter(arrays, rank, axis, reduction):
    return np.split(all_reduce(arrays, reduction), len(arrays), axis)[rank]


def all_gather(arrays, axis):
    return np.concatenate([np.atleast_1d(array) for array in arrays], axis)


def all_to_all(arrays, rank, split_axis, concat_axis):
    return np.concatenate([np.split(a, len(arrays), split_axis)[rank] for a in arrays], concat_axis)


def assert_identical(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if not np.array_equal(actual, expected):  # which is faster, but takes NaNs to differ
        np.testing.assert_array_equal(actual, expected)
