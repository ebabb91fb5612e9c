"""The small languages inside Paddle's op entries: arguments, outputs, name lists and pairs."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from .document import Node
from .errors import Location, error, unknown
from .model import Attribute, Forward, Input, Output, Pair, Signature, Text
from .spelling import ATTRIBUTE_TYPES, UNSUPPORTED_ATTRIBUTE_TYPES

NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_ARGUMENT = rf"(\w+(?:\s*\(\s*\w+\s*\))?(?:\s*\[\s*\])?)\s*(?<!\w)({NAME})\s*(?:=\s*(\S.*))?"
_OUTPUT = rf"Tensor\s*(\[\s*\])?\s*(?:\(\s*({NAME})\s*\))?\s*(?:\{{(.+)\}})?"
_TENSOR_TYPES = ("Tensor", "Tensor[]")
_BRACKETS = {"(": ")", "{": "}", "[": "]"}


@dataclass(frozen=True)
class _Piece:
    """Part of a scalar, with its offset there."""

    node: Node
    start: int
    text: str

    @classmethod
    def whole(cls, node: Node) -> _Piece:
        return cls(node, 0, node.text().value).cut(0, None)

    @property
    def where(self) -> Location:
        return self.node.locate(self.start)

    def cut(self, begin: int, end: int | None) -> _Piece:
        part = self.text[begin:end]
        return _Piece(self.node, self.start + begin + len(part) - len(part.lstrip()), part.strip())

    def match(self, pattern: str, expected: str) -> re.Match[str]:
        if match := re.fullmatch(pattern, self.text, re.DOTALL):
            return match
        raise error(self.where, f"expected {expected}, found '{self.text}'")

    def split(self) -> Iterator[_Piece]:
        """The parts between commas that are outside brackets and quotes."""
        begin = 0
        closers: list[str] = []
        for token in re.finditer(r'"(?:\\.|[^"\\])*"|[(){}\[\],]', self.text):
            mark = token.group()
            if mark in _BRACKETS:
                closers.append(_BRACKETS[mark])
            elif mark in _BRACKETS.values() and (not closers or closers.pop() != mark):
                raise error(self.cut(token.start(), None).where, f"unmatched '{mark}'")
            elif mark == "," and not closers:
                yield self.cut(begin, token.start())
                begin = token.end()
        last = self.cut(begin, None)
        if closers:
            raise error(last.where, f"missing '{closers[-1]}' in '{last.text}'")
        if last.text:
            yield last


def name(node: Node) -> Text:
    return Text(node.where, _Piece.whole(node).match(NAME, "a name").group())


def words(node: Node) -> tuple[Text, ...]:
    """A YAML list, or one comma-separated line."""
    if node.is_scalar:
        return tuple(Text(piece.where, piece.text) for piece in _Piece.whole(node).split())
    return tuple(item.text() for item in node.items())


def pairs(node: Node) -> tuple[Pair, ...]:
    pattern = rf"\(\s*({NAME})\s*->\s*({NAME})\s*\)"
    return tuple(
        Pair(piece.where, *piece.match(pattern, "(input -> output)").groups())
        for piece in _Piece.whole(node).split()
    )


def signature(args: Node, output: Node) -> Signature:
    return _signature(_Piece.whole(args), _Piece.whole(output))


def forward(node: Node) -> Forward:
    piece = _Piece.whole(node)
    match = piece.match(rf"({NAME})\s*(\(.*\))\s*->(.+)", "name (arguments) -> outputs")
    return Forward(
        piece.where, match[1], _signature(piece.cut(*match.span(2)), piece.cut(*match.span(3)))
    )


def _signature(args: _Piece, outputs: _Piece) -> Signature:
    args.match(r"\(.*\)", "arguments in parentheses")
    inputs: list[Input] = []
    attributes: list[Attribute] = []
    for argument in map(_argument, args.cut(1, -1).split()):
        if isinstance(argument, Attribute):
            attributes.append(argument)
        elif attributes:
            raise error(argument.where, f"tensor '{argument.name}' must come before the attributes")
        else:
            inputs.append(argument)
    return Signature(tuple(inputs), tuple(attributes), tuple(map(_output, outputs.split())))


def _argument(piece: _Piece) -> Input | Attribute:
    spelled_type, argument, default = piece.match(_ARGUMENT, "`type name [= default]`").groups()
    type_name = "".join(spelled_type.split())
    if type_name in _TENSOR_TYPES:
        if default is not None:
            raise error(piece.where, f"tensor '{argument}' takes no default; list it in `optional`")
        return Input(piece.where, argument, type_name.endswith("[]"))
    known = {*_TENSOR_TYPES, *ATTRIBUTE_TYPES, *UNSUPPORTED_ATTRIBUTE_TYPES}
    if type_name not in known:
        raise error(piece.where, unknown("type", type_name, known))
    return Attribute(piece.where, argument, type_name, default)


def _output(piece: _Piece) -> Output:
    brackets, output, size = piece.match(_OUTPUT, "Tensor(name) or Tensor[](name){size}").groups()
    return Output(piece.where, output or "out", brackets is not None, size and size.strip())
