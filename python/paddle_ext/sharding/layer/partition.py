"""Turns a trace of the whole model into this rank's.

Only the forward pass is partitioned, and Paddle then differentiates the rank's program. The
gradient of a collective is that of the sum of all ranks' losses. Along the model's axes, every rank
has the same loss, so each counts for its share. What several ranks hold gets a term of its gradient
on each, and those are added up at the inputs and the weights.
"""

from __future__ import annotations

import contextlib
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import paddle
from paddle.base import framework
from paddle.base.libpaddle import pir

from paddle_ext import _ext_ops, _pir
from paddle_ext._pir import Value, facts
from paddle_ext._pir.dataflow import Node
from paddle_ext.passes.pipeline import Target

from .. import marks
from ..emit.program import MAX_SEED, RankProgram
from ..emit.rank import scaled
from ..mesh import Axes, Mesh, Sharding, show, whole
from ..rules import factors, rule_of
from ..run.plan import table, tell_of
from ..stages import check, contractions, lower, sums
from ..stages.explicit import make_explicit
from ..stages.propagate import propagate
from ..stages.read import MarkedGraph
from ..steps import Compute
from . import buckets
from .weights import Weights


@dataclass(frozen=True)
class PartitionReport:
    """The plan of one trace."""

    text: str
    collectives: list[lower.Collective]  # of the forward pass, along the model's axes
    draws: bool = False  # other random numbers than eager mode does

    def __str__(self) -> str:
        return self.text


class Partitioner:
    def __init__(self, weights: Weights) -> None:
        self.weights, self._job = weights, weights.job
        # Each rank traces its own batch, so the data axis cuts nothing.
        sizes = OrderedDict(self._job.mesh.sizes)
        sizes.update({weights.data_axis: 1} if weights.data_axis else {})
        self._mesh = Mesh(sizes, self._job.mesh.members(self._job.place, weights.model_axes))

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with self.weights.looking_whole(), marks.on_uses(are_kept=bool(self.weights.model_axes)):
            yield

    def forward(self, target: Target) -> PartitionReport:
        shardings = self._shardings(target)
        if not self.weights.model_axes:
            return PartitionReport("\n".join(self._heading()), [])
        program, mesh = target.program, self._mesh
        contractions.restore(program)
        old = [op for op in program.global_block().ops if _pir.kind(op) not in facts.INPUTS]
        draws = any(map(facts.is_random, old))
        check.require_partitionable(program, target.results)
        graph = self._read(target, shardings)
        rules = {node: _differentiable_rule(node) for node in graph.nodes if not node.is_input}
        explicit = make_explicit(graph, rules, propagate(graph, rules, mesh), mesh)
        graph_steps = lower.lower(sums.merge(explicit))

        for value, sharding in zip(target.inputs, shardings, strict=True):
            if any(sharding):
                shape = mesh.local_shape(tuple(value.shape), sharding, self._job.place)
                value.set_type(pir.create_shaped_type(value.type(), shape))
        local = _RankTrace(graph, graph_steps, mesh, self._job.rank, self._job.group_id, program)
        taken = set(map(_pir.key, target.inputs))
        with local.building():
            for result, new in zip(target.results, local.fetches, strict=True):
                if _pir.kind(result.get_defining_op()) not in facts.INPUTS:
                    _pir.replace(result, paddle.assign(new) if _pir.key(new) in taken else new)
                    taken.add(_pir.key(new))
        _pir.erase_all(old, program)
        target.results = [_pir.current(program, result) for result in target.results]

        collectives = lower.collectives(graph_steps, mesh)
        lines = self._heading() + tell_of(collectives, rules, graph, " in the forward pass")
        return PartitionReport("\n".join(lines), collectives, draws)

    def backward(self, target: Target) -> None:
        if not (axes := self.weights.model_axes):
            return
        mesh, block = self._mesh, target.program.global_block()
        seeds = [seed for seed in target.result_gradients if not paddle.pir.is_fake_value(seed)]
        if not seeds:
            return
        exports = (op for op in block.ops[target.forward_end :] if op.name() in facts.STORES)
        with _pir.inserting_after([*exports][-1]):
            shares = {_pir.key(seed): _share_of(seed, mesh.count(axes)) for seed in seeds}
        for index, gradient in enumerate(target.gradients):
            if gradient is not None:
                target.gradients[index] = shares.get(_pir.key(gradient), gradient)

    def sum_gradients(self, target: Target) -> None:
        """Last, so that only the stored piece of a weight's gradient travels."""
        gradients, first_captured = target.gradients, len(target.inputs) - len(target.captured)
        waiting: dict[Axes, dict[int, Value]] = defaultdict(dict)

        def add_up(terms: dict[int, Value], holders: Axes, after: _pir.Operation) -> None:
            with _pir.inserting_after(after):
                sums = buckets.all_reduced(terms, "sum", self._job.along(holders))
            for index, total in sums.items():
                gradients[index] = total

        for index, sharding in enumerate(self._shardings(target) if gradients else ()):
            gradient, holders = gradients[index], self._mesh.replicating([sharding])
            if gradient is None or not holders:
                continue
            if index >= first_captured and buckets.is_small(gradient):
                waiting[holders][index] = gradient
            else:
                add_up({index: gradient}, holders, gradient.get_defining_op())
        for holders, terms in waiting.items():
            add_up(terms, holders, target.program.global_block().back())

    def _shardings(self, target: Target) -> list[Sharding]:
        """Of the inputs."""
        found = [whole(value.ndim) for value in target.inputs]
        for index, tensor in enumerate(target.captured, len(found) - len(target.captured)):
            if weight := self.weights.of(tensor):
                found[index] = weight.compute
            elif isinstance(tensor, framework.EagerParamBase):
                raise ValueError(
                    f"the model uses the parameter '{tensor.name}', which was not one of its own "
                    "when parallelize was called. Add or replace parameters before that"
                )
        return found

    def _read(self, target: Target, shardings: list[Sharding]) -> MarkedGraph:
        """Inputs come as they are stored, and results leave whole."""
        fed = [value for value in target.inputs if not value.persistable]
        for value in fed:
            value.persistable = True  # the caller sees a write to an argument, as to a buffer
        graph = MarkedGraph(target.program, self._mesh, target.results)
        for value in fed:
            value.persistable = False
        for tensor, sharding in graph.marks.items():
            # Its pieces may turn out uneven, and a program can pad only what it knows.
            graph.marks[tensor] = tuple(
                () if size < 0 else axes for size, axes in zip(tensor.shape, sharding, strict=True)
            )
            if graph.marks[tensor] != sharding and tensor.producer and tensor.producer.is_mark:
                graph.notes.append(f"{tensor.producer} does not cut a size that varies")
        graph.marks.update(zip(map(graph.tensor, target.inputs), shardings, strict=True))
        for tensor, value in zip(target.captured[::-1], target.inputs[::-1], strict=False):
            if weight := self.weights.of(tensor):
                graph.tensor(value).name = weight.name
        graph.fetches_whole = True
        return graph

    def _heading(self) -> list[str]:
        weights = self.weights
        rows = [(w.name, str(list(w.shape)), show(w.stored)) for w in weights if any(w.stored)]
        title = f"Plan for the mesh {self._job.mesh}"
        return [title, *table(f"{len(rows)} sharded parameters", rows), *weights.notes]


