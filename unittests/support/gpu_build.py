"""Builds the harness of kernels/gpu, and runs the cases on it. Nothing here imports Paddle."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11

from support import ROOT, formula_kernels

CASES = ROOT / "unittests" / "cuda" / "cases"
SANITIZER_RUNTIMES = {"address": "libasan.so", "thread": "libtsan.so"}


def find_program(name, *folders):
    """Beside this interpreter, on PATH, or in the usual places of a CUDA toolkit."""
    toolkits = [Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")]
    if compiler := os.environ.get("CUDACXX"):
        toolkits.insert(0, Path(compiler).parent)
    path = [sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath), *toolkits, *folders]
    return shutil.which(name, path=os.pathsep.join(map(str, path)))


def require_program(name, *folders):
    if (program := find_program(name, *folders)) is None:
        raise FileNotFoundError(f"{name} was not found. Install it, and put it on PATH.")
    return program


def write_if_changed(path, text):
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def cmake(*arguments):
    command = [require_program("cmake"), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise RuntimeError(f"{' '.join(command)} failed:\n{result.stdout}{result.stderr}")


def configure(work, **options):
    formula_kernels.write_sources(formula_kernels.NAMED, work / "formulas" / "named")
    formula_kernels.write_sources(formula_kernels.ON_GPU, work / "formulas" / "all")
    formula_kernels.write_sources(formula_kernels.TIMED, work / "formulas" / "timed")
    options["BINDING_INCLUDES"] = f"{pybind11.get_include()};{sysconfig.get_path('include')}"
    if options.get("WITH_NVCC"):
        options["CMAKE_CUDA_COMPILER"] = os.environ.get("CUDACXX") or require_program("nvcc")
    ninja = find_program("ninja")
    generator = ["-G", "Ninja", f"-DCMAKE_MAKE_PROGRAM={ninja}"] if ninja else []
    settings = (f"-D{name}={value}" for name, value in options.items())
    cmake("-S", ROOT / "unittests" / "cuda" / "harness", "-B", work, *generator, *settings)


def build(work, *targets):
    cmake("--build", work, "--parallel", len(os.sched_getaffinity(0)), "--target", *targets)


def environment_for(work, target, *folders):
    """In which `import harness` finds that build."""
    path = [work / "out" / target, ROOT / "unittests", *folders, os.environ.get("PYTHONPATH")]
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, path))),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "OPENBLAS_NUM_THREADS": "1",
        # The emulator's shared memory is thread-local, and some builds take it from this reserve.
        "GLIBC_TUNABLES": "glibc.rtld.optional_static_tls=65536",
    }


def pytest_command(*arguments):
    own = [
        "--confcutdir",
        str(CASES),
        "-q",
        "--tb=short",
        "--capture=sys",
        "-p",
        "no:cacheprovider",
    ]
    return [sys.executable, "-m", "pytest", *own, *arguments]


def library_of_compiler(name):
    command = [os.environ.get("CXX", "c++"), f"-print-file-name={name}"]
    return subprocess.check_output(command, text=True).strip()


def run_emulated(work, target, *arguments, sanitizer=None):
    """The interpreter is not instrumented, so a sanitizer's runtime must be loaded ahead of it."""
    command = pytest_command(*arguments)
    if sanitizer in SANITIZER_RUNTIMES:
        libraries = map(library_of_compiler, (SANITIZER_RUNTIMES[sanitizer], "libstdc++.so"))
        settings = ["ASAN_OPTIONS=detect_leaks=0", "TSAN_OPTIONS=halt_on_error=1"]
        # Older sanitizers cannot start with as much address randomisation as new kernels have.
        prefix = ["setarch", platform.machine(), "-R", "env", f"LD_PRELOAD={' '.join(libraries)}"]
        command = [*prefix, *settings, *command]
    return subprocess.run(
        command,
        cwd=CASES,
        env=environment_for(work, target),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
        check=False,
    )
