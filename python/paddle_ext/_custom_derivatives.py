"""Makes a higher derivative of a PD_BUILD_OP op right or an error. Paddle may take it for zero.

In dygraph, a hook on the op's results tells `paddle.grad` that it has gone through the op. Reading
the graph would need no hook, but `Tensor.grad_fn` never frees the node that it returns.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import paddle
from paddle.base import core

from paddle_ext._paddle import PADDLE2, patches


class _Limit(NamedTuple):
    left: int  # how many more times a tensor can be differentiated
    error: str


# During a `paddle.grad` that creates a graph, the limited tensors that it has reached, by name.
_reached: ContextVar[dict[str, _Limit] | None] = ContextVar("reached", default=None)
_names: set[str] = set()


def limited(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    _patch()
    _names.add(name)
    if f"{name}_grad_grad" in core.get_all_op_names():
        limit = _Limit(2, f"{name} has no third derivative; only an op with a spec can have one")
    else:
        limit = _Limit(1, f"{name} has no second derivative; give it a PD_BUILD_DOUBLE_GRAD_OP")

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        results = function(*args, **kwargs)
        if paddle.in_dynamic_mode():
            for tensor in paddle.utils.flatten(results):
                _mark(tensor, limit)
        return results

    return call


def _mark(tensor: Any, limit: _Limit) -> None:
    if tensor is not None and not tensor.stop_gradient:
        tensor.register_hook(functools.partial(_note, tensor.name, limit))


def _note(name: str, limit: _Limit, _: Any) -> None:
    if (reached := _reached.get()) is not None:
        reached[name] = min(limit, reached.get(name, limit))


class _Last(paddle.autograd.PyLayer):  # type: ignore[misc]
    """A gradient that cannot be differentiated. With `sources`, no backward pass skips it."""

    @staticmethod
    def forward(context: Any, error: str, gradient: Any, *sources: Any) -> Any:
        context.error = error
        return gradient.clone()

    @staticmethod
    def backward(context: Any, _: Any) -> Any:
        raise NotImplementedError(context.error)


@functools.cache
def _patch() -> None:
    patches.wrap(core.eager, "run_partial_grad", _differentiate)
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


def _differentiate(
    stock: Any, outputs: Any, inputs: Any, grads: Any, retain: bool, create: bool, *rest: Any
) -> Any:
    reached: dict[str, _Limit] = {}
    token = _reached.set(reached if create else None)
    try:
        gradients = stock(outputs, inputs, grads, retain, create, *rest)
    finally:
        _reached.reset(token)
    if len(inputs) == 1:  # the pass has stopped there, short of the op
        reached.pop(inputs[0].name, None)
    if not reached:
        return gradients
    left, error = min(reached.values())
    if left > 1:
        for gradient in gradients:
            _mark(gradient, _Limit(left - 1, error))
        return gradients
    sources = [tensor for tensor in (*outputs, *grads) if tensor is not None]
    return [None if each is None else _Last.apply(error, each, *sources) for each in gradients]
