"""Runs the formatters, linters and the type checker. With --fix, only formats."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11

from paddle_ext_codegen.builder import ensure_built, find_paddle
from paddle_ext_codegen.builder.cmake import run_cmake
from paddle_ext_codegen.builder.environment import find_python_headers

ROOT = Path(__file__).resolve().parents[1]
NATIVE = ("infermeta", "kernels", "ops", "runtime")
CPP = ("*.cc", "*.h", "*.cu", "*.cuh")
# The direction of C++'s includes. Python's is in .importlinter.
FAMILY = (
    r"kernels/(?:cpu/|gpu/)?(?!base/|comm/|formula/|cpu/|gpu/)\w+"  # of ops, such as kernels/norm
)
FORBIDDEN_INCLUDES = {
    "kernels": "paddle|runtime|infermeta|ops|generated",
    "kernels/base": rf"{FAMILY}|kernels/(?:cpu/|gpu/)?comm",
    "runtime": f"infermeta|ops|generated|{FAMILY}",
    "infermeta": "ops",
}


def run(tool: str, *arguments: str | Path, cwd: Path = ROOT) -> bool:
    command = [Path(sysconfig.get_path("scripts"), tool), *arguments]
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(f"{tool} failed:\n{result.stdout}{result.stderr}", flush=True)
    return result.returncode == 0


def files(folders: tuple[str, ...], *patterns: str) -> list[Path]:
    return sorted(f for folder in folders for p in patterns for f in (ROOT / folder).rglob(p))


def formatting(fix: bool) -> list[bool]:
    cpp = files((*NATIVE, "benchmarks", "unittests"), *CPP)
    return [
        run("ruff", "format", *["--check"] * (not fix), "."),
        run("ruff", "check", "--output-format=concise", *["--fix"] * fix, "."),
        run("clang-format", *(["-i"] if fix else ["--dry-run", "--Werror"]), *cpp),
    ]


@contextlib.contextmanager
def installed_packages() -> Iterator[Path]:
    """A folder with both as they are installed, the generated and the compiled module included."""
    with tempfile.TemporaryDirectory() as scratch:
        package = Path(scratch, "paddle_ext")
        hints = shutil.ignore_patterns("_ext_ops.pyi")  # which would shadow the module itself
        shutil.copytree(ROOT / "python" / "paddle_ext", package, ignore=hints)
        shutil.copy(ensure_built() / "_ext_ops.py", package)
        (package / "_native.py").touch()
        shutil.copytree(ROOT / "codegen", Path(scratch, "paddle_ext_codegen"))
        yield Path(scratch)


def types() -> bool:
    scripts = files(("benchmarks", "examples", "tools"), "*.py")
    settings = [f"--config-file={ROOT}/pyproject.toml", f"--cache-dir={ROOT}/build/mypy"]
    with installed_packages() as tree:
        return run("mypy", *settings, "paddle_ext", "paddle_ext_codegen", *scripts, cwd=tree)


def imports() -> bool:
    with installed_packages() as tree:
        return run("lint-imports", "--no-cache", "--no-logo", ROOT / ".importlinter", cwd=tree)


def includes() -> bool:
    passed = True
    for folder, forbidden in FORBIDDEN_INCLUDES.items():
        for file in files((folder,), *CPP):
            for header in re.findall(rf'#include ["<]((?:{forbidden})/.*)[">]', file.read_text()):
                print(f"{file.relative_to(ROOT)} includes {header}, which {folder}/ may not use")
                passed = False
    return passed


def tidy() -> list[bool]:
    work, paddle = ROOT / "build" / "lint", find_paddle()
    run_cmake(paddle, ROOT, work, {"PADDLE_EXT_UNITY": "OFF"}, target="ext_ops_sources")
    elsewhere = files(("kernels/gpu", "runtime/gpu", "runtime/paddle2"), "*.cc", "*.cu")
    jobs: list[tuple[str | Path, ...]] = [
        (file, "-p", work) for file in files(NATIVE, "*.cc") if file not in elsewhere
    ]

    # What is no part of a build for the CPU gets its flags here.
    plugin = files(("unittests/plugin",), "*.yaml")
    generated = run("paddle-ext", "generate", *plugin, "--prefix=probe", "-o", work / "generated")
    libraries = [work, paddle.root / "include", pybind11.get_include(), find_python_headers()]
    libraries += [ROOT / "runtime" / "compat"]
    flags = [
        "--",
        "-std=c++17",
        "-fopenmp",
        f"-I{ROOT}",
        *(f"-isystem{folder}" for folder in libraries),
        f"-isystem{ROOT}/unittests/simt/include",  # with which CUDA is plain C++
    ]
    elsewhere += files(("benchmarks", "unittests"), "*.cc", "*.cu")
    jobs += [(file, *flags, "-xc++") for file in elsewhere]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return [generated, *pool.map(lambda job: run("clang-tidy", "--quiet", *job), jobs)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fix", action="store_true")
    fix = parser.parse_args().fix
    passed = all(
        formatting(fix) if fix else [*formatting(fix), imports(), includes(), types(), *tidy()]
    )
    print("lint: passed" if passed else "lint: failed")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
