"""Takes ops out of a program without endangering the `Value`s that a user still holds.

A `Value` is a bare pointer: once its op is destroyed, printing it crashes Python. So erased ops are
moved to a program that is never run or freed. Paddle's executor drops such a value from
`fetch_list` in silence, so it is taught to fetch the replacement, or to say what happened.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterable
from typing import Any

import paddle

from .graph import Operation, Program, Value, inputs, key, kind, producer, walk

_REPLACEMENTS = "_paddle_ext_replacements"
_ADVICE = "Pass the value to the pass in `keep`, or finish using it before the pass runs"

# The producer's kind, by the key of each erased value. Nothing is freed, so no key comes back.
_erased: dict[int, str] = {}


def erase(ops: Iterable[Operation]) -> None:
    """Removes ops, in any order. Only they may use each other's results."""
    ops = list(ops)
    nested = [each for op in ops for block in op.blocks() for each in walk(block)]
    leaving = {op.id() for op in (*ops, *nested)}
    for op in ops:
        for user in (user for value in op.results() for user in value.all_used_ops()):
            if user.id() not in leaving:
                raise RuntimeError(f"cannot erase {op.name()}, which {user.name()} still uses")
    for op in (*nested, *ops):
        _detach(op)
    for op in ops:
        op.move_before(_stand_in().get_defining_op())


def erase_unused(values: Iterable[Value], may_erase: Callable[[Operation], bool]) -> None:
    """Erases the producers of those values that nothing uses, then of their operands, and so on."""
    pending = list(values)
    while pending:
        value = pending.pop()
        if key(value) in _erased or (op := producer(value)) is None:
            continue
        if all(result.use_empty() for result in op.results()) and may_erase(op):
            pending += inputs(op)
            erase([op])


def forward(old: Value, new: Value) -> None:
    vars(new.block.program).setdefault(_REPLACEMENTS, {})[key(old)] = new


def current(program: Program, value: Value) -> Value:
    """A user's value, or what a pass put in its place. Raises if it is gone."""
    while key(value) in _erased:
        if (new := getattr(program, _REPLACEMENTS, {}).get(key(value))) is None:
            raise ValueError(
                f"this result of {_erased[key(value)]} is no longer in the program: "
                f"a paddle_ext pass fused or removed it. {_ADVICE}"
            )
        value = new
    return value


def _detach(op: Operation) -> None:
    for operand in op.operands():
        operand.set_source(_stand_in())
    _erased.update((key(value), kind(op)) for value in op.results())


@functools.cache
def _stand_in() -> Value:
    """What erased ops read, so that they hold on to nothing in their old program."""
    home = paddle.pir.Program()
    # Not even at exit: Paddle aborts on freeing a value that some other program still uses.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(home))
    _guard_executor()
    with paddle.pir.core.program_guard(home), paddle.base.framework._dygraph_guard(None):
        return paddle.base.libpaddle.pir.ops.data(
            "erased_by_paddle_ext", [], paddle.base.core.DataType.FLOAT32, paddle.CPUPlace()
        )


def _guard_executor() -> None:
    stock = paddle.base.executor.Executor._run_pir_impl

    @functools.wraps(stock)
    def run(self: Any, program: Program, feed: Any, fetch_list: Any, *args: Any, **kw: Any) -> Any:
        target = paddle.pir.core.default_main_program() if program is None else program
        fetch_list = [
            current(target, each) if isinstance(each, paddle.pir.Value) else each
            for each in self._check_fetch_list(fetch_list)
        ]
        try:
            return stock(self, program, feed, fetch_list, *args, **kw)
        except ValueError:
            _refuse_erased_operands(target)
            raise

    paddle.base.executor.Executor._run_pir_impl = run


def _refuse_erased_operands(program: Program) -> None:
    # Reading the replacement instead would be wrong: a backward built since has missed that path.
    for op in walk(program.global_block()):
        for value in inputs(op):
            if key(value) in _erased:
                raise ValueError(
                    f"{kind(op)} was built on a result of {_erased[key(value)]} that a paddle_ext "
                    f"pass had already fused or removed. {_ADVICE}"
                )
