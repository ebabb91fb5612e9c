"""Adds the backward pass to a program, in time linear in its ops.

It takes a loss and parameters, and leaves the ops that compute their gradients after the loss.
Paddle's own `grad` lists the whole block once for each op, which takes longer than all of the
planning on a deep model. It still serves for control flow, in-place ops and unusual lists.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import paddle
from paddle.base import core

from paddle_ext._pir import Value, facts
from paddle_ext._pir.dataflow import Graph, Node, Slot, Tensor


def gradients(loss: Value, params: Sequence[Value]) -> list[Value | None]:
    """Builds at the insertion point. A parameter that the loss does not depend on gets None."""
    graph = Graph(loss.block.ops)
    varying = {graph.tensor(param) for param in params}
    path = []
    for node in graph.nodes:
        if not node.captured and varying.isdisjoint(node.operands):
            continue
        in_lists = any(tensor.indirect or tensor.value is None for tensor in node.results)
        if node.captured or in_lists or facts.writes(node.op):
            return list(paddle.autograd.ir_backward.grad([loss], list(params)))
        varying.update(tensor for tensor in node.results if not tensor.value.stop_gradient)
        path.append(node)

    terms: dict[Tensor, list[Value]] = defaultdict(list)  # of each one's gradient
    if (last := graph.tensor(loss)) in varying:
        terms[last].append(paddle.full_like(loss, 1))
    for node in reversed(path):
        _differentiate(node, terms, varying)
    return [_total(terms[graph.tensor(param)]) for param in params]


def _total(terms: list[Value]) -> Value | None:
    if len(terms) > 1:
        terms[:] = [paddle.add_n(terms)]
    return terms[0] if terms else None


def _differentiate(node: Node, terms: dict[Tensor, list[Value]], varying: set[Tensor]) -> None:
    op, totals = node.op, {tensor: _total(terms[tensor]) for tensor in node.results}
    if all(total is None for total in totals.values()):
        return
    if not core.has_vjp(op):
        if core.is_forward_only(op) or node.kind == "full_like":
            return
        raise ValueError(f"the loss depends on {node.kind}, which has no gradient")
    # The zeros that the gradient op does not read are pruned later.
    output_grads = [
        [paddle.full_like(t.value, 0) if totals[t] is None else totals[t] for t in slot.tensors]
        if slot.is_list or slot.tensors
        else [paddle.pir.fake_value()]
        for slot in node.outputs
    ]
    semantics = op.get_input_grad_semantics()
    wanted = [slot for slot, has_grad in zip(node.inputs, semantics, strict=True) if has_grad]
    stopped = [[tensor not in varying for tensor in slot.tensors] or [True] for slot in wanted]
    if all(map(all, stopped)):
        return
    input_grads = core.call_vjp(
        op, _values(node.inputs), _values(node.outputs), output_grads, stopped
    )
    for slot, grads in zip(wanted, input_grads, strict=False):
        listed = grads if isinstance(grads, list) else [grads]
        for tensor, grad in zip(slot.tensors, listed, strict=False):
            if grad is not None and tensor in varying:
                terms[tensor].append(grad)


def _values(slots: Sequence[Slot]) -> list[list[Value]]:
    """Paddle wants an entry even for a tensor that is absent."""
    return [[t.value for t in slot.tensors] if slot.is_list else [slot.value] for slot in slots]
