"""Reads a formula as sums and products, and finds the parts of it that are one op in Paddle."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from paddle_ext._pir.match.terms import rounded
from paddle_ext_codegen.formula.graph import Kind, Node, node, number, ordered, rebuilt
from paddle_ext_codegen.formula.parser import parse

# A pattern lists every grouping, so longer ones are only found as the formula groups them.
_MOST_FACTORS, _MOST_TERMS = 5, 4

_PADDLE_OPS = {
    "silu": "x * sigmoid(x)",
    "relu": "where(x > 0, x, 0)",
    "gelu": "0.5 * x * (1 + erf(x / sqrt(2)))",
    "approximate gelu": "0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))",
    "softmax": "exp(x - amax(x)) / sum(exp(x - amax(x)))",
    "log_softmax": "x - amax(x) - log(sum(exp(x - amax(x))))",
}

Part = tuple[Node, bool]  # a factor with whether it divides, or a term with whether it is negated


class Product(NamedTuple):
    scalars: tuple[Node, ...]
    factors: tuple[Part, ...]

    @property
    def coefficient(self) -> float:
        return math.prod(each.value for each in self.scalars if each.op == "number")

    @property
    def unknowns(self) -> tuple[Node, ...]:
        """The scalars that depend on attributes."""
        return tuple(each for each in self.scalars if each.op != "number")


@functools.cache
def product(value: Node) -> Product:
    if value.kind is Kind.SCALAR:
        return Product((value,), ())
    whole = Product((), ((value, False),))
    if value.op == "rsqrt":
        return Product((), ((node("sqrt", *value.args), True),))
    if value.op not in ("multiply", "divide", "negative"):
        return whole
    if (power := as_power(value)) and product(power[0]) != ((), ((power[0], False),)):
        return whole
    left, right = product(value.args[0]), product(value.args[-1])
    if value.op == "negative":
        right = product(number(-1))
    elif value.op == "divide":
        inverses = tuple(map(_inverse, right.scalars))
        right = Product(inverses, tuple((each, not divides) for each, divides in right.factors))
    found = Product(left.scalars + right.scalars, left.factors + right.factors)
    return found if len(found.scalars + found.factors) <= _MOST_FACTORS else whole


def as_power(value: Node) -> tuple[Node, int] | None:
    """The base and the exponent of what the parser has made into a product."""
    if value.op != "multiply":
        return None
    x, y = value.args
    if x is y:
        inner = as_power(x)
        return (inner[0], 4) if inner and inner[1] == 2 else (x, 2)
    return (y, 3) if x.op == "multiply" and x.args == (y, y) else None


@functools.cache
def terms(value: Node) -> tuple[Part, ...]:
    if value.kind is Kind.SCALAR or value.op not in ("add", "subtract"):
        return ((value, False),)
    left, right = map(terms, value.args)
    if len(left + right) > _MOST_TERMS:
        left, right = (((arg, False),) for arg in value.args)
    return left + tuple((each, negated != (value.op == "subtract")) for each, negated in right)


def signed(term: Part) -> Node:
    value, negated = term
    if negated and value.op == "number":
        return number(-value.value)
    return node("negative", value) if negated else value


def with_paddle_ops(whole: Product) -> Iterator[Product]:
    """Each way to put a "paddle" node, whose value names an op, in place of some factors."""
    for x in ordered(each for each, _ in whole.factors):
        for name in _PADDLE_OPS if x.kind is Kind.ROW else ():
            definition = product(_definition(name, x))
            missing, others = Counter(map(_normal_part, definition.factors)), []
            for factor in whole.factors:
                missing[_normal_part(factor)] -= 1
                others += [factor] * (missing[_normal_part(factor)] < 0)
            if max(missing.values()) <= 0 and definition.coefficient and not definition.unknowns:
                rest = number(whole.coefficient / definition.coefficient)
                factors = ((node("paddle", x, value=name), False), *others)
                yield Product((rest, *whole.unknowns), factors)


def _inverse(scalar: Node) -> Node:
    if scalar.op == "number" and scalar.value:
        return number(1 / scalar.value)
    return node("divide", number(1), scalar)


@functools.cache
def _definition(name: str, x: Node) -> Node:
    if x is not (generic := node("input", value="x")):
        return rebuilt(_definition(name, generic), lambda each: x if each is generic else each)
    return parse(f"out = {_PADDLE_OPS[name]}", ["x"], {}, ["out"]).outputs["out"]


def _normal_part(part: Part) -> Part:
    return _normal(part[0]), part[1]


@functools.cache
def _normal(value: Node) -> Node:
    """The same node for all orders and groupings of its sums and products."""
    if value.op == "number":
        return number(rounded(value.value, "float32"))
    if len(summed := terms(value)) > 1:
        return node("terms", *sorted((_normal(signed(term)) for term in summed), key=id))
    if value.kind is not Kind.SCALAR and (whole := product(value)) != ((), ((value, False),)):
        parts = [node("factor", _normal(each), value=divides) for each, divides in whole.factors]
        parts += [_normal(number(whole.coefficient)), *whole.unknowns]
        return node("factors", *sorted(parts, key=id))
    return node(value.op, *map(_normal, value.args), value=value.value)
