"""The small languages inside Paddle's op entries: arguments, outputs, name lists and pairs."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple, TypeVar

from .attribute_types import TENSOR_TYPES, TYPES, bad_default, cannot_convert
from .errors import Location, Problems, closest, error, quote, unknown
from .model import Attribute, Forward, Input, Output, Pair, Signature, Text
from .yaml_file import limit_items
from .yaml_nodes import Node, Scalar

_Item = TypeVar("_Item")
_Parsed = TypeVar("_Parsed")

NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_BRACKETS = {"(": ")", "{": "}", "[": "]"}
_TOKEN = re.compile(r'"(?:\\.|[^"\\])*("?)|[(){}\[\],]', re.DOTALL)


class _Form(NamedTuple):
    pattern: str
    what: str
    example: str


_NAME = _Form(NAME, "a name", "ASCII letters, digits and underscores")
_OP_NAMES = _NAME._replace(pattern=rf"({NAME})(?:\s*\(\s*({NAME})\s*\))?")
_FUNCTION = _Form(rf"{NAME}(?:::{NAME})*", "a C++ name", "`MyInferMeta`")
_FLAG = _Form("(?i:true|false)", "a flag", "`true` or `false`")
_CALL = _Form(rf"{NAME}\s*\(.*\)", "a call", "`name(arguments)`")
_KERNELS = _Form(
    rf"(?:{NAME}\b(?:\s*\{{[^{{}}]*\}})?[\s,]*)+", "kernel names", "`name` or `name {in -> out}`"
)
_ARGUMENTS = _Form(r"\(.*\)", "arguments in parentheses", "`(Tensor x, float by = 1.0f)`")
_ARGUMENT = _Form(
    rf"([\w:<>]+(?:\s*\(\s*\w+\s*\))?(?:\s*\[\s*\])?)\s*(?<!\w)({NAME})\s*(?:=\s*(\S.*))?",
    "an argument",
    "`type name` or `type name = default`, with commas between",
)
_OUTPUT = _Form(
    rf"(\w+(?:\s*\[\s*\])?)(?:\s*\(\s*({NAME})(?:@({NAME}))?\s*\))?(?:\s*\{{\s*(\S.*)\}})?",
    "an output",
    "`Tensor(name)` or `Tensor[](name){size}`, with commas between",
)
_FORWARD = _Form(
    rf"({NAME})\s*(\(.*\))\s*->(.*)", "the forward op's signature", "`name (arguments) -> outputs`"
)
_GROUP = _Form(r"\(.+\)", "a pair in parentheses", "`(input -> output)`")
_PAIR = _Form(rf"({NAME})\s*->\s*({NAME})", "a pair", "`(input -> output)`")


class _Piece(NamedTuple):
    """Part of a scalar, with its offset there."""

    node: Scalar
    start: int
    text: str

    @classmethod
    def whole(cls, node: Node) -> _Piece:
        scalar = node.scalar()
        return cls(scalar, 0, scalar.value).cut(0, None)

    @property
    def where(self) -> Location:
        return self.node.locate(self.start)

    def cut(self, begin: int, end: int | None) -> _Piece:
        part = self.text[begin:end]
        return _Piece(self.node, self.start + begin + len(part) - len(part.lstrip()), part.strip())

    def match(self, form: _Form) -> re.Match[str]:
        if match := re.fullmatch(form.pattern, self.text, re.DOTALL):
            return match
        raise error(
            self.where, f"expected {form.what}, found {quote(self.text)}; write {form.example}"
        )

    def split(self) -> list[_Piece]:
        """The parts between commas that are outside brackets and quotes."""
        begin = 0
        parts: list[_Piece] = []
        closers: list[str] = []
        for token in _TOKEN.finditer(self.text):
            mark = token.group()
            if mark == ",":
                if not closers:
                    parts.append(self.cut(begin, token.start()))
                    begin = token.end()
            elif mark in _BRACKETS:
                closers.append(_BRACKETS[mark])
            elif mark[0] == '"':
                if not token[1]:
                    where = self.cut(token.start(), None).where
                    raise error(where, f"the string {quote(mark)} never ends; add a '\"'")
            elif not closers or closers.pop() != mark:
                where = self.cut(token.start(), None).where
                raise error(where, f"unmatched '{mark}'; remove it, or add its partner")
        last = self.cut(begin, None)
        if closers:
            raise error(last.where, f"missing '{closers[-1]}' in {quote(last.text)}; add it")
        limit_items(len(parts) + bool(last.text), self.where)
        return [*parts, last] if last.text else parts


def each(parse: Callable[[_Item], _Parsed], items: Iterable[_Item]) -> tuple[_Parsed, ...]:
    """Parses every item, so that one mistake does not hide the next."""
    problems = Problems()
    parsed = []
    for item in items:
        with problems.collecting():
            parsed.append(parse(item))
    problems.raise_if_any()
    return tuple(parsed)


def _text(form: _Form, node: Node) -> Text:
    return Text(node.where, _Piece.whole(node).match(form).group())


name = partial(_text, _NAME)
function = partial(_text, _FUNCTION)
flag = partial(_text, _FLAG)
call = partial(_text, _CALL)
kernels = partial(_text, _KERNELS)


def op_names(node: Node) -> tuple[str, str | None]:
    """`name`, or `name (stock_name)` as in Paddle's op_compat.yaml."""
    match = _Piece.whole(node).match(_OP_NAMES)
    return match[1], match[2]


