"""Adds the backward pass to a program, in time linear in its ops.

Paddle's own `grad` lists the whole block once for each op, which takes longer than all of the
planning on a deep model. It still serves for control flow and in-place ops.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import paddle
from paddle.base import core

from paddle_ext import _pir
from paddle_ext._pir import Operation, Value, facts, key


def gradients(loss: Value, params: Sequence[Value]) -> list[Value | None]:
    """Builds at the insertion point. A parameter that the loss does not depend on gets None."""
    ops = loss.block.ops
    varying = {key(param) for param in params}
    path = []
    for op in ops:
        if op.num_regions():
            return _by_paddle(loss, params)
        if not any(key(value) in varying for value in op.operands_source()):
            continue
        if facts.writes(op):
            return _by_paddle(loss, params)
        results = [v for v in _pir.outputs(op) if _is_list(op, v) or not v.stop_gradient]
        varying.update(map(key, results))
        if op.name() not in ("builtin.combine", "builtin.split"):
            path.append(op)

    sums = _Sums()
    if key(loss) in varying:
        sums.add(loss, paddle.full_like(loss, 1))
    for op in reversed(path):
        _differentiate(op, sums, varying)
    return [sums.total(param) for param in params]


def _by_paddle(loss: Value, params: Sequence[Value]) -> list[Value | None]:
    return list(paddle.autograd.ir_backward.grad([loss], list(params)))


class _Sums:
    def __init__(self) -> None:
        self._terms: dict[int, list[Value]] = defaultdict(list)

    def add(self, value: Value, term: Value) -> None:
        self._terms[key(value)].append(term)

    def total(self, value: Value) -> Value | None:
        terms = self._terms[key(value)]
        if len(terms) > 1:
            terms[:] = [paddle.add_n(terms)]
        return terms[0] if terms else None


def _differentiate(op: Operation, sums: _Sums, varying: set[int]) -> None:
    outputs = [_unpacked_result(value) for value in op.results()]
    totals = [[sums.total(value) for value in slot] for slot in outputs]
    if all(total is None for slot in totals for total in slot):
        return
    if not core.has_vjp(op):
        if core.is_forward_only(op) or op.name() == "pd_op.full_like":
            return
        raise ValueError(f"the loss depends on {_pir.kind(op)}, which has no gradient")
    output_grads = [
        [_zeros(value) if total is None else total for value, total in zip(*slot, strict=True)]
        for slot in zip(outputs, totals, strict=True)
    ]
    inputs = [_unpacked_operand(value) for value in op.operands_source()]
    semantics = op.get_input_grad_semantics()
    wanted = [slot for slot, has_grad in zip(inputs, semantics, strict=True) if has_grad]
    stopped = [[key(value) not in varying for value in slot] for slot in wanted]
    if all(map(all, stopped)):
        return
    input_grads = core.call_vjp(op, inputs, outputs, output_grads, stopped)
    for slot, grads in zip(wanted, input_grads, strict=False):
        listed = grads if isinstance(grads, list) else [grads]
        for value, grad in zip(slot, listed, strict=False):
            if grad is not None and key(value) in varying:
                sums.add(value, grad)


def _zeros(value: Value) -> Value:
    """Those that the gradient op does not read are pruned later."""
    if not value.initialized():
        return paddle.pir.fake_value()
    return paddle.full_like(value, 0)


def _is_list(op: Operation, value: Value) -> bool:
    return op.name() == "builtin.combine" or _splitter(value) is not None


def _splitter(value: Value) -> Operation | None:
    if not value.initialized() or value.is_dense_tensor_type():
        return None
    return next((op for op in value.all_used_ops() if op.name() == "builtin.split"), None)


def _unpacked_result(value: Value) -> list[Value]:
    return list(split.results()) if (split := _splitter(value)) else [value]


def _unpacked_operand(value: Value) -> list[Value]:
    op = _pir.producer(value)
    return list(op.operands_source()) if op and op.name() == "builtin.combine" else [value]
