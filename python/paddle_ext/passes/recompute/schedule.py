"""The ops of a step as plans would leave it, with the memory that each one takes and gives up."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import paddle

from .graph import Graph, Node, Tensor, kinds
from .plan import Plan, Step

# Paddle's executor lets these overwrite an operand of their result's size that nothing else needs.
_REUSING = kinds(
    """add subtract multiply divide scale reshape flatten squeeze unsqueeze softmax relu tanh
    sigmoid exp sqrt rsqrt pow reshape_grad flatten_grad squeeze_grad unsqueeze_grad relu_grad
    tanh_grad silu_grad sigmoid_grad"""
)
# Anything smaller is not worth an op of its own.
_LARGE_BYTES = 1 << 17
_GUESSED_SIZE = 16


@dataclass(slots=True)
class Event:
    source: Node | Step
    position: int  # in the original program
    kind: str
    reads: list[Tensor]
    new: list[Tensor]  # the results that need memory
    freed: list[Tensor] = field(default_factory=list)  # what nothing needs after it
    reused: Tensor | None = None  # one of those, whose memory its result takes
    released: list[Tensor] = field(default_factory=list)  # those that a `release` op frees


def frees_late() -> bool:
    """The CPU's executor leaves that to another thread, while the next ops already allocate."""
    return bool(paddle.get_device() == "cpu")


def is_large(tensor: Tensor) -> bool:
    sizes = (_GUESSED_SIZE if size == -1 else size for size in tensor.shape)
    return math.prod(sizes) * tensor.itemsize >= _LARGE_BYTES


def events_of(graph: Graph, plans: Sequence[Plan]) -> list[Event]:
    events = list(_in_order(graph, plans))
    last = {t.memory: event for event in events for t in (*event.new, *event.reads)}
    for tensor, event in last.items():
        # A gradient that nothing reads is there to be fetched.
        fetched = tensor.position >= len(graph.forward) and tensor in event.new
        if not (tensor.given or tensor.exported or fetched):
            event.freed.append(tensor)
    for event in events:
        if event.kind in _REUSING and event.new:
            # A gradient op overwrites the incoming gradient, which is its last operand.
            operands = event.reads[::-1] if event.kind.endswith("_grad") else event.reads
            dead = (t.memory for t in operands if t.memory in event.freed)
            event.reused = next((t for t in dead if t.nbytes == event.new[0].nbytes), None)
    if frees_late():
        _choose_releases(graph, plans, events)
    return events


def _in_order(graph: Graph, plans: Sequence[Plan]) -> Iterator[Event]:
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
            yield Event(step, node.position, kind, step.reads, step.results)
        pairs = swaps.get(node.position, {})
        reads = [pairs.get(tensor, tensor) for tensor in node.reads] if pairs else node.reads
        new = [tensor for tensor in node.results if not tensor.given and not tensor.alias_of]
        yield Event(node, node.position, node.kind, reads, new)


def _choose_releases(graph: Graph, plans: Sequence[Plan], events: list[Event]) -> None:
    """The large tensors that die while a recomputed layer is being differentiated."""
    busy = {
        position
        for plan in plans
        if plan.start is not None and plan.swaps
        for position in range(plan.start, 1 + max(reader.position for reader in plan.swaps))
    }
    aliased = {tensor.alias_of for node in graph.nodes for tensor in node.results}
    own: set[Tensor] = set()
    for event in events:
        if event.position >= len(graph.forward) and not event.kind.startswith("builtin."):
            own.update(t for t in event.new if is_large(t) and t.releasable and t not in aliased)
        if event.position in busy:
            event.released = [t for t in event.freed if t in own and t is not event.reused]
