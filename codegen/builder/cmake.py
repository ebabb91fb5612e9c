"""Runs a CMake build against the installed Paddle, and shows its progress."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from . import cleanup, sources
from .environment import (
    BuildError,
    Paddle,
    find_compiler,
    find_nvcc,
    find_python_headers,
    find_tool,
)

_MEMORY_PER_JOB = 2 << 30  # a file that includes Paddle's headers needs about half of this


def run_cmake(
    paddle: Paddle,
    source: Path,
    work: Path,
    defines: Mapping[str, object] | None = None,
    target: str = "all",
    name: str = "paddle_ext",
) -> list[str]:
    """Configures and builds `source` in `work`, into `work`/out. Returns the warnings."""
    environment = {**os.environ, "CXX": find_compiler(), "NINJA_STATUS": "[%f/%t] "}
    if paddle.with_gpu:
        environment["CUDACXX"] = find_nvcc()
        if compiler := shutil.which(environment["CXX"]):  # an old nvcc may refuse the default one
            environment.setdefault("CUDAHOSTCXX", compiler)
    cmake = find_tool("cmake")
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_MAKE_PROGRAM": find_tool("ninja"),
        "CMAKE_MODULE_PATH": sources.ROOT / "cmake",
        "PADDLE_ROOT": paddle.root,
        "PADDLE_MAJOR": paddle.major,
        "PADDLE_EXT_WITH_GPU": "ON" if paddle.with_gpu else "OFF",
        "PADDLE_EXT_PYTHON": sys.executable,
        "PADDLE_EXT_PYTHON_INCLUDE": find_python_headers(),
        "PADDLE_EXT_GENERATOR": sources.GENERATOR,
        "PADDLE_EXT_GENERATOR_FILES": ";".join(map(str, sources.generator_files())),
        **(defines or {}),
    }
    options = [f"-D{key}={value}" for key, value in settings.items()]
    options += ["--fresh"] * _has_lost_a_compiler(work)
    _run([cmake, "-G", "Ninja", "-S", str(source), "-B", str(work), *options], environment, name)
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(_affordable_jobs())
    command = [cmake, "--build", str(work), "--parallel", jobs, "--target", target]
    return [line.rstrip() for line in _run(command, environment, name) if ": warning: " in line]


def _has_lost_a_compiler(work: Path) -> bool:
    """CMake insists on the compilers that it first found, even once they are uninstalled."""
    cache = work / "CMakeCache.txt"
    text = cache.read_text(errors="replace") if cache.exists() else ""
    compilers = re.findall(r"^CMAKE_(?:CXX|CUDA)_COMPILER:\w+=(.*)$", text, re.MULTILINE)
    return not all(map(shutil.which, compilers))


def _affordable_jobs() -> int:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return max(1, min(len(os.sched_getaffinity(0)), memory // _MEMORY_PER_JOB))


def _run(command: Sequence[str], environment: Mapping[str, str], name: str) -> list[str]:
    messages = []
    with cleanup.running(command, environment) as process:
        assert process.stdout is not None
        for line in process.stdout:
            if step := re.match(r"(\[\d+/\d+\]) .*?([^/\s]+?)(\.o)?$", line):
                print(f"paddle_ext: {step[1]} {step[2]}", file=sys.stderr, flush=True)
            else:
                messages.append(line)
    if process.returncode != 0:
        raise BuildError(f"compiling {name} failed:\n{''.join(messages)}")
    return messages
