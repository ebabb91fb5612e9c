"""Parses the C++ expressions in Paddle's specs: defaults, list sizes and arguments of calls."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property

_TEMPLATE = r"(?:(?<=numeric_limits)|(?<=static_cast)|(?<=vector))\s*<[\w:\s]+>"
_WORD = rf"[A-Za-z_]\w*(?:{_TEMPLATE})?"
_TOKEN = re.compile(
    r"""\s*(?:(?P<number>\.?[0-9](?:[eE][-+]|[\w.])*)|(?P<string>"(?:\\.|[^"\\])*")"""
    rf"|(?P<name>{_WORD}(?:::{_WORD})*)|(?P<mark><<|>>|&&|\|\||[<>=!]=|[-+*/%<>!?:.,(){{}}\[\]]))",
    re.ASCII | re.DOTALL,
)
_LOOSEST_FIRST = ("||", "&&", "== !=", "< <= > >=", "<< >>", "+ -", "* / %")
_PRECEDENCE = {sign: level for level, signs in enumerate(_LOOSEST_FIRST) for sign in signs.split()}
_MAX_DEPTH = 64


@dataclass(frozen=True)
class Expression:
    """`form` is "number", "string", "name", "braces", "call", "method", "index", "unary",
    "binary" or "choice". `text` is the token, the function or the sign."""

    form: str
    text: str = ""
    operands: tuple[Expression, ...] = ()

    def __post_init__(self) -> None:
        if self.depth > _MAX_DEPTH:
            raise ValueError

    @cached_property
    def depth(self) -> int:
        return 1 + max((operand.depth for operand in self.operands), default=0)


def parse(text: str) -> Expression:
    """Raises ValueError for anything else."""
    parser = _Parser(text.strip())
    whole = parser.choice()
    parser.expect("")
    return whole


class _Parser:
    def __init__(self, text: str) -> None:
        self._tokens: list[tuple[str, str]] = []
        self._nesting = 0
        at = 0
        while at < len(text):
            match = _TOKEN.match(text, at)
            if match is None or match.lastgroup is None:
                raise ValueError
            self._tokens.append((match.lastgroup, match[match.lastgroup]))
            at = match.end()
        self._tokens = [("mark", ""), *reversed(self._tokens)]

    @property
    def _next(self) -> str:
        return self._tokens[-1][1]

    def _accept(self, mark: str) -> bool:
        if found := self._next == mark:
            self._tokens.pop()
        return found

    def expect(self, mark: str) -> None:
        if not self._accept(mark):
            raise ValueError

    def choice(self) -> Expression:
        self._nesting += 1
        if self._nesting > _MAX_DEPTH:
            raise ValueError
        result = self._binary(0)
        if self._accept("?"):
            yes = self.choice()
            self.expect(":")
            result = Expression("choice", "", (result, yes, self.choice()))
        self._nesting -= 1
        return result

    def _binary(self, loosest: int) -> Expression:
        left = self._unary()
        while (level := _PRECEDENCE.get(self._next, -1)) >= loosest:
            _, sign = self._tokens.pop()
            left = Expression("binary", sign, (left, self._binary(level + 1)))
        return left

    def _unary(self) -> Expression:
        signs = []
        while self._next in ("+", "-", "!"):
            signs.append(self._tokens.pop()[1])
        result = self._postfix(self._primary())
        for sign in reversed(signs):
            result = Expression("unary", sign, (result,))
        return result

    def _postfix(self, whole: Expression) -> Expression:
        while True:
            if self._accept("["):
                whole = Expression("index", "", (whole, self.choice()))
                self.expect("]")
            elif self._accept("."):
                method = self._primary()
                if method.form != "call" or method.operands:
                    raise ValueError
                whole = Expression("method", method.text, (whole,))
            else:
                return whole

    def _primary(self) -> Expression:
        if self._accept("("):
            inner = self.choice()
            self.expect(")")
            return inner
        if self._accept("{"):
            return Expression("braces", "", self._items("}"))
        form, text = self._tokens.pop()
        if form == "mark":
            raise ValueError
        if form != "name":
            return Expression(form, text)
        text = "".join(text.split())
        if self._accept("("):
            return Expression("call", text, self._items(")"))
        if self._accept("{"):
            return Expression("braces", text, self._items("}"))
        return Expression("name", text)

    def _items(self, closer: str) -> tuple[Expression, ...]:
        items = []
        while not self._accept(closer):
            items.append(self.choice())
            if self._next != closer:
                self.expect(",")
        return tuple(items)
