"""Mistakes in a spec, each with its place. A message reads "what is wrong; what to do"."""

from __future__ import annotations

import bisect
import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

MAX_PROBLEMS = 10_000
_EXCERPT_WIDTH = 100
_QUOTE_WIDTH = 60
_MOST_CHOICES = 40


class Location(NamedTuple):
    file: str
    line: int
    column: int = 0  # from 0
    source: str = ""  # the text of the line

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def excerpt(self) -> list[str]:
        """The line, or the part of a long one around the column, over a caret."""
        if not self.source.strip():
            return []
        begin = max(0, min(self.column - _EXCERPT_WIDTH // 2, len(self.source) - _EXCERPT_WIDTH))
        end = begin + _EXCERPT_WIDTH
        before = "..." * (begin > 0) + printable(self.source[begin : self.column])
        after = printable(self.source[self.column : end]) + "..." * (end < len(self.source))
        return [f"{self.line:>5} | {before}{after}", f"{'':>5} | {' ' * len(before)}^"]


@dataclass(frozen=True, order=True)
class Problem:
    where: Location
    message: str
    severity: Literal["error", "warning"] = "error"

    def __str__(self) -> str:
        head = printable(f"{self.where}: {self.severity}: {self.message}")
        return "\n".join([head, *self.where.excerpt()])


class SpecError(Exception):
    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = sorted(set(problems))

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


def error(where: Location, message: str) -> SpecError:
    return SpecError(Problem(where, message))


@dataclass
class Problems:
    """Gathers problems, so that the user sees all of them at once."""

    found: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)

    def add(self, where: Location, message: str) -> None:
        self.found.append(Problem(where, message))

    def warn(self, where: Location, message: str) -> None:
        self.warnings.append(Problem(where, message, "warning"))

    @contextmanager
    def collecting(self) -> Iterator[None]:
        try:
            yield
        except SpecError as failure:
            self.found += failure.problems

    def stop_if_too_many(self, where: Location) -> None:
        if len(self.found) >= MAX_PROBLEMS:
            self.add(where, f"stopped at the limit of {MAX_PROBLEMS} mistakes; mend those first")
            self.raise_if_any()

    def raise_if_any(self) -> None:
        if self.found:
            raise SpecError(*self.found, *self.warnings)


def printable(text: str) -> str:
    """With control characters spelled as escapes, so that neither a terminal nor Python obeys."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def quote(text: str) -> str:
    if not text:
        return "nothing"
    return f"'{text}'" if len(text) <= _QUOTE_WIDTH else f"'{text[:_QUOTE_WIDTH]}...'"


def closest(name: str, known: Iterable[str], likeness: float = 0.6) -> str | None:
    """Comparing is slow, so of very many names only the neighbours in the alphabet are tried."""
    choices = sorted(known)
    first = max(
        0, min(bisect.bisect(choices, name) - _MOST_CHOICES // 2, len(choices) - _MOST_CHOICES)
    )
    matches = difflib.get_close_matches(
        name[:_QUOTE_WIDTH], choices[first : first + _MOST_CHOICES], n=1, cutoff=likeness
    )
    return matches[0] if matches else None


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """The message for a name that is not among `known`, with the likeliest fix."""
    choices = sorted(known)
    if guess := closest(name, choices):
        fix = f"did you mean '{guess}'?"
    elif choices:
        more = ", ..." * (len(choices) > _MOST_CHOICES)
        fix = f"expected one of: {', '.join(choices[:_MOST_CHOICES])}{more}"
    else:
        fix = "the op has none, so declare it or remove this"
    return f"unknown {kind} {quote(name)}; {fix}"