class _RankTrace(RankProgram):
    """Adds the rank's ops to the trace itself, whose inputs Paddle's runner holds."""

    def _source(self, step: Compute) -> Value:
        return step.node.op.result(0)

    def _compute(self, step: Compute, operands: list[Value]) -> list[Value]:
        results = list(super()._compute(step, operands))
        for index, piece in enumerate(step.results):
            original, value = piece.tensor.value, results[index]
            if original is not None and original.stop_gradient != value.stop_gradient:
                if any(map(value.is_same, operands)):
                    results[index] = paddle.assign(value)
                results[index].stop_gradient = original.stop_gradient
        return results

    def _shared_seed(self) -> Value:
        """The first rank's draw."""
        drawn = paddle.randint(1, MAX_SEED, [1], "int32")
        own = paddle.zeros_like(drawn) if any(self._place.values()) else drawn
        axes = self._mesh.ordered(self._mesh.sizes)
        return _ext_ops.all_reduced(own, "sum", self._group_id(axes), self._mesh.count(axes))


def _differentiable_rule(node: Node) -> factors.FittedRule:
    rule = rule_of(node)
    trains = any(
        t.floating and t.value is not None and not t.value.stop_gradient for t in node.results
    )
    if trains and rule.reduced and rule.reduction in ("max", "min"):
        return factors.replicated(node, f"a {rule.reduction} over ranks has no gradient")
    return rule


def _share_of(seed: Value, ranks: int) -> Value:
    """Makes the backward pass start from it."""
    readers = [op for op in seed.all_used_ops() if op.name() not in facts.STORES]
    share = scaled(seed, 1 / ranks)
    for operand in (operand for op in readers for operand in op.operands()):
        if operand.source().is_same(seed):
            operand.set_source(share)
    return share
