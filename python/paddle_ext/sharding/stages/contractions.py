"""Turns the matrix products that `tensordot` builds back into contractions of several dimensions.

It takes a program, and leaves an `einsum` for each product of two tensors that were flattened for
it. Of dimensions that are merged only the first can stay cut, whereas all of an `einsum`'s can.
The old ops stay, for whatever else reads them, and the reshapes after them now do nothing.
"""

from __future__ import annotations

import math
import string

import paddle

from paddle_ext import _pir
from paddle_ext._pir import Operation, Program, Value


def restore(program: Program) -> None:
    for last in program.global_block().ops:
        product = _pir.kind(last) == "reshape" and _source(last, 0, "matmul")
        if not product or product.attrs()["transpose_x"] or product.attrs()["transpose_y"]:
            continue
        first, second = (_source(product, index, "reshape") for index in (0, 1))
        if not first or not second or not _pir.holds_floats(product.result(0)):
            continue
        x, y = first.operand_source(0), second.operand_source(0)
        if terms := _terms(x, y, product, last):
            _contract(last, 0, terms, x, y)
            _restore_gradients(product, terms, x, y)


def _source(op: Operation, index: int, kind: str) -> Operation | None:
    source = _pir.producer(op.operand_source(index))
    return source if source and _pir.kind(source) == kind else None


def _terms(x: Value, y: Value, product: Operation, last: Operation) -> tuple[str, str, str] | None:
    """The letters of x, y and the result, if the three reshapes only merge and restore them."""
    left, right = (value.shape for value in product.operands_source())
    shape, asked = last.result(0).shape, _pir.integers(last.operand_source(1))
    count, odd = divmod(x.ndim + y.ndim - len(shape), 2)
    if odd or not 0 < count <= min(x.ndim, y.ndim) or not 2 < max(x.ndim, y.ndim) <= 13:
        return None
    rows, inner, columns = x.shape[:-count], y.shape[:count], y.shape[count:]
    if x.shape[-count:] != inner or min(inner) < 1 or 0 in shape:
        return None
    if not asked == shape == rows + columns or left[1:] + right[:-1] != [math.prod(inner)] * 2:
        return None
    letters = string.ascii_lowercase[: x.ndim + len(columns)]
    return letters[: x.ndim], letters[len(rows) :], letters[: len(rows)] + letters[x.ndim :]


def _restore_gradients(product: Operation, terms: tuple[str, str, str], x: Value, y: Value) -> None:
    """For a program that has its backward pass already."""
    of_x, of_y, of_out = terms
    sizes = dict(zip(of_x + of_y, x.shape + y.shape, strict=True))
    shape = [sizes[letter] for letter in of_out]
    for gradient in product.operand_source(0).all_used_ops():
        before = _pir.kind(gradient) == "matmul_grad" and _source(gradient, 2, "reshape_grad")
        if not before or not before.operand_source(0).is_same(product.result(0)):
            continue
        out_grad, second = before.operand_source(1), gradient.operand_source(1)
        if out_grad.shape != shape or not second.is_same(product.operand_source(1)):
            continue
        sides = ((x, y, (of_out, of_y, of_x)), (y, x, (of_out, of_x, of_y)))
        for flat, (own, other, letters) in zip(gradient.results(), sides, strict=True):
            for after in flat.all_used_ops() if flat.initialized() else ():
                if _pir.kind(after) == "reshape_grad" and after.operand_source(0).is_same(own):
                    _contract(after, 1, letters, out_grad, other)


def _contract(reader: Operation, index: int, terms: tuple[str, str, str], *pair: Value) -> None:
    with _pir.inserting_before(reader):
        result = paddle._C_ops.einsum(list(pair), "{},{}->{}".format(*terms))[0]
    reader.operand(index).set_source(result)
