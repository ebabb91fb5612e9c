"""Puts each rule's replacement in the place of what it matched."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import paddle

from paddle_ext import _pir

from .checks import CONSTANT_KINDS, Candidate
from .search import Found
from .terms import dtype_of, is_float


def rewrite(program: _pir.Program, found: Sequence[Found], keep: Iterable[_pir.Value]) -> None:
    if fusions := [(each, each.candidate) for each in found if each.candidate]:
        kept = set(map(_pir.key, keep))
        with _pir.inserting_before(found[0].anchor.op):
            for each, candidate in fusions:
                _replace(program, each, candidate, kept)


def _replace(program: _pir.Program, found: Found, candidate: Candidate, kept: set[int]) -> None:
    steps = {step.op.id() for step in candidate.data}

    def may_erase(op: _pir.Operation) -> bool:
        if op.id() in steps:
            return True
        is_helper = op.id() in candidate.ops or _pir.kind(op) in CONSTANT_KINDS
        return is_helper and _pir.key(op.result(0)) not in kept

    inputs = {}
    paddle.pir.set_insertion_point(found.output.op)
    for name, term in candidate.inputs.items():
        inputs[name] = _pir.current(program, term.value)  # it may have been another fusion's result
        is_cast = name in candidate.tensors or (
            candidate.dtype == "float64" and is_float(term.dtype)
        )
        if is_cast and term.dtype != candidate.dtype:
            inputs[name] = paddle.cast(inputs[name], candidate.dtype)
    built = found.rule.replace(**inputs, **found.settings)
    last = built[0] if candidate.results else built
    last.get_defining_op().callstack = found.anchor.op.callstack
    made = {found.output: last, **{x: built[1][name] for name, x in candidate.results.items()}}
    for term, value in made.items():
        new = value if dtype_of(value) == term.dtype else paddle.cast(value, term.dtype)
        new.stop_gradient = term.value.stop_gradient
        if term.value.persistable:
            new.persistable = True
        _pir.replace(term.value, new, is_step=term is not found.output)
    _pir.erase_unused([term.value for term in made], may_erase)
