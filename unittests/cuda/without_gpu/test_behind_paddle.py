"""The ops' own tests, with the emulated GPU kernels behind Paddle's CPU tensors."""

import os
import subprocess
import sys

import pytest
from support import ROOT, build_folder

from paddle_ext_codegen.builder import find_paddle
from paddle_ext_codegen.builder.cache import build_key
from paddle_ext_codegen.builder.cmake import run_cmake

ONE_RANK = "init_op update_op optimizer mixed_precision views checkpoint state_dict translation"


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


@pytest.mark.parametrize(
    "files",
    [
        ["cuda/behind_paddle/launches.py", *(f"test_{name}.py" for name in ONE_RANK.split())],
        ["test_collectives.py", "test_ranks.py"],
    ],
    ids=["one rank", "several"],
)
def test_ops(environment, files):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--disable-warnings", *files]
    subprocess.run(command, cwd=ROOT / "unittests", env=environment, timeout=1200, check=True)
