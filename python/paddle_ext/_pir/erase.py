"""Takes ops out of a program without endangering the `Value`s that a user still holds.

A `Value` is a bare pointer: once its op is destroyed, printing it crashes Python. So erased ops are
moved to a program that is never run or freed, and `held` deals with later uses of their results.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterable

import paddle

from . import held
from .graph import Operation, Value, inputs, producer, walk


def erase(ops: Iterable[Operation]) -> None:
    """Removes ops, in any order. Only they may use each other's results."""
    ops = list(ops)
    leaving = {each.id() for op in ops for each in _with_nested(op)}
    for op in ops:
        for user in (user for value in op.results() for user in value.all_used_ops()):
            if user.id() not in leaving:
                raise RuntimeError(f"cannot erase {op.name()}, which {user.name()} still uses")
    for op in ops:
        _move_out(op)


def erase_unused(values: Iterable[Value], may_erase: Callable[[Operation], bool]) -> None:
    """Erases the producers of those values that nothing uses, then of their operands, and so on."""
    pending = list(values)
    while pending:
        value = pending.pop()
        if not value.use_empty() or held.is_erased(value) or (op := producer(value)) is None:
            continue
        if may_erase(op) and (op.num_results() == 1 or all(r.use_empty() for r in op.results())):
            pending += inputs(op)
            _move_out(op)


def _with_nested(op: Operation) -> list[Operation]:
    if not op.num_regions():
        return [op]
    return [op, *(each for block in op.blocks() for each in walk(block))]


def _move_out(op: Operation) -> None:
    stand_in, program = _stand_in(), op.get_parent_block().program
    for each in _with_nested(op):
        for operand in each.operands():
            operand.set_source(stand_in)
        held.note_erased(program, each.results())
    op.move_before(stand_in.get_defining_op())


@functools.cache
def _stand_in() -> Value:
    """What erased ops read, so that they hold on to nothing in their old program."""
    home = paddle.pir.Program()
    # Not even at exit: Paddle aborts on freeing a value that some other program still uses.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(home))
    held.guard_paddle()
    with paddle.pir.core.program_guard(home), paddle.base.framework._dygraph_guard(None):
        return paddle.base.libpaddle.pir.ops.data(
            "erased_by_paddle_ext", [], paddle.base.core.DataType.FLOAT32, paddle.CPUPlace()
        )
