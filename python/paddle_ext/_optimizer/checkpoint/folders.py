"""A checkpoint's folder, which other hosts and other jobs use too."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path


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
