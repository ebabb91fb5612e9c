"""Applies the rules to a program."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import paddle

from paddle_ext import _pir
from paddle_ext._pir.match.checks import AfterBackward, Candidate, Refusal
from paddle_ext._pir.match.rewrite import rewrite
from paddle_ext._pir.match.search import Rule, find
from paddle_ext._pir.partitioned import fetched_by_plan

from .. import products
from . import (
    activations,
    attention,
    cross_entropy,
    dropout,
    formula,
    interleaved_rotary,
    layer_norm,
    rms_norm,
)
from .report import FusionReport, describe, describe_products

# Where two match the same ops, the earlier one has them: a layer norm holds an RMS norm.
NORMS = (layer_norm.RULE, rms_norm.RULE)
RULES = (*NORMS, attention.RULE, cross_entropy.RULE)
# Their ops have no GPU kernel, so only a trace on the CPU gets them.
_FOR_CPU_TRACES = (interleaved_rotary.RULE, dropout.RULE)
_NEEDS_TRACE = "only to_static applies that fusion, and never to a program that may be saved"


@dataclass(frozen=True)
class Choice:
    """Which fusions to apply."""

    norms: bool = True
    others: bool = True
    before_partition: bool = False

    def __bool__(self) -> bool:
        return bool(self.norms or self.others)

    def rules(self, for_trace: bool = False) -> list[Rule]:
        rules = [*RULES, *formula.loaded_rules(), *activations.rules()]
        if paddle.get_device() != "cpu":
            rules += _only_reported("its op runs only on the CPU")
        elif self.before_partition:
            _, unfused = _only_reported("the ranks would have to draw and share its whole mask")
            rules += [interleaved_rotary.RULE, unfused]
        else:
            rules += _FOR_CPU_TRACES if for_trace else _only_reported(_NEEDS_TRACE)
        return [rule for rule in rules if (self.norms if rule in NORMS else self.others)]


@functools.cache
def _only_reported(reason: str) -> tuple[Rule, ...]:
    def refuse(_: Candidate) -> None:
        raise Refusal(reason)

    return tuple(replace(rule, check=refuse) for rule in _FOR_CPU_TRACES)


def fuse(program: _pir.Program, keep: Iterable[_pir.Value] = ()) -> FusionReport:
    """Applies every fusion that needs no trace of `to_static` to the program, in place.

    Call it before the backward pass is added. A fusion's result stays usable, but the values inside
    it are gone: name in `keep` any that you will need, and those ops are left alone.
    """
    report = _before_backward("fuse", program, Choice().rules(), keep)
    return report + describe_products(products.leave_all(program, _NEEDS_TRACE))


def fuse_norms(program: _pir.Program, keep: Iterable[_pir.Value] = ()) -> FusionReport:
    """Rewrites layer norms and RMS norms to `paddle_ext.layer_norm` and `rms_norm`, in place.

    Call it before the backward pass is added. A norm's result stays usable, but the values inside
    it are gone: name in `keep` any that you will need, and that norm is left alone.
    """
    return only_norms(_before_backward("fuse_norms", program, NORMS, keep))


def apply(
    program: _pir.Program, rules: Sequence[Rule], keep: Sequence[_pir.Value] = ()
) -> FusionReport:
    """Skips what a gradient op reads, as a traced function may call `paddle.grad` itself."""
    report = describe(found := find(program, rules, keep))
    rewrite(program, found, keep)
    return report


def only_norms(report: FusionReport) -> FusionReport:
    kinds = [rule.name for rule in NORMS]
    fused = [each for each in report.fused if each.kind in kinds]
    return FusionReport(fused, [x for x in report.skipped if x.kind in kinds], "fuse_norms")


def _before_backward(
    name: str, program: _pir.Program, rules: Sequence[Rule], keep: Iterable[_pir.Value]
) -> FusionReport:
    _pir.require_program(program, name)
    _pir.settle(program)
    keep = _checked(name, program, keep) + fetched_by_plan(program)
    found = find(program, rules, keep, only_read=False)
    if late := [each.rule.name for each in found if isinstance(each.refusal, AfterBackward)]:
        raise ValueError(
            f"{name} must run before the backward pass is added, since that reads the values "
            f"inside {late[0]}. Call it before minimize, append_backward, gradients or partition"
        )
    if any(each.candidate for each in found):
        _pir.warn_if_partitioned(program, name, "Call it before partition")
    report = describe(found)
    rewrite(program, found, keep)
    return report


def _checked(name: str, program: _pir.Program, keep: Iterable[_pir.Value]) -> list[_pir.Value]:
    values = [keep] if isinstance(keep, paddle.pir.Value) else list(keep)
    for value in values:
        if not isinstance(value, paddle.pir.Value):
            raise TypeError(f"{name}: keep takes Values, got a {type(value).__name__}")
    values = [_pir.own_value(program, value) for value in values if value.initialized()]
    if any(value.block.program is not program for value in values):
        raise ValueError(f"{name}: keep has a value of another program")
    return values
