import harness
import numpy as np
import pytest
from support import formulas
from support.norms import DTYPES


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_loop_over_elements_is_exact_and_works_in_place(device, dtype):
    for size, offset in [(0, 0), (1, 0), (13, 0), (8192 + 11, 0), (8192, 1)]:
        x, y = formulas.element_inputs(size, dtype)
        product, factors, root = device.put(x), device.put(y), device.empty(size, dtype, offset)
        harness.elements(
            product.span, factors.address, product.address, root.address, device.stream
        )
        formulas.check_elements(x, y, product.read(), root.read(), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_loop_over_rows_gives_the_same_bits_wherever_they_lie(device, dtype):
    for rows, width in [(0, 4), (3, 0), (300, 1), (5, 70), (3, 1037), (2, 4104)]:
        x, weight = formulas.row_inputs(rows, width, dtype)
        results = []
        for offset in (0, 1):
            source, weights = device.put(x.ravel(), offset), device.put(weight)
            out, totals = device.empty(x.size, dtype), device.empty(rows, dtype)
            addresses = (array.address for array in (weights, out, totals))
            harness.rows(source.span, *addresses, rows, width, device.stream)
            formulas.check_rows(x, weight, out.read().reshape(x.shape), totals.read(), dtype)
            results.append(np.append(out.read(), totals.read()))
        np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("width", [200, 2048])
def test_the_last_pass_over_a_row_may_overwrite_what_an_earlier_one_read(device, width):
    values = np.arange(1, width + 1, dtype="float32")
    x, copy = device.put(values), device.empty(width, "float16")
    harness.copy_then_negate(x.span, copy.address, device.stream)
    np.testing.assert_array_equal(copy.read(), values)
    np.testing.assert_array_equal(x.read(), -values)
