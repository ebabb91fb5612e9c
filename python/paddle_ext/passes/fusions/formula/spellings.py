"""Turns a formula into a pattern, which has every usual way to write it in Paddle's ops."""

from __future__ import annotations

import functools
import itertools
import operator
from typing import Any

from paddle_ext._pir.match import patterns
from paddle_ext._pir.match.patterns import ANYTHING, Constant, Pattern, Step, either, miss, op
from paddle_ext_codegen.formula.graph import Kind, Node, node, number, ordered

from . import algebra
from .algebra import Part, Product

_MOST_FORMS = 12
_COMPARISONS = {  # the op, and that with its operands swapped
    "less": ("less_than", "greater_than"),
    "less_equal": ("less_equal", "greater_equal"),
    "equal": ("equal", "equal"),
    "not_equal": ("not_equal", "not_equal"),
    "minimum": ("minimum", "minimum"),
}
_RELU = "relu has no gradient at 0, where maximum has a half; write where(x > 0, x, 0)"


class Spellings:
    def __init__(self, result: Node) -> None:
        self.scalars: dict[str, Node] = {}  # what each `constant` of the pattern stands for
        self.parts: dict[Pattern, tuple[int, int]] = {}  # the index and count that a cut must have
        self._of = functools.cache(self._spell)
        self._factor = functools.cache(self._spell_factor)
        self._sum = functools.cache(self._spell_sum)
        self.pattern = self._of(result)

    def _spell(self, value: Node) -> Pattern:
        if value.op == "number":
            return (
                patterns.exactly(-1) if value.value == -1 else Constant(value.value, "a constant")
            )
        if value.kind is Kind.SCALAR:
            names = sorted(each.value for each in ordered([value]) if each.op == "attribute")
            name = value.value or f"number {len(self.scalars) + 1}, from {' and '.join(names)},"
            self.scalars[name] = value
            return patterns.constant(name)
        forms = [algebra.product(value)]
        for form in forms:
            for other in (*algebra.with_paddle_ops(form), *_without_sigmoid(form), _folded(form)):
                if other not in forms and len(forms) < _MOST_FORMS:
                    forms.append(other)
        choices = list(dict.fromkeys(map(self._product, forms)))
        return choices[0] if len(choices) == 1 and not choices[0].factors else either(*choices)

    def _product(self, form: Product) -> Pattern:
        parts = [1 / self._factor(x) if divides else self._factor(x) for x, divides in form.factors]
        parts += [self._of(each) for each in form.scalars if each is not number(1)]
        return functools.reduce(operator.mul, parts)

    def _spell_sum(self, terms: tuple[Part, ...]) -> Pattern:
        if len(terms) == 1:
            return self._of(algebra.signed(terms[0]))
        if all(value.kind is Kind.SCALAR for value, _ in terms):  # which Python has added up
            total = functools.reduce(lambda a, b: node("add", a, b), map(algebra.signed, terms))
            if any(each.op == "attribute" for each in ordered([total])):
                return self._of(total)
            return self._of(number(sum(algebra.signed(term).value for term in terms)))
        choices: list[Pattern] = []
        for on_right in list(itertools.product((False, True), repeat=len(terms)))[1:-1]:
            left = self._sum(tuple(t for t, goes in zip(terms, on_right, strict=True) if not goes))
            right = list(itertools.compress(terms, on_right))
            if not on_right[0]:
                choices.append(left + self._sum(tuple(right)))
            if any(negated for _, negated in right):
                flipped = self._sum(tuple((value, not negated) for value, negated in right))
                choices.append(Step("-", (left, flipped)))
                rest = [t for t, goes in zip(terms, on_right, strict=True) if not goes]
                if len(right) > 1 and all(value.kind is Kind.SCALAR for value, _ in rest):
                    choices.append(left + either(-flipped))  # Paddle's form of 1 - (x + y)
        return either(*choices)

    def _spell_factor(self, value: Node) -> Pattern:
        if value.op == "input":
            return patterns.tensor(value.value)
        if value.op == "result":
            return patterns.result(value.value, self._of(*value.args))
        if value.op in ("add", "subtract"):
            return self._sum(algebra.terms(value))
        if power := algebra.as_power(value):
            return either(functools.reduce(operator.mul, [self._of(power[0])] * power[1]))
        args = [self._of(arg) for arg in value.args]
        x, y = args[0], args[-1]
        match value.op:
            case "multiply" | "divide" | "negative":  # too long to regroup
                return either({"multiply": x * y, "divide": x / y, "negative": -x}[value.op])
            case "sqrt":
                return patterns.sqrt(x)
            case "power" if value.args[1].op == "number":
                return either(x ** value.args[1].value)
            case "power":
                return Step("**", (x, y))
            case "maximum" if number(0) in value.args:
                other = y if value.args[0] is number(0) else x
                return either(patterns.maximum(x, y), miss(op("relu", other), _RELU))
            case "maximum":
                return patterns.maximum(x, y)
            case "sum":
                return patterns.total(x)
            case "mean":
                return patterns.mean(x)
            case "amax":
                return either(*(op(kind, x, axis=-1, keepdim=True) for kind in ("amax", "max")))
            case "and" | "or" | "not":
                orders = dict.fromkeys([tuple(args), tuple(args[::-1])])
                kinds = (f"logical_{value.op}", f"bitwise_{value.op}")
                return either(*(op(kind, *order) for kind in kinds for order in orders))
            case "concat":
                return op("concat", args, axis=-1)
            case "part":
                return self._part(x, *value.value)
            case "paddle":
                return _paddle_op(value.value, x)
        if kinds_of := _COMPARISONS.get(value.op):
            return either(op(kinds_of[0], x, y), op(kinds_of[1], y, x))
        return op(value.op, *args)

    def _part(self, x: Pattern, index: int, count: int) -> Pattern:
        bounds: dict[str, Any] = dict.fromkeys(("axes", "starts", "ends", "infer_flags"), ANYTHING)
        sliced = op("slice", x, decrease_axis=Constant([]), **bounds)
        by_sizes = op("split", x, sections=ANYTHING, axis=-1)
        self.parts |= dict.fromkeys((sliced, by_sizes), (index, count))
        lists = either(by_sizes, op("split_with_num", x, num=count, axis=-1))
        return either(op("builtin.split", lists, result=index), sliced)


def _paddle_op(name: str, x: Pattern) -> Pattern:
    if name.endswith("gelu"):
        return op("gelu", x, approximate=name != "gelu")
    if name.endswith("softmax"):
        return op(name, x, axis=-1)
    return either(op("silu", x), op("swish", x)) if name == "silu" else op(name, x)


def _without_sigmoid(form: Product) -> list[Product]:
    """Only this way round: a formula that spells it with exp may overflow where Paddle does not."""
    found = []
    for index, (value, divides) in enumerate(form.factors):
        if value.op == "sigmoid" and not divides:
            inverse = node("add", number(1), node("exp", node("negative", *value.args)))
            factors = (*form.factors[:index], (inverse, True), *form.factors[index + 1 :])
            found.append(Product(form.scalars, factors))
    return found


def _folded(form: Product) -> Product:
    """As when Python multiplies the scalars before Paddle sees them."""
    scalars = [number(form.coefficient)] * (form.coefficient != 1) + list(form.unknowns)
    if not scalars:
        return Product((), form.factors)
    return Product((functools.reduce(lambda a, b: node("multiply", a, b), scalars),), form.factors)
