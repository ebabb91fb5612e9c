"""Creates the optimizer's state and updates it. The same calls serve dygraph and both IRs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import paddle

from paddle_ext import _ext_ops
from paddle_ext._groups import ALONE

from .members import Member
from .part import Part
from .ranks import Ranks
from .settings import Settings

_VIEWS = ("param_out", "master_param_out", "grad_out")
FLAT_BUFFERS = ("fp32_fused_param", "fp32_fused_grad", "fp16_fused_param", "fp16_fused_grad")


@dataclass(frozen=True)
class Recipe:
    """Everything about an optimizer that is fixed once its state exists."""

    settings: Settings
    ranks: Ranks
    members: tuple[Member, ...]
    part: Part | None = None

    @property
    def everyone(self) -> Ranks:
        """The ranks that hold the whole model between them."""
        return self.part.everyone if self.part else self.ranks

    @cached_property
    def ring_ids(self) -> tuple[int, ...]:
        if self.part is None or self.part.group_id is None:
            return self.ranks.ring_ids
        regions, (replicas,) = self.part.regions, self.ranks.ring_ids
        copies = [i for i, member in enumerate(self.trained) if regions[member.name].is_copy]
        return (replicas, replicas, ALONE, self.part.group_id, *copies)

    @cached_property
    def trained(self) -> list[Member]:
        return [member for member in self.members if member.trained]

    @property
    def reduces_in_place(self) -> bool:
        return self.ranks.size > 1 and self.settings.gradient_accumulation_steps == 1

    @cached_property
    def decays(self) -> list[float]:
        return [member.group.decay if member.decayed else 0.0 for member in self.trained]


def create(
    recipe: Recipe, params: Sequence[Any], grads: Sequence[Any] | None
) -> tuple[dict[str, Any], _ext_ops.DistributedFusedLambInitResult]:
    """The state by the update op's argument names, and the init op's outputs.

    `params` has a tensor for every member, and `grads` one for every trained member.
    """
    settings, ranks, trained = recipe.settings, recipe.ranks, recipe.trained
    if not trained:
        raise ValueError("parameters has nothing to train: all are frozen or get no gradient")
    initialise = partial(
        _ext_ops.distributed_fused_lamb_init,
        [param for member, param in zip(recipe.members, params, strict=True) if member.trained],
        grads,
        beta1=settings.beta1,
        beta2=settings.beta2,
        apply_weight_decay=[int(member.decayed) for member in trained],
        alignment=settings.alignment,
        rank=ranks.shard,
        nranks=ranks.nshards,
        use_global_beta_pow=False,
    )
    init = ranks.together(initialise) if paddle.in_dynamic_mode() else initialise()
    # After init, which changes no value, so that a bad argument leaves the weights as they were.
    if ranks.size > 1:
        frozen = [p for member, p in zip(recipe.members, params, strict=True) if not member.trained]
        _ext_ops.broadcast_parameters_(
            [*init.param_out, *frozen],
            [*map(_role, trained), *["frozen"] * len(frozen)],
            settings.describe(),
            ranks.ring_ids[0],
        )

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
    return state, init


def filled(shape: Sequence[int], dtype: Any, value: float = 0, *, on_host: bool = False) -> Any:
    out = None
    if not paddle.framework.in_dynamic_or_pir_mode():
        # The old IR numbers temporaries per program, so the default name is not unique in a scope.
        block = paddle.static.default_main_program().global_block()
        out = block.create_var(name=paddle.utils.unique_name.generate("fused_lamb"), dtype=dtype)
    return paddle.tensor.fill_constant(shape, dtype, value, force_cpu=on_host, out=out)


def _role(member: Member) -> str:
    decay = member.group.decay if member.decayed else "none"
    return f"decay {decay}, rate {member.rate}"


def update(
    recipe: Recipe, params: Sequence[Any], grads: Any, rates: Sequence[float], **inputs: Any
) -> _ext_ops.DistributedFusedLambResult:
    """The lists follow the trained members, and `inputs` are the op's other arguments."""
    settings, ranks = recipe.settings, recipe.ranks
    return _ext_ops.distributed_fused_lamb(
        params,
        grads,
        **inputs,
        beta1=settings.beta1,
        beta2=settings.beta2,
        epsilon=settings.epsilon,
        max_global_grad_norm=settings.clip_norm or -1.0,
        clip_after_allreduce=settings.clip_after_allreduce,
        ring_ids=recipe.ring_ids,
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
