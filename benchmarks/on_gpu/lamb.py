"""One clipped step of GPT-2's 124 million parameters."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from support import reference
from support.gpu.device import Device, emulator
from support.gpu.optimizer import Optimizer

from .timing import PLACE, Timing, beside, seconds

STEP_BYTES = {"AdamW": 32, "LAMB": 44}  # for each parameter
NORM = [768, 768]
ATTENTION = [768 * 2304, 2304, 768 * 768, 768]
MLP = [768 * 3072, 3072, 3072 * 768, 768]
GPT2 = [50257 * 768, 1024 * 768, *(NORM + ATTENTION + NORM + MLP) * 12, *NORM]
SIZES = [9000, 7] if emulator else GPT2


def time_ours(rule: str, dtype: str) -> float:
    block = reference.stored(np.random.default_rng(0).standard_normal(100_003), dtype)
    values = np.resize(block, max(SIZES) + 1)
    with Device() as device:
        lamb = Optimizer(
            device, [values[:size] for size in SIZES], unit=64, max_grad_norm=1, rule=rule
        )
        grads = [lamb.view("grads", i).write(values[-size:]) for i, size in enumerate(SIZES)]
        lamb.native.set_grads([grad.address for grad in grads])
        result = seconds(lamb.launch, device.synchronize)
        if lamb["skipped_steps"] != [0, 0]:
            raise RuntimeError("steps were skipped, so the time is not that of an update")
        return result


def foreach_lamb(torch: Any, weights: list[Any]) -> Callable[[], None]:
    """With a global clip, and without waiting for the device."""
    grads = [weight.grad for weight in weights]
    first, second = ([torch.zeros_like(weight) for weight in weights] for _ in range(2))
    steps = 0

    def step() -> None:
        nonlocal steps
        steps += 1
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        torch._foreach_lerp_(first, grads, 0.1)
        torch._foreach_mul_(second, 0.999)
        torch._foreach_addcmul_(second, grads, grads, 0.001)
        roots = torch._foreach_sqrt(second)
        torch._foreach_div_(roots, (1 - 0.999**steps) ** 0.5)
        torch._foreach_add_(roots, 1e-6)
        updates = torch._foreach_mul(weights, 0.01)
        torch._foreach_addcdiv_(updates, first, roots, 1 / (1 - 0.9**steps))
        w, u = (torch.stack(torch._foreach_norm(tensors)) for tensors in (weights, updates))
        torch._foreach_mul_(updates, torch.where((w > 0) & (u > 0), w / u, 1.0).unbind())
        torch._foreach_add_(weights, updates, alpha=-0.01)

    return step


def torch_steps(torch: Any) -> dict[str, Callable[[], object]]:
    weights = [torch.randn(size, device=PLACE) for size in SIZES]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    adamw = torch.optim.AdamW(weights, fused=True)

    def clipped_adamw() -> None:
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        adamw.step()

    return {
        "foreach LAMB, clipped": foreach_lamb(torch, weights),
        "fused AdamW, clipped": clipped_adamw,
        "fused AdamW": adamw.step,
    }


def timings(torch: Any) -> Iterator[Timing]:
    for rule, dtype in itertools.product(STEP_BYTES, ("float32", "bfloat16")):
        # PyTorch's optimizers keep no float32 masters of half weights.
        peers = torch_steps(torch) if torch and dtype == "float32" else {}
        moved = STEP_BYTES[rule] * sum(SIZES)
        yield beside(f"{rule}, {dtype}", time_ours(rule, dtype), moved, torch, **peers)
