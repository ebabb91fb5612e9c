"""Inputs and expected results for the functions of kernel_module/formulas.h."""

import numpy as np

from support import reference


def real_type(dtype):
    return np.float64 if dtype == "float64" else np.float32


def element_inputs(size, dtype):
    x, y = np.random.default_rng(size).standard_normal((2, size))
    return reference.stored(x, dtype), y.astype(real_type(dtype))


def check_elements(x, y, product, root, dtype):
    x = reference.loaded(x).astype(y.dtype)
    np.testing.assert_array_equal(product, reference.stored(x * y + y.dtype.type(0.5), dtype))
    np.testing.assert_array_equal(
        root, reference.stored(np.where(x > 0, np.sqrt(abs(x)), y), dtype)
    )


def row_inputs(rows, width, dtype):
    """Every x is negative, so a zero from beyond a row's end would show in its maximum."""
    random = np.random.default_rng(rows + width)
    x = reference.stored(random.uniform(-1, -0.5, (rows, width)), dtype)
    return x, random.uniform(0.5, 0.9, width).astype(real_type(dtype))


def check_rows(x, weight, out, totals, dtype):
    x = reference.loaded(x)
    total = (x * weight + 1).sum(-1)
    expected = (x - x.max(-1, keepdims=True, initial=-np.inf)) * weight / total[:, None]
    rtol = {"float64": 1e-14, "float32": 1e-6, "float16": 2**-10, "bfloat16": 2**-7}[dtype]
    atol = 2**-24 if dtype == "float16" else 0
    np.testing.assert_allclose(reference.loaded(totals), total, rtol=rtol)
    np.testing.assert_allclose(reference.loaded(out), expected, rtol=rtol, atol=atol)
