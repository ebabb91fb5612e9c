"""For `paddle-ext doctor`: each family of kernels on Paddle's default device, against NumPy."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from paddle_ext import _ext_ops
from paddle_ext._optimizer.adamw import DistributedFusedAdamW
from paddle_ext._optimizer.lamb import DistributedFusedLamb

Array = NDArray[np.float64]
# What is compared, the kernel's tensor, the exact values, and the dtype whose rounding is allowed.
Comparison = tuple[str, Any, Array, str]

# As a share of the largest exact value.
TOLERANCES = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}


def _values(tensor: Any) -> Array:
    return np.asarray(tensor.astype("float32").numpy(), np.float64)


def _random(seed: int, dtype: str, *shape: int) -> Any:
    values = np.random.default_rng(seed).standard_normal(shape, np.float32)
    tensor = paddle.to_tensor(values).astype(dtype).detach()
    tensor.stop_gradient = False
    return tensor


def _norms() -> Iterator[Comparison]:
    # Widths for part of a warp, for several warps, and for a row that is not whole packs.
    for centred, dtype, width in itertools.product((True, False), TOLERANCES, (64, 2048, 1001)):
        x, out_grad = (_random(seed, dtype, 100, width) for seed in (0, 1))
        scale = _random(2, dtype, width)
        norm = _ext_ops.layer_norm if centred else _ext_ops.rms_norm
        out = norm(x, scale, epsilon=1e-5)
        x_grad, scale_grad = paddle.grad([out], [x, scale], [out_grad])

        d, g = _values(x), _values(out_grad) * _values(scale)
        if centred:
            d = d - d.mean(1, keepdims=True)
        inverse = 1 / np.sqrt((d * d).mean(1, keepdims=True) + 1e-5)
        unit = d * inverse
        slope = (g * unit).mean(1, keepdims=True)
        exact_grad = (g - centred * g.mean(1, keepdims=True) - unit * slope) * inverse
        name = f"{norm.__name__} of {dtype} x {width}"
        yield name, out, unit * _values(scale), dtype
        yield f"{name}, gradient of x", x_grad, exact_grad, dtype
        yield f"{name}, gradient of scale", scale_grad, (_values(out_grad) * unit).sum(0), dtype


def _step(cls: Callable[..., Any], name: str) -> Iterator[Comparison]:
    rate, decay, clip, epsilon = 0.1, 0.01, 1.0, 1e-6  # the decay is the default of both
    weights = [paddle.create_parameter([size], "float32") for size in (7, 20_001)]
    grads = [
        _random(seed, "float32", *weight.shape).detach() for seed, weight in enumerate(weights)
    ]
    before = [_values(weight) for weight in weights]
    optimizer = cls(
        rate,
        epsilon=epsilon,
        parameters=weights,
        grad_clip=paddle.nn.ClipGradByGlobalNorm(clip),
    )
    paddle.autograd.backward([w * g for w, g in zip(weights, grads, strict=True)])
    optimizer.step()
    factor = clip / np.linalg.norm(np.concatenate([_values(grad) for grad in grads]))
    for weight, w, grad in zip(weights, before, grads, strict=True):
        g = _values(grad) * factor
        u = g / (abs(g) + epsilon) + decay * w  # in a first step, the moments are g and g * g
        trust = np.linalg.norm(w) / np.linalg.norm(u) if cls is DistributedFusedLamb else 1
        yield f"{name} step of {w.size} weights", weight, w - rate * trust * u, "float32"


def _masks() -> Iterator[Comparison]:
    x = _random(0, "float32", 20_001).detach()
    kept = np.random.default_rng(1).integers(2, size=x.shape, dtype=np.uint8)
    bits = _ext_ops.pack_mask(paddle.to_tensor(kept))
    yield "unpack_mask", _ext_ops.unpack_mask(bits, x), kept.astype(np.float64), "float32"
    yield "replay_dropout", _ext_ops.replay_dropout(x, bits, 0.5), _values(x) * kept * 2, "float32"


FAMILIES: dict[str, Callable[[], Iterator[Comparison]]] = {
    "the norms": _norms,
    "AdamW": partial(_step, DistributedFusedAdamW, "AdamW"),
    "LAMB": partial(_step, DistributedFusedLamb, "LAMB"),
    "the masks": _masks,
}


def run() -> str:
    """Returns what was checked, or raises with all that is wrong."""
    wrong = []
    for family in FAMILIES.values():
        for name, actual, exact, dtype in family():
            error = abs(_values(actual) - exact).max() / abs(exact).max()
            if not error <= TOLERANCES[dtype]:
                wrong.append(f"{name} is off by {error:.1e}")
    if wrong:
        raise ArithmeticError(f"on {paddle.get_device()}, {'; '.join(wrong)}")
    return f"{', '.join(FAMILIES)} agree with NumPy on {paddle.get_device()}"
