"""Makes Paddle's translation raise where it would quietly change what a function means.

It drops `.numpy()` and `register_hook`, takes `add_` for `add` and a view for a copy, and keeps
`.item()` and `float()` as tensors, through which gradients then flow. An open size is a tensor too.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Container, Iterable, Iterator
from typing import Any

import paddle
from paddle.jit import dy2static
from paddle.jit.dy2static import program_translator as stock
from paddle.jit.dy2static.transformers.ifelse_transformer import IfElseTransformer
from paddle.utils import inplace_utils

from paddle_ext import _pir
from paddle_ext._paddle import patches
from paddle_ext._pir import facts
from paddle_ext._pir.writes import lasts

from . import draws, kinds
from .state import is_called_by_model

# Paddle's own cache of translated source must neither serve ours nor get them.
_syntax_trees: dict[str, Any] = {}


@contextlib.contextmanager
def translating(ints: Iterable[_pir.Value]) -> Iterator[None]:
    value = paddle.pir.Value
    stock_item, stock_cast = value.item, dy2static.AsDtype

    def item(self: Any, *index: int) -> Any:
        if is_called_by_model():
            _require_whole_number(self, "item()")
        return stock_item(self, *index)

    def cast(number: Any, kind: str) -> Any:
        if isinstance(number, value) and kind != "bool":
            _require_whole_number(number, f"{kind}()")
        return stock_cast(number, kind)

    for function in (item, cast):
        paddle.jit.not_to_static(function)
    changes = [
        (stock._FUNCTION_CACHE, "_code_to_ast_caches", _syntax_trees),
        (IfElseTransformer, "visit_Call", IfElseTransformer.generic_visit),
        (dy2static, "AsDtype", cast),
        (paddle, "seed", _refusal("paddle.seed()")),
        (value, "item", item),
        (value, "numpy", _refusal("numpy()")),
        (value, "register_hook", _refusal("register_hook()")),
    ]
    with patches.replacing(*changes), _gradients(), keeping_values(ints):
        yield


@contextlib.contextmanager
def _gradients() -> Iterator[None]:
    stock_stop, stock_grad = paddle.pir.Value.stop_gradient, paddle.grad

    def set_stop(self: Any, stopped: bool) -> None:
        """In a graph it also holds for earlier uses, and `to_tensor` sets it on its argument."""
        if stopped and not self.stop_gradient:
            if sys._getframe(1).f_code.co_name == "_to_tensor_static":
                _refusal("to_tensor() of a tensor that needs a gradient")()
            if is_called_by_model() and (not self.use_empty() or lasts(self)):
                _refusal("stop_gradient on a tensor that is in use")()
        stock_stop.__set__(self, stopped)

    def grad(*args: Any, **kwargs: Any) -> Any:
        """A graph ignores `create_graph`."""
        gradients = stock_grad(*args, **kwargs)
        if inspect.signature(stock_grad).bind(*args, **kwargs).arguments.get("create_graph"):
            return gradients
        return [each if each is None else each.detach() for each in gradients]

    for function in (set_stop, grad):
        paddle.jit.not_to_static(function)
    with patches.replacing(
        (paddle.pir.Value, "stop_gradient", property(stock_stop.__get__, set_stop)),
        (paddle, "grad", grad),
        (paddle.autograd, "grad", grad),
    ):
        yield


@contextlib.contextmanager
def keeping_values(ints: Iterable[_pir.Value] = ()) -> Iterator[Container[int]]:
    """The part that an export needs too. Yields the keys of the views that have missed a write."""
    in_place = _refusal("an in-place method such as add_()")
    refusing = patches.replacing((inplace_utils, "check_view_value", in_place))
    with refusing, draws.refusing_global_ones(), kinds.answering(ints), _sizes(), _views() as stale:
        yield stale


@contextlib.contextmanager
def _sizes() -> Iterator[None]:
    value = paddle.pir.Value
    stock_shape = value.shape
    stock_power, stock_reflected = value.__pow__, value.__rpow__

    def shape(self: Any) -> Any:
        """Code that Paddle has not translated would see an open size as -1."""
        sizes = stock_shape.__get__(self)
        return dy2static.Shape(self) if is_called_by_model() else sizes

    def unless_a_number(name: str, use: str) -> tuple[Any, str, Any]:
        stock_method = getattr(value, name)

        def method(self: Any, *arguments: Any) -> Any:
            if is_called_by_model() and _is_whole_number(self):
                _refusal(use)()
            return stock_method(self, *arguments)

        return value, name, paddle.jit.not_to_static(method)

    def iterate(self: Any) -> Iterator[Any]:
        """Python would index it for ever."""
        if self.shape[0] < 0:
            _refusal("a Python loop over an open size")()
        return iter([self[index] for index in range(self.shape[0])])

    def power(self: Any, exponent: Any) -> Any:
        _require_whole_power(self, exponent)
        return stock_power(self, exponent)

    def reflected(self: Any, base: Any) -> Any:
        _require_whole_power(base, self)
        return stock_reflected(self, base)

    for function in (shape, iterate, power, reflected):
        paddle.jit.not_to_static(function)
    with patches.replacing(
        (value, "shape", property(shape)),
        (value, "__iter__", iterate),
        unless_a_number("__hash__", "a number as the key of a dict or a set"),
        unless_a_number("__str__", "a number as text"),
        unless_a_number("__format__", "a number as text"),
        (value, "__pow__", power),
        (value, "__rpow__", reflected),
    ):
        yield


@contextlib.contextmanager
def _views() -> Iterator[Container[int]]:
    stock_set = paddle.pir.Value.__setitem__
    stale: dict[int, tuple[_pir.Value, int]] = {}  # each with its readers until the write

    def set_item(self: Any, index: Any, new: Any) -> Any:
        if facts.is_view(_pir.producer(self)):
            _refusal("an assignment to a view")()
        views = [op.result(0) for op in self.all_used_ops() if facts.is_view(op)]
        result = stock_set(self, index, new)
        for view in views:
            stale.setdefault(_pir.key(view), (view, len(view.all_used_ops())))
        return result

    paddle.jit.not_to_static(set_item)
    with patches.replacing((paddle.pir.Value, "__setitem__", set_item)):
        yield stale
    # One that nothing reads may be a result.
    if any(not 0 < len(view.all_used_ops()) <= readers for view, readers in stale.values()):
        _refusal("a view of a tensor that is then assigned to")()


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
        _refusal("a power of whole numbers")()


def _require_whole_number(value: Any, call: str) -> None:
    if "FLOAT" in value.dtype.name:
        _refusal(call)()


def _refusal(call: str) -> Any:
    def refuse(*_: Any) -> None:
        raise NotImplementedError(f"{call} needs eager mode")

    paddle.jit.not_to_static(refuse)
    return refuse
