"""The ops of a step as plans would leave it, with the memory that each one takes and gives up."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from paddle_ext._pir.dataflow import Tensor
from paddle_ext._pir.facts import kinds

from .plan import Plan, Step
from .training_graph import TrainingGraph

# Paddle's executor lets these overwrite an operand of their result's size that nothing else needs.
_REUSING = kinds(
    """add subtract multiply divide scale reshape flatten squeeze unsqueeze softmax relu tanh
    sigmoid exp sqrt rsqrt pow reshape_grad flatten_grad squeeze_grad unsqueeze_grad relu_grad
    tanh_grad silu_grad sigmoid_grad"""
)


@dataclass(slots=True)
class Event:
    position: int  # in the original program
    kind: str
    reads: list[Tensor]
    new: list[Tensor]  # the results that need memory
    is_gradient: bool = False
    freed: list[Tensor] = field(default_factory=list)  # what nothing needs after it
    reused: Tensor | None = None  # one of those, whose memory its result takes


def events_of(graph: TrainingGraph, plans: Sequence[Plan]) -> list[Event]:
    events = list(_in_order(graph, plans))
    last = {t.memory: event for event in events for t in (*event.new, *event.reads)}
    for tensor, event in last.items():
        # A gradient that nothing reads is there to be fetched.
        fetched = tensor.position >= len(graph.forward) and tensor in event.new
        if not (tensor.given or tensor.exported or (fetched and tensor.value is not None)):
            event.freed.append(tensor)
    for event in events:
        if event.kind in _REUSING and event.new:
            # A gradient op overwrites the incoming gradient, which is its last operand.
            operands = event.reads[::-1] if event.is_gradient else event.reads
            dead = (t.memory for t in operands if t.memory in event.freed)
            event.reused = next((t for t in dead if t.nbytes == event.new[0].nbytes), None)
    return events


def _in_order(graph: TrainingGraph, plans: Sequence[Plan]) -> Iterator[Event]:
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
            yield Event(node.position, kind, step.reads, step.results)
        pairs = swaps.get(node.position, {})
        reads = [pairs.get(tensor, tensor) for tensor in node.reads] if pairs else node.reads
        new = [tensor for tensor in node.results if not tensor.given and not tensor.alias_of]
        yield Event(node.position, node.kind, reads, new, node.is_gradient)
