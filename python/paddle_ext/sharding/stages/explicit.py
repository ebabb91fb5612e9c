"""Gives each op's factors their axes, and puts reshards and all-reduces around it.

It takes the graph, the rules and every tensor's sharding. It leaves steps in which each op can run
on a rank's own pieces. Where an op's tensors disagree, it takes the choice that moves fewest bytes.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import cast

import numpy as np

from paddle_ext._pir.dataflow import Node, Tensor

from ..mesh import Axes, Mesh, Sharding, axes_of, whole, with_axes
from ..rules import Rules
from ..rules.factors import Dims, FittedRule, replicated
from ..steps import AllReduce, Compute, Piece, Reshard, Step, Steps, Store, Summarize
from .lower import hops_between
from .propagate import Shardings
from .read import MarkedGraph

_Choice = Mapping[str, Axes]
_Cost = tuple[int, int]  # the bytes that a rank moves, and in how many collectives


def make_explicit(graph: MarkedGraph, rules: Rules, shardings: Shardings, mesh: Mesh) -> Steps:
    builder = _Builder(graph, shardings, mesh)
    for node in graph.nodes:
        builder.add(node, rules.get(node) or replicated(node))
    fetches = [
        builder.piece(t, whole(len(t.shape)) if graph.fetches_whole else shardings[t])
        for t in graph.fetches
    ]
    gradients = {p: builder.piece(g, shardings[p]) for p, g in graph.gradients.items()}
    return Steps(builder.steps, fetches, gradients).pruned()


def _sharding(dims: Dims, choice: _Choice) -> Sharding:
    return tuple(choice.get(factor, ()) if factor else () for factor in dims)


class _Builder:
    def __init__(self, graph: MarkedGraph, shardings: Shardings, mesh: Mesh) -> None:
        self._shardings, self._mesh = shardings, mesh
        self._outputs = {*graph.fetches, *graph.gradients.values()}
        self._made: dict[Tensor, dict[Sharding, Piece]] = defaultdict(dict)
        self._stored: dict[Tensor, Piece] = {}  # what is in a persistent tensor's own memory
        self._chosen: dict[Node, _Choice] = {}
        self._choices: dict[object, _Choice] = {}  # by the conflict that they resolve
        self.steps: list[Step] = []

    def add(self, node: Node, rule: FittedRule) -> None:
        if node.is_input:
            (tensor,) = node.results
            piece = self._stored[tensor] = self._keep(Piece(tensor, self._shardings[tensor]))
            self.steps.append(Compute(node, [], [piece], rule, {}))
            return
        choice = self._chosen[rule.cut_like] if rule.cut_like else self._choose(node, rule)
        self._chosen[node] = choice
        operands = [
            self.piece(tensor, _sharding(dims, choice), node)
            for tensor, dims in zip(node.operands, rule.operands, strict=True)
        ]
        if summary := self._summary(node, rule, choice):
            self.steps.append(Summarize(node, list(operands), [summary], rule, choice))
            self._shardings[summary.tensor] = gathered = with_axes(summary.sharding, 0, ())
            operands.append(self._reshard(summary, gathered, node))
        results = [
            Piece(tensor, _sharding(dims, choice), self._partial(rule, tensor, dims, choice))
            for tensor, dims in zip(node.results, rule.results, strict=True)
        ]
        self.steps.append(Compute(node, operands, results, rule, choice))
        for result in results:
            final = self._finish(result, node, rule.reduction)
            if (storage := result.tensor.storage) and storage.persistent:
                if final is not result or self._stored[storage] not in operands:
                    changed, final = final, self._keep(Piece(final.tensor, final.sharding))
                    self.steps.append(Store(node, [changed, self._stored[storage]], [final]))
                self._stored[storage] = final

    def piece(self, tensor: Tensor, sharding: Sharding, cause: Node | None = None) -> Piece:
        """Resharded from the nearest form that the tensor has been given so far."""
        made = self._made[tensor]
        if sharding not in made:
            nearest = min(made, key=lambda source: self._cost(tensor, source, sharding))
            self._reshard(made[nearest], sharding, cause or cast(Node, tensor.producer))
        return made[sharding]

    def _summary(self, node: Node, rule: FittedRule, choice: _Choice) -> Piece | None:
        """A rank's own, if the choice calls for one. The first dimension counts the ranks."""
        summary = rule.summary
        if not summary or not (axes := axes_of(choice.get(f, ()) for f in summary.across)):
            return None
        shape, itemsize = (self._mesh.count(axes), *summary.shape), np.dtype(summary.dtype).itemsize
        tensor = Tensor(shape, summary.dtype, itemsize, f"{node.results[0].name}.summary")
        return Piece(tensor, (axes, *_sharding(summary.dims, choice)))

    def _finish(self, piece: Piece, node: Node, reduction: str) -> Piece:
        """Takes a result to the sharding that propagation gave it."""
        wanted = self._shardings[piece.tensor]
        if piece.partial:
            reduced = Piece(piece.tensor, piece.sharding)
            self.steps.append(AllReduce(node, [piece], [reduced], piece.partial, reduction))
            if reduced.sharding != wanted:  # not kept, so that the two may become a reduce_scatter
                return self._reshard(reduced, wanted, node)
            piece = reduced
        self._keep(piece)
        return piece if piece.sharding == wanted else self._reshard(piece, wanted, node)

    def _reshard(self, source: Piece, sharding: Sharding, cause: Node) -> Piece:
        target = self._keep(Piece(source.tensor, sharding))
        self.steps.append(Reshard(cause, [source], [target]))
        return target

    def _keep(self, piece: Piece) -> Piece:
        self._made[piece.tensor][piece.sharding] = piece
        return piece

    def _partial(self, rule: FittedRule, result: Tensor, dims: Dims, choice: _Choice) -> Axes:
        if rule.drawn:
            return self._mesh.ordered(self._mesh.sizes)
        summed = (f for f in rule.reduced if f not in dims and (result, f) not in rule.unsummed)
        lacking = [choice[factor] for factor in summed if factor in choice]
        return self._mesh.ordered(axes_of(lacking)) if lacking else ()

    def _choose(self, node: Node, rule: FittedRule) -> _Choice:
        tensors, all_dims = (*node.operands, *node.results), (*rule.operands, *rule.results)
        seen: dict[str, dict[Axes, None]] = defaultdict(dict)
        first = len(node.operands) if node.is_mark else 0  # a mark is not open to choice
        for tensor, dims in zip(tensors[first:], all_dims[first:], strict=True):
            for factor, axes in zip(dims, self._shardings[tensor], strict=True):
                if factor:
                    seen[factor][axes] = None
        if all(len(found) == 1 for found in seen.values()):
            agreed = {factor: axes for factor, (axes,) in seen.items() if axes}
            if self._is_valid(rule, agreed):
                return agreed

        # A deep model has the same conflict in every layer.
        facts = [
            (t.shape, t.dtype, self._shardings[t], tuple(self._made[t]), self._is_read(t))
            for t in tensors
        ]
        key = (node.kind, str(rule), tuple(rule.divisors.items()), *facts)
        if key not in self._choices:
            valid = (choice for choice in _candidates(seen) if self._is_valid(rule, choice))
            self._choices[key] = min(valid, key=lambda choice: self._price(node, rule, choice))
        return self._choices[key]

    def _is_valid(self, rule: FittedRule, choice: _Choice) -> bool:
        used = axes_of(choice.values())
        return len(used) == len(set(used)) and all(
            rule.fits(factor, self._mesh.count(axes)) for factor, axes in choice.items()
        )

    def _is_read(self, tensor: Tensor) -> bool:
        return bool(tensor.readers or tensor.storage) or tensor in self._outputs

    def _price(self, node: Node, rule: FittedRule, choice: _Choice) -> tuple[int, int, int]:
        """Of equally cheap choices, the one that repeats the least work wins."""
        costs = []
        for tensor, dims in zip(node.operands, rule.operands, strict=True):
            wanted = _sharding(dims, choice)
            costs.append(min(self._cost(tensor, source, wanted) for source in self._made[tensor]))
        for tensor, dims in zip(node.results, rule.results, strict=True):
            if self._is_read(tensor):
                source, partial = _sharding(dims, choice), self._partial(rule, tensor, dims, choice)
                costs.append(self._cost(tensor, source, self._shardings[tensor], partial))
        if own := self._summary(node, rule, choice):
            costs.append(self._cost(own.tensor, own.sharding, with_axes(own.sharding, 0, ())))
        pieces = self._mesh.count(axes_of(choice.values()))
        return sum(cost[0] for cost in costs), sum(cost[1] for cost in costs), -pieces

    def _cost(
        self, tensor: Tensor, source: Sharding, target: Sharding, partial: Axes = ()
    ) -> _Cost:
        hops = [hop for hop in hops_between(source, target, partial) if hop.kind != "slice"]
        return tensor.itemsize * sum(hop.moved(tensor.shape, self._mesh) for hop in hops), len(hops)


def _candidates(seen: Mapping[str, Iterable[Axes]]) -> Iterator[_Choice]:
    """Each factor may take the axes that it has in any tensor, or the first few of them."""
    options: list[Sequence[Axes]] = [
        list(dict.fromkeys(axes[:n] for axes in found for n in range(len(axes), -1, -1)))
        for found in seen.values()
    ]
    for combination in itertools.product(*options):
        yield {factor: axes for factor, axes in zip(seen, combination, strict=True) if axes}
