"""Says which ops give the same bits when they run again. Any other op's results are kept."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import paddle

from paddle_ext import _ext_ops, _pir

from .graph import Node, kinds

# No state, no randomness, no communication, and no atomic additions in the GPU's kernel.
_PURE = kinds(
    """builtin.split builtin.slice ext_layer_norm ext_rms_norm full full_int_array full_like
    full_with_tensor arange eye assign cast shape shape64 numel reshape flatten squeeze unsqueeze
    transpose expand expand_as tile repeat_interleave concat stack split split_with_num unbind
    unstack slice strided_slice roll flip pad pad3d tril triu embedding gather gather_nd
    index_select take_along_axis one_hot where masked_fill add add_n subtract multiply divide
    floor_divide remainder maximum minimum scale clip lerp pow elementwise_pow square sqrt rsqrt
    reciprocal abs sign exp expm1 log log1p sin cos erf floor ceil round equal not_equal less_than
    less_equal greater_than greater_equal logical_and logical_or logical_not bitwise_and
    bitwise_or bitwise_not isnan isinf isfinite as_complex as_real complex real imag relu relu6
    leaky_relu elu selu celu gelu silu swish swiglu mish sigmoid logsigmoid tanh softplus
    hardswish hardsigmoid hardtanh sum mean max min amax amin variance var p_norm logsumexp matmul
    bmm addmm baddbmm einsum linear_v2 fused_gemm_epilogue softmax log_softmax fused_softmax_mask
    fused_softmax_mask_upper_triangle layer_norm fused_rms_norm_ext
    fused_rotary_position_embedding"""
)


def is_pure(node: Node) -> bool:
    if node.kind == "dropout":
        return not draws_mask(node)
    return node.kind in _PURE


def draws_mask(node: Node) -> bool:
    return node.kind == "dropout" and not node.op.attrs()["is_test"]


def dropout_divisor(node: Node) -> float | None:
    """What `replay_dropout` takes to repeat this dropout exactly, or None if it cannot."""
    attributes = node.op.attrs()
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
