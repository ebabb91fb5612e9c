"""A layer norm, written by hand or Paddle's own, with or without a scale and a bias."""

import functools

from paddle_ext import _ext_ops
from paddle_ext._pir.match.patterns import constant, either, exactly, maximum, miss, op, variance_op
from paddle_ext._pir.match.search import Rule

from ._norms import NOTES, bias, check, epsilon, mean, root_mean_square, scale, x

centered = either(x - mean(x), miss(x, "only some of its parts subtract the mean"))
moments = mean(x**2) - mean(x) ** 2
deviation = root_mean_square(
    centered,
    mean((mean(x) - x) ** 2),
    mean((centered - mean(centered)) ** 2),  # `var` of what is centered already
    variance_op(x, several_axes=True),
    variance_op(centered, several_axes=True),
    moments,
    maximum(moments, exactly(0)),
)
stock = functools.partial(
    op, "layer_norm", x, epsilon=epsilon, begin_norm_axis=constant("begin_norm_axis")
)
scaled = either(
    centered / deviation,
    centered / deviation * scale,
    stock(None, None),
    stock(None, None) * scale,
    stock(scale, None),
)
gain = either(scale / deviation)  # which keeps its factors together
pattern = either(
    scaled + bias,
    x * gain + (bias - mean(x) * gain),
    stock(scale, bias),
    stock(None, bias),
    scaled,
)

RULE: Rule = Rule("layer_norm", pattern, _ext_ops.layer_norm, check, notes=NOTES)
