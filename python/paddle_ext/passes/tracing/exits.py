"""Rewrites the early exits of a function into the few forms that Paddle translates exactly.

Paddle drops a loop's `else`, never forgets that an inner loop broke, and counts a `for` once more
after its exit. It runs on past a `break` over `zip`, and past a `return` under `with`.
"""

from __future__ import annotations

import itertools
from contextlib import AbstractContextManager
from typing import Any

import paddle
from paddle.jit import dy2static
from paddle.jit.dy2static.transformers.return_transformer import SingleReturnTransformer
from paddle.jit.dy2static.transformers.transform import DygraphToStaticAst
from paddle.utils import gast

from .intercept import refuse, replacing

_END = object()


def rewriting() -> AbstractContextManager[None]:
    stock = DygraphToStaticAst.get_static_ast

    def translate(translator: Any, tree: Any) -> Any:
        return stock(translator, _Exits().visit(tree))

    def flag_return(_: Any, value: bool, _parent: Any, name: str, statements: list[Any]) -> None:
        """Paddle does so only right under an `if`, whose test it then evaluates again."""
        statements += _parse(f"{name} = {value}")

    return replacing(
        (DygraphToStaticAst, "get_static_ast", translate),
        (SingleReturnTransformer, "append_assign_to_return_node", flag_return),
    )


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
            if type(index) is not int:
                refuse("leaving a Python loop on a tensor's value")
            if index == drawn:
                drawn, item = drawn + 1, next(iterator, _END)
            return item is not _END

        functions = (has, lambda _: item)
    return tuple(map(paddle.jit.not_to_static, functions))


paddle.jit.not_to_static(items)


class _Exits(gast.NodeTransformer):  # type: ignore[misc]
    """Leaves `continue`, `return`, and a `for` that runs to its end."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        # Both start afresh in a nested function.
        self._loops: list[str] = []  # the prefix of each enclosing loop's variables
        self._in_try = False

    def visit(self, node: Any) -> Any:
        match node:
            case gast.For() | gast.While():
                return self._loop(node)
            case gast.Break():
                return [*_parse(f"{self._loops[-1]}_broke = True"), gast.Continue()]
            case gast.Return():
                return self._return(node)
        around = self._loops, self._in_try
        if isinstance(node, gast.FunctionDef):
            self._loops, self._in_try = [], False
        elif isinstance(node, gast.Try):
            self._in_try = True
            node = _without_else(node, self._name("try")) if node.orelse else node
        self.generic_visit(node)
        self._loops, self._in_try = around
        return node

    def _name(self, kind: str) -> str:
        return f"_paddle_ext_{kind}_{next(self._numbers)}"

    def _return(self, node: Any) -> list[Any]:
        """It also ends the loops, before they test or draw again."""
        before = []
        if self._in_try and node.value:  # it counts only if its value does not raise
            before = _parse(f"{(name := self._name('result'))} = None")
            before[0].value, node.value = node.value, _parse(name)[0].value
        return [*before, *_parse("\n".join(f"{x}_broke = True" for x in self._loops)), node]

    def _loop(self, loop: Any) -> list[Any]:
        # A `break` in its `else` belongs to the enclosing loop.
        otherwise = self.visit(gast.Module(loop.orelse, [])).body
        loop.orelse = []
        self._loops.append(name := self._name("loop"))
        self.generic_visit(loop)
        self._loops.pop()
        if not any(isinstance(x, gast.Name) and x.id == f"{name}_broke" for x in gast.walk(loop)):
            return [loop, *otherwise]
        before, loop = _as_while(loop, name) if isinstance(loop, gast.For) else ([], loop)
        goes_on = f"not {name}_broke"
        start, test, after = _parse(f"{name}_broke = False\n{goes_on}\nif {goes_on}: pass")
        loop.test = gast.BoolOp(gast.And(), [test.value, loop.test])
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
    result.body = [start, gast.Try([*attempt.body, end], attempt.handlers, [], []), after]
    result.finalbody = attempt.finalbody or result.finalbody
    return result


def _parse(source: str) -> list[Any]:
    return list(gast.parse(source).body)
