"""Reads a program's ops as arithmetic, so that patterns need not know how Paddle spells it."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from paddle_ext import _pir
from paddle_ext._pir.writes import Writes

POWERS = {"square": 2.0, "sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0}
_BINARY = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "elementwise_pow": "**",
    "maximum": "maximum",
}
DETACHES = ("share_data", "share_data_")
_COPIES = ("cast", "assign", *DETACHES)
SHAPES = ("shape", "shape64")

_FLOAT_BITS = {"float16": 16, "bfloat16": 16, "float32": 32, "float64": 64}
_COUNT_TYPES = ("int32", "int64", "float32", "float64")
_CAPACITY = 256


def is_float(dtype: str) -> bool:
    return dtype in _FLOAT_BITS


@functools.cache
def holds(wide: str, narrow: str) -> bool:
    """Whether one float type has every value of another."""
    if not (is_float(wide) and is_float(narrow)):
        return False
    return wide == narrow or _FLOAT_BITS[wide] > _FLOAT_BITS[narrow]


class Term:
    """One step of arithmetic. Its operands are read only when a pattern asks for them."""

    __slots__ = ("_dtype", "_operands", "_terms", "details", "head", "matches", "op", "value")

    def __init__(self, terms: Terms, head: str, operands: Any = (), details: Any = None) -> None:
        self.head = head  # an operator, a function of `spellings`, "number", "copy" or "opaque"
        self.details = details
        # Both stay None for an attribute, and for a step inside an op.
        self.op: _pir.Operation = None
        self.value: _pir.Value = None
        self.matches: dict[Any, Any] = {}
        self._terms = terms
        self._operands = operands
        self._dtype = ""

    @property
    def operands(self) -> tuple[Term, ...]:
        if isinstance(self._operands, list):
            read = self._terms.of
            self._operands = tuple([x if type(x) is Term else read(x) for x in self._operands])
        operands: tuple[Term, ...] = self._operands
        return operands

    @property
    def dtype(self) -> str:
        self._dtype = self._dtype or dtype_of(self.value)
        return self._dtype

    def head_behind_copies(self) -> str:
        term = self
        while term.head == "copy":
            term = term.operands[0]
        return term.head

    def exact_copies(self) -> Iterator[Term]:
        """This term, and then each that it copies without rounding."""
        term = self
        yield term
        while term.head == "copy" and holds(term.dtype, term.operands[0].dtype):
            term = term.operands[0]
            yield term

    @property
    def origin(self) -> Term:
        return [*self.exact_copies()][-1] if self.head == "copy" else self


class Terms:
    """Gives each value of a program one term."""

    def __init__(self, writes: Writes) -> None:
        self._writes = writes
        self._known: dict[int, Term] = {}

    def of(self, value: _pir.Value) -> Term:
        if (term := self._known.get(identity := _pir.key(value))) is None:
            if not value.initialized():
                return Term(self, "None")
            op = value.get_defining_op()
            term = (op is not None and self._read(op, value)) or Term(self, "opaque")
            term.op, term.value = op, value
            self._known[identity] = term
        return term

    def trim(self) -> None:
        """Between two norms. Old terms are seldom met again, and slow down all that follows."""
        if len(self._known) > _CAPACITY:
            for term in self._known.values():
                term.matches.clear()  # which refer to it
            self._known.clear()

    def _read(self, op: _pir.Operation, value: _pir.Value) -> Term | None:
        kind = _pir.kind(op)
        if kind in _BINARY:
            return Term(self, _BINARY[kind], op.operands_source())
        if kind in POWERS or kind == "pow":
            exponent = POWERS.get(kind) or op.attrs()["y"]
            return Term(self, "**", [op.operand_source(0), self._number(exponent)])
        if kind == "scale":
            return self._affine(op)
        if kind in ("mean", "sum"):
            x, axes = op.operands_source()
            return Term(self, kind, [x], (self._integers(axes), op.attrs()["keepdim"]))
        if kind in _COPIES:
            return self._copy(op, value)
        if kind == "layer_norm" and value.is_same(op.result(0)):
            return Term(self, kind, op.operands_source(), op.attrs())
        if kind in ("numel", "unsqueeze"):
            return Term(self, kind, [op.operand_source(0)])
        if kind == "frobenius_norm" or (kind == "p_norm" and op.attrs()["porder"] == 2):
            return Term(self, "euclidean", [op.operand_source(0)])
        if kind == "slice":
            return self._size(op)
        if kind == "clip" and (self._scalar(op.operand_source(2)) or 0) > 3e38:
            return Term(self, "maximum", op.operands_source()[:2])
        number = self._scalar(value)
        return None if number is None else self._number(_rounded(number, dtype_of(value)))

    def _number(self, number: float) -> Term:
        return Term(self, "number", details=number)

    def _scalar(self, value: _pir.Value) -> float | None:
        number = _pir.scalar(value)
        return None if number is None or self._is_overwritten(value) else number

    def _integers(self, value: _pir.Value) -> list[int] | None:
        numbers = _pir.integers(value)
        return None if numbers is None or self._is_overwritten(value) else numbers

    def _is_overwritten(self, constant: _pir.Value) -> bool:
        return self._writes.after(constant, [constant.get_defining_op()]) is not None

    def _affine(self, op: _pir.Operation) -> Term | None:
        x, factor = op.operands_source()
        if (slope := self._scalar(factor)) is None:
            return None
        attributes = op.attrs()
        offset = attributes["bias"] * (1 if attributes["bias_after_scale"] else slope)
        if offset == 0:
            return Term(self, "copy", [x]) if slope == 1 else self._product(x, slope)
        return Term(self, "+", [x if slope == 1 else self._product(x, slope), self._number(offset)])

    def _product(self, x: _pir.Value, number: float) -> Term:
        return Term(self, "*", [x, self._number(number)])

    def _copy(self, op: _pir.Operation, value: _pir.Value) -> Term | None:
        source = op.operand_source(0)
        if not (source.is_dense_tensor_type() or source.is_dist()):
            return None
        before, after = dtype_of(source), dtype_of(value)
        if is_float(after) and (number := self._scalar(source)) is not None:
            if self._is_overwritten(value) or not is_float(before):
                return None
            return self._number(_rounded(_rounded(number, before), after))
        is_count = before in ("int32", "int64") and after in _COUNT_TYPES
        if is_count or (is_float(before) and is_float(after)):
            return Term(self, "copy", [source])
        return None

    def _size(self, op: _pir.Operation) -> Term | None:
        """`paddle.shape(x)[axis]`."""
        sizes, starts, _ = op.operands_source()
        shape = _pir.producer(sizes)
        if shape is None or _pir.kind(shape) not in SHAPES or op.result(0).shape != []:
            return None
        return Term(self, "size", [shape.operand_source(0)], (self._integers(starts), True))


def dtype_of(value: _pir.Value) -> str:
    return _name(value.dtype)


@functools.cache  # pybind11 takes longer to name an enum than we take to read an op
def _name(dtype: Any) -> str:
    name: str = dtype.name.lower()
    return name


def _rounded(number: float, dtype: str) -> float:
    if dtype == "bfloat16":
        bits = int(np.float32(number).view(np.uint32))
        return float(np.uint32((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32))
    if dtype.startswith("complex"):
        return number
    with np.errstate(all="ignore"):
        return float(np.array(number).astype(dtype))
