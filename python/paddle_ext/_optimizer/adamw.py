"""AdamW: its rule and its class."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple

import paddle
from paddle.optimizer.lr import LRScheduler

from paddle_ext import _ext_ops

from .arguments.checks import ADAM_CHECKS, flag, function, number
from .base import FusedOptimizer
from .changes import hyperparameter
from .rule import Exclusion, Rule


class _RateTimesRatio(NamedTuple):
    """Paddle asks for the ratio at every step."""

    source: Any
    ratio: Callable[[], float]

    @property
    def optimize_attr(self) -> dict[str, float]:
        return {"learning_rate": self.source.optimize_attr["learning_rate"] * float(self.ratio())}


@dataclass(frozen=True)
class AdamW(Rule):
    weight_decay: float
    amsgrad: bool
    # Ranks compare what these return.
    lr_ratio: Callable[[Any], float] | None = field(repr=False)
    apply_decay_param_fun: Callable[[str], bool] | None = field(repr=False)

    name = "AdamW"
    hyperparameters: ClassVar = {"weight_decay": number, **ADAM_CHECKS}
    group_keys: ClassVar = {key: (key,) for key in hyperparameters}
    decay = "weight_decay"

    def update_op(self, rules: Sequence[AdamW], **extended: Any) -> Callable[..., Any]:
        for name in self.hyperparameters:
            values = [getattr(rule, name) for rule in rules]
            extended[name] = getattr(self, name)
            if any(value != extended[name] for value in values) or name == self.decay:
                extended[f"{name}s"] = values
        return partial(_ext_ops.distributed_fused_adamw, **extended)

    @property
    def moments(self) -> Sequence[str]:
        return (*super().moments, "moment2_max") if self.amsgrad else super().moments

    @property
    def title(self) -> str:
        return "AdamW with amsgrad" if self.amsgrad else "AdamW"

    @property
    def exclude(self) -> Exclusion:
        decays = self.apply_decay_param_fun
        return None if decays is None else lambda param: not decays(param.name)

    def rate_source(self, param: Any, source: Any) -> Any:
        if self.lr_ratio is None:
            return source
        return _RateTimesRatio(source, partial(self.lr_ratio, param))


class DistributedFusedAdamW(FusedOptimizer):
    """AdamW over all parameters in one op, with its state sharded over the ranks.

    It computes what `paddle.optimizer.AdamW` does, and also broadcasts the parameters at the start,
    averages gradients over ranks, and skips non-finite steps. The arguments up to `name` are that
    class's, and the rest are those of `DistributedFusedLamb`.

    Args:
        learning_rate: A number or a scheduler.
        beta1: Decay rate of the first moment.
        beta2: Decay rate of the second moment.
        epsilon: Added to the root of the second moment.
        parameters: Parameters, or groups of them: dicts with `params` and optionally
            `learning_rate` (a multiplier), `weight_decay`, `beta1`, `beta2` and `epsilon`.
            Required in dygraph.
        weight_decay: The decoupled weight decay.
        use_lowprecision_moment: Has no effect, as the moments are always float32.
        lr_ratio: Takes a parameter, and returns what its learning rate is multiplied by.
        apply_decay_param_fun: Takes a parameter's name, and returns whether to decay it.
        grad_clip: A `paddle.nn.ClipGradByGlobalNorm`, which spans all groups and ranks, or a
            `ClipGradByNorm` or `ClipGradByValue`.
        lazy_mode: Has no effect, as it concerns only sparse gradients, which are refused.
        multi_precision: Has no effect, as half parameters always have float32 masters.
        amsgrad: Whether to divide by the largest second moment so far.
        name: Unused, as in Paddle.
    """

    _weight_decay = hyperparameter("weight_decay")
    _lr_ratio = hyperparameter("lr_ratio")
    _apply_decay_param_fun = hyperparameter("apply_decay_param_fun")
    _amsgrad = property(lambda self: self._settings.rule.amsgrad)  # fixed, as it shapes the state

    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Iterable[paddle.Tensor] | Iterable[Mapping[str, Any]] | None = None,
        weight_decay: float = 0.01,
        use_lowprecision_moment: bool = False,
        lr_ratio: Callable[[paddle.Tensor], float] | None = None,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        grad_clip: paddle.nn.clip.ClipGradBase | None = None,
        lazy_mode: bool = False,
        multi_precision: bool = False,
        amsgrad: bool = False,
        name: str | None = None,
        *,
        clip_after_allreduce: bool = True,
        is_grad_scaled_by_nranks: bool = False,
        alignment: int | None = 128,
        gradient_accumulation_steps: int = 1,
        use_master_acc_grad: bool = True,
        nproc_per_node: int | None = None,
        use_hierarchical_allreduce: bool = False,
        group: Any = None,
        shard_gradients: bool = False,
        overlap_allreduce: bool = True,
    ) -> None:
        # Paddle 3.0 lacks the first of these, so a call by position may be out of step.
        flag("use_lowprecision_moment", use_lowprecision_moment)
        flag("lazy_mode", lazy_mode)
        flag("multi_precision", multi_precision)
        rule = AdamW(
            beta1,
            beta2,
            epsilon,
            weight_decay,
            flag("amsgrad", amsgrad),
            function("lr_ratio", lr_ratio),
            function("apply_decay_param_fun", apply_decay_param_fun),
        )
        super().__init__(
            rule,
            learning_rate,
            parameters,
            grad_clip,
            None,
            name,
            clip_after_allreduce=clip_after_allreduce,
            is_grad_scaled_by_nranks=is_grad_scaled_by_nranks,
            alignment=alignment,
            gradient_accumulation_steps=gradient_accumulation_steps,
            use_master_acc_grad=use_master_acc_grad,
            shard_gradients=shard_gradients,
            overlap_allreduce=overlap_allreduce,
            nproc_per_node=nproc_per_node,
            use_hierarchical_allreduce=use_hierarchical_allreduce,
            group=group,
        )
