"""`paddle-ext doctor`: what paddle_ext needs of this machine, and how to mend what is wrong."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import platform
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from .builder import BuildError, find_paddle
from .builder.cache import cache_root, find_build
from .builder.environment import Paddle, find_compiler, find_nvcc, find_python_headers, find_tool
from .builder.package import find_package, package_key
from .check.library import load_library
from .spec.errors import SpecError

_CPU_INFO = Path("/proc/cpuinfo")
_SHARED_FOLDER = Path("/dev/shm")
_SHARED_BYTES_PER_RANK = 256 << 10
_USUAL_RANKS = 8
_OLDEST_CUDA = (11, 8)
_OLDEST_GPU = (7, 5)
_TIMEOUT_S = 120

# Loads the binaries by their paths, because importing paddle_ext may compile.
_LIST_OPS = """
import sys
import paddle
sys.path.insert(0, sys.argv[1])
import _native
for name in sorted(_native.load_library(sys.argv[1] + "/libext_ops.so")):
    print("op:", name)
"""
_SELF_CHECK = "from paddle_ext import _self_check; print(_self_check.run())"


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warning", "error"]
    fact: str
    fix: str = ""


class _CommandError(Exception):
    """A program could not run, or failed. The arguments are the fact and the fix."""


_FAILURES = (BuildError, OSError, ValueError)


def report() -> bool:
    """Prints each finding as it is made. False if any is an error."""
    healthy = True
    for topic, finding in _examine():
        print(_paragraph(f"{finding.level:<8} {topic:<14} ", finding.fact), flush=True)
        if finding.fix:
            print(_paragraph(f"{'':<8} {'  fix:':<14} ", finding.fix), flush=True)
        healthy &= finding.level != "error"
    print("\nWhat paddle_ext changes in Paddle:")
    for when, targets in patches().items():
        print(_paragraph("  ", f"{when}: {', '.join(targets)}"))
    return healthy


def patches() -> dict[str, dict[str, None]]:
    """Read by its path, because importing paddle_ext may compile."""
    package = importlib.util.find_spec("paddle_ext")
    assert package is not None
    assert package.origin is not None
    by_time: dict[str, dict[str, None]] = {}
    for patch in runpy.run_path(str(Path(package.origin).parent / "_paddle/patches.py"))["PATCHES"]:
        by_time.setdefault(patch.when, {}).update(dict.fromkeys(patch.targets.split()))
    return by_time


def _paragraph(head: str, text: str) -> str:
    indent = " " * len(head)
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    return textwrap.fill(
        text,
        width,
        initial_indent=head,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _examine() -> Iterator[tuple[str, Finding]]:
    yield "Paddle", (found := _attempt(_paddle))
    paddle = None
    with suppress(*_FAILURES):
        paddle = find_paddle()
    # Without a Paddle that imports, no build can be loaded.
    usable = paddle if found.level == "ok" else None
    yield "Compiler", _attempt(_compiler)
    yield "Build tools", _attempt(_build_tools)
    yield "CUDA", _attempt(_cuda, paddle)
    yield "Vector level", _attempt(_vector_level)
    yield "Shared memory", _attempt(_shared_memory)
    yield "Registered ops", (registered := _attempt(_registered_ops, usable))
    if registered.level == "ok":  # or importing could compile
        yield "Self-check", _attempt(_self_check)
    installed = {e.value for e in importlib.metadata.entry_points(group="paddle_ext.packages")}
    for name in sorted(installed):
        yield "Package", _attempt(_package, name, usable)


def _attempt(check: Callable[..., Finding], *arguments: object) -> Finding:
    try:
        return check(*arguments)
    except _CommandError as failure:
        return Finding("error", *failure.args)
    except _FAILURES as failure:
        fact, _, fix = str(failure).partition(". ")  # a BuildError's first sentence is the fault
        return Finding("error", fact.rstrip("."), fix or "Mend that, then run this again.")


def _run(command: Sequence[str], fault: str = "", fix: str = "") -> str:
    """If it fails, the finding is `fault` followed by the reason."""
    try:
        return subprocess.check_output(
            command,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            errors="replace",
            timeout=_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        reason = f"no answer in {_TIMEOUT_S} s"
    except OSError as failure:
        reason = str(failure.strerror)
    except subprocess.CalledProcessError as failure:
        last_line = (failure.stderr or failure.stdout).strip().rpartition("\n")[2]
        reason = f"{last_line} (exit status {failure.returncode})".strip()
    raise _CommandError(fault + reason, fix)


def _python(script: str, *arguments: str) -> list[str]:
    """Another process, which may crash. The current folder must not shadow a package."""
    prelude = "import sys; sys.path[:] = filter(None, sys.path)\n"
    return [sys.executable, "-c", prelude + script, *arguments]


def _paddle() -> Finding:
    paddle = find_paddle()
    fact = f"{paddle.version} in {paddle.root}, on Python {platform.python_version()}"
    fix = "Install what that names, or reinstall Paddle with `pip install --force-reinstall`."
    _run(_python("import paddle"), f"{fact}, cannot be imported: ", fix)
    return Finding("ok", fact)


def _compiler() -> Finding:
    command, fix = find_compiler(), "Reinstall it, or name another C++17 compiler in CXX."
    version = _run([*shlex.split(command), "--version"], f"`{command} --version` failed: ", fix)
    return Finding("ok", version.partition("\n")[0] or command)


def _build_tools() -> Finding:
    found = [find_tool("cmake"), find_tool("ninja"), str(find_python_headers() / "Python.h")]
    return Finding("ok", ", ".join(found))


def _gpus() -> list[tuple[str, tuple[int, int]]]:
    """Each GPU's name and compute capability. None is visible without a working driver."""
    try:
        table = _run(["nvidia-smi", "--query-gpu=name,compute_cap", "--format=csv,noheader"])
    except _CommandError:
        return []
    rows = re.findall(r"^(.+), (\d+)\.(\d+)$", table, re.MULTILINE)
    return [(name, (int(major), int(minor))) for name, major, minor in rows]


