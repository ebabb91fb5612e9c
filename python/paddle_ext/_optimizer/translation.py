"""Makes `paddle.pir.translate_to_pir` of a program with our optimizer runnable as it comes.

The translator adds a `set_parameter` for each of the optimizer's persistent gradients. The executor
then takes the main program for a startup program and cannot fetch from it.
"""

from __future__ import annotations

import functools
from typing import Any

import paddle

_UPDATE_OP = "ext_distributed_fused_lamb"


def patch() -> None:
    stock = paddle.pir.translate_to_pir

    @functools.wraps(stock)
    def translate_to_pir(legacy_program: Any) -> Any:
        program = stock(legacy_program)
        block = legacy_program.block(0)
        ops = (block.op(index) for index in range(block.op_size()))
        grads = {name for op in ops if op.type() == _UPDATE_OP for name in op.input("Grad")}
        for op in program.global_block().ops if grads else ():
            if op.name() == "builtin.set_parameter" and op.attrs()["parameter_name"] in grads:
                op.erase()
        return program

    paddle.pir.translate_to_pir = translate_to_pir
