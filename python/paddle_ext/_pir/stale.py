"""Gives a meaning to erased values that a user still holds.

Left alone, Paddle drops one from `fetch_list` in silence, and finds no gradient through it. So
running, differentiating, copying and saving first substitute each one's replacement, or raise.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import paddle

from paddle_ext._paddle import patches

from .graph import Program, Value, key, kind

_ERASED, _REPLACEMENTS = "_paddle_ext_erased", "_paddle_ext_replacements"
_ADVICE = "To keep a value from inside a norm, name it in fuse_norms(program, keep=[...])"

# An erased value is never freed, so its key never comes back.
_erased: set[int] = set()


def is_erased(value: Value) -> bool:
    return key(value) in _erased


def note_erased(program: Program, values: list[Value]) -> None:
    flags = program.__dict__.setdefault(_ERASED, [])
    for value in values:
        _erased.add(key(value))
        flags.append((value, value.stop_gradient))


def note_replaced(old: Value, new: Value) -> None:
    new.block.program.__dict__.setdefault(_REPLACEMENTS, {})[key(old)] = new


def was_replaced(program: Program, value: Value) -> bool:
    return key(value) in getattr(program, _REPLACEMENTS, {})


def current(program: Program, value: Value) -> Value:
    """A user's value, or what a pass put in its place. Raises if it is gone."""
    while is_erased(value):
        if (new := getattr(program, _REPLACEMENTS, {}).get(key(value))) is None:
            raise ValueError(
                f"this result of {kind(value.get_defining_op())} is no longer in the program: "
                f"a paddle_ext pass fused or removed it. {_ADVICE}"
            )
        value = new
    return value


def settle(program: Program) -> None:
    """Carries over what a user has since done with erased values. Every pass begins with this."""
    erased = getattr(program, _ERASED, [])
    for index, (value, was_stopped) in enumerate(erased):
        if value.stop_gradient != was_stopped:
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


@functools.cache
def guard_paddle() -> None:
    """Called at the first erasure, so that no other process pays for it."""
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
    for value in [value for value in no_grad_set or () if is_erased(value)]:
        no_grad_set.add(current(program, value))
    arguments = (_current_in(program, each) for each in (outputs, inputs, grad_outputs))
    found = stock(*arguments, no_grad_set)
    # The caller looks up what it asked for.
    for value in filter(is_erased, paddle.autograd.ir_backward._as_list(inputs)):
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
