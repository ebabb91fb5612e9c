"""Says how a dropout is run again with the same bits."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import paddle

from paddle_ext import _ext_ops, _pir
from paddle_ext._pir.dataflow import Node


def dropout_divisor(node: Node) -> float | None:
    """What `replay_dropout` takes to repeat this dropout exactly, or None if it cannot."""
    attributes = node.attrs
    rate = attributes["p"] if "p" in attributes else _pir.scalar(node.op.operand_source(2))
    if rate is None or not 0 <= rate < 1:
        return None
    dtype = node.op.result(0).dtype
    return _checked_divisor(paddle.get_device(), dtype, rate, attributes["mode"])


@functools.cache
def _checked_divisor(device: str, dtype: Any, rate: float, mode: str) -> float | None:
    """Paddle's rounding differs by device and may by version, so we try it on this one."""
    keep = float(np.float32(1) - np.float32(rate)) if mode == "upscale_in_train" else 1.0
    name = dtype.name.lower()
    if device == "cpu" and name not in ("float32", "float64"):
        return None
    numbers = np.random.default_rng(0).standard_normal(1 << 16)
    with paddle.base.dygraph.guard(), paddle.no_grad(), paddle.amp.auto_cast(enable=False):
        x = paddle.to_tensor(numbers).astype(name)
        # A fixed seed leaves the user's generator alone.
        drawn = paddle._C_ops.dropout(x, None, rate, False, mode, 1, True)
        bits = _ext_ops.pack_mask((drawn.astype("float64") != 0).astype("uint8"))
        replayed = _ext_ops.replay_dropout(x, bits, keep)
        return keep if drawn.numpy().tobytes() == replayed.numpy().tobytes() else None
