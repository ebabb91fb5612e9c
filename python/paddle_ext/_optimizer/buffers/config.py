"""Creates the optimizer's state and updates it. The same calls serve dygraph and both IRs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import paddle

from paddle_ext import _ext_ops

from ..arguments.groups import ParamInfo
from ..arguments.settings import Settings
from ..distributed.placement import Part
from ..distributed.ranks import Ranks

FLAT_BUFFERS = ("fp32_fused_param", "fp32_fused_grad", "fp16_fused_param", "fp16_fused_grad")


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
    def reduces_in_place(self) -> bool:
        return self.ranks.size > 1 and self.settings.gradient_accumulation_steps == 1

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
        outputs = settings.rule.create_state(
            [param.rule for param in trained],
            param=tensors,
            grad=grads,
            apply_weight_decay=[int(param.decayed) for param in trained],
            alignment=settings.alignment,
            rank=self.ranks.shard,
            nranks=self.ranks.nshards,
        )
        views = [outputs.pop(name) for name in ("param_out", "master_param_out", "grad_out")]
        state = {name: tensor for name, tensor in outputs.items() if tensor is not None}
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
        settings, ranks, part = self.settings, self.ranks, self.part
        rules = [param.rule for param in self.trained]
        return partial(
            settings.rule.update_op(rules, on_part=part is not None),
            max_global_grad_norm=settings.clip_norm or -1.0,
            clip_after_allreduce=settings.clip_after_allreduce,
            acc_steps=settings.gradient_accumulation_steps,
            use_master_acc_grad=settings.use_master_acc_grad,
            is_grad_scaled_by_nranks=settings.is_grad_scaled_by_nranks,
            ring_ids=ranks.ring_ids,
            rank=ranks.rank,
            nranks=ranks.size,
            use_hierarchical_allreduce=ranks.hierarchical,
            **(part.attributes([param.name for param in self.trained]) if part else {}),
        )

    def rates(self) -> list[float]:
        """What multiplies the learning rate of each trained parameter now."""
        return [param.rate_source.optimize_attr["learning_rate"] for param in self.trained]

    def unique_name(self, suffix: str = "") -> str:
        return str(
            paddle.utils.unique_name.generate(f"fused_{self.settings.rule.name.lower()}{suffix}")
        )

    def filled(
        self, shape: Sequence[int], dtype: Any, value: float = 0, *, on_host: bool = False
    ) -> Any:
        out = None
        if not paddle.framework.in_dynamic_or_pir_mode():
            # The old IR numbers temporaries per program, so their names clash in a scope.
            block = paddle.static.default_main_program().global_block()
            out = block.create_var(name=self.unique_name(), dtype=dtype)
        return paddle.tensor.fill_constant(shape, dtype, value, force_cpu=on_host, out=out)
