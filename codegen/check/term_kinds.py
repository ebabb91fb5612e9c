"""Works out what kind of value each term of an InferMeta rule has."""

from __future__ import annotations

from collections.abc import Iterator

from ..spec.attribute_types import DTYPES
from ..spec.errors import error, unknown
from ..spec.model import Op, Term

INTEGER, REAL, BOOL, SHAPE, DTYPE = "an integer", "a number", "a bool", "a shape", "a dtype"
TENSOR, TENSORS, INTEGERS, LIST = "a tensor", "a list of tensors", "a list of integers", "a list"
# What can stand for a shape.
SHAPED = (SHAPE, TENSOR, INTEGERS)

_OF_ATTRIBUTE = {
    **dict.fromkeys(("int", "int64_t"), INTEGER),
    **dict.fromkeys(("float", "double"), REAL),
    **dict.fromkeys(("int[]", "int64_t[]", "IntArray"), INTEGERS),
    "bool": BOOL,
    "DataType": DTYPE,
}
# What each function takes, and what it gives.
_FUNCTIONS = {
    "len": ((TENSORS, INTEGERS, LIST, SHAPE), INTEGER),
    "numel": (SHAPED, INTEGER),
    "ndim": (SHAPED, INTEGER),
    "shape": ((TENSOR,), SHAPE),
    "dtype": ((TENSOR,), DTYPE),
    "broadcast": (SHAPED, SHAPE),
    "min": ((INTEGER,), INTEGER),
    "max": ((INTEGER,), INTEGER),
}


def walk(term: Term) -> Iterator[Term]:
    yield term
    for operand in term.operands:
        yield from walk(operand)


def kind(term: Term, op: Op) -> str:
    """Raises if a name is unknown, or an operand is of the wrong kind."""
    match term.form, term.operands:
        case "name", _:
            names = _names(op)
            if term.text not in names:
                raise error(term.where, unknown("argument or dtype", term.text, names))
            return names[term.text]
        case "number", _:
            return INTEGER if term.text.isdigit() else REAL
        case "call", arguments:
            takes, gives = _FUNCTIONS[term.text]
            for argument in arguments:
                require(argument, op, *takes)
            return gives
        case "negative", (operand,):
            return require(operand, op, INTEGER, REAL)
        case "list", items:
            for item in items:
                require(item, op, INTEGER, SHAPE, INTEGERS)
            return SHAPE
        case "index", (whole, index):
            require(whole, op, SHAPE, INTEGERS)
            return require(index, op, INTEGER)
        case "slice", (whole, *bounds):
            require(whole, op, SHAPE, INTEGERS)
            for bound in bounds:
                require(bound, op, INTEGER)
                _require_known_early(bound, op)
            return SHAPE
        case "if", (condition, yes, no):
            require(condition, op, BOOL)
            return require(no, op, require(yes, op, INTEGER, SHAPE, DTYPE))
    for operand in term.operands:
        require(operand, op, INTEGER)
    return INTEGER


def require(term: Term, op: Op, *kinds: str) -> str:
    found = kind(term, op)
    if found not in kinds:
        advice = f"write shape({term})" if found == TENSOR and SHAPE in kinds else "replace it"
        raise error(term.where, f"'{term}' is {found}, not {' or '.join(kinds)}; {advice}")
    return found


def _names(op: Op) -> dict[str, str]:
    names = dict.fromkeys(DTYPES, DTYPE)
    names |= {item.name: TENSORS if item.is_list else TENSOR for item in op.signature.inputs}
    for item in op.signature.attributes:
        other = LIST if item.type.endswith("[]") else f"a {item.type}"
        names[item.name] = _OF_ATTRIBUTE.get(item.type, other)
    return names


def _require_known_early(bound: Term, op: Op) -> None:
    """A graph may leave a size unknown, but not a number of dimensions."""
    if bound.form == "call" and bound.text in ("ndim", "len"):
        optional = {text.value for text in op.optional}
        if not any(term.form == "name" and term.text in optional for term in walk(bound)):
            return
    if bound.form == "name" and kind(bound, op) == TENSOR:
        raise error(
            bound.where,
            f"a slice cannot depend on the sizes of '{bound}', which may be unknown; "
            "use numbers, attributes and the ndim of required inputs",
        )
    for operand in bound.operands:
        _require_known_early(operand, op)
