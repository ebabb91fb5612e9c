"""The language of patterns, in which a formula stands for every usual way to write it.

`+`, `*` and `maximum` match in either order, and a product in any grouping. Casts, copies and
reshapes that change nothing may sit anywhere. To teach all rules a spelling, add it here.
"""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from typing import Any, Literal, TypeGuard

from ..lists import PACK
from .terms import COPIES, KINDS, head_of

_Factors = tuple[tuple["Pattern", bool], ...]  # each with whether it divides


class Pattern:
    factors: _Factors = ()  # if it is a product

    @property
    def choices(self) -> tuple[tuple[Pattern, str], ...]:
        """Its spellings, each with the reason why it is a near miss, if it is one."""
        return ((self, ""),)

    def __add__(self, other: Pattern | float) -> Pattern:
        return _step("+", self, _pattern(other))

    def __sub__(self, other: Pattern | float) -> Pattern:
        negated = _step("*", other, exactly(-1)) if isinstance(other, Pattern) else -other
        return either(_step("-", self, _pattern(other)), self + negated)

    def __rsub__(self, other: float) -> Pattern:
        return _pattern(other) - self

    def __mul__(self, other: Pattern | float) -> Pattern:
        return _product(_factors(self) + _factors(other))

    def __truediv__(self, other: Pattern | float) -> Pattern:
        return _product(_factors(self) + _inverted(_factors(other)))

    def __rtruediv__(self, other: float) -> Pattern:
        return _product(_factors(other) + _inverted(_factors(self)))

    def __neg__(self) -> Pattern:
        return self * exactly(-1)

    def __pow__(self, exponent: float) -> Pattern:
        if exponent in (2, 3):
            return _product(((self, False),) * int(exponent))
        return 1 / self**-exponent if exponent < 0 else _power(self, exponent)

    __radd__, __rmul__ = __add__, __mul__


@dataclass(eq=False)
class Variable(Pattern):
    name: str
    kind: Literal["tensor", "operand", "constant", "result", "unused"]
    definition: Pattern | None = None  # of a result


@dataclass(eq=False)
class Constant(Pattern):
    value: Any  # `...` for any number, and None for an operand that is left out
    role: str = ""  # what the report calls it. Without one, another value is no near miss


class Step(Pattern):
    def __init__(
        self, kind: str, operands: tuple[Pattern, ...], role: str = "", result: int = 0
    ) -> None:
        self.kind, self.operands, self.result = kind, operands, result
        self.head = head_of(kind, result)
        self.role = role  # names what `checks` has to verify about it
        self.attributes: dict[str, Pattern] = {}


class Either(Pattern):
    def __init__(self, choices: tuple[tuple[Pattern, str], ...]) -> None:
        self._choices = choices

    @property
    def choices(self) -> tuple[tuple[Pattern, str], ...]:
        return self._choices


ANYTHING, ANY_NUMBER = Variable("", "unused"), Constant(...)


def tensor(name: str) -> Pattern:
    """An input of real floats. The replacement gets all such in the dtype to compute in."""
    return Variable(name, "tensor")


def operand(name: str) -> Pattern:
    """An input of any dtype and shape, for the rule to check: a mask, labels, a scale."""
    return Variable(name, "operand")


def constant(name: str) -> Pattern:
    """A number or an attribute that the graph fixes. The replacement gets its value."""
    return Variable(name, "constant")


def result(name: str, definition: Pattern) -> Pattern:
    """A step that the replacement returns too, so that other ops may read it."""
    return Variable(name, "result", definition)


@functools.cache
def exactly(value: Any) -> Pattern:
    """As the plain value, but another one is not worth a line in the report."""
    return Constant(value)


def either(*patterns: Pattern) -> Pattern:
    return Either(tuple(choice for pattern in patterns for choice in pattern.choices))


def miss(pattern: Pattern, reason: str) -> Pattern:
    """What resembles a part of the formula but is not it. The report gives the reason."""
    return Either(tuple((each, reason) for each, _ in pattern.choices))


def op(kind: str, /, *operands: Any, result: int = 0, **attributes: Any) -> Pattern:
    """Any op. An operand may be a list, or None. Those not given must be absent.

    Name every attribute, as a value, a `constant` or `ANYTHING`, or each match is refused. `axis`
    counts from the end.
    """
    if kind in COPIES or any(kind in kinds for kinds in KINDS.values() if "clip" not in kinds):
        raise ValueError(f"{kind} is read as arithmetic, so write it as that in a pattern")
    step = Step(kind, tuple(map(_pattern, operands)), "op", result)
    for name, value in attributes.items():
        is_pattern = isinstance(value, Pattern)
        step.attributes[name] = value if is_pattern else Constant(value, f"{name} of {kind}")
    return step


