"""A squeeze of unknown sizes may give another number of dimensions than the graph says.

Every later op would then take its pieces along the wrong ones, so the run checks the number.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import paddle

from paddle_ext import _pir
from paddle_ext._pir.dataflow import Node

from ..steps import Compute, Piece, Step, Steps


def uncertain(program: Steps) -> set[Step]:
    """Those on whose result something sharded depends. No other piece of the plan is at risk."""
    relied_on: set[Piece] = set()
    found: set[Step] = set()
    for step in reversed(program.steps):
        if isinstance(step, Compute) and not relied_on.isdisjoint(step.results):
            found.update([step] * _may_differ(step.node))
        if any(piece in relied_on or any(piece.sharding) for piece in step.results):
            relied_on.update(step.operands)
    return found


def _may_differ(node: Node) -> bool:
    if node.kind.rstrip("_") != "squeeze":
        return False
    shape, axes = node.operands[0].shape, _pir.integers(node.op.operand_source(1))
    return -1 in ([shape[axis] for axis in axes] if axes and shape else shape)


def checked(value: _pir.Value, node: Node) -> tuple[_pir.Value, str]:
    """The same values from an op that fails on another rank, and what its error will quote."""
    message = (
        f"the squeeze at {_pir.where(node.op)} did not give the {value.ndim} dimensions that the "
        f"program declares for its input of shape {list(node.operands[0].shape)}, so its result "
        "cannot be sharded. Name exactly the axes that have size 1"
    )
    result = paddle._C_ops.transpose(value, list(range(value.ndim)))
    result.get_defining_op().callstack = [message]
    return result, message


@contextlib.contextmanager
def explaining(messages: Iterable[str]) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if message := next((each for each in messages if each in str(error)), None):
            raise ValueError(message) from None
        raise
