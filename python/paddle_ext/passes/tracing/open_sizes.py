"""In a trace an open size is a tensor. This makes it act as the int it stands for, or raise."""

from __future__ import annotations

import builtins
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import paddle
from paddle.jit import dy2static

from paddle_ext import _pir

from .assume import ARITHMETIC
from .intercept import is_called_by_model, refuse, replacing


@contextlib.contextmanager
def acting_as_ints(ints: Iterable[_pir.Value]) -> Iterator[None]:
    """`ints` stand for arguments that are Python's."""
    stock_test, stock_sizes, value = isinstance, dy2static.Shape, paddle.pir.Value
    stock_shape, stock_power, stock_reflected = value.shape, value.__pow__, value.__rpow__
    tensor, numbers = paddle.Tensor.__new__(paddle.Tensor), set(map(_pir.key, ints))

    def shape(self: Any) -> Any:
        """Code that Paddle has not translated would see an open size as -1."""
        return dy2static.Shape(self) if is_called_by_model() else stock_shape.__get__(self)

    def read_sizes(x: Any) -> Any:
        sizes = stock_sizes(x)
        if type(x) is value:
            numbers.update(_pir.key(size) for size in sizes if type(size) is value)
        return sizes

    def is_instance(candidate: Any, kinds: Any, /) -> bool:
        """Any other value of the graph counts as a tensor."""
        if type(candidate) is not value or not is_called_by_model():
            return stock_test(candidate, kinds)
        eager = tensor
        if _is_number(candidate, numbers):
            eager = 0.0 if _pir.holds_floats(candidate) else 0
        return stock_test(eager, kinds) or stock_test(candidate, kinds)

    def unless_a_number(name: str, use: str) -> tuple[Any, str, Any]:
        stock_method = getattr(value, name)

        def method(self: Any, *arguments: Any) -> Any:
            if is_called_by_model() and _is_whole_number(self):
                refuse(use)
            return stock_method(self, *arguments)

        return value, name, method

    def iterate(self: Any) -> Iterator[Any]:
        """Python would index it for ever."""
        if self.shape[0] < 0:
            refuse("a Python loop over an open size")
        return iter([self[index] for index in range(self.shape[0])])

    def power(self: Any, exponent: Any) -> Any:
        _require_whole_power(self, exponent)
        return stock_power(self, exponent)

    def reflected(self: Any, base: Any) -> Any:
        _require_whole_power(base, self)
        return stock_reflected(self, base)

    with replacing(
        (builtins, "isinstance", is_instance),
        (dy2static, "Shape", read_sizes),
        (value, "shape", property(shape)),
        (value, "__iter__", iterate),
        unless_a_number("__hash__", "a number as the key of a dict or a set"),
        unless_a_number("__str__", "a number as text"),
        unless_a_number("__format__", "a number as text"),
        (value, "__pow__", power),
        (value, "__rpow__", reflected),
    ):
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


def _is_whole_number(value: Any) -> bool:
    if not isinstance(value, paddle.pir.Value):
        return isinstance(value, int)
    return bool(value.is_dense_tensor_type() and "INT" in value.dtype.name and value.ndim == 0)


def _require_whole_power(base: Any, exponent: Any) -> None:
    """In Python, a negative power of an int is a float."""
    may_be_negative = isinstance(exponent, paddle.pir.Value) or (
        isinstance(exponent, int) and exponent < 0
    )
    if may_be_negative and _is_whole_number(base) and _is_whole_number(exponent):
        refuse("a power of whole numbers")
