"""The CPU kernels that are generated from formulas. Nothing here imports Paddle."""

import ctypes
import itertools
import mmap
import os
import subprocess

import numpy as np
import pytest
from support import ROOT, build_folder
from support import formula_kernels as kernels
from support.formula_kernels import NAMED, OnCpu, check, launch, normal

from paddle_ext_codegen.builder.environment import find_tool

FEW, MANY = kernels.randoms(range(2)), kernels.randoms(range(2, 18))


def build(name, formulas):
    work, cmake = build_folder(name), find_tool("cmake")
    options = [f"-DCMAKE_MAKE_PROGRAM={find_tool('ninja')}"]
    options += [f"-DGENERATED={kernels.write_sources(formulas, work)}"]
    source = ROOT / "unittests" / "formula_module"
    subprocess.run([cmake, "-G", "Ninja", "-S", source, "-B", work, *options], check=True)
    subprocess.run([cmake, "--build", work], check=True)
    return ctypes.CDLL(str(work / "libformulas.so"))


@pytest.fixture(scope="module")
def library():
    return build("formulas", NAMED | FEW)


@pytest.fixture(scope="module")
def cpu(library):
    return OnCpu(library, library.best_level(), threads=1)


@pytest.mark.parametrize("dtype", kernels.TOLERANCES)
def test_broadcast_empty_and_0d_tensors(library, dtype):
    for (name, shapes), level in itertools.product(kernels.CASES, range(library.best_level() + 1)):
        check(OnCpu(library, level, 1), name, NAMED[name], normal(NAMED[name], shapes), dtype)


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("gate", [(300, 333), (333,), ()]),
        ("gate", [(100_003,), (), ()]),
        ("softmax", [(23, 4401), (23, 1)]),
        ("two_sizes", [(1, 1), (23, 4401)]),
        ("rotate", [(9, 40, 2, 300), (40, 1, 150), (9, 1, 1, 1)]),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_the_bits_depend_on_neither_the_threads_nor_a_level_with_fused_multiply_add(
    library, name, shapes, dtype
):
    arguments, best = normal(NAMED[name], shapes), library.best_level()
    has_functions = name != "two_sizes" and dtype != "float64"
    levels = range(min(best, int(has_functions)), best + 1)
    first, *others = (
        check(OnCpu(library, level, threads), name, NAMED[name], arguments, dtype)
        for level in levels
        for threads in (1, 3)
    )
    for other in others:
        np.testing.assert_equal(other, first)


@pytest.mark.parametrize("without", ["x_grad", "y_grad", "out_grad", "most_grad"])
def test_any_gradient_may_be_absent(cpu, without):
    arguments = normal(NAMED["softmax"], [(20, 13), (13,)])
    check(cpu, "softmax", NAMED["softmax"], arguments, "float32", [without])


def test_gradients_are_right_at_the_edges(cpu):
    kernels.check_edges(cpu)


@pytest.mark.parametrize("name", FEW)
def test_a_random_formula_matches_float64_and_finite_differences(cpu, name):
    kernels.check_random(cpu, name, FEW[name])


@pytest.mark.slow
def test_many_more_do():
    library = build("formulas-many", MANY)
    for name, formula in MANY.items():
        kernels.check_random(OnCpu(library, library.best_level(), 1), name, formula)


def test_long_sums_of_one_sign_stay_accurate(cpu):
    x, tenth = np.ones((1 << 18, 4), "f"), np.full((1 << 18, 4), 0.1, "f")
    inputs = {"x": x, "y": x[0], "z": x[0, :1], "out_grad": tenth}
    outputs = {"x_grad": None, "y_grad": np.empty(4, "f"), "z_grad": np.empty(1, "f")}
    found = launch(cpu, "gate_grad", NAMED["gate"], inputs, outputs)
    np.testing.assert_allclose(found["y_grad"], 0.1 * len(x) / (1 + np.exp(-1)), rtol=1e-6)
    np.testing.assert_allclose(found["z_grad"], 0.1 * x.size, rtol=1e-6)
    inputs = {"x": x[0, :1], "y": tenth.ravel()}
    found = launch(cpu, "two_sizes", NAMED["two_sizes"], inputs, {"out": np.empty(1, "f")})
    np.testing.assert_allclose(found["out"], 0.1, rtol=2e-6)


@pytest.mark.parametrize("shape", [(256,), (), (32, 1, 1), (128, 1), (32, 1, 256), (128, 256)])
def test_a_broadcast_gradient_needs_at_most_an_eighth_more_memory(library, shape):
    class Measuring(OnCpu):
        def run(self, _, numbers, attributes):
            assert library.scratch_bytes(numbers, attributes) <= x.nbytes / 8

    x, y = np.empty((32, 128, 256), "f"), np.empty(shape, "f")
    inputs = {"x": x, "y": y, "z": x, "out_grad": x}
    outputs = {"x_grad": x, "y_grad": y, "z_grad": None}
    launch(Measuring(library, 0, 1), "gate_grad", NAMED["gate"], inputs, outputs)


def repeated(values, times):
    """An array whose every repeat is the same memory, so that it can be huge."""
    libc, file = ctypes.CDLL(None), os.memfd_create("repeated")
    os.write(file, values.tobytes())
    array = np.frombuffer(mmap.mmap(-1, values.nbytes * times), values.dtype)
    fixed, size = 0x10, ctypes.c_size_t(values.nbytes)
    for index in range(times):
        address = ctypes.c_void_p(array.ctypes.data + index * values.nbytes)
        assert libc.mmap(address, size, 3, mmap.MAP_SHARED | fixed, file, ctypes.c_long(0)) != -1
    os.close(file)
    return array


@pytest.mark.slow
def test_more_than_2_to_the_31_elements(cpu):
    period, times = 3 << 22, 172
    x, out = (repeated(np.full(period, value, "f2"), times) for value in (1, 0))
    assert x.size > 2**31
    one, total = np.ones((), "f"), np.empty((), "f")
    launch(cpu, "gate", NAMED["gate"], {"x": x, "y": one, "z": one}, {"out": out})
    assert (out[-period:] == np.float16(1 + 1 / (1 + np.exp(-1)))).all()
    for shape in ((-1,), (-1, 4096)):  # as one row, and as many
        inputs = {"x": one, "y": x.reshape(shape)}
        inputs["out_grad"] = np.ones((*inputs["y"].shape[:-1], 1), "f")
        launch(cpu, "two_sizes_grad", NAMED["two_sizes"], inputs, {"x_grad": total, "y_grad": None})
        assert total == inputs["out_grad"].size
    inputs = {"x": x, "y": one, "z": one, "out_grad": x}
    launch(
        cpu, "gate_grad", NAMED["gate"], inputs, {"x_grad": None, "y_grad": None, "z_grad": total}
    )
    assert total == x.size
