"""In dygraph, the state of the parameters that have the same replicas."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import paddle
from paddle.base import framework

from paddle_ext import _arrivals, _devices, _host, _native

from ..arguments.groups import ParamInfo, has_main_grad
from ..buffers.config import StateConfig
from ..buffers.shard import Shard
from ..reduction import guards, overlap
from ..reduction.sharded import ShardedGradients
from ..rule import POWERS, Rule


class FlatState:
    def __init__(self, config: StateConfig) -> None:
        """Communicates nothing, and changes no value."""
        self.config = config
        self._params = [param.handle for param in config.trained]
        with beside(config.params[0].handle):
            created = config.create(self._params, [None] * len(self._params))
        self.handles, self._grad_views = created.state, created.grads or []
        self.sharded: ShardedGradients | None = None
        self._overlap: overlap.Overlap | None = None
        self._unused_homes: dict[int, Any] = {}  # which keeps them in `_arrivals.homes`
        self._may_overlap = overlap.can_pay(config, self.handles)
        if config.master_grad and not config.shards_gradients:
            # Their buffer is another, which the op moves the gradients to.
            pairs = zip(config.trained, self._grad_views, strict=True)
            self._grad_views = [None if param.half else view for param, view in pairs]

    def start(self, kept: Container[int]) -> None:
        """Collective over the replicas. `kept` is as for `ShardedGradients`."""
        self._kept = kept
        for param in self._params:
            _arrivals.listen(param, None)  # an earlier optimizer may not have been collected yet
        if self.config.shards_gradients:
            with beside(self.handles["step"]):
                self.sharded = ShardedGradients(self.config, self.handles, kept)
            guards.guard(self.sharded, self._params)
        else:
            pairs = zip(self._params, self._grad_views, strict=True)
            self._unused_homes = {id(p): view.detach() for p, view in pairs if view is not None}
            _arrivals.homes.update(self._unused_homes)

    def fits(self, config: StateConfig) -> bool:
        """Whether it differs only in settings, rates or decays, which leave the layout alone."""

        def layout(of: StateConfig) -> list[Any]:
            return [of.master_grad, *((id(param.handle), param.dtype) for param in of.trained)]

        return layout(config) == layout(self.config)

    def update(self, grads: Mapping[Any, Any] | None, **inputs: Any) -> Any:
        """Returns found_inf. `grads` replaces the parameters' own, and `inputs` go to the op."""
        if self.sharded:
            return self._update_from_shards(self.sharded, inputs)
        self._unused_homes.clear()
        params, config, are_own = self._params, self.config, grads is None
        if are_own:
            guards.require_gradients(params)
        if config.has_main_grad:
            own = {p: p.main_grad if has_main_grad(p) else p._grad_ivar() for p in params}
            grads = own if grads is None else grads
            are_own = all(grads.get(p) is None or grads[p] is own[p] for p in params)
        given = _native.GradientsOf(params) if grads is None else [grads.get(p) for p in params]
        # Where the reduction overwrites views, every `p.grad` must get the mean alike. A view also
        # spares a float32 gradient its second copy.
        adopt_grad = are_own and (config.reduces_in_place or config.master_grad)
        inputs = {**self.handles, **inputs, "lr_ratios": config.rates(), "adopt_grad": adopt_grad}
        if self._may_overlap and "phase" not in inputs:
            return self._update_with_overlap(given, inputs)
        return config.update(params, given, **inputs).found_inf

    def _update_with_overlap(self, grads: Any, inputs: Mapping[str, Any]) -> Any:
        config = self.config
        steps = config.settings.gradient_accumulation_steps
        call = self.accumulated_steps() + 1
        if call == steps and not self._overlap and overlap.crosses_network(config):
            with beside(self.handles["step"]):
                self._overlap = overlap.Overlap(config, self.handles)
        if call == steps and self._overlap:
            config.update_in_phases(self._params, grads, phase="collect", **inputs)
            self._overlap.reduce()
            result = config.update_in_phases(self._params, grads, phase="reduced", **inputs)
        else:
            result = config.update(self._params, grads, **inputs)
        if self._overlap:
            self._overlap.await_call(reduces=call % steps + 1 == steps)
        return result.found_inf

    def _update_from_shards(self, sharded: ShardedGradients, inputs: Mapping[str, Any]) -> Any:
        sharded.collect()
        try:
            if not sharded.ends_cycle():
                with beside(self.handles["step"]):
                    return paddle.zeros([1], "bool")
            grads, buffers = sharded.operands()
            return self.config.update_in_phases(
                self._params,
                grads,
                phase="sharded",
                acc_steps=1,
                lr_ratios=self.config.rates(),
                **{**self.handles, **inputs, **buffers},
            ).found_inf
        finally:
            sharded.zero()

    def zero_grads(self) -> None:
        """Makes each gradient a zeroed view of the flat buffer, which backward then adds to.

        A parameter that never had a gradient still has none, so that the step leaves it alone.
        """
        if self.sharded:
            return
        for index in _native.gradients_away(self._params, self._grad_views):
            param, view = self._params[index], self._grad_views[index]
            if view is None:
                param._zero_grads()
                continue
            param.clear_gradient(False)
            if param.dtype == view.dtype:
                _arrivals.move_in(param, view)
        for name in ("fp32_fused_grad", *(() if self.config.master_grad else ("fp16_fused_grad",))):
            if (flat := self.handles.get(name)) is not None:
                size = flat.size * flat.element_size()
                _native.zero(_devices.gpu_of(flat.place), flat.data_ptr(), size)

    def start_from_betas_of(self, params: Sequence[ParamInfo]) -> None:
        """As in Paddle, a parameter's powers start from the betas of its first update."""

        def betas(rules: Iterable[Rule]) -> _host.Array:
            return np.array([[getattr(r, beta) for beta in POWERS.values()] for r in rules], "f").T

        trained, rules = self.config.trained, {id(p.handle): p.group.rule for p in params}
        old, new = betas(p.rule for p in trained), betas(rules[id(p.handle)] for p in trained)
        if np.array_equal(old, new):  # which spares a GPU the wait
            return
        with _host.editing():
            powers = [_host.view(self.handles[name]) for name in POWERS]
            is_fresh = (np.array(powers) == old).all(axis=0)
            for power, values in zip(powers, new, strict=True):
                power[is_fresh] = values[is_fresh]

    def accumulated_steps(self) -> int:
        """How many calls of the current cycle have been made."""
        steps = self.config.settings.gradient_accumulation_steps
        return int(self.handles["acc_step"].item()) % steps if steps > 1 else 0

    def laid_out_for(self, config: StateConfig) -> FlatState:
        """Collective over the replicas. The new state goes on where this one is."""
        if self.sharded:
            self.sharded.settle()
        before = Shard((self.config, self.handles))
        after = config.ranks.together(lambda: FlatState(config))
        after.start(self._kept)
        if self.sharded and after.sharded:
            after.sharded.take_over(self.sharded, config.ranks.sum_over_shards)
        config.broadcast([param.handle for param in config.params])
        after.handles["global_scale"] = self.handles["global_scale"]
        with _host.editing():
            _carry_over(before, Shard((config, after.handles)))
        return after


def beside(tensor: Any) -> Any:
    """A context in which new tensors go to this one's device, which may not be the default."""
    gpu = _devices.gpu_of(tensor.place) if tensor._is_initialized() else _devices.current_gpu()
    if gpu == _devices.current_gpu():
        return nullcontext()
    return framework._dygraph_place_guard(
        paddle.CPUPlace() if gpu is None else paddle.CUDAPlace(gpu)
    )


def _carry_over(before: Shard, after: Shard) -> None:
    """Shards have moved, so each parameter's state is put together and cut again, one at a time."""
    moved = {id(piece.param.handle): piece for piece in after.pieces.values()}
    for old in before.pieces.values():
        new = moved[id(old.param.handle)]
        for name, power in old.powers.items():
            new.powers[name][:] = power
        for name, source in old.sharded.items():
            if (target := new.sharded.get(name)) is not None:
                whole = np.zeros(math.prod(old.param.shape), np.float32)
                whole[old.begin : old.end] = source
                target[:] = after.config.ranks.sum_over_shards(whole)[new.begin : new.end]
    after.restore_counters(before.counters())
