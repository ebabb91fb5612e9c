"""Reads a program's ops as arithmetic, so that patterns need not know how Paddle spells it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from paddle_ext import _pir

from ..writes import Writes

_POWERS = {"square": 2.0, "sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0}
_BINARY = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "elementwise_pow": "**"}
# The ops that may be read as each operator.
KINDS = {
    "+": ("add", "scale"),
    "-": ("subtract",),
    "*": ("multiply", "scale"),
    "/": ("divide",),
    "**": ("elementwise_pow", "pow", "std", *_POWERS),
    "maximum": ("maximum", "clip"),
}
DETACHES = ("share_data", "share_data_")
COPIES = ("cast", "assign", *DETACHES)
SHAPES = ("shape", "shape64")
_RESHAPES = ("reshape", "flatten")
_FILLED_FROM = {"full_like": 1, "full_with_tensor": 0}  # the operand that holds the number

_FLOAT_BITS = {"float16": 16, "bfloat16": 16, "float32": 32, "float64": 64}
_COUNT_TYPES = ("int32", "int64", "float32", "float64")

# A term's head, those of its operands, and its exponent. It rules out most spellings at once.
Outlook = tuple[str, tuple[str, ...], float | None]


def is_float(dtype: str) -> bool:
    return dtype in _FLOAT_BITS


@functools.cache
def holds(wide: str, narrow: str) -> bool:
    """Whether one float type has every value of another."""
    if not (is_float(wide) and is_float(narrow)):
        return False
    return wide == narrow or _FLOAT_BITS[wide] > _FLOAT_BITS[narrow]


class Term:
    """One step of a computation. Its operands are read only when a pattern asks for them."""

    operands: list[Term]
    dtype: str
    outlook: Outlook
    helpers: Sequence[_pir.Operation] = ()  # earlier ops that only serve this step

    def __init__(self, terms: Terms, head: str, operands: Any = (), details: Any = None) -> None:
        # An operator, "constant", "copy", "size", "None", or else the op's kind. An op's later
        # results have their index too, as in "dropout[1]".
        self.head = head
        self.details = details  # a constant's value, or a reduction's axes and keepdim
        # Both stay None for an attribute, and for a step inside an op.
        self.op: _pir.Operation = None
        self.value: _pir.Value = None
        self.terms, self._operands = terms, operands

    def __getattr__(self, name: str) -> Any:
        """Reads each of those at its first use, in a fraction of `cached_property`'s time."""
        found: Any
        if name == "operands":
            given = self.op.operands_source() if self._operands is None else self._operands
            found = [x if type(x) is Term else self.terms.of(x) for x in given]
        elif name == "dtype":
            found = "" if self.value is None else dtype_of(self.value)
        elif name == "outlook":
            heads = [(x.behind_copies() if x.head == "copy" else x).head for x in self.operands]
            is_power = self.head == "**" and heads[1] == "constant"
            found = self.head, tuple(heads), self.operands[1].details if is_power else None
        else:
            raise AttributeError(name)
        self.__dict__[name] = found
        return found

    @property
    def shape(self) -> list[int]:
        return list(self.value.shape) if self.dtype else []

    def behind_copies(self) -> Term:
        term = self
        while term.head == "copy":
            term = term.operands[0]
        return term

    def exact_copies(self) -> list[Term]:
        """This term, and then each that it copies without rounding."""
        chain = [term := self]
        while term.head == "copy" and holds(term.dtype, term.operands[0].dtype):
            chain.append(term := term.operands[0])
        return chain

    def attribute(self, name: str) -> Any:
        """Paddle makes operands of some. Those give None unless they are constant."""
        if name in (attributes := self.op.attrs()):
            found = attributes[name]
        elif name in (names := self.op.get_input_names()):
            value = self.op.operand_source(names.index(name))
            if (found := self.terms.scalar(value)) is None:
                found = self.terms.integers(value)
        else:
            raise ValueError(f"a pattern names '{name}', which {_pir.kind(self.op)} does not have")
        if name != "axis" or found is None:
            return found
        rank = max(len(self.shape), len(self.operands[0].shape))
        axes = [int(axis - rank * (axis >= 0)) for axis in np.ravel(found)]
        return axes[0] if len(axes) == 1 else axes


