"""The bar of a long save or load."""

from __future__ import annotations

import threading

from tqdm import tqdm

QUIET_SECONDS = 2.0


class Progress(tqdm):  # type: ignore[type-arg]
    # By default tqdm starts a thread, and shares its lock with forks, which a kill leaves locked.
    monitor_interval = 0
    _lock = threading.RLock()

    def __init__(self, what: str, total_bytes: int, rank: int) -> None:
        super().__init__(
            desc=what,
            total=total_bytes,
            unit="B",
            unit_scale=True,
            delay=QUIET_SECONDS,
            mininterval=1,
            disable=rank != 0,
        )
