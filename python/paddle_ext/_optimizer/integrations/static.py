"""Mends what loss scaling and translation do to a static program with our optimizer."""

from __future__ import annotations

from typing import Any

import paddle
from paddle.static.amp.amp_nn import update_loss_scaling
from paddle.static.amp.decorator import OptimizerWithMixedPrecision

from paddle_ext._paddle import patches

from ..modes.graph import as_optimizer


def patch() -> None:
    patches.wrap(OptimizerWithMixedPrecision, "_add_dynamic_loss_scaling", _add_scaling)
    for name in ("translate_to_pir", "translate_to_pir_with_param_map"):
        patches.wrap(paddle.pir, name, _translate)


def _add_scaling(stock: Any, amp: Any, params_grads: Any, found_inf: Any) -> None:
    """For optimizers that find overflows themselves.

    Paddle 3 calls `update_loss_scaling` with no gradients, which that op rejects, and calls it even
    when the scale is fixed and the op's counters do not exist.
    """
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


def _translate(stock: Any, legacy_program: Any) -> Any:
    """The translator adds a `set_parameter` for each of the optimizer's persistent gradients.

    The executor would then take the main program for a startup program, and could not fetch.
    """
    result = stock(legacy_program)
    program = result[0] if isinstance(result, tuple) else result
    block = legacy_program.block(0)
    updates = (op for op in map(block.op, range(block.op_size())) if op.has_attr("adopt_grad"))
    grads = {name for op in updates for name in op.inputs().get("Grad", ())}
    for op in program.global_block().ops if grads else ():
        if op.name() == "builtin.set_parameter" and op.attrs()["parameter_name"] in grads:
            op.erase()
    return result
