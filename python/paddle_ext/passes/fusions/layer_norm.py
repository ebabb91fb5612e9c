"""A layer norm, written by hand or Paddle's own, with or without a scale and a bias."""

import paddle_ext
from paddle_ext._pir.match.patterns import either, exactly, maximum, miss, op
from paddle_ext._pir.match.search import Rule

from ._norms import NOTES, bias, check, mean, root_mean_square, scale, x

centered = either(x - mean(x), miss(x, "only some of its parts subtract the mean"))
moments = mean(x**2) - mean(x) ** 2
deviation = root_mean_square(
    centered,
    mean((mean(x) - x) ** 2),
    mean((centered - mean(centered)) ** 2),  # `var` of what is centered already
    moments,
    maximum(moments, exactly(0)),
)
stock = op("layer_norm", x, None, None)
scaled = either(
    centered / deviation,
    centered / deviation * scale,
    stock,
    stock * scale,
    op("layer_norm", x, scale, None),
)
gain = either(scale / deviation)  # which keeps its factors together
pattern = either(
    scaled + bias,
    x * gain + (bias - mean(x) * gain),
    op("layer_norm", x, scale, bias),
    op("layer_norm", x, None, bias),
    scaled,
)

RULE: Rule = Rule("layer_norm", pattern, paddle_ext.layer_norm, check, notes=NOTES)
