"""Mends or refuses the branches and loops on a tensor that Paddle would run unlike eager mode."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import paddle
from paddle.base import core

from paddle_ext import _pir
from paddle_ext._pir.reach import behind_leaves, reached_from, read_by
from paddle_ext._pir.writes import Writes

from .intercept import replacing
from .report import UntraceableError

_LOST = "Paddle would lose the gradient of a tensor in a branch"


def closing_loops() -> AbstractContextManager[None]:
    """Paddle frees the argument of a variable that a loop leaves alone, but may still yield it."""
    stock = core.pir.WhileOp.optimize_update

    def close(loop: Any) -> Any:
        yielded = loop.body().back().operands()  # the condition comes first, here and in `starts`
        starts = loop.as_operation().operands_source()
        # The arguments past those are the variables that the body assigns first.
        for place, argument in enumerate(loop.block_arguments()[: len(starts) - 1], 1):
            if yielded[place].source().is_same(argument):
                for earlier in yielded[:place]:
                    if earlier.source().is_same(argument):
                        earlier.set_source(starts[place])
        return stock(loop)

    return replacing((core.pir.WhileOp, "optimize_update", close))


def unshare_results(graph: _pir.Program) -> None:
    """Copies each tensor that a branch or a loop only passes on.

    Paddle takes a result for new memory, which later ops may overwrite, and misses its gradient.
    Where the model itself writes to it, eager mode shares that memory too.
    """
    if not (ops := _branches_and_loops(graph)):
        return
    writes, shared = Writes(list(_pir.walk(graph.global_block()))), []
    for op in ops:
        first = int(_pir.kind(op) == "while")  # a loop takes and yields its condition first
        ends = [block.back() for block in op.blocks() if not block.empty()]
        for giver in [*ends, op] if first else ends:
            own = set() if giver is op else _made_in(giver.get_parent_block())
            for operand, result in zip(giver.operands()[first:], op.results(), strict=False):
                value = operand.source()
                if not value.initialized() or not value.is_dense_tensor_type():
                    continue
                if writes.memory(value) not in own and writes.after(result, [op]) is None:
                    shared.append((giver, operand))
                own.discard(writes.memory(value))
    for giver, operand in shared:
        with _pir.inserting_before(giver):
            operand.set_source(paddle._C_ops.assign(operand.source()))


def require_exact_gradients(
    graph: _pir.Program,
    inputs: Sequence[_pir.Value],
    captured: Sequence[_pir.Value],
    may_branch_on_sizes: bool,
) -> None:
    """Paddle loses many gradients there, and gives zeros where eager mode gives none.

    Zeros let a weight decay, and an infinite derivative turns them into NaN.
    """
    if not (ops := _branches_and_loops(graph)):
        return
    trained = behind_leaves(graph, [*inputs, *captured])
    weights = {_pir.key(x) for x in captured if not x.stop_gradient}
    for op in ops:
        read = list(read_by(op))
        # Paddle loses the gradients of some loops, and crashes on others.
        if _pir.kind(op) == "while" and any(map(needs_gradient, read)):
            raise UntraceableError("gradients would flow through a loop")
        if weights.intersection(map(_pir.key, read)):
            raise UntraceableError("a tensor decides whether some weights are used")
        # Only results are compared with eager mode, so open sizes must leave gradients alone.
        if may_branch_on_sizes and any(map(needs_gradient, (*read, *_pir.outputs(op)))):
            raise UntraceableError("gradients would flow through a branch or a loop")
        if any(map(_is_used_twice, (x for each in _pir.nested(op) for x in _pir.outputs(each)))):
            raise UntraceableError(_LOST)
        if _pir.kind(op) == "if":
            _check_branches(op, trained)


def needs_gradient(value: _pir.Value) -> bool:
    return _pir.holds_floats(value) and not value.stop_gradient


def _branches_and_loops(graph: _pir.Program) -> list[_pir.Operation]:
    return [op for op in _pir.walk(graph.global_block()) if _pir.kind(op) in ("if", "while")]


def _made_in(block: _pir.Block) -> set[int]:
    made = (value for op in block.ops for value in _pir.outputs(op))
    return set(map(_pir.key, (*block.args(), *made)))


def _check_branches(op: _pir.Operation, trained: set[int]) -> None:
    """One result may need a gradient, if both branches pass it on to the same earlier tensors."""
    ends = [
        (index, block, value)
        for block in op.blocks()
        for index, value in enumerate(block.back().operands_source() if block.ops else ())
        if _pir.key(value) in trained
    ]
    if not ends:
        return
    indices = {index for index, _, _ in ends}
    is_nested = op.get_parent_block().parent_op.name() != "builtin.module"
    is_passed_on = any(_pir.key(x) not in _made_in(block) for _, block, x in ends)
    is_stopped = _pir.key(op.result(min(indices))) not in trained
    if is_nested or is_passed_on or is_stopped or len(indices) > 1:
        raise UntraceableError(_LOST)
    outer = op.get_parent_block().ops
    sources = [
        reached_from(x, [*outer, *block.ops], trained) - _made_in(block) for _, block, x in ends
    ]
    if len(sources) < 2 or sources[0] != sources[1]:
        raise UntraceableError("a tensor decides which tensors get a gradient")


def _is_used_twice(value: _pir.Value) -> bool:
    """Of a branch's value, if an inner branch reads it, or if it is a result with another use."""
    if not needs_gradient(value):
        return False
    block, users = value.get_defining_op().get_parent_block(), value.all_used_ops()
    yields = [op for op in users if op.name() == "cf.yield"]
    flows = yields + [op for op in users if any(map(needs_gradient, _pir.outputs(op)))]
    return any(op.get_parent_block() != block for op in flows) or (bool(yields) and len(flows) > 1)
