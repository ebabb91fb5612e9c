"""Keeps Paddle from getting our in-place ops wrong where it runs, saves or differentiates them.

Each guard looks at the program, which may have been loaded, and lets any other pass untouched.
Those that rewrite it do so on the copy that Paddle has just made. They do so for any op of ours:
even with no write, `isolate` keeps Paddle from overwriting what a detached tensor shares.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import paddle
from paddle.base import core

from paddle_ext import _native, _paddle
from paddle_ext._dispatch import in_place, old_ir_writes, schemas
from paddle_ext._paddle import patches

from . import arguments, export, facts, isolate, requirements, views
from .graph import Operation, Program, Value, holds, inputs, outputs, walk
from .writes import Writes

_differentiated: list[Writes] = []  # while the backward pass of a program with a write is built


def install() -> None:
    old_ir_writes.guard_backward()
    patches.wrap(paddle.base.executor, "_add_feed_fetch_ops", _add_old_ir_fetch_ops)
    patches.wrap(paddle.base.framework.Program, "_prune_with_input", old_ir_writes.prune)
    if _paddle.PADDLE2:
        return
    from paddle.jit.dy2static import program_translator
    from paddle.jit.dy2static.pir_partial_program import PartialProgramLayer, RunnableProgram

    patches.wrap(paddle.pir.Block, "args", _own_arguments)
    patches.wrap(paddle.pir.Block, "kwargs", _own_arguments)
    patches.wrap(core.pir.WhileOp, "block_arguments", _own_arguments)
    patches.wrap(paddle.autograd.ir_backward, "append_backward_ops", _append_backward_ops)
    patches.wrap(paddle.autograd.ir_backward, "inverse_sort_op", _inverse_sort)
    if hasattr(program_translator, "show_op_callstack"):
        patches.wrap(program_translator, "show_op_callstack", _refuse_write_to_view)
    requirements.note_provider("paddle_ext", schemas)
    requirements.install()
    patches.wrap(core, "deserialize_pir_program", _deserialize)
    patches.wrap(RunnableProgram, "clone", _clone_traced)
    patches.wrap(RunnableProgram, "apply_pir_program_pass", _apply_passes)
    patches.wrap(PartialProgramLayer, "__init__", _init_traced)
    patches.wrap(paddle.base.executor, "_add_pir_fetch_ops", _add_fetch_ops)
    patches.wrap(paddle.static.pir_io, "pir_prune_with_input", _prune)
    patches.wrap(paddle.static.pir_io, "normalize_pir_program", _normalize)
    patches.replace(
        paddle.static.io, "normalize_pir_program", paddle.static.pir_io.normalize_pir_program
    )
    if hasattr(paddle.pir.Value, "contiguous"):
        patches.wrap(paddle.pir.Value, "contiguous", _contiguous)


def _own_arguments(stock: Any, owner: Any) -> Any:
    """Paddle's objects point into the block, and may outlive it.

    pybind11 would then return one of them for any other value that passes through that address.
    """
    if isinstance(found := stock(owner), dict):
        return {name: paddle.pir.Value(each) for name, each in found.items()}
    return list(map(paddle.pir.Value, found))


def _deserialize(stock: Any, path: Any, program: Program, *others: Any) -> Any:
    """A file lacks the attributes that keep collectives and random ops in order."""
    trainable = stock(path, program, *others)
    for op in walk(program.global_block()):
        if (schema := facts.schema(op)) and schema.ordered:
            _native.verify_neighbours((outputs(op) or inputs(op))[0])
    return trainable


def _refuse_write_to_view(stock: Any, op: Operation) -> None:
    if not facts.is_our_write(op):
        stock(op)


def _clone_traced(stock: Any, traced: Any) -> Any:
    """Both tracers and `jit.load` train and infer on such a clone."""
    copy = stock(traced)
    if not holds(copy.program, facts.schema):
        return copy
    isolate.isolate_writes(copy.program)
    copy.forward_range = (0, size := len(copy.program.global_block().ops))
    copy.backward_range = (size, size)
    return copy


def _apply_passes(stock: Any, traced: Any, passes: Callable[..., Any]) -> None:
    """A PyLayer's backward is traced later than the rest, and may write too."""

    def isolating(forward: Program, backward: Program, *others: Any) -> Any:
        if holds(backward, facts.is_our_write):
            isolate.isolate_writes(backward)
        return passes(forward, backward, *others)

    stock(traced, isolating)


