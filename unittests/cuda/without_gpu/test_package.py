"""The CUDA kernels that `paddle-ext new` and `add` write, and the tutorial's."""

import sys

import pytest
from gpu_packages import compile_with_nvcc, run_tests_on_emulator
from support.installing import write_tutorial_files
from test_behind_paddle import environment  # noqa: F401
from test_paddle2 import python  # noqa: F401

from paddle_ext_codegen.builder.package import find_package
from paddle_ext_codegen.cli import main

pytestmark = pytest.mark.slow

HALVES = """
#include "generated/ops.h"
#include "runtime/gpu/launch.cuh"

template <typename T>
__global__ void Square(T* x) { *x = static_cast<T>(2 * static_cast<float>(*x * *x)); }
template __global__ void Square(phi::dtype::float16*);
template __global__ void Square(phi::dtype::bfloat16*);
"""


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "my_ops"
    assert main(["new", str(folder)]) == 0
    assert main(["add", f"--package={folder}", "unwritten(Tensor x) -> Tensor(out)"]) == 0
    write_tutorial_files(tmp_path)
    (folder / "tests" / "test_unwritten.py").unlink()
    (folder / "src/my_ops/ops/halves.cu").write_text(HALVES)
    return folder


LAUNCHES = """
import paddle, pytest, my_ops
from support.emulated_gpu import counters

def test_gpu_kernels_are_the_ones_that_run():
    x, before = paddle.ones([300, 4]), counters()
    x.stop_gradient = False
    my_ops.scaled_tanh(my_ops.swiglu(x)).sum().backward()
    assert counters()["launches"] == before["launches"] + 4
    assert counters()["on_default_stream"] == before["on_default_stream"]
    with pytest.raises(RuntimeError, match="UnwrittenKernel in unwritten.cc is not written yet"):
        my_ops.unwritten(x)
"""


def test_on_the_emulator(project, environment, tmp_path):  # noqa: F811
    (project / "tests" / "test_launches.py").write_text(LAUNCHES)
    run_tests_on_emulator(find_package(project), environment, tmp_path / "work", project / "tests")


def test_nvcc_compiles_them_against_paddle_3(project, tmp_path):
    for source in ("my_ops/generated/formulas_gpu", "ops/halves"):
        compile_with_nvcc(find_package(project), tmp_path / "work", source)


REGISTERED = """
import paddle, my_ops
kernels = paddle.base.core._get_all_register_op_kernels("phi")
for name in ("scaled_tanh", "scaled_tanh_grad", "swiglu", "swiglu_grad", "unwritten"):
    keys = kernels["my_" + name]
    gpu, cpu = ([key for key in keys if f"Place({place}" in key] for place in ("gpu", "cpu"))
    assert len(gpu) == len(cpu) >= 2, (name, keys)
"""


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="Paddle 2.6 has no wheel for this Python")
def test_a_cuda_paddle_binds_them_and_the_tests_pass(project, python):  # noqa: F811
    path = str(project / "src")
    python("-c", REGISTERED, PYTHONPATH=path)
    python("-m", "pytest", "-q", "--tb=short", project, PYTHONPATH=path)
