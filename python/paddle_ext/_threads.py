"""Numbers for this process's threads, which are equal on all ranks for those that do the same work.

Python's own names would not do. They count every thread, so a progress bar on one rank shifts them.
"""

from __future__ import annotations

import collections
import itertools
import queue
import re
import threading
import weakref
import zlib
from collections.abc import Iterator
from typing import Any

_lock = threading.Lock()
# Of threads and pools: the name without its digits, and how many of that name came before.
_labels: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_counts: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)


def identify() -> tuple[int, int] | None:
    """The calling thread and its pool, or 0 for no pool. None stands for the main thread."""
    thread = threading.current_thread()
    if thread is threading.main_thread() or thread.name.startswith("Dummy-"):  # not Python's own
        return None
    with _lock:
        label = _label(thread)
    if _pool_of(thread) is None:
        return _number(label), 0
    return _number(f"{label} worker {_digits(thread)[-1:]}"), _number(label)


def _label(thread: threading.Thread) -> str:
    """Older threads of its kind are counted first, whichever of them happens to call first."""
    kind = _kind(thread)
    siblings = sorted((each for each in threading.enumerate() if _kind(each) == kind), key=_digits)
    for each in [*siblings[: siblings.index(thread)], thread]:
        if (unit := _pool_of(each) or each) not in _labels:
            _labels[unit] = f"{kind} {next(_counts[kind])}"
    return _labels[_pool_of(thread) or thread]


def _kind(thread: threading.Thread) -> str:
    return type(thread).__name__ + re.sub(r"\d+", "", thread.name)


def _digits(thread: threading.Thread) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", thread.name)]


def _pool_of(thread: threading.Thread) -> object | None:
    """The queue that the workers of a `ThreadPoolExecutor` share."""
    target, arguments = getattr(thread, "_target", None), getattr(thread, "_args", ())
    if getattr(target, "__module__", None) != "concurrent.futures.thread":
        return None
    return next((each for each in arguments if isinstance(each, queue.SimpleQueue)), None)


def _number(label: str) -> int:
    return zlib.crc32(label.encode(errors="replace")) | 1 << 31  # clear of the reserved ones
