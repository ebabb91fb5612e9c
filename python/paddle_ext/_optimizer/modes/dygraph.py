"""The optimizer in dygraph."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import repeat
from typing import Any

import paddle
from paddle.amp.auto_cast import amp_global_state
from paddle.base import core

from paddle_ext import _devices, _groups, _host

from ..arguments.groups import Groups, ParamInfo, need_clip, with_master_grad
from ..arguments.settings import Settings
from ..buffers.config import StateConfig
from ..buffers.shard import Shard
from ..distributed import placement
from ..distributed.grid import Grid, shared_between_stages
from ..distributed.ranks import Ranks
from ..reduction.sharded import ShardedGradients
from .flat_state import FlatState, beside
from .same_weights import require_same_weights


class _MidCycleError(RuntimeError):
    """Unlike other RuntimeErrors, it does not come from a collective."""


class DygraphMode:
    """Has one state, and a second for experts, whose replicas are fewer than the others'."""

    def __init__(
        self, settings: Settings, ranks: Ranks, parent: _groups.Group, grid: Grid, groups: Groups
    ) -> None:
        self._settings, self._groups, self._grid = settings, groups, grid
        self._everyone = ranks
        self._rate = math.nan
        self._rate_tensor = None
        self._refusal: Exception | None = None
        self.compare_weights_next()
        params = ranks.together(lambda: self._read_params(trained_before=set()))
        configs = [
            StateConfig(settings, replicas, (), part).with_params(params)
            for replicas, part in placement.divide(settings, ranks, parent, grid, params)
        ]
        used = [config for config in configs if config.trained] or configs[:1]  # which then raises
        self._states = ranks.together(lambda: list(map(FlatState, used)))
        for config in configs:  # last, so that a bad argument leaves the weights as they were
            config.broadcast([param.handle for param in params])
        self._has_experts = self.config.part is not None and any(
            ranks.gather(any(flat.config.experts for flat in self._states))
        )
        if settings.shard_gradients and self._has_experts:
            raise ValueError("shard_gradients=True does not work with experts (no_sync parameters)")
        kept = _edited_by_fleet(grid, params) if settings.shard_gradients else set()
        for flat in self._states:
            flat.start(kept)
        self.set_scale(self.handles["global_scale"])
        self._watch(params)

    @property
    def config(self) -> StateConfig:
        return self._states[0].config

    @property
    def handles(self) -> Mapping[str, Any]:
        return self._states[0].handles

    @property
    def sharded_gradients(self) -> ShardedGradients | None:
        return self._states[0].sharded

    def shard(self) -> Shard:
        return Shard(*((flat.config, flat.handles) for flat in self._states))

    def set_scale(self, scale: Any) -> None:
        scale = self._scalar(scale, "float32") if isinstance(scale, float) else scale
        for flat in self._states:
            flat.handles["global_scale"] = scale

    def follow(self, settings: Settings, groups: Groups) -> None:
        """The next step takes these up, because that may need all ranks."""
        self._settings, self._groups, self._is_stale = settings, groups, True

    def compare_weights_next(self) -> None:
        """Every rank must call it, when all have been given the same weights."""
        self._is_compared = self._everyone.size == 1

    def step(
        self, rate: float, skip: Any, grads: dict[Any, Any] | None, follow: Callable[[], None]
    ) -> Any:
        """Returns found_inf. `grads` replaces the parameters' own, and `follow` reads changes."""
        if not self._is_compared and self._ends_cycle():
            if sharded := self.sharded_gradients:
                sharded.settle()  # as on GPUs a peer may be waiting for this rank in its backward
            require_same_weights(self.config, trained_too=self._grid.cuts_model)
            self._is_compared = True
        params = None
        try:
            follow()
            if self._is_stale or self._params_changed():
                params = self._checked_params()
            if grads is not None and (foreign := grads.keys() - set(self._tensors)):
                raise ValueError(f"'{foreign.pop().name}' is not among the optimizer's parameters")
        except (ValueError, TypeError, _MidCycleError) as error:
            if self._everyone.size == 1:
                raise
            self._refusal = self._refusal or error
        if self._refusal is None:
            if params is not None:
                self._take_up(params)
        elif self._ends_cycle():
            # The others may have no reason to raise, and wait in the step. A rate that is not
            # finite tells them there, and they listen only at the end of an accumulation.
            refusal, self._refusal = self._refusal, None
            with suppress(ValueError, TypeError):
                self._run(math.nan, skip, grads)
            raise refusal
        return self._run(rate, skip, grads)

    def _scalar(self, value: float, dtype: str) -> Any:
        """On the device of the state."""
        with beside(self.handles["step"]):
            return paddle.full([1], value, dtype)

    def flag(self, value: Any) -> Any:
        """As a tensor beside the state. One that is there already is not read, which would wait."""
        if isinstance(value, core.eager.Tensor) and value.dtype == paddle.bool:
            here, there = (_devices.gpu_of(t.place) for t in (self.handles["step"], value))
            if here == there:
                return value
        return self._scalar(bool(value), "bool")

    def refresh(self) -> None:
        """Follows the groups and the parameters. That is collective only if it must be."""
        check = self._checked_params
        self._take_up(check() if self.config.part is None else self._everyone.together(check))

    def refresh_together(self, follow: Callable[[], None]) -> None:
        """A new layout needs all replicas, so none starts on one until all are known to follow."""

        def check() -> list[ParamInfo]:
            follow()
            return self._checked_params()

        def compare() -> None:
            fits = [
                f.config.ranks.gather(f.fits(f.config.with_params(params))) for f in self._states
            ]
            if any(len(set(answers)) > 1 for answers in fits):
                raise ValueError("a parameter was unfrozen, cast or added on only some ranks")

        everyone = self.config.everyone
        params = everyone.together(check)
        everyone.together(compare)
        everyone.together(lambda: self._take_up(params))

    def clear_grad(self, set_to_zero: bool) -> None:
        if sharded := self.sharded_gradients:
            sharded.clear(set_to_zero, lambda: self._clear_params(set_to_zero=False))
        else:
            self._clear_params(set_to_zero)

    def _clear_params(self, set_to_zero: bool) -> None:
        if self._is_stale or self._has_main_grad():
            _clear_main_grads(self._tensors, set_to_zero)
        others = self._frozen if set_to_zero else self._tensors
        if set_to_zero and self._is_stale:
            trained = self._trained_ids()
            others = [param for param in self._tensors if id(param) not in trained]
        for param in others:
            if not param.stop_gradient:
                param.clear_gradient(set_to_zero)
        if set_to_zero:
            for flat in self._states:
                flat.zero_grads()

    @property
    def _tensors(self) -> list[Any]:
        assert self._groups.parameters is not None
        return self._groups.parameters

    def _trained_ids(self) -> set[int]:
        return {id(param.handle) for flat in self._states for param in flat.config.trained}

    def _read_params(self, trained_before: set[int]) -> list[ParamInfo]:
        wide = with_master_grad(self._tensors)
        params = [
            self._groups.info(
                p, trained=id(p) in trained_before or not p.stop_gradient, master_grad=id(p) in wide
            )
            for p in self._tensors
        ]
        _refuse_frozen_aliases(params)
        return params

    def _checked_params(self) -> list[ParamInfo]:
        """As they are now, if the state can follow. Changes and communicates nothing."""
        params = self._read_params(self._trained_ids())
        self._require_placed(params)
        for flat in self._states:
            if flat.accumulated_steps() and not flat.fits(flat.config.with_params(params)):
                raise _MidCycleError(
                    "a parameter was unfrozen, cast or added during a gradient accumulation"
                )
        return params

    def _take_up(self, params: Sequence[ParamInfo]) -> bool:
        """Returns whether that took a new layout."""
        moved = False
        for index, flat in enumerate(self._states):
            config = replace(flat.config, settings=self._settings).with_params(params)
            flat.start_from_betas_of(params)
            if flat.fits(config):
                flat.config = config
            else:
                self._states[index], moved = flat.laid_out_for(config), True
        self._watch(params)
        return moved

    def _params_changed(self) -> bool:
        """In what Paddle's optimizers ask again at every step."""
        return not (
            self._precision_marks() == self._seen_marks
            and all(param.stop_gradient for param in self._frozen)
            and need_clip(self._clippable) == self._clipped
            and all(p.group.decays(p.handle) == p.decayed for p in self._excludable)
        )

    def _watch(self, params: Sequence[ParamInfo]) -> None:
        self._excludable = [p for p in params if p.trained and p.group.exclusions]
        clippable = [p for p in params if p.trained and self._settings.clip]
        self._clippable = [p.handle for p in clippable]
        self._clipped = [p.clipped for p in clippable]
        self._frozen = [p.handle for p in params if not p.trained and 0 not in p.shape]
        self._attributes = [getattr(p.handle, "__dict__", ()) for p in params]
        self._seen_marks, self._is_stale = self._precision_marks(), False

    def _precision_marks(self) -> tuple[bool, int]:
        """Mixed precision may come after the optimizer, and to only some of its parameters."""
        return self._has_main_grad(), len(amp_global_state().model_parameters)

    def _has_main_grad(self) -> bool:
        """Asking each tensor with `hasattr` would cost a step over small ones a tenth more."""
        return any(map(operator.contains, self._attributes, repeat("main_grad")))

    def _require_placed(self, params: Sequence[ParamInfo]) -> None:
        """Who holds what is decided once, as a later change may reach only one stage."""
        if self._everyone.size == 1:
            return
        known = {id(param.handle) for param in self.config.params}
        kinds = {flat.config.experts for flat in self._states}
        for param in params:
            is_own = self.config.part is not None or param.expert or param.distributed
            if (is_own and id(param.handle) not in known) or (
                param.trained and param.expert not in kinds
            ):
                raise ValueError(
                    f"'{param.name}' cannot start training now, because ranks hold different "
                    "stages, pieces or experts. Build a new optimizer, and use save and load"
                )

    def _ends_cycle(self) -> bool:
        """Whether the next call is the one that communicates and updates."""
        return self._states[0].accumulated_steps() + 1 == self._settings.gradient_accumulation_steps

    def _run(self, rate: float, skip: Any, grads: dict[Any, Any] | None) -> Any:
        if rate != self._rate:
            self._rate, self._rate_tensor = rate, self._scalar(rate, "float32")
        if self._has_experts:
            return self._step_with_experts(skip, grads)
        return self._update(0, grads, skip_update=skip)

    def _update(self, index: int, grads: dict[Any, Any] | None, **inputs: Any) -> Any:
        try:
            return self._states[index].update(grads, learning_rate=self._rate_tensor, **inputs)
        except TypeError:
            # The op looks at every dtype anyway, and changes nothing before it has.
            if not self._take_up(self._checked_params()):
                raise
        return self._states[index].update(grads, learning_rate=self._rate_tensor, **inputs)

    def _step_with_experts(self, skip: Any, grads: dict[Any, Any] | None) -> Any:
        """Measures each state's gradients, and then updates all with the norm of the whole."""
        scales = [self._scale_of(flat.config) for flat in self._states]

        def run(phase: str) -> Any:
            for index, scale in enumerate(scales):
                found_inf = self._update(
                    index, grads, phase=phase, global_scale=scale, skip_update=skip
                )
            return found_inf

        if not self._ends_cycle():
            return run("measure")  # which only accumulates
        self._everyone.together(lambda: run("measure"))
        own = [(f.config.experts, _host.view(f.handles["grad_norm"]).item()) for f in self._states]
        norms = dict(pair for pairs in self._everyone.gather(own) for pair in pairs)
        for flat in self._states:
            with _host.editing():
                _host.view(flat.handles["grad_norm"])[:] = math.hypot(*norms.values())
        return run("update")

    def _scale_of(self, config: StateConfig) -> Any:
        """An expert's gradient already adds up the losses of the ranks that sent it tokens."""
        senders = len(self._grid.replicas) / config.ranks.size
        scale = self.handles["global_scale"]
        return scale if senders == 1 or self._settings.is_grad_scaled_by_nranks else scale * senders


def _edited_by_fleet(grid: Grid, params: Sequence[ParamInfo]) -> set[int]:
    """By id, those whose `grad` it sums over other ranks before the step."""
    tensors = [param.handle for param in params]
    shared = shared_between_stages(tensors) if grid.stages > 1 else {}
    return {*shared, *(id(p) for p in tensors if getattr(p, "sequence_parallel", False))}


def _clear_main_grads(params: Sequence[Any], set_to_zero: bool) -> None:
    for param in params:
        if (total := getattr(param, "main_grad", None)) is not None:
            param.main_grad = total.zero_() if set_to_zero else None


def _refuse_frozen_aliases(params: Sequence[ParamInfo]) -> None:
    """A trained parameter moves into the flat buffer, and would leave its alias behind."""
    held = [
        (p.handle.data_ptr(), p) for p in params if p.handle._is_initialized() and p.handle.size
    ]
    moving = {address: param for address, param in held if param.trained}
    for address, param in held:
        if not param.trained and address in moving:
            raise ValueError(
                f"'{param.name}' shares its memory with '{moving[address].name}'. "
                "Tie them by using one parameter in both places"
            )
