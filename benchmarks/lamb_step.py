"""One LAMB step beside stock Paddle, PyTorch and the memory floor, at OMP_NUM_THREADS threads."""

from __future__ import annotations

import ctypes
import importlib.util
import os
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from common import Shape, bert_base, compile_library, many_small, median_ms, parameters, print_table
from results import Result

import paddle_ext

THREADS = int(os.environ["OMP_NUM_THREADS"])  # importing Paddle sets it to 1 if it is unset
OURS = "paddle_ext, clip and non-finite check on"
STOCK, PEER = "paddle.optimizer.Lamb, clip on", "torch.optim.AdamW(fused=True)"
FLOOR = "one pass: read 4 arrays, write 3"
Step = Callable[[], object]


def ours(shapes: Sequence[Shape], dtype: str = "float32") -> Any:
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    params = parameters(shapes, dtype)
    optimizer = paddle_ext.DistributedFusedLamb(1e-3, parameters=params, grad_clip=clip)
    # As in training after the first clear_grad, when backward writes into the flat buffer.
    grads = [param.grad.clone() for param in params]
    optimizer.clear_grad()
    for param, grad in zip(params, grads, strict=True):
        paddle.assign(grad, param.grad)
    return optimizer


def stock(shapes: Sequence[Shape], clip: Any = None) -> Step:
    params = parameters(shapes)
    return paddle.optimizer.Lamb(1e-3, parameters=params, grad_clip=clip, always_adapt=True).step  # type: ignore[no-any-return]


def floor(optimizer: Any) -> Step:
    """On the optimizer's own buffers, since some memory is faster than other."""
    one_pass = compile_library("floor.cc", "-fopenmp").one_pass
    names = ("fp32_fused_grad", "moment1", "moment2", "fp32_fused_param")
    arrays = [optimizer._mode.handles[name] for name in names]
    pointers = [ctypes.c_void_p(array.data_ptr()) for array in arrays]
    return lambda: one_pass(*pointers, ctypes.c_int64(arrays[0].size), THREADS, ctypes.c_float(0))


def fused_adamw(shapes: Sequence[Shape]) -> Step:
    import torch

    torch.set_num_threads(THREADS)
    params = [torch.rand(shape, requires_grad=True) for shape in shapes]
    for param in params:
        param.grad = torch.rand(param.shape)
    return torch.optim.AdamW(params, fused=True).step  # type: ignore[no-any-return]


def compare(title: str, shapes: Sequence[Shape]) -> None:
    optimizer = ours(shapes)
    contenders = {
        OURS: optimizer.step,
        FLOOR: floor(optimizer),
        "paddle_ext, float16": ours(shapes, "float16").step,
        "paddle_ext, bfloat16": ours(shapes, "bfloat16").step,
        "paddle.optimizer.Lamb": stock(shapes),
        STOCK: stock(shapes, paddle.nn.ClipGradByGlobalNorm(1.0)),
    }
    if importlib.util.find_spec("torch"):
        contenders[PEER] = fused_adamw(shapes)
    times = median_ms(contenders)
    rows = ([name, f"{ms:.2f}", f"{ms / times[OURS]:.2f}x"] for name, ms in times.items())
    print_table(f"{title}, {THREADS} thread(s)", ["step", "ms", "time / ours"], rows)
    if THREADS == 1:
        Result(
            f"Optimizer step of {title}",
            "ms",
            times[OURS],
            times[STOCK],
            times[FLOOR],
            times.get(PEER),
            "PyTorch AdamW",
        ).record()


if __name__ == "__main__":
    compare("BERT-base", bert_base())
    compare("1,000 tensors", many_small(1000))
