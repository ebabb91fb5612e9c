"""Predicts a step's memory, and picks the cheapest plans that keep it within a budget."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from paddle_ext._pir.dataflow import Tensor
from paddle_ext._pir.facts import kinds

from .detect import FUSED_ATTENTION, PRODUCTS
from .plan import Plan, Step
from .training_graph import TrainingGraph

_FLOPS_PER_BYTE = 10
_MOST_CHOICES = 512
# Paddle's executor lets these overwrite an operand of their result's size that nothing else needs.
_REUSING = kinds(
    """add subtract multiply divide scale reshape flatten squeeze unsqueeze softmax relu tanh
    sigmoid exp sqrt rsqrt pow reshape_grad flatten_grad squeeze_grad unsqueeze_grad relu_grad
    tanh_grad silu_grad sigmoid_grad"""
)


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
    events = list(_events(graph, plans))
    last = {t.memory: index for index, each in enumerate(events) for t in (*each.new, *each.reads)}
    freed: dict[int, list[Tensor]] = defaultdict(list)
    for tensor, index in last.items():
        # A gradient that nothing reads is there to be fetched.
        fetched = tensor.position >= len(graph.forward) and tensor in events[index].new
        if not (tensor.given or tensor.exported or (fetched and tensor.value is not None)):
            freed[index].append(tensor)
    timeline = Timeline([0] * len(graph.nodes), [0] * len(graph.nodes))
    live = 0
    for index, (position, kind, reads, new) in enumerate(events):
        timeline.live[position] = live
        live += sum(tensor.nbytes for tensor in new)
        dead = [t.memory.nbytes for t in reads if kind in _REUSING and t.memory in freed[index]]
        reused = new[0].nbytes if new and new[0].nbytes in dead else 0
        timeline.highest[position] = max(timeline.highest[position], live - reused)
        live -= sum(tensor.nbytes for tensor in freed[index])
    return timeline


class _Event(NamedTuple):
    position: int  # in the original program
    kind: str
    reads: list[Tensor]
    new: list[Tensor]  # the results that need memory


def _events(graph: TrainingGraph, plans: Sequence[Plan]) -> Iterator[_Event]:
    """The ops of a step, as these plans would leave it."""
    steps: dict[int, list[Step]] = defaultdict(list)
    swaps: dict[int, dict[Tensor, Tensor]] = defaultdict(dict)
    for plan in plans:
        for step in plan.steps:
            steps[step.before].append(step)
        for reader, pairs in plan.swaps.items():
            swaps[reader.position].update(pairs)
    for node in graph.nodes:
        for step in steps.get(node.position, ()):
            yield _Event(node.position, step.kind, step.reads, step.results)
        pairs = swaps.get(node.position, {})
        reads = [pairs.get(tensor, tensor) for tensor in node.reads] if pairs else node.reads
        new = [tensor for tensor in node.results if not tensor.given and not tensor.alias_of]
        if node.kind in FUSED_ATTENTION and node.attrs.get("return_softmax") is False:
            # It declares the scores as a result, but never stores them.
            new = [tensor for tensor in new if tensor not in node.slots["softmax"].tensors]
        yield _Event(node.position, node.kind, reads, new)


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
        if step.kind in PRODUCTS and step.results[0].shape:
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
