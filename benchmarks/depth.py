"""The first step of deep, narrow models, where the program outweighs the tensors."""

from __future__ import annotations

import argparse
import json
import resource
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import paddle
from common import print_table

import paddle_ext
from paddle_ext.passes import pipeline

CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "eager": lambda model: model,
    "paddle.jit.to_static": lambda model: paddle.jit.to_static(model, full_graph=True),
    "recompute=False": lambda model: paddle_ext.to_static(model, recompute=False),
    "paddle_ext.to_static": paddle_ext.to_static,
}


def first_step(name: str, layers: int) -> tuple[float, float, int]:
    """CPU seconds in all and in our passes, and the process's peak in MiB."""
    passes: list[float] = []

    def timed(module: Any, function: str) -> Any:
        untimed = getattr(module, function)

        def run(*args: Any, **options: Any) -> Any:
            start = time.process_time()
            result = untimed(*args, **options)
            passes.append(time.process_time() - start)
            return result

        return mock.patch.object(module, function, run)

    layer = paddle.nn.TransformerEncoderLayer(64, 4, 256)
    model = CONVERSIONS[name](paddle.nn.TransformerEncoder(layer, layers))
    with timed(pipeline, "run"):
        start = time.process_time()
        model(paddle.randn([4, 128, 64])).square().mean().backward()
        seconds = time.process_time() - start
    return seconds, sum(passes), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def compare(depths: list[int]) -> None:
    rows = []
    for layers in depths:
        for name in CONVERSIONS:
            command = [sys.executable, __file__, "--only", name, "--depths", str(layers)]
            seconds, passes, peak = json.loads(subprocess.check_output(command))
            rows.append([str(layers), name, f"{seconds:.1f}", f"{passes:.2f}", str(peak)])
    print_table("A first step", ["Layers", "Model", "CPU s", "In our passes", "Peak MiB"], rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depths", type=int, nargs="+", default=[12, 48, 120])
    parser.add_argument("--only", choices=CONVERSIONS, help="run just this one, in this process")
    arguments = parser.parse_args()
    if arguments.only:
        print(json.dumps(first_step(arguments.only, arguments.depths[0])))
    else:
        compare(arguments.depths)
