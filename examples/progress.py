"""A progress bar on the first rank."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import paddle.distributed as dist
from tqdm import tqdm


@contextmanager
def progress_bar(steps: int, terminal: str | None, done: int = 0) -> Iterator[Any]:
    hidden = dist.get_rank() != 0
    if terminal is None:
        with tqdm(
            total=steps, initial=done, disable=hidden, file=sys.stdout, mininterval=5, ascii=True
        ) as bar:
            yield bar
        return
    with (
        Path(terminal).open("w") as file,
        tqdm(total=steps, initial=done, disable=hidden, file=file, dynamic_ncols=True) as bar,
    ):
        yield bar
