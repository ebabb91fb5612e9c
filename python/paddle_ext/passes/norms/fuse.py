"""Replaces each norm that `find` approves with our op."""

from __future__ import annotations

from collections.abc import Iterable

import paddle

import paddle_ext
from paddle_ext import _pir
from paddle_ext._pir.partitioned import fetched_by_plan

from .checks import CONSTANT_KINDS, AfterBackward, Fusion
from .find import Norm, find_norms
from .report import Fused, FusionReport, Skipped
from .terms import dtype_of


def fuse_norms(program: _pir.Program, keep: Iterable[_pir.Value] = ()) -> FusionReport:
    """Rewrites layer norms and RMS norms to `paddle_ext.layer_norm` and `rms_norm`, in place.

    Call it before the backward pass is added. A norm's result stays usable, but the values inside
    it are gone: name in `keep` any that you will need, and that norm is left alone.
    """
    _pir.require_program(program, "fuse_norms")
    _pir.settle(program)
    keep = _checked(program, keep) + fetched_by_plan(program)
    norms = find_norms(program, keep)
    if any(norm.fusion is None and isinstance(norm.obstacle, AfterBackward) for norm in norms):
        raise ValueError(
            "fuse_norms must run before the backward pass is added, since that reads the values "
            "inside each norm. Call it before minimize, append_backward, gradients or partition"
        )
    if any(norm.fusion for norm in norms):
        _pir.warn_if_partitioned(program, "fuse_norms", "Call it before partition")
    return rewrite(program, norms, keep)


def rewrite(program: _pir.Program, norms: list[Norm], keep: list[_pir.Value]) -> FusionReport:
    """Fuses those that can be, and reports the rest."""
    report, kept = FusionReport(), set(map(_pir.key, keep))
    if not norms:
        return report
    with _pir.inserting_before(norms[0].root):
        for norm in norms:
            if norm.fusion is None:
                report.skipped.append(Skipped(norm.kind, _pir.where(norm.root), str(norm.obstacle)))
            else:
                report.fused.append(_describe(norm, norm.fusion))
                _replace(program, norm, norm.fusion, kept)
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


def _replace(program: _pir.Program, norm: Norm, fusion: Fusion, kept: set[int]) -> None:
    def may_erase(op: _pir.Operation) -> bool:
        if op.id() in fusion.steps:
            return True
        is_helper = op.id() in fusion.counts or _pir.kind(op) in CONSTANT_KINDS
        return is_helper and _pir.key(op.result(0)) not in kept

    def operand(value: _pir.Value | None, dtype: str | None) -> _pir.Value | None:
        if value is None:
            return None
        value = _pir.current(program, value)  # it may have been another norm's result
        return value if dtype is None else _cast(value, dtype)

    old = norm.output
    paddle.pir.set_insertion_point(old.get_defining_op())
    x = operand(fusion.x, fusion.dtype)
    columns = "float64" if fusion.dtype == "float64" else None
    scale, bias = operand(fusion.scale, columns), operand(fusion.bias, columns)
    if norm.kind == "layer_norm":
        new = paddle_ext.layer_norm(x, scale, bias, fusion.epsilon, fusion.begin_norm_axis)
    else:
        new = paddle_ext.rms_norm(x, scale, fusion.epsilon, fusion.begin_norm_axis)
    new.get_defining_op().callstack = norm.root.callstack
    new = _cast(new, dtype_of(old))
    new.stop_gradient = old.stop_gradient
    if old.persistable:
        new.persistable = True
    _pir.replace(old, new)
    _pir.erase_unused([old], may_erase)


def _cast(value: _pir.Value, dtype: str) -> _pir.Value:
    return value if dtype_of(value) == dtype else paddle.cast(value, dtype)


def _describe(norm: Norm, fusion: Fusion) -> Fused:
    return Fused(
        norm.kind,
        _pir.where(norm.root),
        tuple(fusion.x.shape),
        fusion.begin_norm_axis,
        fusion.epsilon,
        has_scale=fusion.scale is not None,
        has_bias=fusion.bias is not None,
        note=f"the product after it stays: {norm.obstacle}" if norm.obstacle else "",
    )
