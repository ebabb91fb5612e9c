"""Checks that an op's InferMeta rules make sense, and that they cover every output."""

from __future__ import annotations

from ..spec.errors import Problems, error, unknown
from ..spec.model import Check, Like, Op, Shaped, Term
from .term_kinds import DTYPE, INTEGER, INTEGERS, REAL, SHAPE, TENSOR, kind, require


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
    if op.invoke:
        return
    covered = {rule.output for rule in op.infer_meta.outputs} | {pair.value for pair in op.inplace}
    for output in op.signature.outputs:
        if output.name not in covered:
            problems.add(
                output.where,
                f"nothing gives '{output.name}' a shape; add it to infer_meta.outputs, "
                "or name a function in infer_meta.func",
            )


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
            raise error(rule.where, f"'{dim}' cannot be a dimension; use a whole number")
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
