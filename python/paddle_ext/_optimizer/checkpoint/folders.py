"""A checkpoint's folder, which other hosts and other jobs use too."""

from __future__ import annotations

import os
import re
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

_SHARDS = re.compile(r"shards-[0-9a-f]{32}")
_LOCK_SECONDS = 1200  # the other ranks wait 30 minutes for the one that takes the lock


def lock(folder: Path) -> FileLock:
    """One save at a time. The system releases it if its holder is killed."""
    return FileLock(folder / "save.lock", timeout=_LOCK_SECONDS)


def refresh(folder: Path) -> None:
    """Shows what other hosts made. NFS caches a name's absence until its folder is opened."""
    folder = folder.absolute()
    for step in (*reversed(folder.parents), folder):
        with suppress(OSError):  # it may be missing or unlistable; what needs it will say so
            os.scandir(step).close()


def sync(folder: Path) -> None:
    """Makes the names in it survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def new_shards_name() -> str:
    return f"shards-{uuid.uuid4().hex}"


def remove_shards(folder: Path, keep: str | None) -> None:
    """Only for the holder of the lock."""
    for shards in folder.iterdir():
        if shards.name != keep and _SHARDS.fullmatch(shards.name):
            shutil.rmtree(shards, ignore_errors=True)
