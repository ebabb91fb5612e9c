from unittest import mock

import paddle
from paddle.amp.auto_cast import amp_global_state


def enabled_scaler(scale):
    """A real GradScaler, told while it is built that it has a GPU. It halves on each overflow."""
    amp_global_state().amp_dtype = "float16"  # as auto_cast leaves it, or `scale` turns it off
    tracer = mock.Mock()  # every is_*_place() is true
    with mock.patch("paddle.amp.grad_scaler._dygraph_tracer", return_value=tracer):
        scaler = paddle.amp.GradScaler(init_loss_scaling=float(scale), decr_every_n_nan_or_inf=1)
    if (
        paddle.in_dynamic_mode()
    ):  # it calls float() on its scale, which NumPy 2.4 allows only in 0-d
        scaler._scale = scaler._scale.reshape([])
    return scaler
