"""Adds ops to a program."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager

import paddle
from paddle.base import framework

from paddle_ext import _paddle

from .graph import Operation, Value, inputs, key, with_nested


def inserting_before(op: Operation) -> AbstractContextManager[None]:
    """Paddle's functions build ops there, whatever its mode, current program and AMP state."""
    return _inserting(op, paddle.pir.set_insertion_point)


def inserting_after(op: Operation) -> AbstractContextManager[None]:
    return _inserting(op, paddle.pir.set_insertion_point_after)


@contextlib.contextmanager
def _inserting(op: Operation, move: Callable[[Operation], None]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(framework._dygraph_guard(None))
        if not paddle.framework.in_pir_mode():
            stack.enter_context(paddle.pir_utils.IrGuard())
        stack.enter_context(paddle.pir.core.program_guard(op.get_parent_block().program))
        stack.enter_context(_paddle.without_casts())
        move(op)
        yield


def clone(ops: Iterable[Operation], mapping: dict[int, Value]) -> list[Operation]:
    """Copies ops to the insertion point.

    `mapping` gives, by `key`, what to read in place of an operand, and gains the copied results.
    """
    options = paddle.pir.CloneOptions(True, True, True)
    copies = []
    for op in ops:
        operands = paddle.pir.IrMapping()
        for value in (value for reader in with_nested(op) for value in inputs(reader)):
            operands.add(value, mapping.get(key(value), value))
        copy = op.clone(operands, options)
        mapping.update(zip(map(key, op.results()), copy.results(), strict=True))
        copies.append(copy)
    return copies
