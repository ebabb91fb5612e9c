"""This rank's share of the state, parameter by parameter, as arrays (see `_host.view`)."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from paddle_ext import _host
from paddle_ext._host import Array

from ..arguments.groups import ParamInfo
from ..rule import POWERS, Rule
from .config import FLAT_BUFFERS, StateConfig

_UNSHARDED = (*FLAT_BUFFERS, "fp32_acc_fused_grad", "fp16_acc_fused_grad")
COUNTERS = ("step", "skipped_steps", "grad_norm")


@dataclass(frozen=True)
class Piece:
    """The state of elements [begin, end) of a flattened parameter. The range may be empty."""

    param: ParamInfo
    begin: int
    end: int
    sharded: Mapping[str, Array]  # the rule's moments and, for a half parameter, its "master"
    # These two cover the whole parameter.
    powers: Mapping[str, Array]
    accumulated_any: Array | None  # None without gradient accumulation
    # The buffer and the elements of each that is sharded, of each power, and of "accumulated".
    spans: Mapping[str, tuple[Any, slice]]

    @property
    def is_whole(self) -> bool:
        return self.end - self.begin == math.prod(self.param.shape)

    def weight(self) -> Array:
        """For reading: it is a copy if the parameter is strided."""
        return _host.view(self.param.handle, slice(self.begin, self.end))

    def accumulated(self) -> Array:
        """This rank's sum for the whole parameter, or with sharded gradients the mean's piece.

        It leaves a GPU only when asked for.
        """
        return _host.view(*self.spans["accumulated"])

    def reset(self, rule: Rule) -> None:
        """To the state of a parameter that was never updated."""
        for name in rule.moments:
            self.sharded[name][:] = 0
        for name, field in POWERS.items():
            self.powers[name][:] = getattr(rule, field)
        if "master" in self.sharded:
            # Viewed whole, as a load has it: on a GPU, another view would be another copy.
            weight = _host.view(self.param.handle).reshape(-1)
            self.sharded["master"][:] = _host.widen(weight[self.begin : self.end])
        if self.accumulated_any is not None:
            self.accumulated()[:] = self.accumulated_any[:] = 0


class Shard:
    def __init__(self, *states: tuple[StateConfig, Mapping[str, Any]]) -> None:
        """Each state comes with the handles of its tensors. They all keep the same counters."""
        self.config, self.handles = states[0]
        self.in_graph = isinstance(self.handles["step"], str)
        self.pieces: dict[int, Piece] = {}  # by position among all parameters
        self._arrays = []
        for config, handles in states:
            arrays = {k: _host.view(v) for k, v in handles.items() if k not in _UNSHARDED}
            self._arrays.append(arrays)
            self.pieces |= _cut(config, handles, arrays)

    def counters(self) -> dict[str, Any]:
        """The state that belongs to no parameter, as plain values."""
        arrays = self._arrays[0]
        steps = self.config.settings.gradient_accumulation_steps
        return {
            "step": arrays["step"].item(),
            "skipped_steps": arrays["skipped_steps"].tolist(),
            "grad_norm": arrays["grad_norm"].item(),
            "accumulated_steps": arrays["acc_step"].item() % steps if steps > 1 else 0,
            "gradient_accumulation_steps": steps,
            "loss_scale": arrays["global_scale"].item(),
            "nranks": self.config.everyone.size,
            **({"partition": self.config.part.layout} if self.config.part else {}),
            **({"shard_gradients": True} if self.config.shards_gradients else {}),
        }

    def check_counters(self, saved: Mapping[str, Any]) -> None:
        """Half-done sums belong to one rank each and to one cycle length, and cannot be moved."""
        done, now = saved["accumulated_steps"], self.counters()
        if done and saved.get("partition") != now.get("partition"):
            raise ValueError(
                f"it was saved {done} steps into a gradient accumulation, which cannot be carried "
                "to another mesh or sharding. Finish the accumulation as it was saved, and "
                "save again"
            )
        saved, now = ({"shard_gradients": False, **counters} for counters in (saved, now))
        for key in ("nranks", "gradient_accumulation_steps", "shard_gradients"):
            if done and saved[key] != now[key]:
                raise ValueError(
                    f"it was saved {done} steps into a gradient accumulation with {key} = "
                    f"{saved[key]}, which cannot be carried to {key} = {now[key]}. Finish the "
                    "accumulation as it was saved, and save again"
                )

    def restore_counters(self, saved: Mapping[str, Any]) -> None:
        """Call it last: it rescales the accumulated gradients to the present loss scale."""
        for arrays in self._arrays:
            for name in COUNTERS:
                arrays[name][:] = saved[name]
            if "acc_step" in arrays:
                arrays["acc_step"][:] = saved["accumulated_steps"]
        change = self._arrays[0]["global_scale"].item() / saved["loss_scale"]
        if saved["accumulated_steps"] and change != 1:
            for sums in map(Piece.accumulated, self.pieces.values()):
                sums[:] = _host.narrow(_host.widen(sums) * change, sums.dtype)


def _cut(
    config: StateConfig, handles: Mapping[str, Any], arrays: Mapping[str, Array]
) -> dict[int, Piece]:
    ranks, rule = config.ranks, config.settings.rule
    offsets = arrays["fused_param_offsets"].tolist()
    starts = dict(zip(arrays["param_order"].tolist(), offsets, strict=False))
    fp32_size = offsets[sum(not param.half for param in config.trained)]
    # A graph keeps only the masters of that buffer, so they are counted from its end.
    half_shard = (offsets[-1] - fp32_size) // ranks.nshards
    flat = handles["fp32_fused_param"]
    own = math.prod(_host.outline(flat)[0]) - (ranks.nshards - ranks.shard) * half_shard
    masters = _host.view(flat, slice(own, own + half_shard))
    positions = [i for i, param in enumerate(config.params) if param.trained]

    pieces = {}
    for index, param in enumerate(config.trained):
        group_start, group_end = (fp32_size, offsets[-1]) if param.half else (0, fp32_size)
        shard_size = (group_end - group_start) // ranks.nshards
        start, numel = starts[index] - group_start, math.prod(param.shape)
        # Where the shard starts, counted from the parameter's first element.
        first = ranks.shard * shard_size - start
        begin, end = (min(max(edge, 0), numel) for edge in (first, first + shard_size))
        at = max(group_start // ranks.nshards + begin - first, 0)
        moments, one = slice(at, at + end - begin), slice(index, index + 1)
        sharded = {name: arrays[name][moments] for name in rule.moments}
        powers = {name: arrays[name][one] for name in POWERS}
        spans = {name: (handles[name], moments) for name in sharded}
        spans |= {name: (handles[name], one) for name in powers}
        if param.half:
            at = max(begin - first, 0)
            sharded["master"] = masters[at : at + end - begin]
            spans["master"] = (flat, slice(own + at, own + at + end - begin))
        sums = handles.get("fp16_acc_fused_grad" if param.half else "fp32_acc_fused_grad")
        spans["accumulated"] = (sums, slice(start, start + numel))
        if config.shards_gradients:
            at = max(begin - first, 0)
            spans["accumulated"] = (sums, slice(at, at + end - begin))
        has_grad = None if sums is None else arrays["acc_has_grad"][one]
        pieces[positions[index]] = Piece(param, begin, end, sharded, powers, has_grad, spans)
    return pieces
