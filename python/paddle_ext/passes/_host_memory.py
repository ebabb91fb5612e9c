"""Keeps a process on the CPU as small as its tensors."""

from collections.abc import Iterable

import paddle

from paddle_ext import _native, _pir


def keep_compact() -> None:
    """See `UseHostArena` in `runtime/device/places.h`."""
    if paddle.get_device() == "cpu":
        _native.use_host_arena()


def run_in_order(ops: Iterable[_pir.Operation]) -> None:
    """Marks their program for `runtime/pir/in_order.h`, on the first op that can carry the mark."""
    if paddle.get_device() == "cpu" and (op := next(filter(_keeps_attributes, ops), None)):
        _native.honour_in_order_marks()
        op.set_bool_attr(_native.IN_ORDER, True)


def run_blocks_in_order(program: _pir.Program) -> None:
    """For a program that no pass will change again. Each block has an executor of its own."""
    inner = (block for op in _pir.walk(program.global_block()) for block in op.blocks())
    for block in (program.global_block(), *inner):
        run_in_order(block.ops)


def _keeps_attributes(op: _pir.Operation) -> bool:
    """Paddle rebuilds control flow, and runs nothing for its built-in ops and its feeds."""
    return op.name().startswith("pd_op.") and not op.num_regions() and bool(_pir.inputs(op))
