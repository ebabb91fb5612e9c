"""Predicts a step's memory, and picks the cheapest plans that keep it within a budget."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from . import schedule
from .detect import PRODUCTS
from .plan import Plan
from .training_graph import TrainingGraph

_FLOPS_PER_BYTE = 10
_MOST_CHOICES = 512


@dataclass
class Timeline:
    """Bytes that the step has allocated, for each op of the original program."""

    live: list[int]  # just before the op runs
    highest: list[int]  # while it runs, or what a plan adds before it

    @property
    def peak(self) -> int:
        return max(self.highest, default=0)


def simulate(graph: TrainingGraph, plans: Sequence[Plan]) -> Timeline:
    """Runs the ops in program order, and frees each tensor after its last reader."""
    timeline = Timeline([0] * len(graph.nodes), [0] * len(graph.nodes))
    live = 0
    for event in schedule.events_of(graph, plans):
        timeline.live[event.position] = live
        live += sum(tensor.nbytes for tensor in event.new)
        reuse = event.reused.nbytes if event.reused else 0
        timeline.highest[event.position] = max(timeline.highest[event.position], live - reuse)
        live -= sum(tensor.nbytes for tensor in event.freed)
    return timeline


def savings(plans: Sequence[Plan], before: Timeline, after: Timeline) -> list[int]:
    """How much less each layer leaves behind for the backward pass."""
    ends = [plan.layer.ops.stop for plan in plans]
    totals = [0, *(before.live[end] - after.live[end] for end in ends)]
    return [total - previous for previous, total in itertools.pairwise(totals)]


def cost(plan: Plan) -> int:
    """Its extra work, in floating-point operations or their worth in memory traffic."""
    total = 0
    for step in plan.steps:
        total += _FLOPS_PER_BYTE * sum(tensor.nbytes for tensor in (*step.reads, *step.results))
        if step.node and step.node.kind in PRODUCTS and step.results[0].shape:
            total += 2 * (step.reads[0].numel or 0) * step.results[0].shape[-1]
    return total


class _Choice(NamedTuple):
    cost: int
    saved: int
    plans: tuple[Plan, ...]


def within_budget(graph: TrainingGraph, plans: Sequence[Plan], budget: float) -> Sequence[Plan]:
    """The cheapest plans whose peak fits, or else those with the lowest peak."""
    for choice in (_cheapest(graph, plans, budget), plans[:-1], plans):
        if choice is not None and simulate(graph, choice).peak <= budget:
            return choice
    return min(((), plans[:-1], plans), key=lambda choice: simulate(graph, choice).peak)


def _cheapest(graph: TrainingGraph, plans: Sequence[Plan], budget: float) -> Sequence[Plan] | None:
    """A layer's saving lasts while later layers run, so the choice is made layer by layer."""
    none, every = simulate(graph, ()), simulate(graph, plans)
    saved = savings(plans, none, every)
    without, with_all = _peaks_by_layer(plans, none), _peaks_by_layer(plans, every)
    choices, saved_by_all = [_Choice(0, 0, ())], 0
    for index, plan in enumerate(plans):
        price, with_this = cost(plan), with_all[index] + saved_by_all
        choices = _undominated(
            [each for each in choices if without[index] - each.saved <= budget]
            + [
                _Choice(each.cost + price, each.saved + saved[index], (*each.plans, plan))
                for each in choices
                if with_this - each.saved <= budget
            ]
        )
        saved_by_all += saved[index]
    return next((each.plans for each in choices if without[-1] - each.saved <= budget), None)


def _peaks_by_layer(plans: Sequence[Plan], timeline: Timeline) -> list[int]:
    """Entry i is the peak while i layers are between their forward and their backward."""
    change = [0] * len(timeline.highest)
    for plan in plans:
        change[plan.layer.ops.stop] += 1
        change[plan.start or plan.layer.ops.stop] -= 1
    peaks = [0] * (len(plans) + 1)
    for waiting, highest in zip(itertools.accumulate(change), timeline.highest, strict=True):
        peaks[waiting] = max(peaks[waiting], highest)
    return peaks


def _undominated(choices: list[_Choice]) -> list[_Choice]:
    """Cheapest first, each saving more than the one before. Of equal ones, the earliest layers."""
    kept: list[_Choice] = []
    for choice in sorted(choices, key=lambda each: (each.cost, -each.saved)):
        if not kept or choice.saved > kept[-1].saved:
            kept.append(choice)
    return kept if len(kept) <= _MOST_CHOICES else [*kept[:-1:2], kept[-1]]
