"""An RMS norm, with or without a scale."""

from paddle_ext import _ext_ops
from paddle_ext._pir.match.patterns import either
from paddle_ext._pir.match.search import Rule

from ._norms import NOTES, check, root_mean_square, scale, x

unit = x / root_mean_square(x)

RULE: Rule = Rule("rms_norm", either(unit * scale, unit), _ext_ops.rms_norm, check, notes=NOTES)
