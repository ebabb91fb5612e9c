"""Points at the user's own lines, however many of Paddle's calls and ours lie between."""

from __future__ import annotations

import itertools
import re
import sys
import traceback
import warnings
from pathlib import Path

import paddle

from .graph import Operation

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_LIBRARIES = (f"{paddle.__path__[0]}/", f"{Path(__file__).parents[1]}/")


def where(op: Operation) -> str:
    """The line that built the op. A loaded or translated program has none."""
    for line in reversed(op.callstack if op.has_attr("op_callstack") else []):
        if (frame := _FRAME.search(line)) and not frame[1].startswith(_LIBRARIES):
            return f"{frame[1]}:{frame[2]}"
    return f"op {op.id()}"


def warn(message: str) -> None:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    ours = itertools.takewhile(lambda file: file.startswith(_LIBRARIES), files)
    warnings.warn(message, stacklevel=1 + len(list(ours)))
