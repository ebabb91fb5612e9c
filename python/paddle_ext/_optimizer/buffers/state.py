"""Creates the optimizer's state and updates it. The same calls serve dygraph and both IRs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import paddle

from paddle_ext import _ext_ops

from ..arguments.groups import Member
from ..distributed.part import Part
from ..distributed.ranks import Ranks
from ..arguments.settings import Settings

_VIEWS = ("param_out", "master_param_out", "grad_out")
Updated = _ext_ops.DistributedFusedLambResult | _ext_ops.DistributedFusedLambPartResult
FLAT_BUFFERS = ("fp32_fused_param", "fp32_fused_grad", "fp16_fused_param", "fp16_fused_grad")


@dataclass(frozen=True)
class Recipe:
    """Everything about an optimizer that is fixed once its state exists."""

    settings: Settings
    ranks: Ranks
    members: tuple[Member, ...]
    part: Part | None = None
    experts: bool = False  # they have other replicas than the rest, and so a recipe of their own

    def covers(self, member: Member) -> bool:
        return self.part is None or member.expert == self.experts

    def with_members(self, members: Sequence[Member]) -> Recipe:
        """Those that another recipe covers keep their positions, but are not trained here."""
        own = (
            member if self.covers(member) else replace(member, trained=False) for member in members
        )
        return replace(self, members=tuple(own))

    @property
    def everyone(self) -> Ranks:
        """The ranks that hold the whole model between them."""
        return self.part.everyone if self.part else self.ranks

    @cached_property
    def other_parts(self) -> dict[str, Any]:
        """Who holds what, as the update op takes it."""
        if self.part is None or self.part.group_id is None:
            return {}
        regions = [self.part.regions[member.name] for member in self.trained]
        held = {region.index: index for index, region in enumerate(regions)}
        return {
            "part_group_id": self.part.group_id,
            "model_params": [held.get(index, -1) for index in range(self.part.model_size)],
            "copies": [index for index, region in enumerate(regions) if region.is_copy],
        }

    @cached_property
    def trained(self) -> list[Member]:
        return [member for member in self.members if member.trained]

    @property
    def reduces_in_place(self) -> bool:
        return self.ranks.size > 1 and self.settings.gradient_accumulation_steps == 1

    @cached_property
    def decays(self) -> list[float]:
        return [member.group.decay if member.decayed else 0.0 for member in self.trained]


def initialise(
    recipe: Recipe, params: Sequence[Any], grads: Sequence[Any] | None
) -> _ext_ops.DistributedFusedLambInitResult:
    """The lists follow the trained members."""
    settings = recipe.settings
    if not recipe.trained:
        raise ValueError("parameters has nothing to train: all are frozen or get no gradient")
    return _ext_ops.distributed_fused_lamb_init(
        params,
        grads,
        beta1=settings.beta1,
        beta2=settings.beta2,
        apply_weight_decay=[int(member.decayed) for member in recipe.trained],
        alignment=settings.alignment,
        rank=recipe.ranks.shard,
        nranks=recipe.ranks.nshards,
        use_global_beta_pow=False,
    )


def broadcast(recipe: Recipe, params: Sequence[Any]) -> None:
    """Gives the replicas the first one's weights. `params` has a tensor for every member."""
    if recipe.ranks.size == 1:
        return
    pairs = [(m, p) for m, p in zip(recipe.members, params, strict=True) if recipe.covers(m)]
    pairs.sort(key=lambda pair: not pair[0].trained)  # numbered as in the other ops' errors
    _ext_ops.broadcast_parameters_(
        [param for _, param in pairs],
        [member.role for member, _ in pairs],
        recipe.settings.describe(),
        recipe.ranks.ring_ids[0],
    )


def complete(recipe: Recipe, init: _ext_ops.DistributedFusedLambInitResult) -> dict[str, Any]:
    """The state by the update op's argument names."""
    settings, trained = recipe.settings, recipe.trained
    state = {k: v for k, v in init._asdict().items() if v is not None and k not in _VIEWS}
    state["grad_norm"] = filled([1], "float32")
    state["skipped_steps"] = filled([2], "int64")
    if settings.gradient_accumulation_steps > 1:
        state["acc_step"] = filled([1], "int64", on_host=True)
        state["acc_has_grad"] = filled([len(trained)], "bool")
        for group in ("fp32", "fp16"):
            if (flat := state.get(f"{group}_fused_grad")) is not None:
                dtype = "float32" if settings.use_master_acc_grad else flat.dtype
                state[f"{group}_acc_fused_grad"] = filled(flat.shape, dtype)
    return state


def filled(shape: Sequence[int], dtype: Any, value: float = 0, *, on_host: bool = False) -> Any:
    out = None
    if not paddle.framework.in_dynamic_or_pir_mode():
        # The old IR numbers temporaries per program, so the default name is not unique in a scope.
        block = paddle.static.default_main_program().global_block()
        out = block.create_var(name=paddle.utils.unique_name.generate("fused_lamb"), dtype=dtype)
    return paddle.tensor.fill_constant(shape, dtype, value, force_cpu=on_host, out=out)


def update(
    recipe: Recipe, params: Sequence[Any], grads: Any, rates: Sequence[float], **inputs: Any
) -> Updated:
    """The lists follow the trained members, and `inputs` are the op's other arguments."""
    settings, ranks = recipe.settings, recipe.ranks
    is_part = recipe.part is not None
    op = _ext_ops.distributed_fused_lamb_part if is_part else _ext_ops.distributed_fused_lamb
    return op(
        params,
        grads,
        **inputs,
        beta1=settings.beta1,
        beta2=settings.beta2,
        epsilon=settings.epsilon,
        max_global_grad_norm=settings.clip_norm or -1.0,
        clip_after_allreduce=settings.clip_after_allreduce,
        ring_ids=ranks.ring_ids,
        **recipe.other_parts,
        acc_steps=settings.gradient_accumulation_steps,
        use_master_param_norm=settings.use_master_param_norm,
        use_master_acc_grad=settings.use_master_acc_grad,
        is_grad_scaled_by_nranks=settings.is_grad_scaled_by_nranks,
        rank=ranks.rank,
        nranks=ranks.size,
        use_hierarchical_allreduce=ranks.hierarchical,
        lr_ratios=rates,
        weight_decays=recipe.decays,
    )
