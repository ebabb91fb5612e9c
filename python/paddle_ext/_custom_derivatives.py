"""Makes a higher derivative of a PD_BUILD_OP op right or an error. Paddle may take it for zero."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import paddle
from paddle.base import core

from paddle_ext import _paddle_grad
from paddle_ext._paddle import PADDLE2, patches
from paddle_ext._paddle_grad import Limit

_names: set[str] = set()


def limited(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    _patch()
    _names.add(name)
    if f"{name}_grad_grad" in core.get_all_op_names():
        limit = Limit(2, f"{name} has no third derivative; only an op with a spec can have one")
    else:
        limit = Limit(1, f"{name} has no second derivative; give it a PD_BUILD_DOUBLE_GRAD_OP")

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        results = function(*args, **kwargs)
        if paddle.in_dynamic_mode():
            for tensor in paddle.utils.flatten(results):
                _paddle_grad.mark(tensor, limit)
        return results

    return call


@functools.cache
def _patch() -> None:
    _paddle_grad.watch()
    if not PADDLE2:
        patches.wrap(core, "call_vjp", _call_vjp)


def _call_vjp(stock: Any, op: Any, *others: Any) -> Any:
    """PIR makes constants of a custom op's gradients, and so never notices that it needs theirs."""
    dialect, _, name = op.name().removesuffix("_").partition(".")
    if dialect != "custom_op" or name.removesuffix("_grad") not in _names:
        return stock(op, *others)
    if name not in _names:  # the executor would refuse it, as a "triple grad"
        raise NotImplementedError(
            f"{name.removesuffix('_grad')} has no second derivative in PIR, where Paddle cannot "
            "run a PD_BUILD_DOUBLE_GRAD_OP; move the op to a spec"
        )
    gradients = stock(op, *others)
    for gradient in (each for slot in gradients for each in slot):
        if gradient is not None and gradient.initialized():
            gradient.stop_gradient = False
            if (source := gradient.get_defining_op()).name() == "builtin.split":
                source.operand_source(0).stop_gradient = False
    return gradients
