"""Spreads the marks along factors, forwards and backwards, until nothing changes.

It takes the graph and each op's rule, and leaves a sharding for every tensor. An op's tensors may
still disagree about a factor, which the next stage resolves.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

from paddle_ext._pir.dataflow import Node, Tensor

from ..mesh import NOMINAL_SIZE, Axes, Mesh, Sharding, axes_of, whole, with_axes
from ..rules import Rules
from ..rules.factors import Dims
from .read import MarkedGraph

Shardings = dict[Tensor, Sharding]


def propagate(graph: MarkedGraph, rules: Rules, mesh: Mesh) -> Shardings:
    """An unmarked tensor only ever gains axes, which is why this ends."""
    leaders = {t: graph.leader(t) for node in graph.nodes for t in node.results}
    found = {t: graph.marks.get(t) or whole(len(t.shape)) for t in leaders.values()}
    neighbours: dict[Tensor, list[Node]] = defaultdict(list)
    for node in rules:
        for tensor, _ in _labelled(node, rules):
            neighbours[leaders[tensor]].append(node)

    queue, queued = deque(rules), set(rules)
    while queue:
        node = queue.popleft()
        for tensor in _spread(graph, node, rules, found, mesh):
            waiting = [other for other in neighbours[tensor] if other not in queued]
            queue.extend(waiting)
            queued.update(waiting)
        queued.discard(node)
    return {tensor: found[leader] for tensor, leader in leaders.items()}


def _labelled(node: Node, rules: Rules) -> Iterator[tuple[Tensor, Dims]]:
    """Its tensors with their factors, and those of an op that it must be cut like."""
    rule = rules[node]
    yield from zip((*node.operands, *node.results), (*rule.operands, *rule.results), strict=True)
    if rule.cut_like:
        yield from _labelled(rule.cut_like, rules)


def _spread(
    graph: MarkedGraph, node: Node, rules: Rules, found: Shardings, mesh: Mesh
) -> Iterator[Tensor]:
    """Yields the tensors that gain an axis."""
    places: dict[str, list[tuple[Tensor, int]]] = defaultdict(list)
    rule = rules[node]
    for tensor, dims in _labelled(node, rules):
        for dim, factor in enumerate(dims):
            if factor:
                places[factor].append((graph.leader(tensor), dim))

    claims = []
    for factor, holders in places.items():
        if sharded := [(t, found[t][dim]) for t, dim in holders if found[t][dim]]:
            # An axis that two factors want goes to an activation's, or else the larger tensor's.
            rank = max((not t.persistent, _size(t)) for t, _ in sharded)
            claims.append((rank, factor, _agreed(axes for _, axes in sharded)))

    taken: set[str] = set()
    for _, factor, agreed in sorted(claims, key=lambda claim: claim[0], reverse=True):
        while agreed and (taken.intersection(agreed) or not rule.fits(factor, mesh.count(agreed))):
            agreed = agreed[:-1]
        taken.update(agreed)
        for tensor, dim in places[factor]:
            if tensor not in graph.marks and (grown := _extended(found[tensor], dim, agreed)):
                found[tensor] = grown
                yield tensor


def _size(tensor: Tensor) -> int:
    return math.prod([NOMINAL_SIZE if size < 0 else size for size in tensor.shape])


def _agreed(choices: Iterable[Axes]) -> Axes:
    """The longest list of axes that contradicts none of these."""
    distinct = set(choices)
    agreed: Axes = ()
    while len(following := {c[len(agreed)] for c in distinct if len(c) > len(agreed)}) == 1:
        agreed += tuple(following)
    return agreed


def _extended(sharding: Sharding, dim: int, wanted: Axes) -> Sharding | None:
    own = sharding[dim]
    if len(own) >= len(wanted) or wanted[: len(own)] != own:
        return None
    used, axes = axes_of(sharding), own
    while len(axes) < len(wanted) and wanted[len(axes)] not in used:
        axes = wanted[: len(axes) + 1]
    return with_axes(sharding, dim, axes) if axes != own else None
