"""LAMB: its rule and its class."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import paddle
from paddle.framework import in_dynamic_or_pir_mode
from paddle.optimizer.lr import LRScheduler

from paddle_ext import _ext_ops

from .arguments.checks import ADAM_CHECKS, flag, number
from .base import FusedOptimizer
from .changes import hyperparameter
from .rule import Rule


@dataclass(frozen=True)
class Lamb(Rule):
    lamb_weight_decay: float
    use_master_param_norm: bool

    name = "LAMB"
    hyperparameters: ClassVar = {"lamb_weight_decay": number, **ADAM_CHECKS}
    group_keys: ClassVar = {"lamb_weight_decay": ("lamb_weight_decay", "weight_decay")}
    decay = "lamb_weight_decay"

    def update_op(self, rules: Sequence[Lamb], **extended: Any) -> Callable[..., Any]:
        return partial(
            _ext_ops.distributed_fused_lamb_extended
            if extended
            else _ext_ops.distributed_fused_lamb,
            **extended,
            beta1=self.beta1,
            beta2=self.beta2,
            epsilon=self.epsilon,
            use_master_param_norm=self.use_master_param_norm,
            weight_decays=[rule.lamb_weight_decay for rule in rules],
        )


class DistributedFusedLamb(FusedOptimizer):
    """LAMB over all parameters in one op, with its state sharded over the ranks.

    It computes what `paddle.optimizer.Lamb(always_adapt=True)` does, and also broadcasts the
    parameters at the start, averages gradients over ranks, and skips non-finite steps. The
    arguments are those of `paddle.incubate.DistributedFusedLamb`, plus the last three.

    Args:
        learning_rate: A number or a scheduler.
        lamb_weight_decay: The decoupled weight decay.
        beta1: Decay rate of the first moment.
        beta2: Decay rate of the second moment.
        epsilon: Added to the root of the second moment.
        parameters: Parameters, or groups of them: dicts with `params` and optionally
            `learning_rate` (a multiplier), `weight_decay` and `exclude_from_weight_decay_fn`.
            Required in dygraph.
        grad_clip: A `paddle.nn.ClipGradByGlobalNorm`, which spans all groups and ranks, or a
            `ClipGradByNorm` or `ClipGradByValue`.
        exclude_from_weight_decay_fn: Takes a parameter, and returns true to leave it undecayed.
        clip_after_allreduce: Whether to clip the reduced gradient, or each rank's own.
        is_grad_scaled_by_nranks: Pass True if the loss is divided by the number of ranks already.
            Gradients are then summed; by default they are averaged.
        alignment: Each parameter starts at a multiple of this many bytes, a power of two.
        use_master_param_norm: Whether a half parameter's norm is its float32 master's or its own.
        gradient_accumulation_steps: How many steps' gradients are summed for each update.
        use_master_acc_grad: Whether half gradients are accumulated in float32.
        nproc_per_node: Shards the state over this many consecutive ranks only, and repeats it
            on each such node.
        use_hierarchical_allreduce: With `nproc_per_node`, reduces within each node first.
        name: Unused, as in Paddle.
        group: The ranks that train together. By default all of them, as fleet divides them.
        shard_gradients: Whether each rank keeps only its shard of the gradients (ZeRO stage 2).
            They then leave their parameters during the backward pass. For dygraph only.
        overlap_allreduce: Whether CPU ranks on several hosts start to average the gradients during
            the backward pass, which takes a second copy of them.
    """

    _lamb_weight_decay = hyperparameter("lamb_weight_decay")

    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        lamb_weight_decay: float | None = 0.01,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-6,
        parameters: Iterable[paddle.Tensor] | Iterable[Mapping[str, Any]] | None = None,
        grad_clip: paddle.nn.clip.ClipGradBase | None = None,
        exclude_from_weight_decay_fn: Callable[[paddle.Tensor], bool] | None = None,
        clip_after_allreduce: bool = True,
        is_grad_scaled_by_nranks: bool | None = None,
        alignment: int | None = 128,
        use_master_param_norm: bool = True,
        gradient_accumulation_steps: int = 1,
        use_master_acc_grad: bool = True,
        nproc_per_node: int | None = None,
        use_hierarchical_allreduce: bool = False,
        name: str | None = None,
        group: Any = None,
        *,
        shard_gradients: bool = False,
        overlap_allreduce: bool = True,
    ) -> None:
        use_master_param_norm = flag("use_master_param_norm", use_master_param_norm)
        super().__init__(
            Lamb(beta1, beta2, epsilon, lamb_weight_decay or 0.0, use_master_param_norm),
            learning_rate,
            parameters,
            grad_clip,
            exclude_from_weight_decay_fn,
            name,
            clip_after_allreduce=clip_after_allreduce,
            is_grad_scaled_by_nranks=is_grad_scaled_by_nranks or False,
            alignment=alignment,
            gradient_accumulation_steps=gradient_accumulation_steps,
            use_master_acc_grad=use_master_acc_grad,
            shard_gradients=shard_gradients,
            overlap_allreduce=overlap_allreduce,
            nproc_per_node=nproc_per_node,
            use_hierarchical_allreduce=use_hierarchical_allreduce,
            group=group,
        )
        if (
            is_grad_scaled_by_nranks is None
            and self._ranks.size > 1
            and not in_dynamic_or_pir_mode()
        ):
            warnings.warn(
                "gradients are averaged over the ranks, where paddle.incubate.DistributedFusedLamb "
                "summed them. Pass is_grad_scaled_by_nranks=True if your loss is divided by the "
                "number of ranks already, and False otherwise",
                stacklevel=2,
            )