def _cuda(paddle: Paddle | None) -> Finding:
    gpus = _gpus()
    devices = ", ".join(f"{name} (sm_{a}{b})" for name, (a, b) in gpus) or "no GPU is visible"
    if paddle is None or not paddle.with_gpu:
        if not gpus:
            return Finding("ok", f"not used: {devices}")
        fix = "Install paddlepaddle-gpu from Paddle's package index, and unset PADDLE_EXT_GPU."
        return Finding("warning", f"only the CPU kernels are built, which leaves {devices}", fix)

    nvcc = find_nvcc()
    toolkit = "Install the CUDA toolkit, {}.{} or newer, and name its nvcc in CUDACXX."
    toolkit = toolkit.format(*_OLDEST_CUDA)
    command = [nvcc] if Path(nvcc).is_file() else shlex.split(nvcc)
    version = _run([*command, "--version"], f"`{nvcc} --version` failed: ", toolkit)
    release = re.search(r"release (\d+)\.(\d+)", version)
    fact = f"{nvcc}, {release[0] if release else 'of no known release'}; {devices}"
    if release is None or (int(release[1]), int(release[2])) < _OLDEST_CUDA:
        return Finding("error", fact, toolkit)
    if not gpus:
        fix = "Install NVIDIA's driver, and check `nvidia-smi`. A container needs `--gpus all`."
        return Finding("warning", fact, fix)
    if any(capability < _OLDEST_GPU for _, capability in gpus):
        fix = "Use GPUs of sm_{}{} or newer, or set PADDLE_EXT_GPU=0.".format(*_OLDEST_GPU)
        return Finding("warning", fact, fix)
    return Finding("ok", fact)


def _vector_level() -> Finding:
    """The choice that BestVectorLevel makes in kernels/cpu/machine.cc."""
    if platform.machine() != "x86_64":
        return Finding("ok", f"baseline, the only level on {platform.machine()}")
    flags = _CPU_INFO.read_text().split()
    for flag, level in (("avx512f", "AVX-512"), ("avx2", "AVX2")):
        if flag in flags:
            return Finding("ok", level)
    fix = "Use a CPU with AVX2. In a virtual machine, pass the host's CPU features through."
    return Finding("warning", "baseline: without AVX2, the CPU kernels are slower", fix)


def _shared_memory() -> Finding:
    try:
        with tempfile.TemporaryFile(dir=_SHARED_FOLDER) as file:
            os.posix_fallocate(file.fileno(), 0, _USUAL_RANKS * _SHARED_BYTES_PER_RANK)
    except OSError as failure:
        return Finding(
            "warning",
            f"cannot reserve room for {_USUAL_RANKS} ranks in {_SHARED_FOLDER} "
            f"({failure.strerror}), so collectives may take a slower route",
            f"Mount a writable tmpfs there, with {_SHARED_BYTES_PER_RANK >> 10} KiB free for each "
            "rank of each group. In Docker, pass `--shm-size=64m`.",
        )
    free = shutil.disk_usage(_SHARED_FOLDER).free
    return Finding("ok", f"{free >> 20} MiB free in {_SHARED_FOLDER}")


def _registered_ops(paddle: Paddle | None) -> Finding:
    if paddle is None:
        return Finding(
            "warning", "none without Paddle", "Mend Paddle, then run `paddle-ext build`."
        )
    build = find_build(paddle)
    if build is None:
        cache = cache_root()
        nearest = next(folder for folder in (cache, *cache.parents) if os.path.lexists(folder))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            fix = "Set PADDLE_EXT_CACHE to a folder that you can write to."
            return Finding("error", f"none: there is no build, and {cache} cannot hold one", fix)
        fix = "Run `paddle-ext build`, or let the first `import paddle_ext` compile."
        return Finding("warning", "none: paddle_ext is not built for this Paddle yet", fix)
    fix = f"Delete {build}, then run `paddle-ext build`."
    listing = _run(_python(_LIST_OPS, str(build)), "the build cannot be loaded: ", fix)
    names = re.findall(r"^op: (\w+)$", listing, re.MULTILINE)
    return Finding("ok", f"{len(names)}, from {build}: {', '.join(names)}")


def _self_check() -> Finding:
    fix = "Do not train on this device yet. Report it as a bug, with the whole of this output."
    return Finding("ok", _run(_python(_SELF_CHECK), fix=fix).strip().rpartition("\n")[2])


def _package(name: str, paddle: Paddle | None) -> Finding:
    """A user's, which is not imported because that may compile."""
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        fix = f"Install it again, or run `pip uninstall {name}`."
        return Finding("warning", f"{name} is installed, but its folder is gone", fix)
    package = find_package(Path(spec.origin).parent)
    build = f"`paddle-ext build {shlex.quote(str(package.folder))}`"
    try:
        ops = [f"{package.prefix}_{op.name}" for op in load_library(package.specs()).ops]
    except SpecError:
        return Finding("error", f"{name} has mistakes in its specs", f"{build} lists them.")
    fact = f"{name}: {', '.join(sorted(ops))}"
    if paddle and (cache_root() / package_key(package, package.sources(), paddle)).is_dir():
        return Finding("ok", fact)
    fix = f"Run {build}, or let the first `import {name}` compile."
    return Finding("warning", f"{fact}; not built for this Paddle yet", fix)
