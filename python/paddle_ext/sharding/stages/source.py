"""Copies the user's program, which `partition` must leave as it is.

It takes that program, and leaves a `Source`: the copy that later stages add to and read. The plan
keeps it, to find the user's values in a rank's program and to notice what the user adds too late.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import paddle

from paddle_ext import _pir
from paddle_ext._pir import facts, partitioned
from paddle_ext._pir.dataflow import Graph, Tensor

_SCHEDULER_ATTRIBUTES = ("lr_scheduler", "lr_var", "lr_name")  # which the executor looks for


class Source:
    def __init__(self, program: _pir.Program) -> None:
        self.program, self._size = program, program.num_ops()
        self.copy = program.clone(mapping := paddle.pir.IrMapping())
        self.in_copy: Callable[[_pir.Value], _pir.Value] = mapping.look_up
        _copy_scheduler(program, self.copy)

    def note_planned(self) -> None:
        setattr(self.program, partitioned.PLANNED, _count_updates(self.program))

    def link(
        self,
        rank_program: _pir.Program,
        fetches: Sequence[_pir.Value],
        graph: Graph,
        values: Mapping[Tensor, _pir.Value],
    ) -> None:
        """Lets the executor and the passes treat a rank's program as they would the user's."""
        _copy_scheduler(self.copy, rank_program)
        pieces = {
            _pir.key(value): values[tensor]
            for op in self.program.global_block().ops
            for value in _pir.outputs(op)
            if (tensor := graph.find(self.in_copy(value))) and tensor in values
        }
        setattr(rank_program, partitioned.ORIGIN, partitioned.Origin(self.program, pieces, fetches))

    def warn_of_late_optimizer(self, plan_program: _pir.Program) -> None:
        """No error, as the plan may be meant to evaluate what the program itself trains."""
        if (size := self.program.num_ops()) == self._size:
            return
        is_late = _count_updates(self.program) > getattr(self.program, partitioned.PLANNED)
        if is_late and not _count_updates(plan_program):
            _pir.warn(
                "minimize was called after partition, so this plan does not train. Do not call "
                "minimize: pass optimizer= to partition, with the loss first in fetch_list. For a "
                "plan that only evaluates, partition a clone of the program"
            )
        self._size = size


def _count_updates(program: _pir.Program) -> int:
    return sum(map(facts.updates_weights, _pir.walk(program.global_block())))


def _copy_scheduler(source: Any, target: Any) -> None:
    for name in _SCHEDULER_ATTRIBUTES:
        if hasattr(source, name):
            setattr(target, name, getattr(source, name))
