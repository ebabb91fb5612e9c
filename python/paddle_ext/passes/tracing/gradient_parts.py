"""Adds an embedding's, a product's or a loss's part of a weight's gradient straight into `grad`.

Otherwise each part is first written to a tensor of the weight's size, and an embedding's is nearly
all zeros. The ops here hand their sum on, or a scalar once it has been added.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping

import paddle

from paddle_ext import _ext_ops, _pir
from paddle_ext._pir.lists import items

_LOSS_ATTRIBUTES = ("transpose_weight", "ignore_index", "label_smoothing", "floor")


def add_parts(
    gradient: _pir.Value, positions: Mapping[int, int], unused_slots: Iterator[int]
) -> tuple[_pir.Value, list[int]] | None:
    """What stands for the gradient then, and the new ops' slots. None if it has no such part.

    `positions` has the index of each op of the backward pass, by its id.
    """
    if paddle.get_device() != "cpu" or gradient.dtype not in (paddle.float32, paddle.float64):
        return None
    whole = gradient.get_defining_op()
    is_sum = _pir.kind(whole) == "add_n"
    terms = items(whole.operand_source(0)) if is_sum else [gradient]
    if not gradient.use_empty() or any(x.get_defining_op().id() not in positions for x in terms):
        return None

    def position(term: _pir.Value) -> int:
        return positions[term.get_defining_op().id()]

    parts: list[_pir.Value] = []
    others: list[_pir.Value] = []
    for term in sorted(terms, key=position):
        is_own = term.has_one_use() or not is_sum
        (parts if is_own and _is_part(term) else others).append(term)
    if not parts:
        return None
    slots = [next(unused_slots) for _ in range(len(parts) + bool(others))]
    total: _pir.Value = None
    reached = position(others[-1]) if others else -1
    if others:
        with _pir.inserting_after(others[-1].get_defining_op()):
            total = _ext_ops.accumulate_gradient(functools.reduce(paddle.add, others), slots[-1])
    for part, slot in zip(parts, slots, strict=False):
        op = part.get_defining_op()
        with _pir.inserting_after(op if position(part) > reached else total.get_defining_op()):
            total = _add_part(total, op, slot)
    if is_sum:
        pack = whole.operand_source(0).get_defining_op()
        _pir.erase_unused([gradient], lambda op: op.id() in (whole.id(), pack.id()))
    for part in parts:
        _stop_computing(part)
    return total, slots


def _is_part(term: _pir.Value) -> bool:
    op = term.get_defining_op()
    if _pir.kind(op) == "embedding_grad":
        ids, weight, _ = op.operands_source()
        return ids.dtype in (paddle.int32, paddle.int64) and weight.is_dense_tensor_type()
    if _pir.kind(op) == "ext_product_grad":
        return term.is_same(op.result(1)) and term.ndim == 2 and not op.attrs()["transpose_x"]
    return _pir.kind(op) == "ext_linear_cross_entropy_grad" and term.is_same(op.result(1))


def _add_part(earlier: _pir.Value | None, op: _pir.Operation, slot: int) -> _pir.Value:
    if _pir.kind(op) == "embedding_grad":
        ids, weight, rows = op.operands_source()
        padding = op.attrs()["padding_idx"]
        return _ext_ops.accumulate_embedding_gradient(earlier, weight, ids, rows, padding, slot)
    if _pir.kind(op) == "ext_linear_cross_entropy_grad":
        x, weight, label, bias, _, prepared, _, gradient = (
            None if paddle.pir.is_fake_value(each) else each for each in op.operands_source()
        )
        return _ext_ops.accumulate_cross_entropy_gradient(
            earlier,
            x,
            weight,
            label,
            bias,
            prepared,
            gradient,
            slot=slot,
            **{name: op.attrs()[name] for name in _LOSS_ATTRIBUTES},
        )
    x, *_, gradient = op.operands_source()
    factors = (gradient, x) if op.attrs()["transpose_y"] else (x, gradient)
    return _ext_ops.accumulate_product_gradient(earlier, *factors, slot)


def _stop_computing(part: _pir.Value) -> None:
    op = part.get_defining_op()
    if len(_pir.outputs(op)) > 1:
        part.set_type(paddle.pir.fake_value().type())  # its kernel skips a result without a type
    else:
        _pir.erase_unused([part], lambda each: each.id() == op.id())
