"""Creates the optimizer's state and updates it. The same calls serve dygraph and both IRs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import paddle

from paddle_ext import _ext_ops

from ..arguments.groups import ParamInfo, has_main_grad
from ..arguments.settings import Settings
from ..distributed.placement import Part
from ..distributed.ranks import Ranks
from ..rule import POWERS

FLAT_BUFFERS = ("fp32_fused_param", "fp32_fused_grad", "fp16_fused_param", "fp16_fused_grad")
HOST_INPUTS = _ext_ops._distributed_fused_lamb_op.schema.host_inputs  # which stay on the CPU


class Created(NamedTuple):
    state: dict[str, Any]  # by the update op's argument names
    # Views of the flat buffers, for each trained parameter.
    params: list[Any]
    masters: list[Any]
    grads: list[Any] | None


@dataclass(frozen=True)
class StateConfig:
    """All that it takes to create the state of some parameters and to update it."""

    settings: Settings
    ranks: Ranks
    params: tuple[ParamInfo, ...]
    part: Part | None = None

    @property
    def everyone(self) -> Ranks:
        """The ranks that hold the whole model between them."""
        return self.part.everyone if self.part else self.ranks

    @property
    def experts(self) -> bool:
        return self.part is not None and self.part.experts

    @cached_property
    def trained(self) -> list[ParamInfo]:
        return [param for param in self.params if param.trained]

    @cached_property
    def master_grad(self) -> bool:
        """Whether the gradients of the half parameters have a float32 buffer."""
        return any(param.half and param.master_grad for param in self.trained)

    @cached_property
    def has_main_grad(self) -> bool:
        return any(has_main_grad(param.handle) for param in self.trained)

    @cached_property
    def reduces_in_place(self) -> bool:
        return self.ranks.size > 1 and self.settings.gradient_accumulation_steps == 1

    @cached_property
    def shards_gradients(self) -> bool:
        return self.settings.shard_gradients and self.ranks.size > 1

    def covers(self, param: ParamInfo) -> bool:
        return self.part is None or param.expert == self.part.experts

    def with_params(self, params: Sequence[ParamInfo]) -> StateConfig:
        """Those that another config covers keep their positions, but are not trained here."""
        own = (param if self.covers(param) else replace(param, trained=False) for param in params)
        return replace(self, params=tuple(own))

    def create(self, tensors: Sequence[Any], grads: Sequence[Any] | None) -> Created:
        """The lists follow the trained parameters. Communicates nothing, and changes no value."""
        settings, trained = self.settings, self.trained
        if not trained:
            raise ValueError("parameters has nothing to train: all are frozen or get no gradient")
        rule = settings.rule
        ops = _ext_ops
        init = (
            ops.sharded_gradients_init if self.shards_gradients else ops.distributed_fused_lamb_init
        )
        outputs = init(
            tensors,
            None if self.shards_gradients else grads,
            beta1=rule.beta1,
            beta2=rule.beta2,
            apply_weight_decay=[int(param.decayed) for param in trained],
            alignment=settings.alignment,
            rank=self.ranks.shard,
            nranks=self.ranks.nshards,
            use_global_beta_pow=False,
        )._asdict()
        views = [outputs.pop(name) for name in ("param_out", "master_param_out", "grad_out")]
        state = {name: tensor for name, tensor in outputs.items() if tensor is not None}
        for name in rule.moments:
            if name not in state:
                state[name] = self.filled(state["moment1"].shape, "float32")
        for name, field in POWERS.items():
            betas = [getattr(param.rule, field) for param in trained]
            if set(betas) != {getattr(rule, field)}:
                # PIR fills the first in place, and cannot keep such a result.
                values = paddle.assign(np.array(betas, np.float32), self._named("float32"))
                state[name] = paddle.assign(values, self._named("float32"))
        if self.master_grad:
            state["fp16_fused_grad"] = self.filled(state["fp16_fused_grad"].shape, "float32")
        state["grad_norm"] = self.filled([1], "float32")
        state["skipped_steps"] = self.filled([2], "int64")
        if settings.gradient_accumulation_steps > 1:
            state["acc_step"] = self.filled([1], "int64", on_host=True)
            state["acc_has_grad"] = self.filled([len(trained)], "bool")
            for group in ("fp32", "fp16"):
                if (flat := state.get(f"{group}_fused_grad")) is not None:
                    dtype = "float32" if settings.use_master_acc_grad else flat.dtype
                    state[f"{group}_acc_fused_grad"] = self.filled(flat.shape, dtype)
        return Created(state, *views)

    def broadcast(self, tensors: Sequence[Any]) -> None:
        """Gives the replicas the first one's weights. There is a tensor for every parameter."""
        if self.ranks.size == 1:
            return
        pairs = [
            (p, tensor) for p, tensor in zip(self.params, tensors, strict=True) if self.covers(p)
        ]
        pairs.sort(key=lambda pair: not pair[0].trained)  # numbered as in the other ops' errors
        _ext_ops.broadcast_parameters_(
            [tensor for _, tensor in pairs],
            [param.role for param, _ in pairs],
            self.settings.describe(),
            self.ranks.ring_ids[0],
        )

    @cached_property
    def update(self) -> Callable[..., Any]:
        """The update op, with all attributes bound that stay the same from step to step."""
        return self._bind()

    @cached_property
    def update_in_phases(self) -> Callable[..., Any]:
        """Likewise, but an op that takes a `phase`."""
        return self._bind(phase="")

    def _bind(self, **extended: Any) -> Callable[..., Any]:
        settings, ranks, part = self.settings, self.ranks, self.part
        extended |= part.attributes([param.name for param in self.trained]) if part else {}
        if settings.clip is not None:
            extended |= settings.clip.attributes()
            if not all(param.clipped for param in self.trained):
                extended["need_clip"] = [int(param.clipped) for param in self.trained]
        global_norm = extended.pop("max_global_grad_norm", -1.0)
        return partial(
            settings.rule.update_op([param.rule for param in self.trained], **extended),
            max_global_grad_norm=global_norm,
            clip_after_allreduce=settings.clip_after_allreduce,
            acc_steps=settings.gradient_accumulation_steps,
            use_master_acc_grad=settings.use_master_acc_grad,
            is_grad_scaled_by_nranks=settings.is_grad_scaled_by_nranks,
            ring_ids=ranks.ring_ids,
            rank=ranks.rank,
            nranks=ranks.size,
            use_hierarchical_allreduce=ranks.hierarchical,
        )

    def rates(self) -> list[float]:
        """What multiplies the learning rate of each trained parameter now."""
        return [source.optimize_attr["learning_rate"] for source in self._rate_sources]

    @cached_property
    def _rate_sources(self) -> list[Any]:
        return [param.rate_source for param in self.trained]

    def unique_name(self, suffix: str = "") -> str:
        return str(
            paddle.utils.unique_name.generate(f"fused_{self.settings.rule.name.lower()}{suffix}")
        )

    def filled(
        self, shape: Sequence[int], dtype: Any, value: float = 0, *, on_host: bool = False
    ) -> Any:
        out = self._named(dtype)
        return paddle.tensor.fill_constant(shape, dtype, value, force_cpu=on_host, out=out)

    def _named(self, dtype: Any) -> Any:
        """The old IR numbers temporaries per program, so their names clash in a scope."""
        if paddle.framework.in_dynamic_or_pir_mode():
            return None
        block = paddle.static.default_main_program().global_block()
        return block.create_var(name=self.unique_name(), dtype=dtype)
