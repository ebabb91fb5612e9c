"""Takes ops out of a program without endangering the `Value`s that a user still holds.

A `Value` is a bare pointer: once its op is destroyed, printing it crashes Python. So erased ops are
moved to a program that is never run or freed, and `stale` deals with later uses of their results.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterable

import paddle

from . import stale
from .graph import Operation, Program, Value, inputs, with_nested


def erase_unused(values: Iterable[Value], may_erase: Callable[[Operation], bool]) -> None:
    """Erases the producers of those values that nothing uses, then of their operands, and so on."""
    pending = [value for value in values if value.initialized() and not stale.is_erased(value)]
    program = pending[0].block.program if pending else None
    gone: set[int] = set()
    while pending:
        value = pending.pop()
        if not value.use_empty() or (op := value.get_defining_op()) is None or op.id() in gone:
            continue
        if may_erase(op) and (op.num_results() == 1 or all(r.use_empty() for r in op.results())):
            gone.add(op.id())
            pending += inputs(op)
            _move_out(op, program)


def _move_out(op: Operation, program: Program) -> None:
    stand_in = _stand_in()
    for each in with_nested(op):
        for operand in each.operands():
            operand.set_source(stand_in)
        stale.note_erased(program, each.results())
    op.move_before(stand_in.get_defining_op())


@functools.cache
def _stand_in() -> Value:
    """What erased ops read, so that they hold on to nothing in their old program."""
    home = paddle.pir.Program()
    # Not even at exit: Paddle aborts on freeing a value that some other program still uses.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(home))
    stale.guard_paddle()
    with paddle.pir.core.program_guard(home), paddle.base.framework._dygraph_guard(None):
        return paddle.base.libpaddle.pir.ops.data(
            "erased_by_paddle_ext", [], paddle.base.core.DataType.FLOAT32, paddle.CPUPlace()
        )
