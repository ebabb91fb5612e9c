"""Times LAMB, the norms and the all-reduce beside their peers. Run tools/check_gpu.py."""

from __future__ import annotations

import argparse
import importlib.util
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import harness
import numpy as np
from support import reference
from support.gpu import ranks
from support.gpu.calls import call_of
from support.gpu.device import Device, emulator
from support.gpu.norms import Norm
from support.gpu.optimizer import Optimizer
from support.norms import Case

STEP_BYTES = 44  # for each parameter
GPT2_LAYER = [
    768,
    768,
    768 * 2304,
    2304,
    768 * 768,
    768,
    768,
    768,
    768 * 3072,
    3072,
    3072 * 768,
    768,
]
GPT2 = [50257 * 768, 1024 * 768, *GPT2_LAYER * 12, 768, 768]


def seconds(call: Callable[[], object], synchronize: Callable[[], object], calls: int) -> float:
    """The median of several batches, the host's time included."""
    times = []
    for _ in range(6):
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        synchronize()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times[1:])


def time_copy(size: int, calls: int) -> float:
    with Device() as device:
        to, source = (device.zeros(size, "float32").address for _ in range(2))
        return seconds(
            lambda: harness.copy(to, source, 4 * size, device.stream), device.synchronize, calls
        )


def time_ours(sizes: list[int], dtype: str, calls: int) -> float:
    values = reference.stored(np.random.default_rng(0).standard_normal(max(sizes)), dtype)
    with Device() as device:
        lamb = Optimizer(device, [values[:size] for size in sizes], unit=64, max_grad_norm=1)
        grads = [lamb.view("grads", i).write(values[-size:]) for i, size in enumerate(sizes)]
        lamb.native.set_grads([grad.address for grad in grads])
        result = seconds(lamb.launch, device.synchronize, calls)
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


def usable_torch() -> Any:
    """None if there is none."""
    if importlib.util.find_spec("torch") is None:
        print("PyTorch is not installed, so it is not compared.")
        return None
    import torch

    if not (emulator or torch.cuda.is_available()):
        print("This PyTorch cannot use the GPU, so it is not compared.")
        return None
    return torch


def time_torch(torch: Any, sizes: list[int], calls: int) -> dict[str, float]:
    place = "cpu" if emulator else "cuda"
    weights = [torch.randn(size, device=place) for size in sizes]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    steps = {
        "torch.optim.AdamW(fused=True)": torch.optim.AdamW(weights, fused=True).step,
        "torch._foreach LAMB": foreach_lamb(torch, weights),
    }
    return {name: seconds(s, getattr(torch, place).synchronize, calls) for name, s in steps.items()}


def report_lamb(torch: Any, sizes: list[int], calls: int) -> None:
    total = sum(sizes)
    print(f"One step of {total:,} parameters in {len(sizes)} tensors")
    copy = time_copy(total, calls)
    print(f"  {'copy':32}{copy * 1e3:9.3f} ms  {8 * total / copy / 1e9:.0f} GB/s")
    for dtype in ("float32", "bfloat16"):
        step = time_ours(sizes, dtype, calls)
        share = STEP_BYTES / step / (8 / copy)
        print(f"  {'paddle_ext, ' + dtype:32}{step * 1e3:9.3f} ms  {share:.0%} of copy bandwidth")
    for name, step in time_torch(torch, sizes, calls).items() if torch else ():
        print(f"  {name:32}{step * 1e3:9.3f} ms")


def time_torch_norm(torch: Any, shape: tuple[int, int], dtype: str, calls: int) -> float:
    place, width = "cpu" if emulator else "cuda", shape[1]
    x, out_grad, scale, bias = (
        torch.randn(size, device=place, dtype=getattr(torch, dtype))
        for size in (shape, shape, width, width)
    )

    def step() -> None:
        _, *saved = torch.ops.aten.native_layer_norm(x, [width], scale, bias, 1e-5)
        arguments = (out_grad, x, [width], *saved, scale, bias, [True] * 3)
        torch.ops.aten.native_layer_norm_backward(*arguments)

    return seconds(step, getattr(torch, place).synchronize, calls)


def report_norms(torch: Any, size: int, widths: list[int], calls: int) -> None:
    print(f"Forward plus backward of a norm of {size:,} elements, in ms")
    for dtype, words in (("float32", size), ("bfloat16", size // 2)):
        floor = time_copy(words, calls) * 2.5  # five passes, where a copy makes two
        for width in widths:
            times = {"at copy bandwidth": floor}
            case = Case.random("layer_norm", size // width, width, dtype)
            for variant in (case, replace(case, kind="rms_norm", bias=None)):
                with Device() as device:
                    launch = Norm(device, variant).launch
                    times[variant.kind] = seconds(launch, device.synchronize, calls)
            if torch:
                times["torch layer_norm"] = time_torch_norm(torch, case.x.shape, dtype, calls)
            cells = (f"  {name} {each * 1e3:7.3f}" for name, each in times.items())
            print(f"  {dtype:8} x {width:4}", *cells)


def report_all_reduce(rank: Any, sizes: list[int], calls: int) -> None:
    group = rank.group(outbox=0)
    for size in sizes:
        values = np.zeros(size // 2, "float16")
        call, address = call_of("all_reduce", values), rank.device.put(values).address
        line = f"  {size:>12,} bytes"
        for route in ("one_shot", "two_shot"):
            rank.settings.force(route)
            each = seconds(partial(group.run, call, address, address), group.synchronize, calls)
            line += f"  {route} {each * 1e6:9.1f} us"
        if rank.index == 0:
            print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="sizes that the emulator can bear")
    tiny = parser.parse_args().tiny
    if emulator:
        print("On the emulator: these times say nothing about a GPU.")
    torch = usable_torch()
    report_lamb(torch, [9000, 7] if tiny else GPT2, 1 if tiny else 20)
    report_norms(torch, *((16, [8], 1) if tiny else (2**25, [64, 1024, 8192], 50)))

    count = 2 if emulator else min(harness.device_count(), 8)
    if count < 2:
        print("The all-reduce is not timed: ranks that share a GPU only take turns.")
        return
    print(f"All-reduce of float16 on {count} GPUs", flush=True)
    sizes = [4096] if tiny else [4096, 65536, 500_000, 1_000_000, 8_000_000]
    on_ranks = ranks.as_emulated_ranks if emulator else ranks.as_processes
    on_ranks(count, report_all_reduce, sizes, 1 if tiny else 200)


if __name__ == "__main__":
    main()
