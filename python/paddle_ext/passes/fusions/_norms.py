"""What the rules for layer_norm and rms_norm share."""

from __future__ import annotations

import math
from typing import Any

from paddle_ext._pir.match import patterns
from paddle_ext._pir.match.checks import Candidate, Refusal
from paddle_ext._pir.match.patterns import ANY_NUMBER, ANYTHING, Pattern, either, miss, op, sqrt
from paddle_ext._pir.match.terms import is_float

x, epsilon = patterns.tensor("x"), patterns.constant("epsilon")
scale, bias = patterns.operand("scale"), patterns.operand("bias")
NOTES = {"scale": "the product after it stays"}

_FLOOR = "epsilon is a lower bound, and is not added"
_LENGTH = "it divides by a vector's length; write x * rsqrt(mean(x * x) + epsilon)"


def mean(values: Pattern) -> Pattern:
    return patterns.mean(values, several_axes=True)


def root_mean_square(values: Pattern, *other_spellings: Pattern) -> Pattern:
    """`sqrt(mean(values ** 2) + epsilon)`, and what is often taken for it."""
    length = either(op("frobenius_norm", values), op("p_norm", values, porder=patterns.exactly(2)))
    square = either(mean(values**2), *other_spellings)
    square = either(
        square,
        # Whose gradient is NaN for a constant row, unlike that of the op.
        miss(sqrt(square) ** 2, "it squares a standard deviation; use var"),
        miss(either(length**2) * ANY_NUMBER, _LENGTH),
        miss(op("mean", ANYTHING), "it averages something other than a square"),
    )
    shifted = either(
        square + epsilon,
        square,
        miss(patterns.maximum(square, ANYTHING), _FLOOR),
        miss(square + epsilon + ANYTHING, "it adds two epsilons; add their sum"),
    )
    length = either(length, length * ANY_NUMBER, length / ANY_NUMBER)
    return either(
        sqrt(shifted),
        miss(sqrt(shifted) + ANYTHING, "epsilon is added outside the square root"),
        miss(patterns.maximum(sqrt(shifted), ANYTHING), _FLOOR),
        miss(either(length, length + ANYTHING, patterns.maximum(length, ANYTHING)), _LENGTH),
    )


def check(found: Candidate) -> dict[str, Any]:
    source, stock = found.inputs["x"], found.step("layer_norm")
    if not (shape := source.shape):
        raise Refusal("its input has no axes")
    axis = found.constants.get("begin_norm_axis", -found.reduced_axes) % len(shape)
    number = found.constants.get("epsilon", 0.0)
    if sum(s.head == "**" and abs(s.operands[1].details) == 0.5 for s in found.steps) > 1:
        raise Refusal("it takes more than one square root")
    if not 0 <= number < math.inf:
        raise Refusal(f"epsilon is {number:g}")
    for index, name in enumerate(("scale", "bias"), 1):
        if not (term := found.inputs.get(name)) or (stock and term is stock.operands[index]):
            continue
        is_input = term.exact_copies()[-1] is source.exact_copies()[-1]
        if is_input or term in found.steps or (axis and term.shape == shape):
            raise Refusal(f"its {name} would be an activation")
        found.require_columns(name, shape, axis)
        if not is_float(term.dtype):
            raise Refusal(f"its {name} is not a tensor of real floats")
    return {"epsilon": float(number), "begin_norm_axis": axis}
