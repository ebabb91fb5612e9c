"""Makes a program with our optimizer runnable as it comes out of `paddle.pir.translate_to_pir`.

Paddle's own LAMB ops become ours first. The translator then adds a `set_parameter` for each of the
optimizer's persistent gradients, with which the executor would take the main program for a startup
program and could not fetch from it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import paddle

from paddle_ext._paddle import patches

from ..stock import ops as stock_ops

_UPDATE_OP = "ext_distributed_fused_lamb"


def patch() -> None:
    for name in ("translate_to_pir", "translate_to_pir_with_param_map"):
        patches.replace(paddle.pir, name, _mended(getattr(paddle.pir, name)))


def _mended(stock: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(stock)
    def translate(legacy_program: Any) -> Any:
        legacy_program = stock_ops.with_our_ops(legacy_program)
        result = stock(legacy_program)
        program = result[0] if isinstance(result, tuple) else result
        block = legacy_program.block(0)
        ops = (block.op(index) for index in range(block.op_size()))
        grads = {name for op in ops if op.type() == _UPDATE_OP for name in op.input("Grad")}
        for op in program.global_block().ops if grads else ():
            if op.name() == "builtin.set_parameter" and op.attrs()["parameter_name"] in grads:
                op.erase()
        return result

    return translate
