"""Keeps one build for each Paddle, Python and version of our sources."""

from __future__ import annotations

import hashlib
import os
import platform
import shutil
import sys
import sysconfig
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import filelock

from . import cleanup, hints, sources
from .cmake import run_cmake
from .environment import BuildError, Paddle, find_paddle

_LOCK_TIMEOUT_S = 1800


def short_hash(*parts: object) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode()).hexdigest()[:16]


def build_key(paddle: Paddle) -> str:
    """Names the one folder whose binaries fit this process. No other is ever loaded."""
    # A home folder may be shared by hosts with different C libraries.
    platform_tag = (sysconfig.get_config_var("EXT_SUFFIX"), os.confstr("CS_GNU_LIBC_VERSION"))
    identity = short_hash(paddle.build_id, platform_tag, sources.source_digest())
    return f"paddle-{paddle.version}-{sys.implementation.cache_tag}-{platform.machine()}-{identity}"


def cache_root() -> Path:
    if chosen := os.environ.get("PADDLE_EXT_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "paddle_ext"


def find_build(paddle: Paddle) -> Path | None:
    key = build_key(paddle)
    folders = (sources.GENERATOR / sources.PREBUILT / key, cache_root() / key)
    return next((folder for folder in folders if folder.is_dir()), None)


def ensure_built() -> Path:
    """The folder with the binaries for the installed Paddle, compiled now if there is none."""
    paddle = find_paddle()
    if (folder := find_build(paddle)) is None:
        folder = target = cache_root() / build_key(paddle)
        build_once(target, lambda: build_into(target, paddle))
    if sources.IN_CHECKOUT:  # a wheel has its hints from setup.py
        hints.refresh(sources.ROOT / "python" / sources.HINTS, folder / "_ext_ops.py")
    return folder


def build_once(target: Path, build: Callable[[], None]) -> None:
    """Of the processes that want `target` together, one builds it and the others wait."""
    try:
        with _locked(target):
            if not target.is_dir():
                cleanup.remove_scratch_folders(target)
                build()
    except OSError as failure:
        raise BuildError(
            f"cannot build in {cache_root()}: {failure}. "
            "Set PADDLE_EXT_CACHE to a folder that you can write to."
        ) from failure


def build_into(target: Path, paddle: Paddle) -> None:
    """`target` is named by `build_key`."""
    announce(
        f"compiling for Paddle {paddle.version}. This happens once, and takes a minute or two."
    )

    def compile_unchanged(work: Path) -> None:
        run_cmake(paddle, sources.ROOT, work)
        if build_key(paddle) != target.name:  # it would be loaded once the edit is undone
            raise BuildError("paddle_ext's sources changed while they were compiled. Try again.")

    # A checkout rebuilds only what was edited. Installers do not keep file times in order, so
    # installed sources are always built afresh.
    kept = sources.ROOT / "build" / f"cmake-{tree_identity(paddle)}"
    publish(target, kept if sources.IN_CHECKOUT else None, compile_unchanged)


def publish(target: Path, kept_work: Path | None, compile_in: Callable[[Path], None]) -> None:
    """`target` appears only once it is complete, so an interrupted build is never loaded."""
    with cleanup.scratch_folder(target) as scratch, _locked(work := kept_work or scratch / "work"):
        compile_in(work)
        shutil.copytree(work / "out", scratch / "out")
        (scratch / "out").rename(target)


def tree_identity(paddle: Paddle, *more: object) -> str:
    """CMake's folder can be used again for as long as this stays the same."""
    return short_hash(paddle.build_id, paddle.root, sys.executable, os.environ.get("CXX"), *more)


def announce(message: str) -> None:
    print(f"paddle_ext: {message}", file=sys.stderr, flush=True)


def _locked(folder: Path) -> AbstractContextManager[object]:
    path = folder.with_name(f"{folder.name}.lock")
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path)
    try:
        return lock.acquire(blocking=False)
    except filelock.Timeout:
        announce("waiting for another process's build")
    try:
        return lock.acquire(timeout=_LOCK_TIMEOUT_S)
    except filelock.Timeout:
        raise BuildError(f"another process has held {path} for {_LOCK_TIMEOUT_S} s") from None
