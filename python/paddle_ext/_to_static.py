"""Tells both of to_static's tracers how to treat our functions."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import paddle
from paddle.base import core
from paddle.jit.sot.opcode_translator.executor.variables import PaddleApiVariable

from paddle_ext import _paddle
from paddle_ext._paddle import patches

_Function = TypeVar("_Function", bound=Callable[..., Any])

# The bytecode tracer skips Paddle's own files in the same way.
core.eval_frame_skip_file_prefix((f"{Path(__file__).parent}/",))  # anything but a tuple crashes it

_ops: set[int] = set()


def _call_guarded(stock: Any, variable: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The bytecode tracer would reuse this graph when another function stands in the op's place."""
    if id(variable.value) in _ops:
        variable.graph.add_global_guarded_variable(variable)
    return stock(variable, *args, **kwargs)


patches.wrap(PaddleApiVariable, "call_function", _call_guarded)


def as_op(function: _Function) -> _Function:
    """For a function that works in every mode: it is put into the graph as it is."""
    paddle.jit.not_to_static(function)
    _paddle.sot_ops.append(function)
    _ops.add(id(function))
    return function


def outside_graph(function: _Function) -> _Function:
    """For a function that only works in dygraph: the graph is broken around it."""
    paddle.jit.not_to_static(function)
    _paddle.sot_breaks.add(function)
    return function
