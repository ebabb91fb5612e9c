"""Makes a program with our optimizer runnable as it comes out of `paddle.pir.translate_to_pir`.

The translator adds a `set_parameter` for each of the optimizer's persistent gradients, with which
the executor would take the main program for a startup program and could not fetch from it.
"""

from __future__ import annotations

from typing import Any

import paddle

from paddle_ext._paddle import patches


def patch() -> None:
    for name in ("translate_to_pir", "translate_to_pir_with_param_map"):
        patches.wrap(paddle.pir, name, _translate)


def _translate(stock: Any, legacy_program: Any) -> Any:
    result = stock(legacy_program)
    program = result[0] if isinstance(result, tuple) else result
    block = legacy_program.block(0)
    updates = (op for op in map(block.op, range(block.op_size())) if op.has_attr("adopt_grad"))
    grads = {name for op in updates for name in op.inputs().get("Grad", ())}
    for op in program.global_block().ops if grads else ():
        if op.name() == "builtin.set_parameter" and op.attrs()["parameter_name"] in grads:
            op.erase()
    return result
