import ctypes

import harness
import numpy as np
import pytest
from support import formula_kernels as kernels
from support.formula_kernels import NAMED, RANDOM_ON_GPU, SHIPPED, OnGpu, check, normal
from support.gpu.device import emulator

LIBRARY = ctypes.CDLL(harness.__file__)


@pytest.mark.parametrize(
    "dtype",
    [
        "float32",
        "bfloat16",
        *(pytest.param(d, marks=pytest.mark.large) for d in ("float16", "float64")),
    ],
)
def test_broadcast_empty_and_0d_tensors(device, dtype):
    for name, shapes in kernels.CASES:
        check(OnGpu(LIBRARY, device), name, NAMED[name], normal(NAMED[name], shapes), dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_bits_do_not_depend_on_where_the_tensors_lie(device, dtype):
    """Aligned tensors of one dtype have kernels of their own."""
    for name, shapes in [
        ("softmax", [(20, 268), (268,)]),
        ("gate", [(9, 12), (12,), (9, 1)]),
        ("rotate", [(2, 3, 40), (3, 20), ()]),
        ("two_sizes", [(3, 1), (3, 44)]),
    ]:
        arguments = normal(NAMED[name], shapes)
        places = (OnGpu(LIBRARY, device, offset) for offset in (0, 1))
        np.testing.assert_equal(
            *(check(gpu, name, NAMED[name], arguments, dtype) for gpu in places)
        )


@pytest.mark.gpu
@pytest.mark.large
def test_threads_take_many_columns_and_rows_of_large_tensors(device):
    for name, shapes, without in [
        ("rotate", [(4, 1100, 15, 128), (1100, 1, 64), ()], ["y_grad", "z_grad"]),
        ("gate", [(2100, 4100), (4100,), (2100, 1)], []),
    ]:
        arguments = normal(NAMED[name], shapes)
        check(OnGpu(LIBRARY, device), name, NAMED[name], arguments, "float32", without)


@pytest.mark.parametrize("without", ["x_grad", "y_grad", "out_grad", "most_grad"])
def test_any_gradient_may_be_absent(device, without):
    arguments = normal(NAMED["softmax"], [(20, 13), (13,)])
    check(OnGpu(LIBRARY, device), "softmax", NAMED["softmax"], arguments, "float32", [without])


def test_gradients_are_right_at_the_edges(device):
    kernels.check_edges(OnGpu(LIBRARY, device))


@pytest.mark.large
@pytest.mark.parametrize("name", RANDOM_ON_GPU)
def test_a_random_formula_matches_float64_and_finite_differences(device, name):
    kernels.check_random(OnGpu(LIBRARY, device), name, RANDOM_ON_GPU[name])


@pytest.mark.large
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", SHIPPED)
def test_the_formulas_of_the_fusions(device, name, dtype):
    formula = SHIPPED[name]
    x = (2, 3, 5, 32) if emulator else (3, 333, 12, 128)
    others = (x[1], 1, x[3]) if name == "rotary" else x
    shapes = [x, others, others][: len(formula.inputs)]
    check(OnGpu(LIBRARY, device), name, formula, normal(formula, shapes), dtype)
