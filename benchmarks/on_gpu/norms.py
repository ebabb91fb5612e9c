"""Each pass of each norm, with a scale, in LayerNorm with a bias, and with their gradients."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from support.gpu.device import Device, emulator
from support.gpu.norms import Norm
from support.norms import KINDS, Case

from .timing import ELEMENTS, PLACE, Timing, beside, seconds

WIDTHS = [64] if emulator else [64, 128, 768, 1024, 4096, 5120, 8192, 16384]
DISTINCT_ROWS = 4
PASSES = {"forward": 2, "backward": 3}  # and how many matrices each reads and writes


def torch_passes(torch: Any, case: Case, rows: int, dtype: str) -> dict[str, Callable[[], object]]:
    """The kernels behind F.layer_norm and F.rms_norm, without the time of autograd."""
    aten, width = torch.ops.aten, case.x.shape[1]
    x, out_grad, scale, bias = (
        torch.randn(size, device=PLACE, dtype=getattr(torch, dtype))
        for size in ((rows, width), (rows, width), width, width)
    )
    if case.kind == "layer_norm":
        _, *saved = aten.native_layer_norm(x, [width], scale, bias, case.epsilon)
        return {
            "forward": lambda: aten.native_layer_norm(x, [width], scale, bias, case.epsilon),
            "backward": lambda: aten.native_layer_norm_backward(
                out_grad, x, [width], *saved, scale, bias, [True] * 3
            ),
        }
    if emulator or not hasattr(aten, "_fused_rms_norm_backward"):  # for CUDA, from PyTorch 2.9
        return {}
    _, inverse = aten._fused_rms_norm(x, [width], scale, case.epsilon)
    return {
        "forward": lambda: aten._fused_rms_norm(x, [width], scale, case.epsilon),
        "backward": lambda: aten._fused_rms_norm_backward(
            out_grad, x, [width], inverse, scale, [True] * 2
        ),
    }


def time_ours(case: Case, repeats: int) -> dict[str, float]:
    with Device() as device:
        norm = Norm(device, case, repeats=repeats)
        times = {name: seconds(getattr(norm, name), device.synchronize) for name in PASSES}
        last = ((repeats - 1) * case.x.size, case.x.size)
        case.check({name: norm.results[name].part(*last).read() for name in ("out", "x")})
    return times


def timings(torch: Any) -> Iterator[Timing]:
    for kind, dtype, width in itertools.product(KINDS, ("bfloat16", "float32"), WIDTHS):
        case = Case.random(kind, DISTINCT_ROWS, width, dtype)
        repeats = ELEMENTS // case.x.size
        theirs = torch_passes(torch, case, repeats * DISTINCT_ROWS, dtype) if torch else {}
        for name, ours in time_ours(case, repeats).items():
            peers = {"fused": theirs[name]} if theirs else {}
            moved = PASSES[name] * case.x.nbytes * repeats
            yield beside(f"{kind} {name}, {dtype}, width {width}", ours, moved, torch, **peers)
