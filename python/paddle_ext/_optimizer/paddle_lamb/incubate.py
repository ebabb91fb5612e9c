"""Makes `paddle.incubate.DistributedFusedLamb` work again.

Paddle 3 removed the op that the class appends, so its last step can only raise. That step is handed
to our optimizer, with the stock object's arguments.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle
from paddle.incubate import DistributedFusedLamb as StockLamb

from paddle_ext import _paddle
from paddle_ext._paddle import patches

from ..lamb import DistributedFusedLamb
from ..modes.graph import GraphMode


def patch() -> None:
    if not _paddle.PADDLE2:
        patches.replace(StockLamb, "_apply_gradients_impl", _apply_gradients)


def _apply_gradients(stock: Any, params_grads: Sequence[tuple[Any, Any]]) -> list[Any]:
    limit = stock._max_global_grad_norm
    ours = DistributedFusedLamb(
        learning_rate=stock._learning_rate,
        lamb_weight_decay=stock._weight_decay,
        beta1=stock._beta1,
        beta2=stock._beta2,
        epsilon=stock._epsilon,
        parameters=[param for param, _ in params_grads],
        grad_clip=paddle.nn.ClipGradByGlobalNorm(limit) if limit > 0 else None,
        exclude_from_weight_decay_fn=stock._exclude_from_weight_decay_fn,
        clip_after_allreduce=stock._clip_after_allreduce,
        is_grad_scaled_by_nranks=stock._is_grad_scaled_by_nranks,
        alignment=stock._alignment,
        use_master_param_norm=stock._use_master_param_norm,
        gradient_accumulation_steps=stock._gradient_accumulation_steps,
        use_master_acc_grad=stock._use_master_acc_grad,
        nproc_per_node=stock._nproc_per_node,
        use_hierarchical_allreduce=stock._use_hierarchical_allreduce,
    )
    ours._learning_rate_map = stock._learning_rate_map
    ours._set_scale(stock._get_or_create_scale())
    ops = ours.apply_gradients(params_grads)

    # What scripts and paddle.static.amp read from the stock object afterwards.
    mode = ours._mode
    assert isinstance(mode, GraphMode)
    stock._found_inf = ours._found_inf
    stock._stop_update = ours._stop_update if stock._stop_update is not None else None
    step = paddle.static.default_main_program().global_block().var(mode.handles["step"])
    stock._step = step if stock._step is None else paddle.assign(step, stock._step)
    for param, master in zip(mode.config.trained, mode.masters, strict=True):
        master.persistable = True
        stock._param_to_master_param[param.name] = master.name
    return ops
