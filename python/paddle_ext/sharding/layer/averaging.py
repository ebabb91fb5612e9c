"""Averages gradients along the data axis at the end of each backward pass, as `DataParallel` does.

That needs a group of Paddle's, and all the same gradients on every rank, and this does not. It
leaves out the parameters of an optimizer of ours, which averages in its step, and those that are
stored in pieces along the axis, which a trace averages.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import paddle
from paddle.base import core

from paddle_ext import _native, _paddle
from paddle_ext._optimizer.arguments.groups import has_main_grad
from paddle_ext._optimizer.distributed.layout import layout_of

from ..mesh import axes_of
from . import buckets
from .weights import Weights


class Averaging:
    def __init__(self, model: paddle.nn.Layer, weights: Weights) -> None:
        axis, job = weights.data_axis, weights.job
        self._model, self._ranks = model, job.along(job.mesh.ordered([axis] if axis else []))
        self._pieces = {id(w.tensor) for w in weights if axis in axes_of(w.stored)}
        self._can_pause = bool(weights.replicas)  # or else traces average in every pass
        self._hooked: dict[int, Any] = {}
        self._is_wanted, self._is_due, self._is_paused = True, False, False
        self._hook()  # for a sublayer that is called by itself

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
        if paddle.is_grad_enabled():
            self._is_paused = self._can_pause and not self._is_wanted
            self._hook()

    def _hook(self) -> None:
        """All that train, so that every rank comes to average, whichever of them it has used."""
        self._params = self._model.parameters() if self._ranks.size > 1 else []
        for param in self._params if any(map(self._is_left_to_us, self._params)) else ():
            if not param.stop_gradient and id(param) not in self._hooked:
                self._hooked[id(param)] = param
                param._register_backward_hook(functools.partial(_notice, weakref.ref(self)))

    def _is_left_to_us(self, param: Any) -> bool:
        layout = layout_of(param)
        is_others = id(param) in self._pieces or (layout and layout.is_averaged_in_step)
        return not (param.stop_gradient or is_others)

    def _average(self) -> None:
        """A sum that earlier passes have averaged stays as it is, so accumulation is right."""
        self._is_due, was_due = False, self._is_due
        if not was_due or not any(map(self._is_left_to_us, params := self._params)):
            return
        own = [_gradient(p) is not None if self._is_left_to_us(p) else None for p in params]
        said = list(zip(*self._ranks.gather(own), strict=True))
        for param, holders in zip(params, said, strict=True):
            if None in holders and any(holders):
                raise ValueError(f"only some ranks train '{param.name}'. Freeze it on all or none")
        held = [index for index, holders in enumerate(said) if any(holders)]
        small = [index for index in held if buckets.is_small(params[index])]
        with paddle.no_grad(), _paddle.without_casts():
            for indices in (small, *([index] for index in sorted({*held} - {*small}))):
                terms = {index: _term(params[index]) for index in indices}
                for index, mean in buckets.all_reduced(terms, "mean", self._ranks).items():
                    _replace(params[index], mean)


def _notice(reference: weakref.ref[Averaging]) -> None:
    if (averaging := reference()) and not averaging._is_paused:
        averaging._is_due = True
        hook = functools.partial(_native.call_and_raise_later, Averaging._average, averaging)
        core.eager._add_backward_final_hook(hook)


def _gradient(param: Any) -> Any:
    return param.main_grad if has_main_grad(param) else param._grad_ivar()


def _term(param: Any) -> Any:
    if (grad := _gradient(param)) is None:
        return paddle.zeros(param.shape, "float32" if has_main_grad(param) else param.dtype)
    if not grad.is_dense():
        raise TypeError(f"the gradient of '{param.name}' is sparse; use sparse=False")
    return grad


def _replace(param: Any, mean: Any) -> None:
    if has_main_grad(param):
        param.main_grad = mean
        return
    param._unset_fake_empty()  # or the next gradient would replace the mean
    if (grad := param._grad_ivar()) is None:
        param._copy_gradient_from(mean)
    else:  # which may be of another dtype than the parameter
        grad.get_tensor()._share_data_with(mean.get_tensor())
