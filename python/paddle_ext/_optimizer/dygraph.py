"""The optimizer in dygraph."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import paddle
from paddle.base import core, framework

from paddle_ext import _devices, _host, _native

from . import state
from .members import Groups, rate_reader
from .ranks import Ranks
from .settings import Settings
from .shard import Shard


class DygraphTrainer:
    def __init__(self, settings: Settings, ranks: Ranks, groups: Groups) -> None:
        assert groups.parameters is not None
        self._groups = groups
        self._params = groups.parameters
        self._rate = math.nan
        self._rate_tensor = None
        self._build(settings, ranks, [not param.stop_gradient for param in self._params])

    def _build(self, settings: Settings, ranks: Ranks, trained: list[bool]) -> None:
        pairs = list(zip(self._params, trained, strict=True))
        members = tuple(self._groups.member(param, trained=flag) for param, flag in pairs)
        _refuse_frozen_aliases(pairs)
        recipe = state.Recipe(settings, ranks, members)
        with _beside(self._params[0]):
            self.handles, init = state.create(recipe, self._params, [None] * sum(trained))
        self.recipe = recipe
        self._trained = [param for param, flag in pairs if flag]
        self._rates = rate_reader(recipe.trained, self._trained)
        self._frozen = [param for param, flag in pairs if not flag]
        self._grad_views = init.grad_out or []

    def step(
        self, rate: float, clip_norm: float | None, skip: Any, grads: dict[Any, Any] | None
    ) -> Any:
        """Returns found_inf. `grads` replaces the parameters' own gradients."""
        if not all(param.stop_gradient for param in self._frozen):
            self.refresh()
        if grads is not None and (foreign := grads.keys() - set(self._params)):
            raise ValueError(f"'{foreign.pop().name}' is not among the optimizer's parameters")
        if clip_norm != self.recipe.settings.clip_norm:
            self.recipe = replace(
                self.recipe, settings=replace(self.recipe.settings, clip_norm=clip_norm)
            )
        if rate != self._rate:
            self._rate, self._rate_tensor = rate, self.scalar(rate, "float32")
        try:
            return self._update(skip, grads)
        except TypeError:
            # The op looks at every dtype anyway, and changes nothing before it has.
            if not self.refresh():
                raise
        return self._update(skip, grads)

    def scalar(self, value: float, dtype: str) -> Any:
        """On the device of the state."""
        with _beside(self.handles["moment1"]):
            return paddle.full([1], value, dtype)

    def flag(self, value: Any) -> Any:
        """As a tensor beside the state. One that is there already is not read, which would wait."""
        if isinstance(value, core.eager.Tensor) and value.dtype == paddle.bool:
            here, there = (_devices.gpu_of(t.place) for t in (self.handles["moment1"], value))
            if here == there:
                return value
        return self.scalar(bool(value), "bool")

    def _update(self, skip: Any, grads: dict[Any, Any] | None) -> Any:
        params = self._trained
        return state.update(
            self.recipe,
            params,
            _native.GradientsOf(params) if grads is None else [grads.get(p) for p in params],
            self._rates(),
            **self.handles,
            learning_rate=self._rate_tensor,
            skip_update=skip,
            # Where the reduction overwrites views, every `p.grad` must get the mean alike.
            adopt_grad=grads is None and self.recipe.reduces_in_place,
        ).found_inf

    def refresh(self) -> bool:
        """Lays the state out again if a parameter was unfrozen or cast, and says whether it did."""
        old = self.recipe
        pairs = list(zip(old.members, self._params, strict=True))
        trained = [member.trained or not param.stop_gradient for member, param in pairs]
        if trained == [member.trained for member in old.members] and all(
            member.dtype == _host.dtype_name(param.dtype) for member, param in pairs
        ):
            return False
        before, scale = Shard(old, self.handles), self.handles["global_scale"]
        if before.counters()["accumulated_steps"]:
            raise RuntimeError("a parameter was unfrozen or cast during a gradient accumulation")
        self._build(old.settings, old.ranks, trained)
        self.handles["global_scale"] = scale
        with _host.editing():
            _carry_over(before, Shard(self.recipe, self.handles))
        return True

    def clear_grad(self, set_to_zero: bool) -> None:
        for param in self._frozen if set_to_zero else self._params:
            if not param.stop_gradient:
                param.clear_gradient(set_to_zero)
        if set_to_zero:
            _zero_in_place(self._trained, self._grad_views)


def _beside(tensor: Any) -> Any:
    """A context in which new tensors go to this one's device, which may not be the default."""
    gpu = _devices.gpu_of(tensor.place) if tensor._is_initialized() else _devices.current_gpu()
    if gpu == _devices.current_gpu():
        return nullcontext()
    return framework._dygraph_place_guard(
        paddle.CPUPlace() if gpu is None else paddle.CUDAPlace(gpu)
    )


def _refuse_frozen_aliases(pairs: Sequence[tuple[Any, bool]]) -> None:
    """A trained parameter moves into the flat buffer, and would leave its alias behind."""
    held = [(p.data_ptr(), p, trained) for p, trained in pairs if p._is_initialized() and p.size]
    moving = {address: param for address, param, trained in held if trained}
    for address, param, trained in held:
        if not trained and address in moving:
            raise ValueError(
                f"'{param.name}' shares its memory with '{moving[address].name}'. "
                "Tie them by using one parameter in both places"
            )


def _zero_in_place(params: Sequence[Any], views: Sequence[Any]) -> None:
    """Makes each gradient a zeroed view of the flat buffer, which backward then adds to.

    A parameter that never had a gradient still has none, so that the step leaves it alone.
    """
    for param, view, grad in zip(params, views, core.eager.get_all_grads(params), strict=True):
        if grad is None:
            continue
        if not (grad.is_dense() and grad.data_ptr() == view.data_ptr()):
            if param.dtype != view.dtype:
                param.clear_gradient(False)
                continue
            # A tensor of its own, because clear_gradient takes the memory from the one it is given.
            fresh = paddle.empty([0], view.dtype)
            fresh.get_tensor()._share_data_with(view.get_tensor())
            param.clear_gradient(False)
            param._copy_gradient_from(fresh)
        param._zero_grads()


def _carry_over(before: Shard, after: Shard) -> None:
    """Shards have moved, so each parameter's state is put together and cut again, one at a time."""
    for position, old in before.pieces.items():
        new = after.pieces[position]
        new.beta1_pow[:], new.beta2_pow[:] = old.beta1_pow, old.beta2_pow
        for name, source in old.sharded().items():
            if (target := new.sharded().get(name)) is not None:
                whole = np.zeros(math.prod(old.member.shape), np.float32)
                whole[old.begin : old.end] = source
                target[:] = after.recipe.ranks.sum_over_shards(whole)[new.begin : new.end]
    after.restore_counters(before.counters())
