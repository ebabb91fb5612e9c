"""This rank's share of the state, parameter by parameter, as arrays (see `_host.view`)."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from paddle_ext import _host
from paddle_ext._host import Array

from ..arguments.groups import Member
from .state import FLAT_BUFFERS, Recipe


@dataclass(frozen=True)
class Piece:
    """The state of elements [begin, end) of a flattened parameter. The range may be empty."""

    member: Member
    begin: int
    end: int
    moment1: Array
    moment2: Array
    master: Array | None  # only a half parameter has one of its own
    # These cover the whole parameter.
    beta1_pow: Array
    beta2_pow: Array
    accumulated_any: Array | None  # None without gradient accumulation
    sums: tuple[Any, slice]  # where `accumulated` finds them
    # Where the piece lies in the state's buffers.
    in_moments: slice
    in_masters: slice

    @property
    def is_whole(self) -> bool:
        return self.end - self.begin == math.prod(self.member.shape)

    def sharded(self) -> dict[str, Array]:
        arrays = {"moment1": self.moment1, "moment2": self.moment2}
        return arrays if self.master is None else {**arrays, "master": self.master}

    def weight(self) -> Array:
        """For reading: it is a copy if the parameter is strided."""
        return _host.view(self.member.handle, slice(self.begin, self.end))

    def accumulated(self) -> Array:
        """This rank's sum for the whole parameter, which leaves a GPU only when asked for."""
        return _host.view(*self.sums)


class Shard:
    def __init__(self, recipe: Recipe, handles: Mapping[str, Any]) -> None:
        self.recipe = recipe
        unsharded = (*FLAT_BUFFERS, "fp32_acc_fused_grad", "fp16_acc_fused_grad")
        self._arrays = {k: _host.view(v) for k, v in handles.items() if k not in unsharded}
        self.pieces = self._cut(handles)  # by position among all members

    def counters(self) -> dict[str, Any]:
        """The state that belongs to no parameter, as plain values."""
        arrays = self._arrays
        steps = self.recipe.settings.gradient_accumulation_steps
        return {
            "step": arrays["step"].item(),
            "skipped_steps": arrays["skipped_steps"].tolist(),
            "grad_norm": arrays["grad_norm"].item(),
            "accumulated_steps": arrays["acc_step"].item() % steps if steps > 1 else 0,
            "gradient_accumulation_steps": steps,
            "loss_scale": arrays["global_scale"].item(),
            "nranks": self.recipe.everyone.size,
            **({"partition": self.recipe.part.layout} if self.recipe.part else {}),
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
        for key in ("nranks", "gradient_accumulation_steps"):
            if done and saved[key] != now[key]:
                raise ValueError(
                    f"it was saved {done} steps into a gradient accumulation with {key} = "
                    f"{saved[key]}, which cannot be carried to {key} = {now[key]}. Finish the "
                    "accumulation as it was saved, and save again"
                )

    def restore_counters(self, saved: Mapping[str, Any]) -> None:
        """Call it last: it rescales the accumulated gradients to the present loss scale."""
        for name in ("step", "skipped_steps", "grad_norm"):
            self._arrays[name][:] = saved[name]
        if "acc_step" in self._arrays:
            self._arrays["acc_step"][:] = saved["accumulated_steps"]
        change = self._arrays["global_scale"].item() / saved["loss_scale"]
        if saved["accumulated_steps"] and change != 1:
            for sums in map(Piece.accumulated, self.pieces.values()):
                sums[:] = _host.narrow(_host.widen(sums) * change, sums.dtype)

    def reset(self, piece: Piece) -> None:
        """To the state of a parameter that was never updated."""
        piece.moment1[:] = piece.moment2[:] = 0
        piece.beta1_pow[:] = self.recipe.settings.beta1
        piece.beta2_pow[:] = self.recipe.settings.beta2
        if piece.master is not None:
            # Viewed whole, as a load has it: on a GPU, another view would be another copy.
            weight = _host.view(piece.member.handle).reshape(-1)
            piece.master[:] = _host.widen(weight[piece.begin : piece.end])
        if piece.accumulated_any is not None:
            piece.accumulated()[:] = piece.accumulated_any[:] = 0

    def _cut(self, handles: Mapping[str, Any]) -> dict[int, Piece]:
        arrays, ranks = self._arrays, self.recipe.ranks
        offsets = arrays["fused_param_offsets"].tolist()
        starts = dict(zip(arrays["param_order"].tolist(), offsets, strict=False))
        fp32_size = offsets[sum(not member.half for member in self.recipe.trained)]
        # A graph keeps only the masters of that buffer, so they are counted from its end.
        half_shard = (offsets[-1] - fp32_size) // ranks.nshards
        flat = handles["fp32_fused_param"]
        own = math.prod(_host.outline(flat)[0]) - (ranks.nshards - ranks.shard) * half_shard
        masters = _host.view(flat, slice(own, own + half_shard))
        positions = [i for i, member in enumerate(self.recipe.members) if member.trained]

        pieces = {}
        for index, member in enumerate(self.recipe.trained):
            group_start, group_end = (fp32_size, offsets[-1]) if member.half else (0, fp32_size)
            shard_size = (group_end - group_start) // ranks.nshards
            start, numel = starts[index], math.prod(member.shape)
            # Where the shard starts, counted from the parameter's first element.
            first = group_start + ranks.shard * shard_size - start
            begin, end = (min(max(edge, 0), numel) for edge in (first, first + shard_size))
            at = max(group_start // ranks.nshards + begin - first, 0)
            moments, one = slice(at, at + end - begin), slice(index, index + 1)
            sums = handles.get("fp16_acc_fused_grad" if member.half else "fp32_acc_fused_grad")
            master = max(begin - first, 0)
            pieces[positions[index]] = Piece(
                member,
                begin,
                end,
                arrays["moment1"][moments],
                arrays["moment2"][moments],
                masters[master:][: end - begin] if member.half else None,
                arrays["beta1_pow"][one],
                arrays["beta2_pow"][one],
                None if sums is None else arrays["acc_has_grad"][one],
                (sums, slice(start - group_start, start - group_start + numel)),
                moments,
                slice(own + master, own + master + end - begin),
            )
        return pieces
