"""Refuses the programs that cannot be partitioned, for what their ops do besides computing results.

It takes the user's program and changes nothing. Later stages may assume that no op communicates,
that blocks do the same on every rank, and that no write of ours goes through a view.
"""

from __future__ import annotations

from collections.abc import Sequence

from paddle_ext import _pir
from paddle_ext._pir import facts
from paddle_ext._pir.writes import Writes, targets
from paddle_ext.passes.recompute.rewrite import ADDED_KINDS


def require_partitionable(program: _pir.Program, fetches: Sequence[_pir.Value]) -> None:
    ops = list(_pir.walk(program.global_block()))
    writes, fetched = Writes(ops), set(map(_pir.key, fetches))
    for op in ops:
        kind = _pir.kind(op)
        if facts.communicates(op) and facts.updates_weights(op):
            raise ValueError(
                f"the program has the optimizer's op {kind} in it already. Do not call minimize: "
                "pass optimizer= to partition, with the loss first in fetch_list"
            )
        if kind in ADDED_KINDS:
            raise ValueError(
                "recompute_layers has rewritten this program, but must come after partition: "
                "call it on plan.program"
            )
        if facts.communicates(op):
            raise ValueError(
                f"the program has the collective {kind}, but partition takes a program "
                "for a single device, and only once"
            )
        if kind.rstrip("_") == "rnn" and facts.is_random(op):
            raise NotImplementedError(
                "cannot partition an rnn with dropout, as the ranks cannot share its masks. "
                "Stack single layers, with a Dropout between them"
            )
        if op.num_regions():
            _require_pure_blocks(op)
        # A tensor and its view are sharded each in its own way, so one cannot follow the other.
        if facts.is_our_write(op) and any(writes.left_behind(op, t, fetched) for t in targets(op)):
            raise NotImplementedError(
                f"cannot partition a program in which {kind} changes a tensor in place "
                "that shares memory with a view; clone it first"
            )


def _require_pure_blocks(op: _pir.Operation) -> None:
    """Blocks run as they are on every rank, so they must do the same on each."""
    outer = set(map(_pir.key, _pir.captured(op)))
    for inner in _pir.nested(op):
        if facts.is_random(inner):
            problem = "is random, so the ranks would disagree"
        elif any(_pir.key(v) in outer and v.is_dense_tensor_type() for v in targets(inner)):
            problem = "changes a tensor from outside in place"
        else:
            continue
        raise NotImplementedError(
            f"cannot partition this {_pir.kind(op)}: the {_pir.kind(inner)} in it {problem}. "
            "Move that op out of the block"
        )
