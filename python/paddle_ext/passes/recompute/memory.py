"""Predicts a step's memory, and picks the cheapest plans that keep it within a budget."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import paddle

from .detect import PRODUCTS
from .graph import Graph, Tensor, kinds
from .plan import Plan, Step

# Paddle's executor lets these overwrite an operand of their result's size that nothing else needs.
_REUSING = kinds(
    """add subtract multiply divide scale reshape flatten squeeze unsqueeze softmax relu tanh
    sigmoid exp sqrt rsqrt pow reshape_grad flatten_grad squeeze_grad unsqueeze_grad relu_grad
    tanh_grad silu_grad sigmoid_grad"""
)
_FLOPS_PER_BYTE = 10
_MOST_CHOICES = 512


@dataclass
class Timeline:
    """Bytes that the step has allocated, for each op of the original program."""

    held: list[int]  # just before the op runs
    highest: list[int]  # while it runs, or what a plan adds before it

    @property
    def peak(self) -> int:
        return max(self.highest, default=0)


class _Event(NamedTuple):
    position: int
    kind: str
    reads: list[Tensor]
    results: list[Tensor]


def simulate(graph: Graph, plans: Sequence[Plan]) -> Timeline:
    """Runs the ops in program order, and frees each tensor after its last reader."""
    events = list(_events(graph, plans))
    last = {t.memory: i for i, event in enumerate(events) for t in (*event.results, *event.reads)}
    timeline = Timeline([0] * len(graph.nodes), [0] * len(graph.nodes))
    # The CPU executor frees on a thread of its own, so the next op allocates first.
    frees_late = paddle.get_device() == "cpu"
    live = leaving = 0
    for index, event in enumerate(events):
        freed = {t.memory for t in event.reads if last[t.memory] == index and _is_freed(t.memory)}
        new = [tensor for tensor in event.results if not tensor.given and not tensor.alias_of]
        timeline.held[event.position] = live
        live += sum(tensor.nbytes for tensor in new)
        reused = event.kind in _REUSING and any(t.nbytes == new[0].nbytes for t in freed if new)
        reuse = new[0].nbytes if reused else 0
        highest = live - reuse + leaving
        timeline.highest[event.position] = max(timeline.highest[event.position], highest)
        unread = [tensor for tensor in new if last[tensor] == index and _is_freed(tensor)]
        # A gradient that nothing reads is there to be fetched.
        freed.update(tensor for tensor in unread if tensor.position < len(graph.forward))
        released = sum(tensor.nbytes for tensor in freed)
        live -= released
        leaving = released - reuse if frees_late else 0
    return timeline


def _is_freed(tensor: Tensor) -> bool:
    return not (tensor.given or tensor.exported)


def _events(graph: Graph, plans: Sequence[Plan]) -> Iterator[_Event]:
    steps: dict[int, list[Step]] = defaultdict(list)
    swaps: dict[int, dict[Tensor, Tensor]] = defaultdict(dict)
    for plan in plans:
        for step in plan.steps:
            steps[step.before].append(step)
        for reader, pairs in plan.swaps.items():
            swaps[reader.position].update(pairs)
    for node in graph.nodes:
        for step in steps.get(node.position, ()):
            kind = step.node.kind if step.node else step.action
            yield _Event(node.position, kind, step.reads, step.results)
        pairs = swaps.get(node.position, {})
        reads = [pairs.get(tensor, tensor) for tensor in node.reads] if pairs else node.reads
        yield _Event(node.position, node.kind, reads, node.results)


def savings(plans: Sequence[Plan], before: Timeline, after: Timeline) -> list[int]:
    """How much less each layer leaves behind for the backward pass."""
    ends = [plan.layer.ops.stop for plan in plans]
    totals = [0, *(before.held[end] - after.held[end] for end in ends)]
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


def within_budget(graph: Graph, plans: Sequence[Plan], budget: float) -> Sequence[Plan]:
    """The cheapest plans whose peak fits, or else those with the lowest peak."""
    for choice in (_cheapest(graph, plans, budget), plans[:-1], plans):
        if choice is not None and simulate(graph, choice).peak <= budget:
            return choice
    return min(((), plans[:-1], plans), key=lambda choice: simulate(graph, choice).peak)


def _cheapest(graph: Graph, plans: Sequence[Plan], budget: float) -> Sequence[Plan] | None:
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
