"""Keeps Paddle's graph transformations from getting an in-place all-reduce wrong in silence.

They follow data flow alone. Backward would read the reduced values where it needs the old ones, and
PIR's export would drop the op. Programs without it pass through untouched.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import paddle
from paddle.base import core

_OLD_IR_OP = "ext_all_reduce"
_PIR_OP = f"pd_op.{_OLD_IR_OP}_"


@functools.cache
def guard_gradients() -> None:
    """Called when a graph first gets the op, so that no other process pays for it."""
    stock_vjp, stock_grad_op_desc = core.call_vjp, core.get_grad_op_desc

    def call_vjp(op: Any, inputs: Any, outputs: Any, *others: Any) -> Any:
        overwritten = [v for slot in (*inputs, *outputs) for v in slot if _is_reduced_after(op, v)]
        readers = [len(_readers(value)) for value in overwritten]
        gradients = stock_vjp(op, inputs, outputs, *others)
        if [len(_readers(value)) for value in overwritten] != readers:
            _refuse(op.name())
        return gradients

    def get_grad_op_desc(op: Any, *others: Any) -> Any:
        result = stock_grad_op_desc(op, *others)
        names = _reduced_after(op) & {*op.input_arg_names(), *op.output_arg_names()}
        if names and any(names.intersection(_read_by(grad_op)) for grad_op in result[0]):
            _refuse(op.type())
        return result

    core.call_vjp, core.get_grad_op_desc = call_vjp, get_grad_op_desc


def guard_export() -> None:
    if (module := getattr(paddle.static, "pir_io", None)) is None:  # Paddle 2
        return
    stock = module.pir_prune_with_input

    @functools.wraps(stock)
    def prune(program: Any, feed_vars: Any, target_vars: Any) -> None:
        needed, kept = module.ValueSet(target_vars), []
        ops = program.global_block().ops
        # Paddle makes the same walk, so ours ends at the first op that it could keep.
        first = next((i for i, op in enumerate(ops) if op.name() == _PIR_OP), len(ops))
        for op in reversed(ops[first:]):
            if op.name() == _PIR_OP and op.operand_source(0) in needed:
                kept.append(op.result(0))
            elif module.some_in_set(module.get_real_op_outputs(op), needed):
                needed.update(module.ValueSet(module.get_real_op_inputs(op)))
        stock(program, feed_vars, [*target_vars, *kept])

    module.pir_prune_with_input = prune


def _refuse(op_name: str) -> None:
    raise RuntimeError(
        f"the gradient of {op_name} needs a tensor that all_reduce then changes in place. "
        "Use all_reduced, or reduce a copy"
    )


def _is_reduced_after(op: Any, value: Any) -> bool:
    if value is None or not value.initialized():
        return False
    return any(user.name() == _PIR_OP and user.id() > op.id() for user in value.all_used_ops())


def _readers(value: Any) -> list[Any]:
    return [user for user in value.all_used_ops() if not user.is_no_need_buffer(value)]


def _reduced_after(op: Any) -> set[str]:
    block = op.block()
    names: set[str] = set()
    for index in reversed(range(block.op_size() if block else 0)):
        if (later := block.op(index)).original_id() == op.original_id():
            break
        if later.type() == _OLD_IR_OP:
            names.update(later.input("x"))
    return names


def _read_by(op: Any) -> Iterable[str]:
    attributes = {name: op.attr(name) for name in op.attr_names()}
    unread = core.infer_no_need_buffer_slots(op.type(), op.inputs(), op.outputs(), attributes)
    return (name for slot, names in op.inputs().items() if slot not in unread for name in names)
