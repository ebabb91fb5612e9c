"""The old IR's RNN layers keep their weights as views of one more parameter.

The optimizer moves those weights into its own buffer. The extra parameter is still saved, and would
overwrite them when loaded, so every step copies the weights back to it.
"""

from __future__ import annotations

import math
from collections.abc import Collection

import paddle
from paddle import static
from paddle.framework import in_pir_mode


def find() -> dict[str, list[str]]:
    """The names of the views, by the name of the parameter that holds them."""
    if in_pir_mode():
        return {}
    ops = static.default_startup_program().global_block().ops
    return {
        op.output("FusedOutput")[0]: op.input("Input") for op in ops if op.type == "coalesce_tensor"
    }


def append_copies(trained: Collection[str]) -> None:
    block = static.default_main_program().global_block()
    for name, views in find().items():
        if not (block.has_var(name) and any(view in trained for view in views)):
            continue
        whole, parts = block.var(name), [block.var(view) for view in views]
        if math.prod(whole.shape) != sum(math.prod(part.shape) for part in parts):
            raise ValueError(f"'{name}' holds padded views of {views}, which is not supported")
        flat = [paddle.reshape(part, [-1]) for part in parts]
        block.append_op(
            type="concat", inputs={"X": flat}, outputs={"Out": whole}, attrs={"axis": 0}
        )
