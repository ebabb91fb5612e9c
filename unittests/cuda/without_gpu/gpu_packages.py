"""Builds a user's package for a GPU: with nvcc, or to run on the emulator."""

import subprocess
import sys
from pathlib import Path

from support import ROOT
from support.gpu_build import require_program

from paddle_ext_codegen.builder import build_key, find_paddle
from paddle_ext_codegen.builder.cmake import run_cmake
from paddle_ext_codegen.builder.package import package_key


def run_tests_on_emulator(package, environment, work, tests):
    paddle, cache = find_paddle(), Path(environment["PADDLE_EXT_CACHE"])
    settings = {
        "PADDLE_EXT_WITH_GPU": "ON",
        "PADDLE_EXT_RUNTIME": cache / build_key(paddle),
        "CMAKE_PROJECT_INCLUDE": ROOT / "unittests/cuda/behind_paddle/emulated_package.cmake",
    }
    run_cmake(paddle, package.folder, work, settings)
    (cache / package_key(package, package.sources(), paddle)).symlink_to(work / "out")
    paths = {"PYTHONPATH": f"{environment['PYTHONPATH']}:{package.folder.parent}"}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", tests]
    subprocess.run(command, cwd=tests.parent, env=environment | paths, timeout=600, check=True)


def compile_with_nvcc(package, work, source):
    settings = {
        "PADDLE_EXT_WITH_GPU": "ON",
        "PADDLE_EXT_GPUS": "80",
        "PADDLE_EXT_RUNTIME": work.parent,
        "CMAKE_CUDA_COMPILER": require_program("nvcc"),
        "CMAKE_CUDA_FLAGS": "--Werror=cross-execution-space-call",
    }
    run_cmake(find_paddle(), package.folder, work, settings, f"CMakeFiles/my_ops.dir/{source}.cu.o")
