"""The reference of an op that has a formula."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from paddle_ext_codegen.formula.evaluate import evaluate


def reference_of(op: Callable[..., Any]) -> Callable[..., Any]:
    """It takes the op's own arguments, and computes the formula with NumPy in float64."""
    schema = getattr(op, "_schema", None)
    if schema is None or (formula := schema.formula) is None:
        raise TypeError(
            f"check_op: {getattr(op, '__name__', op)} is not an op with a formula, so give its "
            "reference in NumPy as the second argument"
        )

    def reference(*args: Any, **kwargs: Any) -> list[Any]:
        bound = inspect.signature(op).bind(*args, **kwargs)
        bound.apply_defaults()
        names = (*formula.inputs, *formula.attributes)
        given = dict(zip(names, bound.arguments.values(), strict=True))
        singles = [name for name, kind in formula.attributes.items() if kind == "float"]
        results = evaluate(formula, given | {name: np.float32(given[name]) for name in singles})
        return [results[slot.name] for slot in schema.outputs if not slot.intermediate]

    return reference
