"""Keeps one build for each Paddle, Python and version of our sources."""

from __future__ import annotations

import hashlib
import os
import platform
import shutil
import sys
import sysconfig
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path

import filelock

from . import sources
from .cmake import run_cmake
from .environment import BuildError, Paddle, find_paddle

_LOCK_TIMEOUT_S = 1800


def _short_hash(*parts: object) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode()).hexdigest()[:16]


def build_key(paddle: Paddle) -> str:
    """Names the one folder whose binaries fit this process. No other is ever loaded."""
    # A home folder may be shared by hosts with different C libraries.
    platform_tag = (sysconfig.get_config_var("EXT_SUFFIX"), os.confstr("CS_GNU_LIBC_VERSION"))
    identity = _short_hash(paddle.build_id, platform_tag, sources.source_digest())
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
    if folder := find_build(paddle):
        return folder
    key = build_key(paddle)
    target = cache_root() / key
    try:
        with _locked(target.with_name(f"{key}.lock")):
            if not target.is_dir():
                build_into(target, paddle)
    except OSError as failure:
        raise BuildError(
            f"cannot build paddle_ext in {cache_root()}: {failure}. "
            "Set PADDLE_EXT_CACHE to a folder that you can write to."
        ) from failure
    return target


def build_into(target: Path, paddle: Paddle) -> None:
    """`target` appears only once it is complete, so an interrupted build is never loaded."""
    print(
        f"paddle_ext: compiling for Paddle {paddle.version}. This happens once, and takes a "
        "minute or two.",
        file=sys.stderr,
        flush=True,
    )
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".partial-") as scratch:
        # A checkout rebuilds only what was edited. Installers do not keep file times in order, so
        # installed sources are always built afresh.
        work = _checkout_tree(paddle) if sources.IN_CHECKOUT else Path(scratch, "work")
        with _locked(work.with_name(f"{work.name}.lock")):
            run_cmake(paddle, sources.ROOT, work)
            shutil.copytree(work / "out", Path(scratch, "out"))
        Path(scratch, "out").rename(target)


def _checkout_tree(paddle: Paddle) -> Path:
    identity = _short_hash(paddle.build_id, paddle.root, sys.executable, os.environ.get("CXX"))
    return sources.ROOT / "build" / f"cmake-{identity}"


def _locked(path: Path) -> AbstractContextManager[object]:
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path)
    try:
        return lock.acquire(blocking=False)
    except filelock.Timeout:
        print("paddle_ext: waiting for another process's build", file=sys.stderr, flush=True)
    try:
        return lock.acquire(timeout=_LOCK_TIMEOUT_S)
    except filelock.Timeout:
        raise BuildError(f"another process has held {path} for {_LOCK_TIMEOUT_S} s") from None
