"""The kernels of docs/guides/writing-a-kernel.md, which are one source for both devices."""

import pytest
from gpu_packages import compile_with_nvcc, run_tests_on_emulator
from support.kernel_guides import create_package, philox
from support.manual import KERNEL_GUIDES
from test_behind_paddle import environment  # noqa: F401

from paddle_ext_codegen.builder.package import find_package

pytestmark = pytest.mark.slow

EXAMPLES = """
from support.emulated_gpu import counters
from support.manual import KERNEL_GUIDES
from support.manual_examples import run_page
from paddle_ext.testing import check_op
import numpy as np, paddle, my_ops

def test_examples(tmp_path):
    run_page(KERNEL_GUIDES[0], tmp_path)

def test_each_loop_is_one_launch_and_draws_as_on_the_cpu():
    x, before = paddle.ones([300, 4]), counters()
    my_ops.thin(my_ops.gated(x))
    integers = my_ops.draws(x, seed=7).integers
    assert counters()["launches"] == before["launches"] + 3
    assert integers.numpy().view("uint64")[299, 3] == {}

def test_op_for_the_gpu_only_runs_in_every_mode():
    x, before = np.arange(6, dtype="f"), counters()
    check_op(my_ops.gpu_double, lambda x: 2 * x, x, skip=["save"])
    assert counters()["launches"] > before["launches"]
"""


@pytest.fixture
def package(tmp_path):
    return find_package(create_package(tmp_path, KERNEL_GUIDES[:1]))


def test_on_the_emulator(package, environment, tmp_path):  # noqa: F811
    low, high, _, _ = philox((1199, 0, 0, 0), 7)
    (tests := tmp_path / "test_page.py").write_text(EXAMPLES.format(high << 32 | low))
    run_tests_on_emulator(package, environment, tmp_path / "work", tests)


def test_nvcc_compiles_them(package, tmp_path):
    compile_with_nvcc(package, tmp_path / "work", "portable/ops/portable.cc")
