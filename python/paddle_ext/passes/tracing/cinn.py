"""Keeps eager mode's results under CINN, the compiler that `to_static` uses by default on a GPU.

Before it compiles, Paddle decomposes ops and their gradients into simpler ones, recomputes some of
those in the backward pass, and deletes asserts. Flags turn the first two on without CINN too.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from paddle.base import core
from paddle.jit.dy2static.program_translator import PirPrimHooker

from paddle_ext import _pir
from paddle_ext._paddle import patches
from paddle_ext._pir import facts

# Tested to decompose into what their kernels compute, also at zeros, ties and extremes. Many others
# do not: the gradient of `x ** 0` becomes NaN at 0, and `batch_norm`'s weights get none. Those of
# `divide` and `rsqrt` take a power first, which overflows float16 at everyday values.
DECOMPOSABLE = facts.kinds(
    """add subtract multiply scale cast assign reshape flatten squeeze unsqueeze transpose expand
    tile concat stack slice where sum mean square sqrt exp log sin cos tanh sigmoid relu gelu
    softmax"""
)


@contextlib.contextmanager
def preparing(runner: Any, graph: _pir.Program, our_hook: Any) -> Iterator[None]:
    """While the runner builds its programs. Our hook gets them before Paddle's does."""
    ops = list(_pir.walk(graph.global_block()))
    # Without Paddle's recompute, which would read inputs and weights that may have changed by then.
    runner._hookers = [our_hook, *(x for x in runner._hookers if isinstance(x, PirPrimHooker))]
    if any(_pir.kind(op) == "assert" or _has_open_rank(op) for op in ops):
        runner._backend = getattr(type(runner._backend), "PHI", None)  # None in Paddle 3.0
        del runner._hookers[1:]
    whole = {op.name() for op in ops if _pir.kind(op) not in DECOMPOSABLE}
    config = {
        **core.prim_config,
        "forward_blacklist": whole | core.prim_config["forward_blacklist"],
    }
    with patches.replacing((core, "prim_config", config)), keeping_gradient_ops():
        yield


def keeping_gradient_ops() -> AbstractContextManager[None]:
    stock = core.call_vjp

    def call_vjp(op: _pir.Operation, *others: Any) -> Any:
        if not core._is_bwd_prim_enabled() or _has_sound_formula(op):
            return stock(op, *others)
        core._set_prim_backward_enabled(False)
        try:
            return stock(op, *others)
        finally:
            core._set_prim_backward_enabled(True)

    return patches.replacing((core, "call_vjp", call_vjp))


def _has_open_rank(op: _pir.Operation) -> bool:
    """It may drop a size that its declared result has, and formulas rely on that rank."""
    if _pir.kind(op) != "squeeze":
        return False
    x, axes = op.operands_source()
    return min(x.shape, default=0) < 0 and not _pir.integers(axes)


def _has_sound_formula(op: _pir.Operation) -> bool:
    """For its gradient."""
    kind = _pir.kind(op)
    if kind == "slice":  # that of a single element pads a tensor of the wrong rank
        return bool(op.result(0).ndim)
    if kind in ("sum", "mean"):  # with open sizes, it crashes unless the axes ascend
        x, given = op.operands_source()
        if (axes := _pir.integers(given)) is None:
            return False
        axes = [axis % max(x.ndim, 1) for axis in axes]
        return axes == sorted(axes)
    return kind in DECOMPOSABLE
