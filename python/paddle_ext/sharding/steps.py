"""A program, the same for all ranks, in which every change of sharding is a step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from paddle_ext._pir.dataflow import Node, Tensor

from .mesh import Axes, Sharding, show
from .rules.factors import FittedRule


@dataclass(eq=False)
class Piece:
    """A tensor in one sharding. One step makes it."""

    tensor: Tensor
    sharding: Sharding
    partial: Axes = ()  # the ranks along these hold values that have yet to be combined

    def __str__(self) -> str:
        pending = f" partial over {'*'.join(self.partial)}" if self.partial else ""
        return f"{self.tensor.name}{show(self.sharding)}{pending}"


@dataclass(eq=False)
class Step:
    node: Node  # the op itself, or the one that caused the step
    operands: Sequence[Piece]
    results: Sequence[Piece]

    def title(self) -> str:
        return type(self).__name__.lower()

    def __str__(self) -> str:
        results, operands = (", ".join(map(str, side)) for side in (self.results, self.operands))
        return f"{results} = {self.title()} {operands}".rstrip()


@dataclass(eq=False)
class Compute(Step):
    """Each factor has the same axes in all operands and results."""

    rule: FittedRule
    axes: Mapping[str, Axes]  # of the factors that are sharded

    def title(self) -> str:
        return self.node.kind


class Summarize(Compute):
    """Gives this rank's part of the rule's summary. The op takes them all, as a last operand."""

    def title(self) -> str:
        return f"summary of {self.node.kind}"


@dataclass(eq=False)
class AllReduce(Step):
    axes: Axes
    reduction: str

    def title(self) -> str:
        return f"all_reduce[{self.reduction} over {'*'.join(self.axes)}]"


class Reshard(Step):
    """Gives the same tensor in another sharding."""


class Store(Step):
    """Copies the first operand to the second, a persistent tensor whose copy an op changed."""


@dataclass
class Steps:
    steps: list[Step]
    fetches: list[Piece]
    gradients: dict[Tensor, Piece]  # by parameter

    def uses(self) -> Counter[Piece]:
        read = (piece for step in self.steps for piece in step.operands)
        return Counter([*read, *self.fetches, *self.gradients.values()])

    def pruned(self) -> Steps:
        """Without the communication whose result nothing reads."""
        wanted, kept = {*self.fetches, *self.gradients.values()}, []
        for step in reversed(self.steps):
            if not isinstance(step, (AllReduce, Reshard)) or step.results[0] in wanted:
                wanted.update(step.operands)
                kept.append(step)
        return Steps(kept[::-1], self.fetches, self.gradients)
