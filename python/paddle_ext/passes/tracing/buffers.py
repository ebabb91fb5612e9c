"""Follows what a model assigns to its buffers during an export, where Paddle would lose it.

Any tensor that a layer has stored in an attribute, such as an auxiliary loss, is a buffer.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import paddle
from paddle.jit import dy2static
from paddle.nn import Layer

from paddle_ext import _pir
from paddle_ext._pir import facts
from paddle_ext._pir.reach import read_by

from .intercept import refuse, replacing

_COPIES = ("assign", "cast", "memcpy", facts.DETACH)


class Assignments:
    def __init__(self) -> None:
        self._changed: dict[int, str] = {}  # the names, by the key of the value before the call

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Later reads see the new values, and afterwards the buffers are as before."""
        stock_set, shadowed, tracing = Layer.__setattr__, [], threading.get_ident()

        def put(layer: Any, name: str, value: Any) -> None:
            buffer = vars(layer).get("_buffers", {}).get(name)
            if buffer is None or threading.get_ident() != tracing:
                stock_set(layer, name, value)
                return
            block = paddle.pir.get_current_insertion_point().block()
            if block != block.program.global_block():
                refuse(f"assigning the buffer '{name}' in a branch or a loop of the graph")
            vars(layer)[name] = value
            shadowed.append((layer, name))
            old = dy2static.Ld(buffer)
            if isinstance(old, paddle.pir.Value) and not _is_copy(value, old):
                self._changed[_pir.key(old)] = name

        try:
            with replacing((Layer, "__setattr__", put)):
                yield
        finally:
            for layer, name in shadowed:
                vars(layer).pop(name, None)

    def require_no_state(self, graph: _pir.Program, results: list[_pir.Value]) -> None:
        """Each call of the saved program would start from the same buffers."""
        needed = set(map(_pir.key, results))
        for op in reversed(graph.global_block().ops if self._changed else ()):
            if not needed.isdisjoint(map(_pir.key, _pir.outputs(op))):
                needed.update(map(_pir.key, read_by(op)))
        for key in needed.intersection(self._changed):
            refuse(f"carrying the buffer '{self._changed[key]}' from one call to the next")


def _is_copy(value: Any, of: _pir.Value) -> bool:
    if not isinstance(value := dy2static.Ld(value), paddle.pir.Value):
        return False
    while (op := _pir.producer(value)) and _pir.kind(op) in _COPIES:
        value = op.operand_source(0)
    return bool(value.is_same(of))
