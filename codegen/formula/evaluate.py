"""Computes a formula and its gradients with NumPy in float64, as a reference for its kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .derivative import derivative
from .graph import REDUCTIONS, Formula, Length, Node
from .shapes import Shape, output_shapes, sizes

Array = NDArray[np.float64]

_FUNCTIONS: dict[str, Callable[..., Any]] = {  # the others have NumPy's names
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "sum": lambda x: x.sum(-1, keepdims=True),
    "mean": lambda x: x.sum(-1, keepdims=True) / x.shape[-1],
    "amax": lambda x: x.max(-1, keepdims=True, initial=-np.inf),
    "concat": lambda *rows: np.concatenate(np.broadcast_arrays(*rows), -1),
}


def evaluate(formula: Formula, arguments: Mapping[str, Any]) -> dict[str, Array]:
    """The outputs, from the arrays and attributes by name."""
    shapes = {name: np.shape(arguments[name]) for name in formula.inputs}
    wanted = output_shapes(formula, shapes)
    results = _run(formula, arguments, sizes(formula, shapes))
    return {name: value.reshape(wanted[name]) for name, value in results.items()}


def gradients(formula: Formula, arguments: Mapping[str, Any]) -> dict[str, Array]:
    """Each input's gradient by its name. `arguments` also has each `<output>_grad`."""
    shapes = {name: np.shape(arguments[name]) for name in formula.inputs}
    results = _run(derivative(formula), arguments, sizes(formula, shapes))
    return {name: _sum_to(results[f"{name}_grad"], shape) for name, shape in shapes.items()}


def scalar(value: Node, attributes: Mapping[str, float], dtype: str = "float64") -> float:
    """A node that depends on no tensor, computed in that dtype."""
    return float(_run(Formula({}, {"": value}), attributes, {}, dtype)[""])


def _sum_to(gradient: Array, shape: Shape) -> Array:
    full = np.broadcast_to(gradient, np.broadcast_shapes(gradient.shape, shape))
    padded = (1,) * (full.ndim - len(shape)) + shape
    with np.errstate(all="ignore"):
        total: Array = full.sum(tuple(axis for axis, size in enumerate(padded) if size == 1))
    return np.reshape(total, shape)


def _run(
    formula: Formula, arguments: Mapping[str, Any], known: dict[int, int], dtype: str = "float64"
) -> dict[str, Array]:
    def stretched(value: Any, length: Length) -> Array:
        return np.broadcast_to(value, (*np.shape(value)[:-1], known[length.size] * length.pieces))

    def compute(each: Node) -> Any:
        args = [values[arg] for arg in each.args]
        if each.op in (*REDUCTIONS, "part", "concat"):
            args = [stretched(arg, formula.lengths[each.args[0]]) for arg in args]
        match each.op:
            case "input" | "per_row" | "attribute":
                return np.asarray(arguments[each.value], dtype)
            case "flag":
                return bool(arguments[each.value])
            case "number":
                return np.asarray(each.value, dtype)
            case "length":
                return np.float64(known[each.value.size] * each.value.pieces)
            case "stretch":
                return stretched(args[0], each.value)
            case "part":
                return np.split(args[0], each.value[1], -1)[each.value[0]]
        return (_FUNCTIONS.get(each.op) or getattr(np, each.op))(*args)

    values: dict[Node, Any] = {}
    with np.errstate(all="ignore"):
        for each in formula.nodes:
            values[each] = compute(each)
    return {name: np.array(values[output]) for name, output in formula.outputs.items()}
