"""Rewrites the early exits of a function into the few forms that Paddle translates exactly.

Paddle drops a loop's `else`, never forgets that an inner loop broke, and counts a `for` once more
after its exit. It runs on past a `break` over `zip`, and past a `return` under `with`.
"""

from __future__ import annotations

import copy
import itertools
from contextlib import AbstractContextManager
from typing import Any

import paddle
from paddle.jit import dy2static
from paddle.jit.dy2static.transformers.transform import DygraphToStaticAst
from paddle.utils import gast

from .intercept import replacing

_END = object()


def rewriting() -> AbstractContextManager[None]:
    stock = DygraphToStaticAst.get_static_ast

    def translate(translator: Any, tree: Any) -> Any:
        return stock(translator, _Exits().visit(tree))

    return replacing((DygraphToStaticAst, "get_static_ast", translate))


def items(iterable: Any) -> tuple[Any, Any]:
    """Two functions of an index: whether there is such an item, and that item."""
    if type(iterable) is paddle.pir.Value or type(iterable).__name__ == "VariableTuple":
        length = dy2static.Len(iterable)
        functions = (lambda index: index < length, lambda index: iterable[index])
    else:
        iterator, drawn, item = iter(iterable), 0, _END

        def has(index: int) -> bool:
            """Draws no further than the loop, as the iterator may be endless or be used again."""
            nonlocal drawn, item
            if index == drawn:
                drawn, item = drawn + 1, next(iterator, _END)
            return item is not _END

        functions = (has, lambda _: item)
    return tuple(map(paddle.jit.not_to_static, functions))


paddle.jit.not_to_static(items)


class _Exits(gast.NodeTransformer):  # type: ignore[misc]
    """Leaves `continue`, a `return` right under `if`, and a `for` that runs to its end."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._loops: list[str] = []  # the prefix of each enclosing loop's variables

    def visit(self, node: Any) -> Any:
        if isinstance(node, gast.For | gast.While):
            return self._loop(node)
        if isinstance(node, gast.Break):
            return [*_parse(f"{self._loops[-1]}_broke = True"), gast.Continue()]
        if isinstance(node, gast.Try) and node.orelse:
            node = _without_else(node, f"_paddle_ext_try_{next(self._numbers)}")
        self.generic_visit(node)
        if not isinstance(node, gast.If | gast.FunctionDef):
            _put_returns_under_if(node)
        return node

    def _loop(self, loop: Any) -> list[Any]:
        # A `break` in its `else` belongs to the enclosing loop.
        otherwise = self.visit(gast.Module(loop.orelse, [])).body
        loop.orelse = []
        self._loops.append(name := f"_paddle_ext_loop_{next(self._numbers)}")
        _put_returns_under_if(self.generic_visit(loop))
        self._loops.pop()
        inside = list(gast.walk(loop))
        breaks = any(isinstance(x, gast.Name) and x.id == f"{name}_broke" for x in inside)
        before: list[Any] = []
        if isinstance(loop, gast.For) and (breaks or gast.Return in map(type, inside)):
            before, loop = _as_while(loop, name)
        if not breaks:
            return [*before, loop, *otherwise]
        start, after = _parse(f"{name}_broke = False\nif not {name}_broke: pass")
        loop.test = gast.BoolOp(gast.And(), [copy.deepcopy(after.test), loop.test])
        after.body = otherwise
        return [*before, start, loop, *([after] if otherwise else [])]


def _as_while(loop: Any, name: str) -> tuple[list[Any], Any]:
    fetch, start, result = _parse(
        f"{name}_has, {name}_at = __import__({__name__!r}, fromlist=['items']).items()\n"
        f"{name}_index = 0\n"
        f"while {name}_has({name}_index):\n"
        f"    target = {name}_at({name}_index)\n"
        f"    {name}_index = {name}_index + 1"
    )
    fetch.value.args, result.body[0].targets = [loop.iter], [loop.target]
    result.body += loop.body
    return [fetch, start], result


def _without_else(attempt: Any, name: str) -> Any:
    start, end, after, result = _parse(
        f"{name} = False\n{name} = True\nif {name}: pass\ntry: pass\nfinally: pass"
    )
    after.body = attempt.orelse
    _put_returns_under_if(after)
    result.body = [start, gast.Try([*attempt.body, end], attempt.handlers, [], []), after]
    result.finalbody = attempt.finalbody or result.finalbody
    return result


def _put_returns_under_if(node: Any) -> None:
    for field in ("body", "orelse", "finalbody"):
        if isinstance(block := getattr(node, field, None), list):
            for index, statement in enumerate(block):
                if isinstance(statement, gast.Return):
                    block[index] = gast.If(gast.Constant(True, None), [statement], [])


def _parse(source: str) -> list[Any]:
    return list(gast.parse(source).body)
