"""Keeps the writes that an exported program needs, which Paddle takes for dead code."""

from __future__ import annotations

from collections.abc import Iterable

import paddle
from paddle.base.libpaddle import pir

from . import facts, lists
from .edit import inserting_before
from .graph import (
    Operation,
    Program,
    Value,
    inputs,
    key,
    kind,
    nested,
    outputs,
    walk,
    with_nested,
)
from .isolate import snapshot
from .writes import Writes, lasts, targets


def needed_writes(program: Program, feeds: list[Value], fetches: list[Value]) -> set[int]:
    """The ids of the ops whose writes a fetch sees, or a later run."""
    block = program.global_block()
    writes = Writes(list(walk(block)))
    fed, kept = set(map(key, feeds)), set()

    def memories(values: Iterable[Value]) -> set[int]:
        return {writes.memory(each) for value in values for each in lists.items(value)}

    # What only training computes: a write to lasting memory that needs it is no part of an export.
    unavailable: set[int] = set()
    steps = []
    for op in block.ops:
        whole = with_nested(op)
        read = memories(value for each in whole for value in inputs(each))
        written = [target for each in whole for target in targets(each)]
        is_unfed = kind(op) in facts.FEEDS and not op.result(0).persistable
        if trains := is_unfed or facts.is_gradient(op) or not read.isdisjoint(unavailable):
            made = (value for value in outputs(op) if key(value) not in writes.views)
            unavailable |= (set(map(key, made)) | memories(written)) - fed
        state = [target for each in filter(facts.is_our_write, whole) for target in targets(each)]
        acts = any(facts.schema(each) and not each.num_results() for each in whole)
        acts = acts or any(lasts(writes.root(target)) for target in state)
        steps.append((op, whole, written, acts and not trains))

    needed, needed_memory = set(map(key, fetches)), memories(fetches)
    ours = {memory for memory, ops in writes.writers.items() if any(map(facts.is_our_write, ops))}
    for op, whole, written, keeps_state in reversed(steps):
        reached = memories(written) & ours
        reached |= memories(root for t in written for root, _ in writes.perhaps_sharing(t))
        if keeps_state or not reached.isdisjoint(needed_memory):
            kept.add(op.id())
        elif needed.isdisjoint(map(key, outputs(op))):
            continue
        for value in (value for each in whole for value in inputs(each)):
            if key(value) not in fed:
                needed.add(key(value))
            needed_memory |= memories([value])
    return kept


def restore_added_constants(exported: Program, fetches: list[Value]) -> None:
    """Paddle exports an output `x + 1` as `x` if that has a name, like an input or a buffer.

    It takes any `scale` by 1 for a copy. `fetches` belong to the program that was exported.
    """
    for fetch in [op for op in exported.global_block().ops if kind(op) == "fetch"]:
        column, source = fetch.attrs()["col"], fetch.operand_source(0)
        wanted = fetches[column].get_defining_op()
        if kind(wanted) != "scale" or not (bias := wanted.attrs()["bias"]):
            continue
        operand = wanted.operand_source(0)
        if not (operand.has_name and operand.name == fetch.attrs()["name"]):
            continue
        with inserting_before(fetch):
            total = paddle._C_ops.scale(source, 1.0, bias, True)
            paddle._pir_ops.fetch(total, f"fetch_name_{column}", column).persistable = True
        exported.global_block().remove_op(fetch)


def anchor_blocks(program: Program) -> None:
    """Whatever is in a block, the predictor folds its op or removes it if its edges allow that."""
    for op in reversed(list(walk(program.global_block()))):
        if not any(map(facts.has_lasting_effect, nested(op))):
            continue
        with inserting_before(op):
            if kind(op) == "if":
                op.operand(0).set_source(snapshot(op.operand_source(0)))
            results = outputs(op) if op.num_results() else _with_a_result(op)
            for result in [each for each in results if each.is_dense_tensor_type()][:1]:
                paddle.pir.set_insertion_point_after(result.get_defining_op())
                snapshot(result)


def _with_a_result(op: Operation) -> list[Value]:
    """Only an `if` can lack one. This replaces the op."""
    for block in op.blocks():
        if not block.empty() and block.back().name() == "cf.yield":
            block.remove_op(block.back())
        with block:
            pir.cf_yield([paddle.full([1], 0, "int32")])
    branches = op.as_if_op()
    branches.update_output()
    return list(branches.results())
