"""Keeps an old-IR `if` or `while` in order with the collectives around it, if it holds one.

It claims to write the same variable as they do, so no other program or op is affected.
"""

from __future__ import annotations

import functools
from typing import Any

from paddle.base import core, framework

from paddle_ext._paddle import patches

_SLOT = "Order"


def claim_outside(block: Any, name: str) -> None:
    """Has the ops that will enclose this block claim the variable too."""
    program = framework.default_main_program()
    # A gradient's block is not the current one, and its op takes the claim from the forward op.
    if block.parent >= 0 and program.current_block().desc is block:
        # Paddle lists those of a body's outputs that exist outside it among its op's own.
        program.global_block().create_var(name=name, dtype="bool", stop_gradient=True)
        _move_claims_to_their_slot(name)


@functools.cache
def _move_claims_to_their_slot(name: str) -> None:
    """Anywhere else, the op would look for the variable's values, and it has none."""
    stock_set, stock_gradient = core.OpDesc.set_block_attr, core.get_grad_op_desc

    def set_block_attr(op: Any, attribute: str, block: Any) -> None:
        stock_set(op, attribute, block)
        if name in op.output_arg_names():
            for slots, set_slot in ((op.inputs(), op.set_input), (op.outputs(), op.set_output)):
                for slot, names in slots.items():
                    set_slot(slot, [each for each in names if each != name])
            op.set_output(_SLOT, [name])

    def get_grad_op_desc(op: Any, no_grad: Any, sub_blocks: Any) -> Any:
        grad_ops, grad_to_var = stock_gradient(op, no_grad, sub_blocks)
        if sub_blocks and name in op.output_arg_names():
            for each in grad_ops:
                each.set_output(_SLOT, [name])
        return grad_ops, grad_to_var

    patches.replace(core.OpDesc, "set_block_attr", set_block_attr)
    patches.replace(core, "get_grad_op_desc", get_grad_op_desc)
