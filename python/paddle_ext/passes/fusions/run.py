"""Applies the rules to a program."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import paddle

from paddle_ext import _pir
from paddle_ext._pir.match.checks import AfterBackward
from paddle_ext._pir.match.rewrite import rewrite
from paddle_ext._pir.match.search import Rule, find
from paddle_ext._pir.partitioned import fetched_by_plan

from . import layer_norm, rms_norm
from .report import FusionReport, describe

# Where two match the same ops, the earlier one has them: a layer norm holds an RMS norm.
RULES = (layer_norm.RULE, rms_norm.RULE)


def fuse_norms(program: _pir.Program, keep: Iterable[_pir.Value] = ()) -> FusionReport:
    """Rewrites layer norms and RMS norms to `paddle_ext.layer_norm` and `rms_norm`, in place.

    Call it before the backward pass is added. A norm's result stays usable, but the values inside
    it are gone: name in `keep` any that you will need, and that norm is left alone.
    """
    _pir.require_program(program, "fuse_norms")
    _pir.settle(program)
    keep = _checked(program, keep) + fetched_by_plan(program)
    found = find(program, RULES, keep)
    if any(isinstance(each.refusal, AfterBackward) for each in found):
        raise ValueError(
            "fuse_norms must run before the backward pass is added, since that reads the values "
            "inside each norm. Call it before minimize, append_backward, gradients or partition"
        )
    if any(each.candidate for each in found):
        _pir.warn_if_partitioned(program, "fuse_norms", "Call it before partition")
    report = describe(found)
    rewrite(program, found, keep)
    return report


def fuse(
    program: _pir.Program, rules: Sequence[Rule], keep: Sequence[_pir.Value] = ()
) -> FusionReport:
    """Skips what a gradient op reads, as a traced function may call `paddle.grad` itself."""
    report = describe(found := find(program, rules, keep))
    rewrite(program, found, keep)
    return report


def _checked(program: _pir.Program, keep: Iterable[_pir.Value]) -> list[_pir.Value]:
    values = [keep] if isinstance(keep, paddle.pir.Value) else list(keep)
    for value in values:
        if not isinstance(value, paddle.pir.Value):
            raise TypeError(f"fuse_norms: keep takes Values, got a {type(value).__name__}")
    values = [_pir.own_value(program, value) for value in values if value.initialized()]
    if any(value.block.program is not program for value in values):
        raise ValueError("fuse_norms: keep has a value of another program")
    return values
