"""Refuses a trace that would end the process for want of a kernel."""

from __future__ import annotations

import functools

import paddle
from paddle.base import core

from paddle_ext import _pir

from .report import UntraceableError


def require_kernels(program: _pir.Program) -> None:
    """Where eager mode has no bfloat16 kernel, the executor takes oneDNN's, and may crash."""
    if paddle.get_device() != "cpu":
        return
    for op in _pir.walk(program.global_block()):
        values = (*_pir.inputs(op), *_pir.outputs(op))
        dtypes = (x.dtype for x in values if _pir.holds_floats(x))
        if paddle.bfloat16 in dtypes and (kind := _pir.kind(op).rstrip("_")) in _only_in_onednn():
            raise UntraceableError(f"Paddle has no bfloat16 kernel of {kind} for the CPU")


@functools.cache
def _only_in_onednn() -> set[str]:
    plain, onednn = "(CPU, Undefined(AnyLayout), bfloat16)", "(ONEDNN, ONEDNN, bfloat16)"
    kernels = core._get_registered_phi_kernels()
    return {name for name, keys in kernels.items() if onednn in keys and plain not in keys}
