"""Matches terms against the table of spellings.

A wrong exponent or a second input does not end a match. It is noted as a fault, so that the report
can say why. Each row keeps only its best match at each term, which makes the time linear.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from . import spellings
from .terms import Term

_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**"}
_COMMUTATIVE = ("+", "*", "maximum")
_ANY = "any"
_INPUTS = (spellings.LAYER_NORM_INPUT, spellings.RMS_NORM_INPUT)


class Match(NamedTuple):
    steps: tuple[Term, ...] = ()  # operands before their users
    variables: tuple[tuple[str, Term], ...] = ()
    faults: tuple[str, ...] = ()
    subject: tuple[str, Term] | None = None  # the input's variable, and the origin of its value

    def join(self, other: Match) -> Match:
        faults = self.faults + other.faults
        if self.subject and other.subject and self.subject != other.subject:
            faults += (
                "only some of its parts subtract the mean"
                if self.subject[1] is other.subject[1]
                else "its parts are computed from different tensors",
            )
        return Match(
            self.steps + other.steps,
            self.variables + other.variables,
            faults,
            self.subject or other.subject,
        )

    def bound(self, *names: str) -> list[Term]:
        return [term for name, term in self.variables if name in names]


_Pattern = Callable[[Term], Sequence[Match]]
_Part = tuple[_Pattern, set[str]]  # with its `_heads`
_NOTHING_TO_NOTE = (Match(),)


def match(row: str, term: Term) -> Match | None:
    found = _row(row)(term)
    return found[0] if found else None


@functools.cache
def _row(name: str, argument: str | None = None) -> _Pattern:
    lines = [(_compile(tree, argument), _heads(tree), faults) for tree, faults in _lines(name)]

    @functools.cache
    def lines_for(head: str) -> list[tuple[_Pattern, tuple[str, ...]]]:
        return [(pattern, faults) for pattern, heads, faults in lines if heads & {head, _ANY}]

    def best(term: Term) -> Sequence[Match]:
        result: Sequence[Match] | None = term.matches.get(best)
        if result is not None:
            return result
        result = ()
        for pattern, faults in lines_for(term.head_behind_copies()):
            for found in pattern(term):
                if not result or len(faults + found.faults) < len(result[0].faults):
                    result = (found._replace(faults=faults + found.faults) if faults else found,)
            if result and not result[0].faults:
                break
        term.matches[best] = result
        return result

    return best


def _lines(name: str) -> Iterator[tuple[ast.expr, tuple[str, ...]]]:
    for line in spellings.SPELLINGS.get(name) or spellings.SPELLINGS[f"{name}(a)"]:
        text, faults = (line, ()) if isinstance(line, str) else (line.spelling, (line.reason,))
        yield _parse(text), faults


def _parse(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def _heads(node: ast.expr) -> set[str]:
    """What a term must be to have a chance, which rules out most lines at once."""
    match node:
        case ast.BinOp(_, operator, _):
            return {_OPERATORS[type(operator)]}
        case ast.Call(ast.Name(name)) if f"{name}(a)" not in spellings.SPELLINGS:
            return {name}
        case ast.Name(name) if name not in spellings.SPELLINGS:
            return {_ANY}
        case ast.Name(name) | ast.Call(ast.Name(name)):
            return {head for tree, _ in _lines(name) for head in _heads(tree)}
    return {_ANY}


def _compile(node: ast.expr, argument: str | None) -> _Pattern:
    """`argument` is the text that `a` stands for."""

    def part(operand: ast.expr) -> _Part:
        return _compile(operand, argument), _heads(operand)

    match node:
        case ast.BinOp(left, ast.Pow(), right):
            return _step("**", part(left), (_exponent(ast.literal_eval(right)), {_ANY}))
        case ast.BinOp(left, operator, right):
            return _step(_OPERATORS[type(operator)], part(left), part(right))
        case ast.Call(ast.Name(name), [inner]) if f"{name}(a)" in spellings.SPELLINGS:
            return _row(name, ast.unparse(inner))
        case ast.Call(ast.Name(name), arguments):
            return _step(name, *map(part, arguments))
        case ast.Name("a") if argument is not None:
            return _compile(_parse(argument), None)
        case ast.Name(name):
            return _row(name) if name in spellings.SPELLINGS else _variable(name)
        case ast.Constant(None):
            return lambda term: _NOTHING_TO_NOTE if term.head == "None" else ()
        case _:
            return _literal(ast.literal_eval(node))


def _variable(name: str) -> _Pattern:
    if name in _INPUTS:
        return lambda term: (Match((), ((name, term),), (), (name, term.origin)),)
    if name in spellings.CONSTANTS:
        return lambda term: (Match((), ((name, term),)),) if term.head == "number" else ()
    if name in spellings.TENSORS:
        return lambda term: (Match((), ((name, term),)),) if term.head != "None" else ()
    raise NameError(f"the table of spellings does not define '{name}'")


def _literal(number: float) -> _Pattern:
    return lambda term: _NOTHING_TO_NOTE if term.head == "number" and term.details == number else ()


def _exponent(wanted: float) -> _Pattern:
    def pattern(term: Term) -> Sequence[Match]:
        if term.head != "number":
            return (Match(faults=("an exponent is not a constant",)),)
        if term.details != wanted:
            return (Match(faults=(f"an exponent is {term.details:g}, not {wanted:g}",)),)
        return _NOTHING_TO_NOTE

    return pattern


def _step(head: str, *parts: _Part) -> _Pattern:
    commutes = head in _COMMUTATIVE
    first, *others = (pattern for pattern, _ in parts)
    demands = [(index, heads) for index, (_, heads) in enumerate(parts) if _ANY not in heads]

    def pattern(term: Term) -> Sequence[Match]:
        steps: tuple[Term, ...] = (term,)
        while term.head == "copy":
            term = term.operands[0]
            steps = (term, *steps)
        if term.head != head:
            return ()
        found = []
        given = term.operands
        for operands in (given, given[::-1]) if commutes else (given,):
            # Much cheaper than matching the first operand, only to fail at the second.
            for index, heads in demands:
                if operands[index].head_behind_copies() not in heads:
                    break
            else:
                partial = first(operands[0])
                for index, other in enumerate(others, 1):
                    if partial:
                        rights = other(operands[index])
                        partial = [left.join(right) for right in rights for left in partial]
                found += [Match(each[0] + steps, *each[1:]) for each in partial]
        return found

    return pattern
