"""Carries plans out. Forward ops stay as they are, so every value that a user holds still works."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import cast

import paddle

from paddle_ext import _ext_ops, _pir

from .. import _host_memory
from . import naming, replay
from .graph import Graph, Node, Tensor
from .plan import Plan, Step

ADDED_KINDS = frozenset({"ext_copy_after", "ext_pack_mask"})


def apply(graph: Graph, plans: Iterable[Plan]) -> None:
    plans = list(plans)
    _host_memory.keep_compact()
    # Apart, since `to_static` makes a program of each.
    for part in (graph.forward, graph.backward):
        _host_memory.run_in_order(node.op for node in reversed(part))
    steps = sorted((step for plan in plans for step in plan.steps), key=lambda step: step.before)
    if not steps:
        return
    if graph.seeds:  # only a trace has those
        naming.count_ops_without_listing()
    with _pir.inserting_before(graph.nodes[steps[0].before].op):
        for position, group in itertools.groupby(steps, key=lambda step: step.before):
            paddle.pir.set_insertion_point(graph.nodes[position].op)
            for step in group:
                for tensor, value in zip(step.results, _build(step), strict=True):
                    tensor.value = value
        for plan in plans:
            for reader, swaps in plan.swaps.items():
                _redirect(reader, _mapping(swaps.items()))


def _build(step: Step) -> list[_pir.Value]:
    operands = [tensor.value for tensor in step.operands]
    if step.node is None:
        return [getattr(_ext_ops, step.action)(*operands)]
    if step.action == "replay_dropout":
        x, bits = operands
        return [_ext_ops.replay_dropout(x, bits, cast(float, replay.dropout_divisor(step.node)))]
    mapping = _mapping(zip(step.node.inputs, step.operands, strict=True))
    lists = [op for _, op in _lists(step.node.op)]
    return _pir.outputs(_pir.clone([*lists, step.node.op], mapping)[-1])


def _mapping(pairs: Iterable[tuple[Tensor, Tensor]]) -> dict[int, _pir.Value]:
    return {_pir.key(old.value): new.value for old, new in pairs}


def _lists(op: _pir.Operation) -> list[tuple[_pir.Value, _pir.Operation]]:
    producers = ((value, _pir.producer(value)) for value in _pir.inputs(op))
    return [(value, each) for value, each in producers if each and each.name() == "builtin.combine"]


def _redirect(reader: Node, mapping: dict[int, _pir.Value]) -> None:
    # A list may have other readers, so this one gets its own.
    lists = [
        (value, op)
        for value, op in _lists(reader.op)
        if any(_pir.key(item) in mapping for item in _pir.inputs(op))
    ]
    if lists:
        paddle.pir.set_insertion_point(reader.op)
        _pir.clone([op for _, op in lists], mapping)
    for operand in reader.op.operands():
        if (new := mapping.get(_pir.key(operand.source()))) is not None:
            operand.set_source(new)
    _pir.erase_unused([value for value, _ in lists], lambda op: op.name() == "builtin.combine")
