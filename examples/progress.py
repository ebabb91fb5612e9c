"""A progress bar on the first rank."""

from __future__ import annotations

import os
import sys
from typing import Any

import launch
import paddle.distributed as dist
from tqdm import tqdm


def progress_bar(steps: int, done: int = 0) -> Any:
    columns = int(os.environ.get(launch.BAR_COLUMNS, 0))
    return tqdm(
        total=steps,
        initial=done,
        disable=dist.get_rank() != 0,
        file=sys.stdout,
        ncols=columns - 1 if columns else None,
        mininterval=0.1 if columns else 5,
        ascii=not columns,
    )
