"""Takes ops out of a program without endangering the `Value`s that a user still holds.

A `Value` is a bare pointer: once its op is destroyed, printing it crashes Python. So erased ops are
moved to a program that is never run or freed. Left alone, Paddle would drop such a value from
`fetch_list` in silence, and find no gradient through it. So running, differentiating, copying and
saving first substitute each one's replacement, or raise.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterable
from typing import Any

import paddle

from paddle_ext._paddle import patches

from .graph import Operation, Program, Value, inputs, key, kind, with_nested

_ERASED, _REPLACEMENTS = "_paddle_ext_erased", "_paddle_ext_replacements"

# An erased value is never freed, so its key never comes back.
_erased: set[int] = set()
_steps: set[int] = set()


def replace(old: Value, new: Value, is_step: bool = False) -> None:
    """Redirects every use. Once `old` is erased, a user who holds it gets `new`.

    If it `is_step`, the op of `new` also uses it inside, so only part of its gradient reaches it.
    """
    if is_step:
        _steps.add(key(old))
    old.replace_all_uses_with(new)
    new.block.program.__dict__.setdefault(_REPLACEMENTS, {})[key(old)] = new


def was_replaced(program: Program, value: Value) -> bool:
    return key(value) in getattr(program, _REPLACEMENTS, {})


def erase_unused(values: Iterable[Value], may_erase: Callable[[Operation], bool]) -> None:
    """Erases the producers of those values that nothing uses, then of their operands, and so on."""
    pending = [value for value in values if value.initialized() and not _is_erased(value)]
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


def erase_all(ops: Iterable[Operation], program: Program) -> None:
    """Only they themselves may use their results."""
    for op in ops:
        _move_out(op, program)


def _move_out(op: Operation, program: Program) -> None:
    stand_in = _stand_in()
    for each in with_nested(op):
        for operand in each.operands():
            operand.set_source(stand_in)
        for value in each.results():
            _erased.add(key(value))
            program.__dict__.setdefault(_ERASED, []).append((value, value.stop_gradient))
    op.move_before(stand_in.get_defining_op())


@functools.cache
def _stand_in() -> Value:
    """What erased ops read, so that they hold on to nothing in their old program."""
    home = paddle.pir.Program()
    # Not even at exit: Paddle aborts on freeing a value that some other program still uses.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(home))
    _guard_paddle()  # only now, so that a process that erases nothing does not pay for it
    with paddle.pir.core.program_guard(home), paddle.base.framework._dygraph_guard(None):
        return paddle.base.libpaddle.pir.ops.data(
            "erased_by_paddle_ext", [], paddle.base.core.DataType.FLOAT32, paddle.CPUPlace()
        )


def _is_erased(value: Value) -> bool:
    return key(value) in _erased


def current(program: Program, value: Value) -> Value:
    """A user's value, or what a pass put in its place. Raises if it is gone."""
    while _is_erased(value):
        if (new := getattr(program, _REPLACEMENTS, {}).get(key(value))) is None:
            raise ValueError(
                f"this result of {kind(value.get_defining_op())} is no longer in the program: "
                "a paddle_ext pass fused or removed it. To keep a value from inside a fusion, name "
                "it in fuse(program, keep=[...]) or fuse_norms(program, keep=[...])"
            )
        value = new
    return value


def _require_whole_gradient(value: Value) -> None:
    if key(value) in _steps:
        raise ValueError(
            f"this result of {kind(value.get_defining_op())} is now a step inside a fused op, so "
            "its gradient cannot be taken or stopped. Name it in fuse(program, keep=[...])"
        )


def settle(program: Program) -> None:
    """Carries over what a user has since done with erased values. Every pass begins with this."""
    erased = getattr(program, _ERASED, [])
    for index, (value, was_stopped) in enumerate(erased):
        if value.stop_gradient != was_stopped:
            _require_whole_gradient(value)
            current(program, value).stop_gradient = value.stop_gradient
            erased[index] = (value, value.stop_gradient)
        if not value.use_empty():
            value.replace_all_uses_with(current(program, value))


def _current_in(program: Program, values: Any) -> Any:
    """For the arguments of Paddle's functions: a value, a collection, or anything else."""
    if isinstance(values, paddle.pir.Value):
        return current(program, values)
    if isinstance(values, Iterable) and not isinstance(values, str):
        return [_current_in(program, each) for each in values]
    return values


def _guard_paddle() -> None:
    backward, export = paddle.autograd.ir_backward, paddle.static.pir_io
    patches.wrap(paddle.base.executor.Executor, "_run_pir_impl", _run)
    patches.wrap(backward, "calc_gradient_helper", _gradients)
    patches.wrap(backward, "append_backward", _append_backward)
    patches.wrap(export, "normalize_pir_program", _normalize)
    patches.replace(paddle.static.io, "normalize_pir_program", export.normalize_pir_program)
    for method in ("clone", "_prune", "_prune_with_input"):
        patches.wrap(paddle.pir.Program, method, _copy)
    patches.wrap(paddle.base.core, "serialize_pir_program", _copy)


def _run(
    stock: Any, executor: Any, program: Program, feed: Any, fetch_list: Any, *args: Any, **kw: Any
) -> Any:
    target = paddle.pir.core.default_main_program() if program is None else program
    if hasattr(target, _ERASED):
        settle(target)
        fetch_list = _current_in(target, executor._check_fetch_list(fetch_list))
    return stock(executor, program, feed, fetch_list, *args, **kw)


def _gradients(
    stock: Any, outputs: Any, inputs: Any, grad_outputs: Any = None, no_grad_set: Any = None
) -> Any:
    settle(program := _being_built())
    for value in (*paddle.autograd.ir_backward._as_list(inputs), *(no_grad_set or ())):
        _require_whole_gradient(value)
    for value in [value for value in no_grad_set or () if _is_erased(value)]:
        no_grad_set.add(current(program, value))
    arguments = (_current_in(program, each) for each in (outputs, inputs, grad_outputs))
    found = stock(*arguments, no_grad_set)
    # The caller looks up what it asked for.
    for value in filter(_is_erased, paddle.autograd.ir_backward._as_list(inputs)):
        found[value] = found[current(program, value)]
    return found


def _append_backward(stock: Any, loss: Any, *args: Any, **kw: Any) -> Any:
    """It looks for the parameters in the block of the loss."""
    return stock(_current_in(_being_built(), loss), *args, **kw)


def _being_built() -> Program:
    return paddle.base.libpaddle.pir.get_current_insertion_point().block().program


def _normalize(stock: Any, program: Program, feed_vars: Any, fetch_vars: Any, **kw: Any) -> Any:
    settle(program)
    return stock(program, *_current_in(program, [feed_vars, fetch_vars]), **kw)


def _copy(stock: Any, program: Program, *args: Any, **kw: Any) -> Any:
    """For a function of a program, and perhaps of lists of its values."""

    def resolved(argument: Any) -> Any:
        return _current_in(program, argument) if isinstance(argument, (list, tuple)) else argument

    settle(program)
    return stock(program, *map(resolved, args), **{k: resolved(v) for k, v in kw.items()})
