"""Gives a model's `isinstance` eager mode's answer, for tensors and for open sizes."""

from __future__ import annotations

import builtins
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import paddle
from paddle.jit import dy2static

from paddle_ext import _pir
from paddle_ext._paddle import patches

from .assume import ARITHMETIC
from .state import is_called_by_model


@contextlib.contextmanager
def answering(ints: Iterable[_pir.Value]) -> Iterator[None]:
    """`ints` stand for arguments that are Python's."""
    stock_test, stock_shape, value = isinstance, dy2static.Shape, paddle.pir.Value
    tensor, numbers = paddle.Tensor.__new__(paddle.Tensor), set(map(_pir.key, ints))

    def shape(x: Any) -> Any:
        sizes = stock_shape(x)
        if type(x) is value:
            numbers.update(_pir.key(size) for size in sizes if type(size) is value)
        return sizes

    def is_instance(candidate: Any, kinds: Any, /) -> bool:
        if type(candidate) is not value or not is_called_by_model():
            return stock_test(candidate, kinds)
        eager = tensor
        if _is_number(candidate, numbers):
            eager = 0.0 if _pir.holds_floats(candidate) else 0
        return stock_test(eager, kinds) or stock_test(candidate, kinds)

    for function in (shape, is_instance):
        paddle.jit.not_to_static(function)
    with patches.replacing((builtins, "isinstance", is_instance), (dy2static, "Shape", shape)):
        yield


def _is_number(value: _pir.Value, numbers: set[int]) -> bool:
    """Whether it is one of them, or arithmetic on them and constants."""
    found, seen, pending = False, set(), [value]
    while pending:
        if (key := _pir.key(each := pending.pop())) in numbers:
            found = True
        elif key not in seen:
            seen.add(key)
            if (op := _pir.producer(each)) is None or _pir.kind(op) not in (*ARITHMETIC, "full"):
                return False
            pending += _pir.inputs(op)
    return found and value.ndim == 0
