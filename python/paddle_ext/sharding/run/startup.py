"""Cuts a startup program into small ones which, run in turn, draw the same random numbers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import paddle

from paddle_ext import _pir
from paddle_ext._pir import facts

_ELEMENTS = 1 << 20  # a part takes in more tensors only up to this many, which saves runs


def parts(startup: _pir.Program) -> Iterator[_pir.Program]:
    for ops in _batches(_strands(startup.global_block().ops)):
        part = paddle.pir.Program()
        part.set_parameters_from(startup)
        with paddle.pir.core.program_guard(part):
            _pir.clone(ops, {})
        yield part


def created_by(program: _pir.Program) -> set[str]:
    ops = [op for op in program.global_block().ops if op.name() in facts.STORES]
    return {op.str_attr(facts.STORES[op.name()]) for op in ops}


def _strands(ops: Sequence[_pir.Operation]) -> list[list[_pir.Operation]]:
    """Sets of ops that share no value and no name, with their random ops in the program's order."""
    leaders = list(range(len(ops)))

    def leader(position: int) -> int:
        while leaders[position] != position:
            leaders[position] = leaders[leaders[position]]
            position = leaders[position]
        return position

    def join(one: int, other: int) -> None:
        leaders[leader(one)] = leader(other)

    first: dict[int | str, int] = {}
    for position, op in enumerate(ops):
        for link in _links(op):
            join(position, first.setdefault(link, position))

    # Strands that take turns at the generator cannot run apart.
    draws = [i for i, op in enumerate(ops) if any(map(facts.is_random, _pir.with_nested(op)))]
    strands = [leader(position) for position in draws]
    last = {strand: turn for turn, strand in enumerate(strands)}
    for turn, end in enumerate(itertools.accumulate(map(last.__getitem__, strands), max)):
        if end > turn:
            join(draws[turn], draws[turn + 1])

    found: dict[int, list[_pir.Operation]] = {leader(position): [] for position in draws}
    for position, op in enumerate(ops):
        found.setdefault(leader(position), []).append(op)
    return list(found.values())


def _links(op: _pir.Operation) -> Iterator[int | str]:
    yield from map(_pir.key, (*_pir.inputs(op), *_pir.captured(op), *_pir.outputs(op)))
    attribute = {**facts.STORES, facts.PARAMETER: "parameter_name", "pd_op.data": "name"}
    if op.name() in attribute:
        yield op.str_attr(attribute[op.name()])


def _batches(strands: Sequence[Sequence[_pir.Operation]]) -> Iterator[list[_pir.Operation]]:
    batch: list[_pir.Operation] = []
    elements = 0
    for ops in strands:
        stored = (op.operand_source(0) for op in ops if op.name() in facts.STORES)
        size = sum(math.prod(value.shape) for value in stored if value.is_dense_tensor_type())
        if batch and elements + size > _ELEMENTS:
            yield batch
            batch, elements = [], 0
        batch += ops
        elements += size
    if batch:
        yield batch
