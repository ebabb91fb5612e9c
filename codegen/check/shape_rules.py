"""Checks that an op's InferMeta rules make sense, and that they cover every output."""

from __future__ import annotations

from collections.abc import Iterator

from ..spec.attribute_types import DTYPES
from ..spec.errors import Problems, error, unknown
from ..spec.model import Check, Like, Op, Output, Shaped, Term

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


def check_rules(op: Op, problems: Problems) -> None:
    for check in op.infer_meta.checks:
        with problems.collecting():
            for alternative in check.alternatives:
                _check_comparison(op, alternative)
    for rule in op.infer_meta.outputs:
        with problems.collecting():
            _check_output_rule(op, rule)

    if op.infer_meta.func:
        return
    for text in op.infer_meta.param or ():
        problems.add(text.where, "infer_meta.param needs infer_meta.func; add one")
    if op.no_kernel and not op.infer_meta.outputs:  # a program that is translated has the shapes
        return
    for output in unshaped(op):
        problems.add(
            output.where,
            f"nothing gives '{output.name}' a shape; add it to infer_meta.outputs, "
            "or name a function in infer_meta.func",
        )


def unshaped(op: Op) -> list[Output]:
    if op.infer_meta.func or op.invoke:
        return []
    covered = {rule.output for rule in op.infer_meta.outputs} | {pair.value for pair in op.inplace}
    return [output for output in op.signature.outputs if output.name not in covered]


def sized_by_data(op: Op) -> dict[str, Shaped]:
    """The outputs with a dimension that the kernel sets."""
    rules = op.infer_meta.outputs
    return {
        rule.output: rule for rule in rules if isinstance(rule, Shaped) and rule.depends_on_data
    }


def _check_comparison(op: Op, check: Check) -> None:
    kinds = {require(term, op, INTEGER, REAL, SHAPE, INTEGERS, DTYPE) for term in check.terms}
    kinds = {SHAPE if found == INTEGERS else found for found in kinds}
    if kinds <= {INTEGER, REAL}:
        return
    if len(kinds) > 1:
        raise error(
            check.where,
            f"'{check}' compares {' with '.join(sorted(kinds))}; compare like with like",
        )
    if set(check.operators) != {"=="}:
        raise error(check.where, f"'{check}' orders {kinds.pop()}; it can only be compared with ==")


def _check_output_rule(op: Op, rule: Like | Shaped) -> None:
    outputs = {tensor.name: tensor for tensor in op.signature.outputs}
    inputs = {tensor.name: tensor for tensor in op.signature.inputs}
    if rule.output not in outputs:
        raise error(rule.where, unknown("output", rule.output, outputs))
    if any(pair.value == rule.output for pair in op.inplace):
        raise error(
            rule.where, f"'{rule.output}' is in place, so it keeps its input's shape; remove this"
        )
    output = outputs[rule.output]
    if isinstance(rule, Like):
        if rule.input not in inputs:
            raise error(rule.where, unknown("input", rule.input, inputs))
        size = f"{rule.input}.size()" if inputs[rule.input].is_list else None
        if output.size != size:
            raise error(
                rule.where,
                f"'{rule.output}' and '{rule.input}' differ in length; name one as long",
            )
        return
    require(rule.dtype, op, DTYPE)
    if output.is_list:
        raise error(
            rule.where, f"list '{rule.output}' cannot have one shape; write like(an input list)"
        )
    require(rule.shape, op, SHAPE)
    for dim in rule.shape.operands:
        if dim.form == "negative" and dim.operands[0].form == "number":
            fix = "use a whole number, or -1 for a size that the kernel sets"
            raise error(rule.where, f"'{dim}' cannot be a dimension; {fix}")
    for term in (rule.dtype, rule.shape):
        _require_present(term, op)


def _require_present(term: Term, op: Op) -> None:
    """An absent input has no size to give an output. A broadcast does without it."""

    def is_optional(name: Term) -> bool:
        return name.form == "name" and any(text.value == name.text for text in op.optional)

    if is_optional(term):
        raise error(
            term.where, f"'{term}' is optional, so it cannot shape an output; use a required input"
        )
    skips_absent = term.form == "call" and term.text == "broadcast"
    for operand in term.operands:
        if not (skips_absent and is_optional(operand) and kind(operand, op) == TENSOR):
            _require_present(operand, op)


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
