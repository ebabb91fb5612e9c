"""One optimizer step beside stock Paddle, PyTorch and the floor, at OMP_NUM_THREADS threads."""

from __future__ import annotations

import ctypes
import importlib.util
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import paddle
from common import Shape, bert_base, compile_library, many_small, median_ms, parameters, print_table
from results import Result

from paddle_ext import DistributedFusedAdamW, DistributedFusedLamb

THREADS = int(os.environ["OMP_NUM_THREADS"])  # importing Paddle sets it to 1 if it is unset
HAS_TORCH = importlib.util.find_spec("torch") is not None
FLOOR = "one pass: read 4 arrays, write 3"
STOCK_LAMB = partial(paddle.optimizer.Lamb, always_adapt=True)
Step = Callable[[], object]


def build(cls: Any, shapes: Sequence[Shape], dtype: str = "float32", *, clip: bool = True) -> Any:
    params = parameters(shapes, dtype)
    grad_clip = paddle.nn.ClipGradByGlobalNorm(1.0) if clip else None
    optimizer = cls(1e-3, parameters=params, grad_clip=grad_clip)
    # As in training after the first clear_grad, when backward writes into our flat buffer.
    grads = [param.grad.clone() for param in params]
    optimizer.clear_grad()
    for param, grad in zip(params, grads, strict=True):
        paddle.assign(grad, param.grad)
    return optimizer


def floor(optimizer: Any) -> Step:
    """On the optimizer's own buffers, since some memory is faster than other."""
    one_pass = compile_library("floor.cc", "-fopenmp").one_pass
    names = ("fp32_fused_grad", "moment1", "moment2", "fp32_fused_param")
    arrays = [optimizer._mode.handles[name] for name in names]
    pointers = [ctypes.c_void_p(array.data_ptr()) for array in arrays]
    return lambda: one_pass(*pointers, ctypes.c_int64(arrays[0].size), THREADS, ctypes.c_float(0))


class TorchAdamW:
    def __init__(self, shapes: Sequence[Shape]) -> None:
        import torch

        torch.set_num_threads(THREADS)
        self.params = [torch.rand(shape, requires_grad=True) for shape in shapes]
        for param in self.params:
            param.grad = torch.rand(param.shape)
        self.optimizer = torch.optim.AdamW(self.params, fused=True)
        self._clip = partial(torch.nn.utils.clip_grad_norm_, self.params, 1.0, foreach=True)

    def clipped_step(self) -> None:
        self._clip()
        self.optimizer.step()


def report(title: str, times: dict[str, float], unit: str) -> None:
    rows = ([name, f"{ms:.2f}", f"{ms / times[unit]:.2f}x"] for name, ms in times.items())
    print_table(f"{title}, {THREADS} thread(s)", ["", "ms", f"time / {unit.split(':')[0]}"], rows)


def compare_steps(title: str, shapes: Sequence[Shape]) -> None:
    plain = build(DistributedFusedAdamW, shapes, clip=False)
    contenders = {
        FLOOR: floor(plain),
        "our AdamW": plain.step,
        "our AdamW, clipped": build(DistributedFusedAdamW, shapes).step,
        "our AdamW, clipped, bfloat16": build(DistributedFusedAdamW, shapes, "bfloat16").step,
        "our LAMB, clipped": build(DistributedFusedLamb, shapes).step,
        "our LAMB, clipped, bfloat16": build(DistributedFusedLamb, shapes, "bfloat16").step,
        "Paddle's AdamW, clipped": build(paddle.optimizer.AdamW, shapes).step,
        "Paddle's Lamb, clipped": build(STOCK_LAMB, shapes).step,
    }
    if HAS_TORCH:
        peer = TorchAdamW(shapes)
        contenders["PyTorch's fused AdamW"] = peer.optimizer.step
        contenders["PyTorch's fused AdamW, clipped"] = peer.clipped_step
    times = median_ms(contenders)
    report(f"A step of {title}", times, FLOOR)
    if THREADS == 1:
        Result(
            f"Clipped AdamW step of {title}",
            "ms",
            times["our AdamW, clipped"],
            times["Paddle's AdamW, clipped"],
            times[FLOOR],
            times.get("PyTorch's fused AdamW, clipped"),
            "PyTorch",
        ).record()


def compare_loops(title: str, shapes: Sequence[Shape]) -> None:
    """With the least backward pass that makes every gradient, so that no work can hide in it."""

    def loop(params: Sequence[Any], step: Step, clear: Step) -> Step:
        def run() -> None:
            sum((param.reshape([-1]).sum() for param in params[1:]), params[0].sum()).backward()
            step()
            clear()

        return run

    def of_paddle(cls: Any) -> Step:
        optimizer = build(cls, shapes)
        return loop(optimizer._parameter_list, optimizer.step, optimizer.clear_grad)

    contenders = {
        "our AdamW": of_paddle(DistributedFusedAdamW),
        "our LAMB": of_paddle(DistributedFusedLamb),
        "Paddle's AdamW": of_paddle(paddle.optimizer.AdamW),
    }
    if HAS_TORCH:
        peer = TorchAdamW(shapes)
        contenders["PyTorch's fused AdamW"] = loop(
            peer.params, peer.clipped_step, peer.optimizer.zero_grad
        )
    report(f"backward, clipped step and clear_grad of {title}", median_ms(contenders), "our AdamW")


if __name__ == "__main__":
    for compare in (compare_steps, compare_loops):
        compare("BERT-base", bert_base())
        compare("1,000 tensors", many_small(1000))
