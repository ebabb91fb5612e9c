"""Recovers an op's attributes from the numbers in a graph, into which Python has folded them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import numpy as np

from paddle_ext._pir.match.checks import Refusal
from paddle_ext._pir.match.terms import rounded
from paddle_ext_codegen.formula.evaluate import scalar
from paddle_ext_codegen.formula.graph import Node, ordered

# The first operand from the result and the second, and the second from the result and the first.
_INVERSES: dict[str, tuple[Callable[..., float], ...]] = {
    "add": (np.subtract, np.subtract),
    "subtract": (np.add, lambda result, first: first - result),
    "multiply": (np.divide, np.divide),
    "divide": (np.multiply, lambda result, first: first / result),
    "power": (lambda result, second: result ** (1 / second), lambda r, x: np.log(r) / np.log(x)),
}
_UNDO: dict[str, Callable[..., float]] = {
    "negative": np.negative,
    "sqrt": np.square,
    "rsqrt": lambda result: result**-2,
    "exp": np.log,
    "log": np.exp,
}


def solve(numbers: Mapping[Node, float], types: Mapping[str, str], dtype: str) -> dict[str, float]:
    """Attributes for which each of those scalars is its number, as nearly as the graph has it."""
    known: dict[str, float] = {}
    simplest_first = sorted(numbers, key=lambda value: len(ordered([value])))
    with np.errstate(all="ignore"):
        for value in simplest_first * len(types):
            if len(unknown := _attributes(value) - known.keys()) == 1:
                (name,) = unknown
                found = _isolate(value, np.float64(numbers[value]), name, known)
                if found is not None and (found := _stored(found, types[name])) is not None:
                    known[name] = found
    for value, wanted in numbers.items():
        names = " and ".join(sorted(_attributes(value)))
        if _attributes(value) - known.keys():
            raise Refusal(f"{names} cannot be worked out from the number {wanted:g}")
        # Paddle stores some numbers as float32, but one with few digits has lost nothing by that.
        is_rounded = rounded(wanted, "float32") == wanted != rounded(wanted, "float16")
        tolerance = 2**-48 if dtype == "float64" and not is_rounded else 2**-22
        if not math.isclose(scalar(value, known), wanted, rel_tol=tolerance):
            raise Refusal(f"no value of {names} gives the number {wanted:g} and all the others")
        single = scalar(value, known, "float32")
        if dtype != "float64" and not math.isclose(single, wanted, rel_tol=2**-20):
            raise Refusal(f"in float32 the op gets {single:g} from {names}, and not {wanted:g}")
    return known


def _attributes(value: Node) -> set[str]:
    return {each.value for each in ordered([value]) if each.op == "attribute"}


def _isolate(value: Node, result: float, name: str, known: Mapping[str, float]) -> float | None:
    while value.op != "attribute":
        sides = [index for index, arg in enumerate(value.args) if name in _attributes(arg)]
        if value.op in _UNDO:
            result = _UNDO[value.op](result)
        elif value.op == "multiply" and value.args[0] is value.args[1]:
            result = np.sqrt(result)
        elif value.op in _INVERSES and len(sides) == 1:
            other = np.float64(scalar(value.args[1 - sides[0]], known))
            result = _INVERSES[value.op][sides[0]](result, other)
        else:
            return None
        value = value.args[sides[0]]
    return float(result)


def _stored(value: float, kind: str) -> float | None:
    if kind in ("float", "double"):
        return rounded(value, "float32") if kind == "float" else value
    return round(value) if abs(value) < 2**31 - 1 else None
