"""Turns reshards and all-reduces into slices and collectives.

It takes steps, and leaves them with a `Move` for each call that a rank makes, in place of every
`Reshard` and `AllReduce`. An all-reduce whose result is only cut becomes a reduce-scatter.
"""

from __future__ import annotations

from dataclasses import dataclass

from ..mesh import Axes, Mesh
from ..routes import Hop, route
from ..steps import AllReduce, Piece, Reshard, Step, Steps


@dataclass(frozen=True)
class Collective:
    """One call that every rank makes in each run."""

    kind: str  # all_reduce, reduce_scatter, all_gather or all_to_all
    axes: Axes  # of the mesh; the ranks that differ only along these take part together
    bytes: int  # of the larger of a rank's input and output
    cause: str  # the op that needs it
    reduction: str | None = None  # sum, max or min


@dataclass(eq=False)
class Move(Step):
    hop: Hop
    reduction: str

    def title(self) -> str:
        return f"{self.hop.kind}[{'*'.join(self.hop.axes)}]"


def lower(program: Steps) -> Steps:
    uses = program.uses()
    resharded = {step.operands[0] for step in program.steps if isinstance(step, Reshard)}
    waiting: dict[Piece, AllReduce] = {}  # for their only reader, a reshard
    steps: list[Step] = []
    for step in program.steps:
        if isinstance(step, AllReduce):
            if (result := step.results[0]) in resharded and uses[result] == 1:
                waiting[result] = step
            else:
                steps += _moves(step, step, step.axes, step.reduction)
        elif not isinstance(step, Reshard):
            steps.append(step)
        elif reduce := waiting.get(step.operands[0]):
            steps += _moves(reduce, step, reduce.axes, reduce.reduction)
        else:
            steps += _moves(step, step, (), "")
    return Steps(steps, program.fetches, program.gradients)


def _moves(first: Step, last: Step, axes: Axes, reduction: str) -> list[Step]:
    piece, target = first.operands[0], last.results[0]
    moves: list[Step] = []
    for hop in route(piece.sharding, target.sharding, axes):
        partial = tuple(axis for axis in piece.partial if axis not in hop.axes)
        result = Piece(piece.tensor, hop.after, partial)
        moves.append(Move(first.node, [piece], [result], hop, reduction))
        piece = result
    moves[-1].results = [target]
    return moves


def collectives(program: Steps, mesh: Mesh) -> list[Collective]:
    found = []
    for step in program.steps:
        if isinstance(step, Move) and (hop := step.hop).kind != "slice":
            tensor = step.operands[0].tensor
            size = hop.elements(tensor.shape, mesh) * tensor.itemsize
            reduction = step.reduction if "reduce" in hop.kind else None
            found.append(Collective(hop.kind, hop.axes, size, str(step.node), reduction))
    return found
