"""Turns reshards and all-reduces into slices and collectives.

It takes steps, and leaves them with a `Move` for each call that a rank makes, in place of every
`Reshard` and `AllReduce`. An all-reduce whose result is only cut becomes a reduce-scatter.
"""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from typing import NamedTuple

from ..mesh import Axes, Mesh, Shape, Sharding, axes_of, with_axes
from ..steps import AllReduce, Piece, Reshard, Step, Steps


@dataclass(frozen=True)
class Collective:
    """One call that every rank makes in each run."""

    kind: str  # all_reduce, reduce_scatter, all_gather or all_to_all
    axes: Axes  # of the mesh; the ranks that differ only along these take part together
    bytes: int  # of the larger of a rank's input and output
    cause: str  # the op that needs it
    reduction: str | None = None  # sum, max or min


class Hop(NamedTuple):
    kind: str  # slice, reduce_scatter, all_reduce, all_to_all or all_gather
    axes: Axes
    before: Sharding
    after: Sharding
    cut: int | None = None  # the dimension that gains the axes
    joined: int | None = None  # the one that loses them

    def elements(self, shape: Shape, mesh: Mesh) -> int:
        """Of the larger of a rank's input and output."""
        return max(mesh.largest_piece(shape, self.before), mesh.largest_piece(shape, self.after))

    def moved(self, shape: Shape, mesh: Mesh) -> int:
        """In elements. An all-reduce moves what a reduce-scatter and an all-gather do together."""
        return {"slice": 0, "all_reduce": 2}.get(self.kind, 1) * self.elements(shape, mesh)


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
    for hop in hops_between(piece.sharding, target.sharding, axes):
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


@functools.lru_cache(4096)
def hops_between(source: Sharding, target: Sharding, partial: Axes = ()) -> tuple[Hop, ...]:
    """`partial` are the axes over which the source has yet to be reduced.

    Whatever shrinks the piece comes first, and what grows it comes last.
    """
    hops: list[Hop] = []
    while source != target or partial:
        hop = _cut(source, target, partial)
        if hop is None and partial:
            hop = Hop("all_reduce", partial, source, source)
        hop = hop or _exchange(source, target) or _gather(source, target)
        source, partial = hop.after, tuple(axis for axis in partial if axis not in hop.axes)
        if hops and hop.kind == hops[-1].kind == "all_gather" and hop.joined == hops[-1].joined:
            last = hops.pop()
            hop = hop._replace(axes=hop.axes + last.axes, before=last.before)
        hops.append(hop)
    return tuple(hops)


def _missing(own: Axes, wanted: Axes) -> Axes:
    """The axes that a dimension can gain now. It must first lose any that are wrong."""
    return wanted[len(own) :] if wanted[: len(own)] == own else ()


def _cut(source: Sharding, target: Sharding, partial: Axes) -> Hop | None:
    used = set(axes_of(source))
    for kind, usable in (
        ("slice", lambda axis: axis not in used and axis not in partial),
        ("reduce_scatter", lambda axis: axis in partial),
    ):
        for dim, (own, wanted) in enumerate(zip(source, target, strict=True)):
            if axes := tuple(itertools.takewhile(usable, _missing(own, wanted))):
                return Hop(kind, axes, source, with_axes(source, dim, own + axes), cut=dim)
    return None


def _exchange(source: Sharding, target: Sharding) -> Hop | None:
    for joined, cut in itertools.permutations(range(len(source)), 2):
        missing = _missing(source[cut], target[cut])
        for count in range(len(missing), 0, -1):
            if (axes := missing[:count]) == source[joined][-count:]:
                after = with_axes(source, joined, source[joined][:-count])
                after = with_axes(after, cut, source[cut] + axes)
                return Hop("all_to_all", axes, source, after, cut, joined)
    return None


def _gather(source: Sharding, target: Sharding) -> Hop:
    """One axis, if possible one that would not have to be cut again."""
    wrong = [dim for dim, own in enumerate(source) if target[dim][: len(own)] != own]
    dim = min(wrong, key=lambda dim: source[dim][-1] in axes_of(target))
    after = with_axes(source, dim, source[dim][:-1])
    return Hop("all_gather", source[dim][-1:], source, after, joined=dim)
