"""The values of a YAML file, which keep their places. A scalar stays a string: `on` is a name."""

from __future__ import annotations

import bisect
import re
from dataclasses import dataclass
from functools import cached_property

from .errors import Location, SpecError, error, quote
from .model import Code, Text

_WORD = re.compile(r"\S+")


class Node:
    where: Location

    def scalar(self) -> Scalar:
        raise self._expected("text", "write one value, in quotes if it starts with a bracket")

    def text(self) -> Text:
        return Text(self.where, self.scalar().value)

    def code(self) -> Code:
        return Code(self.where, self.scalar().value, self.scalar().locate)

    def items(self) -> list[Node]:
        raise self._expected("a list", "start each item with `- `")

    def pairs(self) -> list[tuple[Scalar, Node]]:
        raise self._expected("`key : value` lines", "indent them, with a space after each colon")

    def _expected(self, kind: str, fix: str) -> SpecError:
        if isinstance(self, Scalar):
            found = quote(self.value)
        else:
            found = "a list" if isinstance(self, Sequence) else "a mapping"
        return error(self.where, f"expected {kind}, found {found}; {fix}")


@dataclass
class Scalar(Node):
    where: Location
    value: str
    # The lines that it was folded from, each at the column where it starts there.
    spans: list[Location] | None = None

    def scalar(self) -> Scalar:
        return self

    def pairs(self) -> list[tuple[Scalar, Node]]:
        return super().pairs() if self.value else []

    def locate(self, offset: int) -> Location:
        """The place of a character of the value."""
        place = self.where
        if self.spans and self._words:
            index = bisect.bisect_right(self._words, offset, key=lambda word: word[0])
            start, place = self._words[max(index - 1, 0)]
            offset = max(offset - start, 0)
        return Location(place.file, place.line, place.column + offset, place.source)

    @cached_property
    def _words(self) -> list[tuple[int, Location]]:
        """Each word's offset in the value, and its place. Folding changes only white space."""
        places = (
            Location(span.file, span.line, word.start(), span.source)
            for span in self.spans or ()
            for word in _WORD.finditer(span.source, span.column)
        )
        return list(zip((w.start() for w in _WORD.finditer(self.value)), places, strict=False))


@dataclass
class Sequence(Node):
    where: Location
    children: list[Node]

    def items(self) -> list[Node]:
        return self.children


@dataclass
class Mapping(Node):
    where: Location
    children: list[Node]  # keys and values in turn

    def pairs(self) -> list[tuple[Scalar, Node]]:
        keys = (key.scalar() for key in self.children[::2])
        return list(zip(keys, self.children[1::2], strict=True))
