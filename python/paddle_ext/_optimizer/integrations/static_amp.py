"""Mends loss scaling in `paddle.static.amp` for optimizers that find overflows themselves.

For those, Paddle 3 calls `update_loss_scaling` with no gradients, which that op rejects, and calls
it even when the scale is fixed and the op's counters do not exist.
"""

from __future__ import annotations

from typing import Any

import paddle
from paddle.static.amp.amp_nn import update_loss_scaling
from paddle.static.amp.decorator import OptimizerWithMixedPrecision

from paddle_ext._paddle import patches

from ..modes.graph import as_optimizer


def patch() -> None:
    patches.wrap(OptimizerWithMixedPrecision, "_add_dynamic_loss_scaling", _add_scaling)


def _add_scaling(stock: Any, amp: Any, params_grads: Any, found_inf: Any) -> None:
    if not amp._supports_check_nan_inf():
        stock(amp, params_grads, found_inf)
    elif amp._use_dynamic_loss_scaling:
        if amp._loss_scaling is None:
            raise RuntimeError(
                "in PIR, the decorated optimizer has no loss scale of its own. Call "
                "scaler.minimize(optimizer, scaler.scale(loss)) with a paddle.amp.GradScaler"
            )
        with as_optimizer():
            update_loss_scaling(
                [paddle.zeros([1], "float32")],
                found_inf,
                amp._loss_scaling,
                amp._num_good_steps,
                amp._num_bad_steps,
                amp._incr_every_n_steps,
                amp._decr_every_n_nan_or_inf,
                amp._incr_ratio,
                amp._decr_ratio,
                stop_update=amp._optimizer._get_stop_update_var(),
            )
