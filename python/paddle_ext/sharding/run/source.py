"""Ties a plan to the user's program, of which it has only a copy."""

from __future__ import annotations

from typing import Any

import paddle

from paddle_ext import _pir
from paddle_ext._pir import partitioned

from ..emit.program import RankProgram
from ..graph import Graph
from ..stages.propagate import Shardings

_UPDATES = "_paddle_ext_planned_updates"  # how many the program had at its latest partition
_SCHEDULER_ATTRIBUTES = ("lr_scheduler", "lr_var", "lr_name")  # which the executor looks for


class Source:
    def __init__(self, program: _pir.Program) -> None:
        self._program, self._size = program, program.num_ops()
        self._mapping = paddle.pir.IrMapping()
        self.copy = program.clone(self._mapping)
        _copy_scheduler(program, self.copy)

    def in_copy(self, value: _pir.Value) -> _pir.Value:
        return self._mapping.look_up(value)

    def note_planned(self) -> None:
        partitioned.note_copied(self._program)
        setattr(self._program, _UPDATES, _count_updates(self._program))

    def link(self, local: RankProgram, graph: Graph, shardings: Shardings) -> None:
        """Lets the executor and the passes treat a rank's program as they would the user's."""
        _copy_scheduler(self.copy, local.program)
        settled = {
            piece.tensor: value
            for piece, value in local.values.items()
            if piece.sharding == shardings[piece.tensor] and not piece.partial
        }
        pieces = {
            _pir.key(value): settled[tensor]
            for op in self._program.global_block().ops
            for value in _pir.outputs(op)
            if (tensor := graph.tensor_of(self.in_copy(value))) in settled
        }
        partitioned.note_origin(
            local.program, partitioned.Origin(self._program, pieces, local.fetches)
        )

    def warn_of_late_optimizer(self, plan_program: _pir.Program) -> None:
        """No error, as the plan may be meant to evaluate what the program itself trains."""
        if (size := self._program.num_ops()) == self._size:
            return
        is_late = _count_updates(self._program) > getattr(self._program, _UPDATES)
        if is_late and not _count_updates(plan_program):
            _pir.warn(
                "minimize was called after partition, so this plan does not train. Do not call "
                "minimize: pass optimizer= to partition, with the loss first in fetch_list. For a "
                "plan that only evaluates, partition a clone of the program"
            )
        self._size = size


def _count_updates(program: _pir.Program) -> int:
    return sum(
        op.name().endswith("_")
        and not {"learning_rate", "LearningRate"}.isdisjoint(op.get_input_names())
        for op in _pir.walk(program.global_block())
    )


def _copy_scheduler(source: Any, target: Any) -> None:
    for name in _SCHEDULER_ATTRIBUTES:
        if hasattr(source, name):
            setattr(target, name, getattr(source, name))
