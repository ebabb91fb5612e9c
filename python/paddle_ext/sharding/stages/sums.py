"""Moves all-reduces past linear ops, so that partial sums that are added are reduced once.

It takes steps, and leaves steps with the same results and fewer all-reduces. The gradients that
flow back from the query, the key and the value are the usual case. It also drops the all-reduces
that our optimizer does itself.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from paddle_ext._pir.facts import kinds

from ..mesh import Axes
from ..steps import AllReduce, Compute, Piece, Reshard, Step, Steps

# Each is linear in its first operand, or a gradient op in the gradient that it takes.
_LINEAR = kinds("assign flatten flatten_grad reshape reshape_grad transpose transpose_grad")
# These round or enlarge what is reduced, which only pays if the optimizer reduces it anyway.
_LINEAR_FOR_GRADIENTS = kinds("cast slice_grad")


def merge(program: Steps) -> Steps:
    uses, gradients = program.uses(), set(program.gradients.values())
    movable: dict[Piece, AllReduce] = {}  # by result
    steps: list[Step] = []
    for step in program.steps:
        replacements = [step]
        if isinstance(step, Compute) and any(piece in movable for piece in step.operands):
            replacements = _past(step, movable, not gradients.isdisjoint(step.results))
        for new in replacements:
            if isinstance(new, AllReduce) and new.reduction == "sum" and uses[new.results[0]] == 1:
                movable[new.results[0]] = new
        steps += replacements
    return Steps(steps, program.fetches, program.gradients).pruned()


def _past(step: Compute, movable: dict[Piece, AllReduce], is_gradient: bool) -> list[Step]:
    kind, tensors = step.node.kind, [piece.tensor for piece in (*step.operands, *step.results)]
    if step.node.is_mark or any(tensor.overwritten for tensor in tensors):
        return [step]
    if not step.results or not step.results[0].tensor.floating:
        return [step]
    is_linear = kind in _LINEAR or (is_gradient and kind in _LINEAR_FOR_GRADIENTS)
    if is_linear or (kind == "scale" and step.node.attrs["bias"] == 0):
        index = list(step.node.slots).index("out_grad") if step.node.is_gradient else 0
        term = step.operands[index]
        return _delayed(step, [term], movable) if term in movable else [step]

    alike = len({tensor.shape for tensor in tensors}) == 1 and -1 not in tensors[0].shape
    if kind != "add_n" and not (kind in ("add", "subtract") and alike):
        return [step]
    groups: dict[Axes, list[Piece]] = defaultdict(list)
    for piece in step.operands:
        if piece in movable:
            groups[movable[piece].axes].append(piece)
    terms = max(groups.values(), key=len)
    if len(terms) == len(step.operands):
        return _delayed(step, terms, movable)
    if len(terms) == 1:
        return [step]
    subtotal = replace(step.results[0])
    others = [piece for piece in step.operands if piece not in terms]
    first = _delayed(replace(step, operands=terms, results=[subtotal]), terms, movable)
    return [*first, replace(step, operands=[subtotal, *others])]


def _delayed(step: Compute, terms: list[Piece], movable: dict[Piece, AllReduce]) -> list[Step]:
    first = movable[terms[0]]
    operands = [movable[p].operands[0] if p in terms else p for p in step.operands]
    partial = replace(step.results[0], partial=first.axes)
    return [
        replace(step, operands=operands, results=[partial, *step.results[1:]]),
        replace(first, operands=[partial], results=step.results[:1]),
    ]


def leave_to_optimizer(program: Steps, replicas: Axes) -> Steps:
    """Our optimizer sums gradients over the replicas, so the graph must not as well."""
    uses = program.uses()
    makers = {piece: step for step in program.steps for piece in step.results}
    changed: dict[Step, list[Step]] = {}
    gradients = dict(program.gradients)
    for param, gradient in program.gradients.items():
        reshard = makers[gradient] if isinstance(makers[gradient], Reshard) else None
        reduced = reshard.operands[0] if reshard else gradient
        step = makers[reduced]
        if not isinstance(step, AllReduce) or step.reduction != "sum":
            continue
        left = tuple(axis for axis in step.axes if axis in replicas)
        if not left or uses[reduced] > 1 or uses[gradient] > 1:
            continue
        if rest := tuple(axis for axis in step.axes if axis not in replicas):
            gradients[param] = replace(reduced, partial=left)
            changed[step] = [replace(step, axes=rest, results=[gradients[param]])]
        else:
            gradients[param], changed[step] = step.operands[0], []
        if reshard:
            source, gradients[param] = gradients[param], replace(gradient, partial=left)
            changed[reshard] = [Reshard(reshard.node, [source], [gradients[param]])]
    steps = [new for step in program.steps for new in changed.get(step, [step])]
    return Steps(steps, program.fetches, gradients)