class Terms:
    """Gives each value of a program one term."""

    def __init__(self, writes: Writes) -> None:
        self.writes = writes
        self._known: dict[int, Term] = {}

    def of(self, value: _pir.Value) -> Term:
        if (term := self._known.get(identity := _pir.key(value))) is None:
            if not value.initialized():
                return Term(self, "None")
            op = value.get_defining_op()
            term = Term(self, "argument") if op is None else self._read(op, value)
            term.op, term.value = op, value
            self._known[identity] = term
        return term

    def scalar(self, value: _pir.Value) -> float | None:
        """The number in every element, as its dtype rounds it."""
        if (number := _pir.scalar(value)) is None or not self._is_fixed(value):
            return None
        if (index := _FILLED_FROM.get(_pir.kind(op := value.get_defining_op()))) is not None:
            number = self.scalar(op.operand_source(index))
        return None if number is None else rounded(number, dtype_of(value))

    def integers(self, value: _pir.Value) -> list[int] | None:
        numbers = _pir.integers(value)
        return numbers if numbers is not None and self._is_fixed(value) else None

    def _is_fixed(self, constant: _pir.Value) -> bool:
        """Nothing overwrites it, and nobody wants its gradient. `ones_like` only inherits that."""
        op = constant.get_defining_op()
        is_trained = not constant.stop_gradient and all(x.stop_gradient for x in _pir.inputs(op))
        return not is_trained and self.writes.after(constant, [op]) is None

    def _read(self, op: _pir.Operation, value: _pir.Value) -> Term:
        kind, term = _pir.kind(op), None
        if kind in _BINARY:
            return Term(self, _BINARY[kind], None)
        if kind in _POWERS or kind == "pow":
            exponent = _POWERS.get(kind) or op.attrs()["y"]
            return Term(self, "**", [op.operand_source(0), self._constant(exponent)])
        if kind in ("mean", "sum"):
            x, axes = op.operands_source()
            return Term(self, kind, [x], (self.integers(axes), op.attrs()["keepdim"]))
        if kind in ("var", "std"):
            return self._variance(op)
        if kind == "scale":
            term = self._affine(op)
        elif kind in COPIES or (kind in _RESHAPES and _keeps_shape(op, value)):
            term = self._copy(op, value)
        elif kind == "where":
            term = self._selection(op)
        elif kind == "slice":
            term = self._size(op)
        elif kind == "clip" and (self.scalar(op.operand_source(2)) or 0) > 3e38:
            term = Term(self, "maximum", op.operands_source()[:2])
        elif (number := self.scalar(value)) is not None:
            term = self._constant(number)
        elif op.num_results() > 1 and not value.is_same(op.result(0)):
            kind = head_of(kind, [value.is_same(each) for each in op.results()].index(True))
        return term or Term(self, kind, None)

    def _constant(self, number: float) -> Term:
        return Term(self, "constant", details=number)

    def _variance(self, op: _pir.Operation) -> Term:
        """Only a CUDA wheel builds these ops. Their kernels ignore `unbiased`."""
        attributes = op.attrs()
        head = "unbiased var" if attributes["correction"] else "var"
        term = Term(self, head, op.operands_source(), (attributes["axis"], attributes["keepdim"]))
        return term if _pir.kind(op) == "var" else Term(self, "**", [term, self._constant(0.5)])

    def _affine(self, op: _pir.Operation) -> Term | None:
        x, factor = op.operands_source()
        if (slope := self.scalar(factor)) is None:
            return None
        attributes = op.attrs()
        offset = attributes["bias"] * (1 if attributes["bias_after_scale"] else slope)
        product = None if slope == 1 else Term(self, "*", [x, self._constant(slope)])
        if offset == 0:
            return product or Term(self, "copy", [x])
        return Term(self, "+", [product or x, self._constant(offset)])

    def _copy(self, op: _pir.Operation, value: _pir.Value) -> Term | None:
        source = op.operand_source(0)
        before, after = dtype_of(source), dtype_of(value)
        if is_float(after) and (number := self.scalar(source)) is not None:
            return self._constant(rounded(number, after)) if self._is_fixed(value) else None
        is_count = before in ("int32", "int64") and after in _COUNT_TYPES
        if is_count or (is_float(before) and is_float(after)):
            return Term(self, "copy", [source])
        return None

    def _selection(self, op: _pir.Operation) -> Term | None:
        """`paddle.where` broadcasts its operands by adding zeros of all three shapes to each."""
        helpers = []

        def operands(value: _pir.Value, kind: str) -> list[_pir.Value]:
            if (helper := _pir.producer(value)) is None or _pir.kind(helper) != kind:
                raise LookupError
            helpers.append(helper)
            return _pir.inputs(helper)

        try:
            condition, x, y = op.operands_source()
            sums = (*operands(condition, "cast"), x, y)
            (condition, x, y), zeros = zip(*(operands(each, "add") for each in sums), strict=True)
            given = (*operands(condition, "cast"), x, y)
            both, third = operands(zeros[0], "add")
            fills = (*operands(third, "cast"), *operands(both, "add"))
            models = [operands(each, "full_like")[0] for each in fills]
        except LookupError:
            return None
        is_broadcast = (
            dtype_of(given[0]) == "bool"
            and len(set(map(_pir.key, zeros))) == 1
            and list(map(_pir.key, models)) == list(map(_pir.key, given))
            and all(self.scalar(each) == 0 for each in fills)
            and not any(self.writes.after(each.result(0), [each]) for each in helpers)
            and all(a.stop_gradient <= b.stop_gradient for a, b in zip(sums, given, strict=True))
        )
        if not is_broadcast:
            return None
        term = Term(self, "where", given)
        term.helpers = helpers
        return term

    def _size(self, op: _pir.Operation) -> Term | None:
        """`paddle.shape(x)[axis]`."""
        sizes, starts, _ = op.operands_source()
        shape = _pir.producer(sizes)
        if shape is None or _pir.kind(shape) not in SHAPES or op.result(0).shape != []:
            return None
        size = Term(self, "size", [shape.operand_source(0)], (self.integers(starts), True))
        return size if self._is_fixed(sizes) else None


def _keeps_shape(op: _pir.Operation, result: _pir.Value) -> bool:
    """One unknown size follows from the others. Two might be swapped."""
    if not dtype_of(source := op.operand_source(0)) or op.num_results() > 1:
        return False
    return bool(source.shape == result.shape and sum(size <= 0 for size in source.shape) <= 1)


def head_of(kind: str, result: int) -> str:
    return f"{kind}[{result}]" if result else kind


def dtype_of(value: _pir.Value) -> str:
    """Empty for what is not a tensor, such as a list of them."""
    return _name(value.dtype) if value.is_dense_tensor_type() or value.is_dist() else ""


@functools.cache  # pybind11 takes longer to name an enum than we take to read an op
def _name(dtype: Any) -> str:
    name: str = dtype.name.lower()
    return name


def rounded(number: float, dtype: str) -> float:
    if dtype == "bfloat16":
        bits = int(np.float32(number).view(np.uint32))
        return float(np.uint32((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32))
    if not dtype or dtype.startswith(("complex", "float8")):
        return number
    with np.errstate(all="ignore"):
        return float(np.array(number).astype(dtype))