def sqrt(x: Pattern) -> Pattern:
    return x**0.5


def maximum(x: Pattern, y: Pattern | float) -> Pattern:
    return _step("maximum", x, _pattern(y))


@functools.cache
def total(x: Pattern, several_axes: bool = False) -> Pattern:
    """The sum over the last axis, which it keeps. With `several_axes`, over any trailing ones."""
    return Step("sum", (x,), "trailing axes" if several_axes else "last axis")


@functools.cache
def mean(x: Pattern, several_axes: bool = False) -> Pattern:
    """Over the same axes as `total`. Those must agree throughout a match."""
    summed, role = total(x, several_axes), "trailing axes" if several_axes else "last axis"
    direct, elements = Step("mean", (x,), role), op("numel", ANYTHING)
    count = either(ANY_NUMBER, Step("size", (ANYTHING,), role), _step("/", elements, elements))
    unbiased = "as in an unbiased variance"
    return either(
        direct,
        Step("/", (summed, count), "average"),
        Step("*", (summed, ANY_NUMBER), "average"),
        miss(_step("/", summed, ANYTHING), f"a sum is not divided by its length, {unbiased}"),
        miss(_step("*", direct, ANY_NUMBER), f"a mean is rescaled, {unbiased}"),
        miss(op("unsqueeze", direct, ANYTHING), "a mean is taken without keepdim"),
        miss(summed, "it takes a sum in place of a mean"),
    )


@functools.cache
def variance_op(x: Pattern, several_axes: bool = False) -> Pattern:
    """The variance as a CUDA wheel's `var` and `std` take it. Other wheels build a `mean`."""
    biased = Step("var", (x,), "trailing axes" if several_axes else "last axis")
    return either(biased, miss(Step("unbiased var", (x,)), "its variance is unbiased"))


def _pattern(value: Any) -> Pattern:
    if isinstance(value, Pattern):
        return value
    if isinstance(value, list):
        return op(PACK, *value)
    return exactly(None) if value is None else Constant(value, "a constant")


@functools.cache  # equal parts are one object, and so are matched once
def _step(head: str, *operands: Pattern) -> Pattern:
    return Step(head, operands)


@functools.cache
def _power(base: Pattern, exponent: float) -> Pattern:
    return base if exponent == 1 else _step("**", base, Constant(exponent, "an exponent"))


def _factors(value: Pattern | float) -> _Factors:
    return () if value == 1 else (pattern := _pattern(value)).factors or ((pattern, False),)


def _inverted(factors: _Factors) -> _Factors:
    """Paddle divides by a number by multiplying with its inverse."""
    return tuple(
        (Constant(1 / each.value, each.role), False) if _is_number(each) else (each, not divides)
        for each, divides in factors
    )


def _is_number(pattern: Pattern) -> TypeGuard[Constant]:
    return isinstance(pattern, Constant) and pattern.value not in (..., None, 0)


@functools.cache
def _product(factors: _Factors) -> Pattern:
    (first, divides), count = factors[0], len(factors)
    if count == 1 and not divides:
        return first
    choices: dict[Any, Pattern] = {}
    if count == 1:
        choices["inverse"] = _reciprocal(first)
    elif len(set(factors)) == 1 and not divides:
        choices["power"] = _power(first, count)
    for on_right in list(itertools.product((False, True), repeat=count))[1:-1]:
        left = tuple(each for each, goes in zip(factors, on_right, strict=True) if not goes)
        right = tuple(itertools.compress(factors, on_right))
        choices.setdefault(frozenset((left, right)), _step("*", _product(left), _product(right)))
        if all(divides or _is_number(each) for each, divides in right):
            choices[left, right] = _step("/", _product(left), _product(_inverted(right)))
    product = either(*choices.values())
    product.factors = factors
    return product


def _reciprocal(x: Pattern) -> Pattern:
    direct, inside = [], []
    for each, reason in x.choices:
        match each:
            case Step(head="**", operands=(base, Constant(value=exponent))) if not reason:
                direct.append(_power(base, -exponent))
                inside.append(_power(_reciprocal(base), exponent))
    return either(*direct, _step("/", exactly(1), x), _power(x, -1), *inside)
