"""Tells both of to_static's tracers how to treat our functions."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import paddle
from paddle.base import core

from paddle_ext import _paddle

_Function = TypeVar("_Function", bound=Callable[..., Any])

# The bytecode tracer skips Paddle's own files in the same way.
core.eval_frame_skip_file_prefix((f"{Path(__file__).parent}/",))  # anything but a tuple crashes it


def as_op(function: _Function) -> _Function:
    """For a function that works in every mode: it is put into the graph as it is."""
    paddle.jit.not_to_static(function)
    _paddle.sot_ops.append(function)
    return function


def outside_graph(function: _Function) -> _Function:
    """For a function that only works in dygraph: the graph is broken around it."""
    paddle.jit.not_to_static(function)
    _paddle.sot_breaks.add(function)
    return function