def _init_traced(stock: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
    stock(layer, *args, **kwargs)
    if holds(layer._origin_main_program, facts.is_our_write):
        arguments.watch(layer)


def _add_fetch_ops(stock: Any, program: Program, *args: Any, **kwargs: Any) -> None:
    stock(program, *args, **kwargs)
    if holds(program, facts.schema):
        isolate.follow_views(program)


def _add_old_ir_fetch_ops(stock: Any, *args: Any, **kwargs: Any) -> Any:
    old_ir_writes.require_no_write_through_views(program := stock(*args, **kwargs))
    return program


def _normalize(
    stock: Any, program: Program, feed_vars: Any, fetch_vars: Any, **options: Any
) -> Program:
    program = stock(program, feed_vars, fetch_vars, **options)
    export.restore_added_constants(program, paddle.utils.flatten(fetch_vars))
    if holds(program, facts.schema):
        isolate.isolate_writes(program)
        export.anchor_blocks(program)
    return program


def _contiguous(stock: Any, value: Value) -> Value:
    views.note_contiguous(value, may_be_written=bool(in_place.admitted))
    return stock(value)


def _prune(stock: Any, program: Program, feed_vars: Any, target_vars: Any) -> None:
    """An export keeps only the ops that lead to a target, so the writes that matter claim one."""
    if not holds(program, facts.has_lasting_effect):
        stock(program, feed_vars, target_vars)
        return
    module, kept = paddle.static.pir_io, export.needed_writes(program, feed_vars, target_vars)
    results = module.get_real_op_outputs

    def claimed(op: Operation) -> Any:
        return target_vars if op.id() in kept else results(op)

    with patches.replacing((module, "get_real_op_outputs", claimed)):
        stock(program, feed_vars, target_vars)


def _append_backward_ops(
    stock: Any, op: Any, inputs: Any, grads: Any, block: Any, *args: Any, **kwargs: Any
) -> Any:
    """It calls itself for the blocks of `if` and `while`."""
    if _differentiated or not any(map(_spoils_gradients, walk(block))):
        return stock(op, inputs, grads, block, *args, **kwargs)
    _differentiated.append(Writes(list(walk(block.program.global_block()))))
    try:
        with patches.replacing((core, "call_vjp", functools.partial(_call_vjp, core.call_vjp))):
            return stock(op, inputs, grads, block, *args, **kwargs)
    finally:
        _differentiated.clear()


def _inverse_sort(stock: Any, ops: Any) -> Any:
    """A branch saves all its ops' results, also the absent ones, whose uses Paddle miscounts.

    It would visit such an op before the ops that read it, and leave out its gradient.
    """
    module = paddle.autograd.backward_utils
    operands = module.get_real_op_inputs

    def present(op: Operation) -> list[Value]:
        return [each for each in operands(op) if not paddle.pir.is_fake_value(each)]

    with patches.replacing((module, "get_real_op_inputs", present)):
        return stock(ops)


def _call_vjp(stock: Any, op: Operation, inputs: Any, outputs: Any, *others: Any) -> Any:
    """Backward would read the new values where it needs the old ones."""
    (writes,) = _differentiated
    overwritten = [
        (value, writer, len(_readers(value)))
        for slot in ((*inputs, *outputs) if op.id() in writes.position else ())
        for value in slot
        if value is not None and value.initialized()
        if (writer := writes.after(value, [op], _spoils_gradients))
    ]
    gradients = stock(op, inputs, outputs, *others)
    for value, writer, readers in overwritten:
        if len(_readers(value)) != readers and (schema := facts.schema(writer)):
            raise in_place.overwritten_error(op.name(), schema)
    return gradients


def _spoils_gradients(op: Operation) -> bool:
    schema = facts.schema(op)
    return schema is not None and schema.in_place and not schema.optimizer


def _readers(value: Value) -> list[Operation]:
    return [user for user in value.all_used_ops() if not user.is_no_need_buffer(value)]
