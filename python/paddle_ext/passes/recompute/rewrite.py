"""Carries plans out. Forward ops stay as they are, so every value that a user holds still works."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence

import paddle

from paddle_ext import _ext_ops, _pir
from paddle_ext._pir import lists
from paddle_ext._pir.dataflow import Node, Tensor

from .. import _host_memory
from .plan import Plan, Step
from .training_graph import TrainingGraph

ADDED_KINDS = frozenset({"ext_copy_after", "ext_pack_mask"})


def apply(graph: TrainingGraph, plans: Sequence[Plan]) -> None:
    _host_memory.keep_compact()
    for part in (graph.forward, graph.backward):  # so that a pruned copy has a mark too
        _host_memory.run_in_order(node.op for node in reversed(part))
    steps = sorted((step for plan in plans for step in plan.steps), key=lambda step: step.before)
    if not steps:
        return
    with _pir.inserting_before(graph.nodes[steps[0].before].op):
        for position, group in itertools.groupby(steps, key=lambda step: step.before):
            paddle.pir.set_insertion_point(graph.nodes[position].op)
            for step in group:
                for tensor, value in zip(step.results, _build(step), strict=True):
                    tensor.value = value
        for plan in plans:
            for reader, swaps in plan.swaps.items():
                _redirect(reader, swaps)


def _build(step: Step) -> list[_pir.Value]:
    operands = [tensor.value for tensor in step.operands]
    if (node := step.cloned) is None:
        return [getattr(_ext_ops, step.kind)(*operands, *step.attributes)]
    mapping = _mapping(zip(node.operands, step.operands, strict=True))
    packers = [slot.packer for slot in node.inputs if slot.packer is not None]
    unpackers = [op for slot in node.outputs if slot.is_list for op in lists.unpackers(slot.value)]
    _pir.clone([*packers, node.op, *unpackers], mapping)
    return [None if t.value is None else mapping[_pir.key(t.value)] for t in node.results]


def _mapping(pairs: Iterable[tuple[Tensor, Tensor]]) -> dict[int, _pir.Value]:
    return {_pir.key(old.value): new.value for old, new in pairs if old is not new}


def _redirect(reader: Node, swaps: Mapping[Tensor, Tensor]) -> None:
    mapping = _mapping(swaps.items())
    # A list may have other readers, so this one gets its own.
    packed = [slot for slot in reader.inputs if slot.packer and swaps.keys() & slot.tensors]
    if packed:
        paddle.pir.set_insertion_point(reader.op)
        _pir.clone([slot.packer for slot in packed], mapping)
    for operand in reader.op.operands():
        if (new := mapping.get(_pir.key(operand.source()))) is not None:
            operand.set_source(new)
    _pir.erase_unused([slot.value for slot in packed], lambda op: op.name() == lists.PACK)