def words(node: Node) -> tuple[Text, ...]:
    """A YAML list, or one comma-separated line."""
    if isinstance(node, Scalar):
        return tuple(Text(piece.where, piece.text) for piece in _Piece.whole(node).split())
    return each(Node.text, node.items())


def pairs(node: Node) -> tuple[Pair, ...]:
    """Paddle writes both `(a -> b), (c -> d)` and `(a -> b, c -> d)`."""

    def pair(piece: _Piece) -> Pair:
        return Pair(piece.where, *piece.match(_PAIR).groups())

    def group(piece: _Piece) -> tuple[Pair, ...]:
        piece.match(_GROUP)
        return each(pair, piece.cut(1, -1).split())

    found = sum(each(group, _Piece.whole(node).split()), ())
    limit_items(len(found), node.where)
    return found


def arguments(node: Node, mended: Problems) -> tuple[tuple[Input, ...], tuple[Attribute, ...]]:
    """Mistakes that leave the meaning plain go to `mended`, and the others are raised."""
    return _arguments(_Piece.whole(node), mended)


def outputs(node: Node, mended: Problems) -> tuple[Output, ...]:
    return each(partial(_output, mended), _Piece.whole(node).split())


def forward(node: Node, mended: Problems) -> Forward:
    piece = _Piece.whole(node)
    match = piece.match(_FORWARD)
    inputs, attributes = _arguments(piece.cut(*match.span(2)), mended)
    results = each(partial(_output, mended), piece.cut(*match.span(3)).split())
    return Forward(piece.where, match[1], Signature(inputs, attributes, results))


def _arguments(piece: _Piece, mended: Problems) -> tuple[tuple[Input, ...], tuple[Attribute, ...]]:
    piece.match(_ARGUMENTS)
    inputs: list[Input] = []
    attributes: list[Attribute] = []
    for argument in each(partial(_argument, mended), piece.cut(1, -1).split()):
        if isinstance(argument, Attribute):
            attributes.append(argument)
            continue
        inputs.append(argument)
        if attributes and attributes[0].type in TYPES:
            mended.add(
                argument.where,
                f"tensor '{argument.name}' must come before the attributes; "
                f"move it ahead of '{attributes[0].name}'",
            )
    return tuple(inputs), tuple(attributes)


def _argument(mended: Problems, piece: _Piece) -> Input | Attribute:
    spelled_type, argument, default = piece.match(_ARGUMENT).groups()
    type_name, where = "".join(spelled_type.split()), piece.where
    if type_name not in TYPES:
        mended.add(where, unknown("type", type_name, TYPES))
        guess = "Tensor" if "tensor" in type_name.lower() else type_name
        type_name, default = closest(type_name, TYPES) or guess, None
    if type_name in TENSOR_TYPES:
        if default is not None:
            mended.add(where, f"tensor '{argument}' takes no default; list it in `optional`")
        return Input(where, argument, type_name.endswith("[]"))
    if default is not None and cannot_convert(default, type_name):
        mended.add(where, bad_default(argument, type_name, default))
    return Attribute(where, argument, type_name, default)


def _output(mended: Problems, piece: _Piece) -> Output:
    spelled_type, output, kind, size = piece.match(_OUTPUT).groups()
    type_name = "".join(spelled_type.split())
    if type_name not in TENSOR_TYPES:
        mended.add(piece.where, unknown("output type", type_name, TENSOR_TYPES))
    return Output(piece.where, output or "out", "[" in type_name, size and size.strip(), kind)
