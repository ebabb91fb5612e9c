"""The ops' own tests, with the emulated GPU kernels behind Paddle's CPU tensors."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, build_folder, files_of_tests

from paddle_ext_codegen.builder import find_paddle
from paddle_ext_codegen.builder.cache import build_key
from paddle_ext_codegen.builder.cmake import run_cmake

FILES = "init_op update_op optimizer mixed_precision views checkpoint state_dict translation norms"
FILES += " recompute_ops self_check stock_ops"
ONE_RANK = ["cuda/behind_paddle/launches.py", *files_of_tests(FILES)]
SEVERAL_RANKS = {
    "collectives": "collectives collective_values collective_graphs collective_gpu_faults",
    "training": "training checkpoints savers unlike_parts nodes partitioned_norms mesh",
}


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    paddle, cache = find_paddle(), tmp_path_factory.mktemp("cache")
    work = build_folder("behind-paddle", paddle.build_id)
    source = ROOT / "unittests" / "cuda" / "behind_paddle"
    run_cmake(paddle, source, work, {"PADDLE_EXT_WITH_GPU": "ON"})
    (cache / build_key(paddle)).symlink_to(work / "out")
    return {
        **os.environ,
        "PADDLE_EXT_CACHE": str(cache),
        "PYTHONPATH": str(ROOT / "unittests"),
        "PYTEST_PLUGINS": "support.emulated_gpu",
    }


def run_tests(environment, *selection):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--disable-warnings", *selection]
    subprocess.run(command, cwd=ROOT / "unittests", env=environment, timeout=1200, check=True)


def test_one_rank(environment):
    run_tests(environment, *ONE_RANK)


@pytest.mark.parametrize("subject", SEVERAL_RANKS)
def test_several_ranks(environment, subject):
    run_tests(environment, *files_of_tests(SEVERAL_RANKS[subject]), "-k", "not 3_ranks")


def test_on_a_place_that_is_not_the_cpu(environment):
    """Dygraph and `set_program_state` put some results of a plug-in device on the CPU."""
    devices = next(Path(environment["PADDLE_EXT_CACHE"]).iterdir()).resolve().parent / "devices"
    chosen = "(pir or old_ir or translated or state_dict.py or update_op.py) and not program_state"
    run_tests({**environment, "CUSTOM_DEVICE_ROOT": str(devices)}, *ONE_RANK, "-k", chosen)
