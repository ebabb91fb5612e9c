"""Stage 2: spreads the marks along factors, forwards and backwards, until nothing changes."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

from .. import mesh as meshes
from ..graph import Graph, Node, Tensor
from ..mesh import Axes, Mesh, Sharding, axes_of
from ..rules.factors import Rule
from ..rules.lookup import Rules

Shardings = dict[Tensor, Sharding]


def propagate(graph: Graph, rules: Rules, mesh: Mesh) -> Shardings:
    """An unmarked tensor only ever gains axes, which is why this ends."""
    tensors = [tensor for node in graph.nodes for tensor in node.results]
    found = {t.root: t.root.mark or meshes.whole(len(t.shape)) for t in tensors}
    neighbours: dict[Tensor, list[Node]] = defaultdict(list)
    for node in rules:
        for tensor in (*node.operands, *node.results):
            neighbours[tensor.root].append(node)

    queue, queued = deque(rules), set(rules)
    while queue:
        node = queue.popleft()
        for tensor in _spread(node, rules[node], found, mesh):
            waiting = [other for other in neighbours[tensor] if other not in queued]
            queue.extend(waiting)
            queued.update(waiting)
        queued.discard(node)
    return {tensor: found[tensor.root] for tensor in tensors}


def _spread(node: Node, rule: Rule, found: Shardings, mesh: Mesh) -> Iterator[Tensor]:
    """Yields the tensors that gain an axis."""
    places: dict[str, list[tuple[Tensor, int]]] = defaultdict(list)
    tensors = (*node.operands, *node.results)
    for tensor, dims in zip(tensors, (*rule.operands, *rule.results), strict=True):
        for dim, factor in enumerate(dims):
            if factor:
                places[factor].append((tensor.root, dim))

    claims = []
    for factor, holders in places.items():
        if sharded := [
            (tensor, found[tensor][dim]) for tensor, dim in holders if found[tensor][dim]
        ]:
            # An axis that two factors want goes to an activation's, or else the larger tensor's.
            rank = max((not t.persistent, _size(t, mesh)) for t, _ in sharded)
            claims.append((rank, factor, _agreed(axes for _, axes in sharded)))

    taken: set[str] = set()
    for _, factor, agreed in sorted(claims, key=lambda claim: claim[0], reverse=True):
        while agreed and (taken.intersection(agreed) or not rule.fits(factor, mesh.count(agreed))):
            agreed = agreed[:-1]
        taken.update(agreed)
        for tensor, dim in places[factor]:
            if tensor.mark is None and (grown := _extended(found[tensor], dim, agreed)):
                found[tensor] = grown
                yield tensor


def _size(tensor: Tensor, mesh: Mesh) -> int:
    return mesh.largest_piece(tensor.shape, meshes.whole(len(tensor.shape)))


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
    return (*sharding[:dim], axes, *sharding[dim + 1 :]) if axes != own else None


def show(shardings: Shardings) -> str:
    return "\n".join(f"{t.name} {list(t.shape)} {meshes.show(s)}" for t, s in shardings.items())
