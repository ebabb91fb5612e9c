"""InferMeta rules and the lengths of list outputs as C++, over runtime/op/rules.h and sizes.h."""

from __future__ import annotations

from collections.abc import Iterator

from ..check import shape_rules as kinds
from ..check.generated_names import camel, in_cpp
from ..spec.cpp_expression import Expression
from ..spec.model import Check, Op, Term
from .cpp_code import data_type

_COMPARISONS = {
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
    "==": "equal_to",
    "!=": "not_equal_to",
}
_DIVISIONS = {"/": "Quotient", "%": "Remainder"}


def list_size(size: Expression) -> str:
    match size.form, [list_size(operand) for operand in size.operands]:
        case "name", _:
            return f'"{size.text}"'
        case "call", arguments:
            return f"of.{size.text}({', '.join(arguments)})"
        case "unary", [only]:
            return f"(*-rules::Size({only}))" if size.text == "-" else f"({size.text}{only})"
        case "binary", [left, right] if size.text in _DIVISIONS:
            return f"Sizes::{_DIVISIONS[size.text]}({left}, {right})"
        case "binary", [left, right] if size.text in "+-*":  # which check for overflow
            return f"(*(rules::Size({left}) {size.text} {right}))"
        case "binary", [left, right]:
            return f"({left} {size.text} {right})"
        case "choice", [condition, yes, no]:
            return f"({condition} ? {yes} : {no})"
    return size.text


def value(term: Term, op: Op) -> str:
    match term.form, term.operands:
        case "name", _:
            return _name(term.text, op)
        case "number", _:
            return term.text.replace("inf", "meta::kInfinity")
        case (("omitted" | "unknown"), _):
            return "rules::Size()"
        case "call", _:
            return _call(term, op)
        case "negative", (operand,):
            is_plain = operand.form == "number" or kinds.kind(operand, op) == kinds.REAL
            return f"-{value(operand, op)}" if is_plain else f"(-{_size(operand, op)})"
        case "list", items:
            parts = ", ".join(_general(item, op) for item in items)
            return f'rules::Join("{term}", {{{parts}}})'
        case "index", (whole, index) if kinds.kind(whole, op) == kinds.INTEGERS:
            return f'rules::Item("{whole}", {value(whole, op)}, {value(index, op)})'
        case "index", (whole, index):
            return f"{value(whole, op)}[{value(index, op)}]"
        case "slice", (whole, begin, end):
            return f'{_general(whole, op)}.Slice("{term}", {value(begin, op)}, {value(end, op)})'
        case "if", (condition, *choices):
            write = _size if kinds.kind(term, op) == kinds.INTEGER else value
            return f"({value(condition, op)} ? {' : '.join(write(c, op) for c in choices)})"
    left, right = term.operands
    return f"({_size(left, op)} {term.form[0]} {value(right, op)})"


def _name(name: str, op: Op) -> str:
    if _type_of(name, op) == "IntArray":
        return f"{in_cpp(name)}.GetData()"
    is_argument = any(name == argument.name for argument in op.signature.arguments)
    return in_cpp(name) if is_argument else data_type(name)


def _type_of(name: str, op: Op) -> str | None:
    return next((item.type for item in op.signature.attributes if item.name == name), None)


def _call(call: Term, op: Op) -> str:
    first = call.operands[0]
    arguments = ", ".join(_general(argument, op) for argument in call.operands)
    match call.text:
        case "len" if kinds.kind(first, op) == kinds.SHAPE:
            return f"rules::Ndim({arguments})"
        case "len" | "dtype":
            return f"meta::{camel(call.text)}({value(first, op)})"
        case "shape":
            return arguments
        case "broadcast":
            return f'rules::Broadcast("{call}", {{{arguments}}})'
        case "min" | "max":
            return f"rules::{camel(call.text)}({{{arguments}}})"
    return f"rules::{camel(call.text)}({arguments})"


def _general(term: Term, op: Op) -> str:
    """A tensor or a list of integers becomes a shape."""
    found = kinds.kind(term, op)
    if found not in (kinds.TENSOR, kinds.INTEGERS):
        return value(term, op)
    source = f"shape({term})" if found == kinds.TENSOR else term
    return f'rules::ShapeOf("{source}", {value(term, op)})'


def _size(term: Term, op: Op) -> str:
    """So that arithmetic is checked, and rounds as Python's does."""
    is_plain = term.form in ("name", "number", "negative") or term.text == "len"
    return f"rules::Size({value(term, op)})" if is_plain else value(term, op)


def violations(check: Check, op: Op) -> list[str]:
    """For each link of the chain, the condition under which it is broken."""
    if check.operators == ("in",):
        return [" && ".join(violations(each, op)[0] for each in check.alternatives)]
    links = zip(check.terms, check.operators, check.terms[1:], strict=False)
    return [_violation(left, operator, right, op) for left, operator, right in links]


def _violation(left: Term, operator: str, right: Term, op: Op) -> str:
    """An absent input or an unknown size breaks nothing."""
    optional = {text.value for text in op.optional}
    guards = dict.fromkeys(
        in_cpp(term.text)
        for side in (left, right)
        for term in kinds.walk(side)
        if term.form == "name" and term.text in optional
    )
    a, b = _operand(left, right, op), _operand(right, left, op)
    broken = f"!rules::May({a}, std::{_COMPARISONS[operator]}<>(), {b})"
    return f"({' && '.join([*guards, broken])})" if guards else broken


def _operand(term: Term, other: Term, op: Op) -> str:
    """Beside a float attribute, 0.1 must mean the float 0.1, which is not the double."""
    if _type_of(str(other).lstrip("-"), op) == "float" and not any(_variables(term, op)):
        is_real = kinds.kind(term, op) == kinds.REAL
        return f"static_cast<float>({value(term, op)})" if is_real else value(term, op)
    return _general(term, op)


def _variables(term: Term, op: Op) -> Iterator[Term]:
    """The attributes, and the properties of inputs, that a term reads."""
    reads_argument = term.form == "call" and [item.form for item in term.operands] == ["name"]
    if term.form == "name" and kinds.kind(term, op) == kinds.TENSOR:
        yield Term(term.where, "call", "shape", (term,))
    elif reads_argument or (term.form == "name" and _type_of(term.text, op)):
        yield term
    else:
        for operand in term.operands:
            yield from _variables(operand, op)


def message(check: Check, op: Op) -> list[str]:
    """The arguments that report a broken check, with the value of each of its variables."""
    parts: list[str] = []
    for term in dict.fromkeys(v for side in check.terms for v in _variables(side, op)):
        lead = ", " if parts else f"expected {check}, got "
        parts.append(f'"{lead}{term} = ", rules::Show({value(term, op)})')
    return parts or [f'"expected {check}"']
