"""Mistakes in a spec, each with its place."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True, order=True)
class Location:
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True, order=True)
class Problem:
    where: Location
    message: str

    def __str__(self) -> str:
        return f"{self.where}: error: {self.message}"


class SpecError(Exception):
    def __init__(self, *problems: Problem) -> None:
        self.problems = sorted(set(problems))
        super().__init__("\n".join(map(str, self.problems)))


def error(where: Location, message: str) -> SpecError:
    return SpecError(Problem(where, message))


class Problems:
    """Gathers problems, so that the user sees all of them at once."""

    def __init__(self) -> None:
        self._found: list[Problem] = []

    def add(self, where: Location, message: str) -> None:
        self._found.append(Problem(where, message))

    @contextmanager
    def collecting(self) -> Iterator[None]:
        try:
            yield
        except SpecError as failure:
            self._found += failure.problems

    def raise_if_any(self) -> None:
        if self._found:
            raise SpecError(*self._found)


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """The message for a name that is not among `known`, with the likeliest fix."""
    choices = sorted(known)
    if close := difflib.get_close_matches(name, choices, n=1):
        return f"unknown {kind} '{name}'; did you mean '{close[0]}'?"
    return f"unknown {kind} '{name}'; expected one of: {', '.join(choices) or '(none)'}"
