"""Saves an op with `jit.save`, and runs it in a new process at another batch size."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path

import numpy as np
import paddle

from paddle_ext._dispatch import Library
from paddle_ext.testing._arrays import MismatchError, Tolerance, dtype_of
from paddle_ext.testing._case import SEED, Case, Graph
from paddle_ext.testing._forward import require_results

_TIMEOUT_S = 600

_LOAD = """
import importlib, json, sys
folder, sys.path[:], modules, device, seed = json.loads(sys.argv[1])
import numpy as np, paddle
for module in modules:
    importlib.import_module(module)
paddle.set_device(device)
inputs = [paddle.to_tensor(array) for array in np.load(f"{folder}/inputs.npz").values()]
loaded = paddle.jit.load(f"{folder}/op")
paddle.seed(seed)
results = loaded(*inputs)
results = results if isinstance(results, (list, tuple)) else [results]
np.savez(f"{folder}/results.npz", *(result.numpy() for result in results))
"""


def batched_inputs(case: Case, names: Collection[str] | None) -> set[int]:
    if names is None:
        first = case.inputs[0]
        return {
            index
            for index, array in enumerate(case.inputs)
            if array.ndim == first.ndim > 0 and len(array) == len(first)
        }
    chosen: set[int] = set()
    for name in names:
        found = {i for i, label in enumerate(case.labels) if name in (label, label.split("[")[0])}
        if not found or any(case.inputs[index].ndim == 0 for index in found):
            raise ValueError(
                f"check_op: batched names {name!r}, which is not an input with a first dimension; "
                f"the inputs are {', '.join(case.labels)}"
            )
        chosen |= found
    return chosen


def check_saved(case: Case, batched: set[int], tolerance: Tolerance) -> None:
    specs, inputs = [], []
    for index, array in enumerate(case.inputs):
        shape = [-1, *array.shape[1:]] if index in batched else list(array.shape)
        specs.append(
            paddle.static.InputSpec(shape, dtype_of(array), f"x{index}", stop_gradient=True)
        )
        # The same rows, because others might not be valid input.
        grows = index in batched and not case.is_random  # whose reference knows one draw
        inputs.append(np.concatenate([array[::-1], array]) if grows else array)
    try:
        expected = case.reference(inputs)
    except (IndexError, ValueError) as failure:
        doubled = ", ".join(case.labels[index] for index in sorted(batched))
        raise MismatchError(
            f"the reference fails with twice the rows of {doubled} ({failure}); "
            "name the inputs whose first dimension is the batch in `batched`"
        ) from failure
    with tempfile.TemporaryDirectory() as folder:
        graph = paddle.jit.to_static(Graph(case), input_spec=[specs], full_graph=True)
        paddle.jit.save(graph, str(Path(folder, "op")))
        np.savez(Path(folder, "inputs.npz"), *inputs)
        settings = [folder, [*map(str, sys.path)], _op_modules(), paddle.get_device(), SEED]
        process = subprocess.run(
            [sys.executable, "-c", _LOAD, json.dumps(settings)],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_S,
            check=False,
        )
        if process.returncode != 0:
            raise MismatchError(
                f"the process that loads it ended with status {process.returncode}:\n"
                f"{process.stderr[-4000:]}"
            )
        with np.load(Path(folder, "results.npz")) as results:
            require_results(list(results.values()), expected, tolerance)


def _op_modules() -> list[str]:
    """Those whose import registered ops."""
    return [
        name
        for name, module in list(sys.modules.items())
        if name.endswith("_ops") and any(type(v) is Library for v in vars(module).values())
    ]
