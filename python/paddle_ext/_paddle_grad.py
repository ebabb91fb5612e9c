"""Makes `paddle.grad` raise for a derivative that Paddle would get wrong in silence.

A hook on a tensor tells the call that it has gone through that. Reading the graph would need no
hook, but `Tensor.grad_fn` never frees the node that it returns.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn

import paddle
from paddle.base import core

from paddle_ext._paddle import patches


class Limit(NamedTuple):
    left: int  # how many more times a tensor can be differentiated. With 0, no graph can be created
    error: str


class _Call(NamedTuple):
    inputs: Sequence[Any]
    reached: dict[str, Limit]  # the limits of the tensors that it has gone through, by name


_running: ContextVar[_Call | None] = ContextVar("running", default=None)


@functools.cache
def watch() -> None:
    patches.wrap(core.eager, "run_partial_grad", _differentiate)


def is_running() -> bool:
    return _running.get() is not None


def asks_only_for(names: Container[str]) -> bool:
    """Whether a call is running that goes no further back than the tensors with these names."""
    return (call := _running.get()) is not None and all(each.name in names for each in call.inputs)


def mark(tensor: Any, limit: Limit) -> None:
    if tensor is not None and not tensor.stop_gradient:
        tensor.register_hook(functools.partial(note, tensor.name, limit))


def note(name: str, limit: Limit, _: Any = None) -> None:
    """For a hook, which must not raise: that would break a trace's later calls."""
    if (call := _running.get()) is not None:
        call.reached[name] = min(limit, call.reached.get(name, limit))


class Withheld(NamedTuple):
    """Stands for `retain_grads` on a tensor whose own gradient nobody may see."""

    error: str

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(self.error)


class _Last(paddle.autograd.PyLayer):  # type: ignore[misc]
    """A gradient that cannot be differentiated. With `sources`, no backward pass skips it."""

    @staticmethod
    def forward(context: Any, error: str, gradient: Any, *sources: Any) -> Any:
        context.error = error
        return gradient.clone()

    @staticmethod
    def backward(context: Any, _: Any) -> Any:
        raise NotImplementedError(context.error)


def _differentiate(
    stock: Any, outputs: Any, inputs: Any, grads: Any, retain: bool, create: bool, *rest: Any
) -> Any:
    for each in inputs:
        if isinstance(each.retain_grads, Withheld):
            each.retain_grads()
    reached: dict[str, Limit] = {}
    token = _running.set(_Call(inputs, reached))
    try:
        gradients = stock(outputs, inputs, grads, retain, create, *rest)
    finally:
        _running.reset(token)
    if len(inputs) == 1:  # the pass has stopped there, short of the op
        reached.pop(inputs[0].name, None)
    if not (create and reached):
        return gradients
    left, error = min(reached.values())
    if left == 0:
        raise NotImplementedError(error)
    if left > 1:
        for gradient in gradients:
            mark(gradient, Limit(left - 1, error))
        return gradients
    sources = [tensor for tensor in (*outputs, *grads) if tensor is not None]
    return [None if each is None else _Last.apply(error, each, *sources) for each in gradients]
