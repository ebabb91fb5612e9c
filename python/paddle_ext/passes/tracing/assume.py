"""Takes the branches on open sizes that the traced call takes, and has each run confirm them.

Paddle would build both branches, or raise where Python needs a bool, as in the usual
`if x.shape != [...]: raise`.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import paddle
from paddle.jit import dy2static

from paddle_ext import _pir

from .intercept import replacing

_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "maximum": max,
    "minimum": min,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less_than": operator.lt,
    "less_equal": operator.le,
    "greater_than": operator.gt,
    "greater_equal": operator.ge,
    "logical_and": lambda a, b: bool(a and b),
    "logical_or": lambda a, b: bool(a or b),
    "logical_not": operator.not_,
}
ARITHMETIC = (*_OPERATORS, "cast", "scale", "full_like")


class Assumptions:
    """Goes through two traces of one call. The first has fixed sizes, and tells what they are."""

    def __init__(self) -> None:
        self._shapes: dict[tuple[Any, ...], Any] = {}  # by where a shape is read, and which time
        self._numbers: dict[int, Any] = {}
        self._made: list[tuple[_pir.Value, bool]] = []
        self._reshapes = False

    def learn(self, value: _pir.Value, number: int) -> None:
        self._numbers[_pir.key(value)] = number

    @contextlib.contextmanager
    def deciding(self) -> Iterator[None]:
        stock_shape, stock_branch = dy2static.Shape, dy2static.IfElse
        stock_bool, stock_reshape = paddle.pir.Value.__bool__, paddle._C_ops.reshape
        counts: collections.Counter[tuple[str, int]] = collections.Counter()

        def shape(x: Any) -> Any:
            sizes, frame = stock_shape(x), sys._getframe(1)
            counts[place := (frame.f_code.co_name, frame.f_lineno)] += 1
            fixed = self._shapes.setdefault((*place, counts[place]), sizes)
            if isinstance(x, paddle.pir.Value):
                for size, number in zip(sizes, fixed, strict=False):
                    if isinstance(size, paddle.pir.Value) and isinstance(number, int):
                        self.learn(size, number)
            return sizes

        def branch(condition: Any, *rest: Any, **named: Any) -> Any:
            known = self._decide(condition)
            return stock_branch(condition if known is None else known, *rest, **named)

        def to_bool(value: _pir.Value) -> Any:
            known = self._decide(value)
            return stock_bool(value) if known is None else known

        def reshape(x: Any, sizes: Any, **named: Any) -> Any:
            return stock_reshape(x, self._spelled_out(x, sizes), **named)

        for function in (shape, branch):
            paddle.jit.not_to_static(function)
        with replacing(
            (dy2static, "Shape", shape),
            (dy2static, "IfElse", branch),
            (paddle.pir.Value, "__bool__", to_bool),
            (paddle._C_ops, "reshape", reshape),
        ):
            yield

    def all_hold(self) -> _pir.Value | None:
        """A bool in the graph, or None if nothing was assumed."""
        facts = [x.astype("bool") if known else ~x.astype("bool") for x, known in self._made]
        if self._reshapes:
            facts.append(paddle.full([], True, "bool"))
        self._made, self._numbers = [], {}
        return functools.reduce(paddle.logical_and, facts) if facts else None

    def _spelled_out(self, x: Any, sizes: Any) -> Any:
        """Keeps the number of heads fixed in `x.reshape([batch, length, -1, head_size])`.

        If the open sizes do not cancel after all, the op raises when it runs.
        """
        if not isinstance(x, paddle.pir.Value) or not isinstance(sizes, (list, tuple)):
            return sizes
        given = [_pir.scalar(n) if isinstance(n, paddle.pir.Value) else n for n in sizes]
        copied = [None if size < 0 else size for size in x.shape]
        wanted = [copied[axis] if n == 0 else n for axis, n in enumerate(given)]
        if wanted.count(-1) != 1 or not 0 < wanted.count(None) == copied.count(None):
            return sizes
        size, rest = divmod(math.prod(filter(None, copied)), -math.prod(filter(None, wanted)))
        if rest:
            return sizes
        self._reshapes, axis = True, wanted.index(-1)
        old = sizes[axis]
        new = int(size) if isinstance(old, int) else paddle.full(old.shape, size, old.dtype)
        return [*sizes[:axis], new, *sizes[axis + 1 :]]

    def _decide(self, value: Any) -> bool | None:
        if not isinstance(value, paddle.pir.Value) or not self._numbers:
            return None
        # A value in a branch or a loop cannot be an output.
        block, op = paddle.static.default_main_program().global_block(), _pir.producer(value)
        if op is None or op.get_parent_block().parent_op.id() != block.parent_op.id():
            return None
        if (number := self._evaluate(value)) is None:
            return None
        self._made.append((value, bool(number)))
        return bool(number)

    def _evaluate(self, value: _pir.Value) -> Any:
        """None unless it is a number that follows from sizes and constants."""
        if _pir.key(value) in self._numbers:
            return self._numbers[_pir.key(value)]
        if (op := _pir.producer(value)) is None or list(value.shape) not in ([], [1]):
            return None
        if (kind := _pir.kind(op)) == "full":
            return op.attrs()["value"]
        if kind not in ARITHMETIC:
            return None
        operands = [self._evaluate(each) for each in _pir.inputs(op)]
        if None in operands:
            return None
        if kind == "cast":
            return int(operands[0]) if "INT" in value.dtype.name else operands[0]
        if kind == "scale":
            return operands[0] * operands[1] + op.attrs()["bias"]
        return operands[1] if kind == "full_like" else _OPERATORS[kind](*operands)
