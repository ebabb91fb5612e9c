"""Runs every check on the specs of one library, and reports all their problems at once."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ..spec import model
from ..spec.errors import Problem
from ..spec.reader import Reading, duplicate_op, read
from .amp import casts_of
from .backward import check_links, wire, without_composite_derivatives, without_gradient_senders
from .clashes import check_clashes
from .compute import with_formulas_expanded
from .invoke import bind
from .names import MISROUTED, is_misrouted
from .op import in_place_form, resolve_op
from .resolved import Backward, Library, Op
from .unsupported import report_unsupported


def load_library(paths: Iterable[Path]) -> Library:
    """Raises one SpecError with the problems of every stage."""
    return resolve_library(read(paths))


def prefix_warnings(library: Library, prefix: str) -> list[Problem]:
    """A spec is checked without its prefix, but `happy` and `optimize` make `happy_optimize`."""
    fix = "to use it in a graph, rename it or change the prefix"
    return [
        Problem(op.spec.where, f"{MISROUTED}, as '{name}' has; {fix}", "warning")
        for op in library.ops
        if is_misrouted(name := f"{prefix}_{op.name}")
    ]


def resolve_library(reading: Reading) -> Library:
    problems = reading.problems
    specs: dict[str, model.Op] = {}
    ops: dict[str, Op] = {}
    entries = without_composite_derivatives(with_formulas_expanded(reading), problems)
    for spec in without_gradient_senders(entries, problems):
        problems.stop_if_too_many(spec.where)
        report_unsupported(spec, problems)
        if (first := specs.setdefault(spec.name, spec)) is not spec:
            problems.add(spec.where, duplicate_op(spec.name, first.where))
        with problems.collecting():
            ops.setdefault(spec.name, resolve_op(spec))
    check_clashes([*ops.values(), *filter(None, map(in_place_form, ops.values()))], problems)
    check_links(specs, reading.is_whole, problems)
    problems.raise_if_any()

    forward_ops = []
    for op in ops.values():
        if not op.spec.forward:
            with problems.collecting():
                forward_ops.append(_complete(op, ops))
    backwards: dict[str, Backward] = {}
    backward_ops: list[Op] = []
    for op in forward_ops:
        chain = [op]
        with problems.collecting():
            while name := chain[-1].spec.backward:
                backward = wire(chain[-1], ops[name.value])
                backward = replace(backward, op=_complete(backward.op, ops))
                backwards[chain[-1].name] = backward
                chain.append(backward.op)
        backward_ops += reversed(chain[1:])
    problems.raise_if_any()
    for stray in ops.keys() - {op.spec.name for op in (*backward_ops, *forward_ops)}:
        problems.add(specs[stray].where, f"'{stray}' is its own derivative; start from an `op`")
    problems.raise_if_any()

    forms = {op.name: form for op in forward_ops if (form := in_place_form(op))}
    backwards |= {form.name: backwards[name] for name, form in forms.items() if name in backwards}
    warnings = tuple(sorted(set(problems.warnings)))
    return Library((*backward_ops, *forward_ops), backwards, (*forms.values(),), warnings)


def _complete(op: Op, ops: dict[str, Op]) -> Op:
    """An op has its dtypes and views only once it is bound to the op that it invokes."""
    op = bind(op, ops)
    return replace(op, amp=casts_of(op))
