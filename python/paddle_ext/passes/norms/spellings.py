"""The ways to write a norm. To add one, add a line.

`+` and `*` match in either order, and casts may sit anywhere. `sqrt`, `rsqrt`, `square` and
`reciprocal` arrive as powers. A name is another row, or else one of the variables below. Where
several lines match equally well, the first wins.
"""

from __future__ import annotations

from typing import NamedTuple


class Miss(NamedTuple):
    """What resembles a norm but is none, for the report to explain."""

    spelling: str
    reason: str


LAYER_NORM_INPUT, RMS_NORM_INPUT = "x", "u"
CONSTANTS = ("length", "fraction")
# These match any value, and `checks` has the last word.
TENSORS = ("scale", "bias", "epsilon", "counted", "total", "other")

_FLOOR = "epsilon is a lower bound, and is not added"
_MAGNITUDE = "it divides by a vector's length; write x * rsqrt(mean(x * x) + epsilon)"

SPELLINGS: dict[str, list[str | Miss]] = {
    "norm": [
        "scaled + bias",
        "x * gain + (bias - average(x) * gain)",
        "layer_norm(x, scale, bias)",
        "layer_norm(x, None, bias)",
        "scaled",
    ],
    "scaled": [
        "unit",
        "unit * scale",
        "top * gain",
        "top * scale * inverse",
        "top * scale / root",
        "layer_norm(x, scale, None)",
    ],
    "gain": ["inverse * scale", "scale / root"],
    "unit": [
        "top * inverse",
        "top / root",
        "layer_norm(x, None, None)",
        "centered * recentered ** -0.5",
        "centered / recentered ** 0.5",
    ],
    "top": ["x - average(x)", "x + average(x) * -1", "u"],
    # `var` of what is centered already. As a `variance`, it would have that for its input.
    "recentered": ["average(squared(centered - average(centered))) + epsilon"],
    "centered": ["x - average(x)"],
    "inverse": ["shifted ** -0.5", "1 / root", "root ** -1", "precision ** 0.5"],
    "precision": ["1 / shifted", "shifted ** -1"],
    "root": [
        "shifted ** 0.5",
        Miss("shifted ** 0.5 + epsilon", "epsilon is added outside the square root"),
        Miss("maximum(shifted ** 0.5, other)", _FLOOR),
        Miss("magnitude", _MAGNITUDE),
        Miss("magnitude + epsilon", _MAGNITUDE),
        Miss("maximum(magnitude, other)", _MAGNITUDE),
    ],
    "magnitude": ["euclidean(top)", "euclidean(top) * fraction", "euclidean(top) / length"],
    "shifted": [
        "variance + epsilon",
        "variance",
        Miss("maximum(variance, other)", _FLOOR),
        Miss("variance + epsilon + other", "it adds two epsilons; add their sum"),
    ],
    "variance": [
        "average(squared(top))",
        "average(squared(average(x) - x))",
        "average(squared(x)) - squared(average(x))",
        "maximum(average(squared(x)) - squared(average(x)), 0)",
        # Whose gradient is NaN for a constant row, unlike that of the op.
        Miss("squared(average(squared(top)) ** 0.5)", "it squares a standard deviation; use var"),
        Miss("squared(euclidean(top)) * fraction", _MAGNITUDE),
        Miss("mean(other)", "it averages something other than a square"),
    ],
    "squared(a)": ["a ** 2", "a * a"],
    "average(a)": [
        "mean(a)",
        "sum(a) / count",
        "sum(a) * fraction",
        Miss("sum(a) / other", "a sum is not divided by its length, as in an unbiased variance"),
        Miss("mean(a) * fraction", "a mean is rescaled, as in an unbiased variance"),
        Miss("unsqueeze(mean(a))", "a mean is taken without keepdim"),
        Miss("sum(a)", "it takes a sum where a norm takes a mean"),
    ],
    "count": ["length", "size(counted)", "numel(counted) / numel(total)"],
}
