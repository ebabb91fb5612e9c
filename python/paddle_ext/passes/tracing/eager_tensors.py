"""Guards the eager tensors that a model's code meets while it is traced.

Paddle makes one a value of the graph only where translated code loads it. A lambda, code that has
no source, or a call such as `dict.get` leaves it as it is. Then `w * w` would crash, and `x * w` or
`w.item()` would keep today's number.
"""

from __future__ import annotations

import contextlib
import inspect
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import paddle
from paddle.jit import dy2static

from paddle_ext._paddle import patches

from .intercept import refuse, refusing, replacing

_ACCESS = "using an eager tensor's elements in code that Paddle does not translate"


@contextlib.contextmanager
def guarded(may_read: bool) -> Iterator[None]:
    """An export may read a tensor that no op has touched, as it keeps today's values anyway."""
    numbers: list[float | None] = []

    def converting(kind: type) -> Callable[[Any], Any]:
        """Paddle's C++ calls it for a scalar argument and crashes if it raises, so that waits."""

        def convert(tensor: Any) -> Any:
            try:
                with paddle.base.dygraph.guard():
                    number = kind(tensor.item())
            except (ValueError, TypeError, OverflowError):  # as for several elements
                number = None
            numbers.append(number)
            return kind() if number is None else number

        return convert

    refused = (*patches.TENSOR_WRITERS, *(() if may_read else patches.TENSOR_READERS))
    methods = {
        **{name: _as_value(name) for name in patches.TENSOR_OPERATORS},
        **{name: converting(kind) for name, kind in patches.TENSOR_CONVERSIONS.items()},
        **dict.fromkeys(refused, refusing(_ACCESS)),
    }
    present = [name for name in methods if hasattr(paddle.Tensor, name)]
    changes = ((paddle.Tensor, name, _in_trace(name, methods[name])) for name in present)
    with replacing(*changes, (dy2static, "Call", _rebinding(dy2static.Call))):
        yield
    if None in numbers or (numbers and not may_read):
        refuse(_ACCESS)


def _rebinding(stock: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A compiled method bound before the trace, like `w.__mul__`, would pass the guards."""

    def call(function: Any) -> Any:
        is_compiled = inspect.isbuiltin(function) or type(function) is types.MethodWrapperType
        if is_compiled and isinstance(function.__self__, paddle.Tensor):
            function = getattr(function.__self__, function.__name__)
        return stock(function)

    return call


def _as_value(name: str) -> Callable[..., Any]:
    def operator(self: Any, *others: Any, **options: Any) -> Any:
        return getattr(dy2static.Ld(self), name)(*map(dy2static.Ld, others), **options)

    return operator


def _in_trace(name: str, traced: Callable[..., Any]) -> Callable[..., Any]:
    eager, tracing = getattr(paddle.Tensor, name), threading.get_ident()

    def method(*args: Any, **options: Any) -> Any:
        is_traced = threading.get_ident() == tracing and not paddle.in_dynamic_mode()
        return (traced if is_traced else eager)(*args, **options)

    return method
