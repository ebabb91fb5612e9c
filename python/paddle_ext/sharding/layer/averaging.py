"""Averages gradients over the replicas at the end of each backward pass, as `DataParallel` does.

That needs a group of Paddle's, and all the same gradients on every rank, and this does not. It
leaves out the parameters of an optimizer of ours, which averages in its step.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import paddle
from paddle.base import core

from paddle_ext import _ext_ops, _paddle
from paddle_ext._optimizer.arguments.groups import has_main_grad
from paddle_ext._optimizer.distributed.layout import layout_of
from paddle_ext._optimizer.distributed.ranks import Ranks


class Averaging:
    def __init__(self, model: paddle.nn.Layer, replicas: Ranks) -> None:
        self._model, self._replicas = model, replicas
        self._params: list[Any] = []
        self._hooked: dict[int, Any] = {}
        self._is_wanted, self._is_due, self._is_paused = True, False, False

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """The backward pass of a call made inside leaves each rank its own gradients."""
        before, self._is_wanted = self._is_wanted, False
        try:
            yield
        finally:
            self._is_wanted = before

    def prepare(self) -> None:
        """At each call, as a parameter may have been unfrozen."""
        if self._replicas.size == 1 or not paddle.is_grad_enabled():
            return
        self._is_paused = not self._is_wanted
        self._params = [param for param in self._model.parameters() if _is_left_to_us(param)]
        for param in self._params:
            if id(param) not in self._hooked:
                self._hooked[id(param)] = param
                param._register_backward_hook(functools.partial(_notice, weakref.ref(self)))

    def _average(self) -> None:
        """A sum that earlier passes have averaged stays as it is, so accumulation is right."""
        if not self._is_due:
            return
        self._is_due = False
        own = list(map(_gradient, self._params))
        held = zip(*self._replicas.gather([grad is not None for grad in own]), strict=True)
        with paddle.no_grad(), _paddle.without_casts():
            for param, grad, holders in zip(self._params, own, held, strict=True):
                if any(holders):
                    self._replace(param, grad)

    def _replace(self, param: Any, grad: Any) -> None:
        if grad is None:
            grad = paddle.zeros(param.shape, "float32" if has_main_grad(param) else param.dtype)
        elif not grad.is_dense():
            raise TypeError(f"the gradient of '{param.name}' is sparse; use sparse=False")
        mean = _ext_ops.all_reduced(grad, "mean", self._replicas.ring_ids[0], self._replicas.size)
        if has_main_grad(param):
            param.main_grad = mean
            return
        param._unset_fake_empty()  # or the next gradient would replace the mean
        if param._grad_ivar() is None:
            param._copy_gradient_from(mean)
        else:  # which may be of another dtype than the parameter
            grad.get_tensor()._share_data_with(mean.get_tensor())


def _notice(reference: weakref.ref[Averaging]) -> None:
    if (averaging := reference()) and averaging._params and not averaging._is_paused:
        averaging._is_due = True
        core.eager._add_backward_final_hook(averaging._average)


def _is_left_to_us(param: Any) -> bool:
    layout = layout_of(param)
    return not param.stop_gradient and not (layout and layout.is_averaged_in_step)


def _gradient(param: Any) -> Any:
    return param.main_grad if has_main_grad(param) else param._grad_ivar()
