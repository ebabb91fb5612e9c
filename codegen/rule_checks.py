"""Checks that an op's InferMeta rules make sense, and that they cover every output."""

from __future__ import annotations

import re

from .errors import Problems, error, unknown
from .model import Check, Like, Op, Shaped, Term
from .spelling import DTYPES

_INTEGER, _REAL = "an integer", "a number"


def is_number(term: Term) -> bool:
    return not term.function and re.fullmatch(r"-?(inf|[0-9].*)", term.text) is not None


def check_rules(op: Op, problems: Problems) -> None:
    for check in op.infer_meta.checks:
        with problems.collecting():
            _check_comparison(op, check)
    for rule in op.infer_meta.outputs:
        with problems.collecting():
            _check_output_rule(op, rule)

    if op.infer_meta.func:
        return
    for text in op.infer_meta.param or ():
        problems.add(text.where, "infer_meta.param needs infer_meta.func; add one")
    covered = {rule.output for rule in op.infer_meta.outputs} | {pair.value for pair in op.inplace}
    for output in op.signature.outputs:
        if output.name not in covered:
            problems.add(
                output.where,
                f"nothing gives '{output.name}' a shape; add it to infer_meta.outputs, "
                "or name a function in infer_meta.func",
            )


def _check_comparison(op: Op, check: Check) -> None:
    kinds = {_kind(op, term) for term in check.terms}
    if kinds <= {_INTEGER, _REAL}:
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
    if rule.dtype not in DTYPES:
        raise error(rule.where, unknown("dtype", rule.dtype, DTYPES))
    if output.is_list:
        raise error(
            rule.where, f"list '{rule.output}' cannot have one shape; write like(an input list)"
        )
    optional = {text.value for text in op.optional}
    for dim in rule.dims:
        if _kind(op, dim) != _INTEGER or dim.text in optional or dim.text.startswith("-"):
            raise error(
                rule.where,
                f"'{dim}' cannot be a dimension; use a whole number, an int attribute or "
                "the size of a required input",
            )


def _kind(op: Op, term: Term) -> str:
    inputs = op.signature.inputs
    attributes = {attribute.name: attribute.type for attribute in op.signature.attributes}
    if is_number(term):
        return _INTEGER if term.text.lstrip("-").isdigit() else _REAL
    if term.function == "len":
        known = [tensor.name for tensor in inputs if tensor.is_list]
        known += [name for name, type_ in attributes.items() if type_.endswith("[]")]
        kinds, what = dict.fromkeys(known, _INTEGER), "list"
    elif term.function:
        kind = {"shape": "a shape", "dtype": "a dtype"}.get(term.function, _INTEGER)
        kinds, what = {tensor.name: kind for tensor in inputs if not tensor.is_list}, "tensor"
    else:
        numeric = {"int": _INTEGER, "int64_t": _INTEGER, "float": _REAL, "double": _REAL}
        kinds = dict.fromkeys(DTYPES, "a dtype")
        kinds |= {name: numeric[type_] for name, type_ in attributes.items() if type_ in numeric}
        what = "numeric attribute or dtype"
    if term.text not in kinds:
        raise error(term.where, unknown(what, term.text, kinds))
    return kinds[term.text]
