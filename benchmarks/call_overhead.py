"""What a dygraph call of a generated op costs beside a built-in one, on tensors of 4 elements."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import Any

import paddle
from common import ROOT, median_ms, print_table

from paddle_ext_codegen.builder import ensure_built, find_paddle
from paddle_ext_codegen.builder.cmake import run_cmake

CALLS = 1000  # so that milliseconds for all are microseconds for one


def load_test_ops() -> Any:
    work = ROOT / "build" / "call-overhead"
    runtime = {"PADDLE_EXT_RUNTIME": ensure_built()}
    run_cmake(find_paddle(), ROOT / "unittests" / "plugin", work, runtime)
    sys.path.append(str(work / "out"))
    return importlib.import_module("_probe_ops")


def repeated(op: Callable[..., Any], recorded: bool, backward: bool) -> Callable[[], None]:
    x, y = (paddle.to_tensor([1.0, 2.0, 3.0, 4.0], stop_gradient=not recorded) for _ in range(2))

    def run() -> None:
        for _ in range(CALLS):
            out = op(x, y)
            if backward:
                out.backward()

    return run


def main() -> None:
    ops = {"ours": load_test_ops().scaled_product, "stock": paddle.multiply}
    cases = {
        "No gradient": (False, False),
        "Recorded for autograd": (True, False),
        "Forward and backward": (True, True),
    }
    rows = []
    for case, options in cases.items():
        us = median_ms({name: repeated(op, *options) for name, op in ops.items()})
        ratio = us["ours"] / us["stock"]
        rows.append([case, f"{us['ours']:.1f} µs", f"{us['stock']:.1f} µs", f"{ratio:.2f}x"])
    print_table("x * y in dygraph", ["", "Generated", "paddle.multiply", "Ratio"], rows)


if __name__ == "__main__":
    main()
