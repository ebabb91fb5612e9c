"""Compares a pattern with a term.

A part of a pattern is matched once at each term, and looks only as deep as the pattern goes. So
the work at one place does not depend on the size of the program.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .patterns import Constant, Either, Pattern, Step, Variable
from .terms import Outlook, Term, is_float, rounded

_COMMUTATIVE = ("+", "*", "maximum")
_FIXED = {"constant", "full_int_array", "None"}


@dataclass(slots=True)
class Match:
    steps: list[Term]  # operands before their users
    uses: tuple[tuple[Variable, Term], ...]
    bound: dict[Variable, Any]  # what must agree among a variable's uses
    roles: tuple[tuple[Step, Term], ...]  # the steps that have one, with what they matched
    faults: tuple[str, ...]  # what makes it a near miss


_EMPTY = Match([], (), {}, (), ())


class Matcher:
    """If it is `lenient`, a `miss`, a wrong constant or a second input is noted as a fault."""

    def __init__(self, lenient: bool) -> None:
        self._lenient = lenient
        self._known: dict[tuple[Pattern, Term], Sequence[Match]] = {}

    def match(self, pattern: Any, term: Term) -> Sequence[Match]:
        """Every way to match, or those with the fewest faults."""
        if (kind := type(pattern)) is Step or kind is Either:
            if (pattern, term) not in self._known:
                self._known[pattern, term] = self._choose(pattern, term)
            return self._known[pattern, term]
        if kind is Constant:
            return self._constant(pattern, term)
        is_number = term.head == "constant" and term.value is None
        if term.head == "None" or (is_number and pattern.kind == "tensor"):
            return ()
        if pattern.kind == "unused":
            return (_EMPTY,)
        if pattern.kind == "constant" and term.head == "constant":
            same = term.details
        else:
            same = term.exact_copies()[-1] if term.head == "copy" else term
        found = (Match([], ((pattern, term),), {pattern: same}, (), ()),)
        if pattern.definition is None:
            return found
        return self._join(found, self.match(pattern.definition, term))

    def _choose(self, pattern: Pattern, term: Term) -> Sequence[Match]:
        core, steps = term, [term]
        while core.head == "copy":
            steps = [core := core.operands[0], *steps]
        found: list[Match] = []
        for choice, reason, order in viable(pattern, core.outlook, self._lenient):
            matches = self._step(choice, order, steps) if order else self.match(choice, term)
            found += self._join(_fault(reason), matches) if reason and matches else matches
        if not (self._lenient and found[1:]):
            return _distinct(found) if found[4:] else found
        fewest = min([len(each.faults) for each in found])
        best = [each for each in found if len(each.faults) == fewest]
        return [each for i, each in enumerate(best) if all(each.bound != b.bound for b in best[:i])]

    def _step(self, pattern: Step, order: int, steps: list[Term]) -> Sequence[Match]:
        """`steps` is the term, and then the copies that follow it."""
        term, given = steps[0], steps[0].operands
        if order < 0 and given[0] is given[1]:
            return ()
        found: Sequence[Match] = (_EMPTY,)
        for part, operand in zip(pattern.operands, given[::order], strict=False):
            if not (matches := self.match(part, operand)):
                return ()
            if matches[0] is not _EMPTY:
                found = matches if found and found[0] is _EMPTY else self._join(found, matches)
        for name in pattern.attributes:
            value = term.attribute(name)
            attribute = Term(term.terms, "unknown" if value is None else "constant", (), value)
            found = self._join(found, self.match(pattern.attributes[name], attribute))
        role = ((pattern, term),) if pattern.role else ()
        return [Match(m.steps + steps, m.uses, m.bound, m.roles + role, m.faults) for m in found]

    def _constant(self, pattern: Constant, term: Term) -> Sequence[Match]:
        wanted, role = pattern.value, pattern.role
        if term.head == "constant":
            if wanted is ... or term.details == wanted or _rounds_to(wanted, term):
                return (_EMPTY,)
            if role and self._lenient:
                return _fault(f"{role} is {_text(term.details)}, not {_text(wanted)}")
        elif wanted is None and term.head == "None":
            return (_EMPTY,)
        elif self._lenient and role not in ("", "a constant"):  # or any product would be near
            return _fault(f"{role} is not a constant")
        return ()

    def _join(self, lefts: Sequence[Match], rights: Sequence[Match]) -> list[Match]:
        joined = []
        for a in lefts:
            for b in rights:
                bound, faults = {**b.bound, **a.bound}, a.faults + b.faults
                for variable in b.bound:
                    if bound[variable] != b.bound[variable]:
                        faults += (
                            f"it has more than one {variable.name}"
                            if variable.kind != "tensor"
                            else "its parts are computed from different tensors",
                        )
                if self._lenient or not faults:
                    faults = tuple(dict.fromkeys(faults)) if faults[1:] else faults
                    steps, uses, roles = a.steps + b.steps, a.uses + b.uses, a.roles + b.roles
                    joined += [Match(steps, uses, bound, roles, faults)]
        return joined


@functools.lru_cache(4096)
def viable(pattern: Pattern, outlook: Outlook, lenient: bool) -> list[tuple[Any, str, int]]:
    """The choices that have a chance. A step's comes with 1, or with -1 for swapped operands."""
    head, given, exponent = outlook
    found: list[tuple[Any, str, int]] = []
    for choice, reason in pattern.choices:
        if reason and not lenient:
            continue
        if not isinstance(choice, Step):
            found.append((choice, reason, 0))
            continue
        wanted = choice.operands
        if choice.head != head or len(wanted) > len(given) or set(given[len(wanted) :]) - _FIXED:
            continue
        match wanted:
            case (_, Constant(value=number)) if head == "**" and not lenient:
                if exponent is None or not math.isclose(exponent, number, rel_tol=0.01):
                    continue
        for order in (1, -1) if head in _COMMUTATIVE and wanted[0] is not wanted[1] else (1,):
            pairs = zip(wanted, given[::order], strict=False)
            if all(_may_be(part, each, lenient) for part, each in pairs):
                found.append((choice, reason, order))
    return found


def _may_be(pattern: Pattern, head: str, lenient: bool) -> bool:
    choices = (choice for choice, reason in pattern.choices if lenient or not reason)
    return any(not isinstance(choice, Step) or choice.head == head for choice in choices)


def _distinct(matches: list[Match]) -> list[Match]:
    """Otherwise their number would multiply with each use of a shared step."""
    keys = [(each.bound, set(each.steps), set(each.roles)) for each in matches]
    return [each for index, each in enumerate(matches) if keys.index(keys[index]) == index]


def _fault(reason: str) -> Sequence[Match]:
    return (Match([], (), {}, (), (reason,)),)


def _rounds_to(wanted: Any, term: Term) -> bool:
    """Paddle stores many numbers as float32. One that float32 holds must be there exactly."""
    if type(wanted) is not float or type(term.details) is not float or _single(wanted) == wanted:
        return False
    is_near = math.isclose(term.details, wanted, rel_tol=2**-22)  # not so beyond float32's range
    return (is_near and _single(term.details) == _single(wanted)) or (
        is_float(term.dtype) and term.details == rounded(wanted, term.dtype)
    )


@functools.lru_cache(256)
def _single(number: float) -> float:
    return rounded(number, "float32")


def _text(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)
