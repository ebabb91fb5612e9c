"""Arranges a formula as the few passes that a kernel makes over a row's columns.

A row of several pieces becomes a node for each piece, so no split or concat is left. Each reduction
and each store then joins the first pass that comes after all the totals that it needs.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from .derivative import derivative
from .graph import REDUCTIONS, Formula, Kind, Length, Node, node, number, ordered

_COSTLY = ("exp", "log", "log1p", "tanh", "sigmoid", "erf", "sin", "cos", "power")


class Store(NamedTuple):
    output: str
    piece: int
    value: Node


@dataclass
class Pass:
    size: int  # which of the formula's sizes it runs over
    reductions: list[Node] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)
    keeps: list[Node] = field(default_factory=list)  # costly values that a later pass needs too

    @property
    def roots(self) -> list[Node]:
        return [
            *(arg for each in self.reductions for arg in each.args),
            *(store.value for store in self.stores),
        ]


@dataclass
class Program:
    """An "input" node's value is its name and piece, and a reduction's is its Length."""

    passes: list[Pass]
    per_row: list[Store]  # the outputs that have one number for each row
    names: dict[Node, str]
    users: dict[Node, set[str]]  # the outputs that need each node


def gradients_of(formula: Formula) -> Formula:
    """An output that the loss does not use must not bring a NaN into the others' gradients.

    Its gradient is absent in dygraph, but Paddle fills it with zeros in a graph. So where there are
    several outputs, a zero counts as a branch that is not taken.
    """
    if len(formula.outputs) == 1:
        return derivative(formula)
    inputs, outputs = dict(formula.inputs), {}
    for name, output in formula.outputs.items():
        is_row = output.kind is Kind.ROW
        if is_row:
            inputs[f"{name}_grad"] = formula.lengths[output]
        gradient = node("input" if is_row else "per_row", value=f"{name}_grad")
        outputs[name] = node("where", node("not_equal", gradient, number(0)), output, number(0))
    whole = derivative(Formula(inputs, outputs, formula.names))
    wanted = {f"{name}_grad": whole.outputs[f"{name}_grad"] for name in formula.inputs}
    return Formula(whole.inputs, wanted, whole.names)


def arrange(formula: Formula) -> Program:
    pieces = _pieces(formula)
    names: dict[Node, str] = {}
    for step, name in formula.names.items():
        for index, piece in enumerate(parts := pieces.get(step, [])):
            names.setdefault(piece, name if len(parts) == 1 else f"{name}{index}")
    users: dict[Node, set[str]] = defaultdict(set)
    for name, output in formula.outputs.items():
        for each in ordered(pieces[output]):
            users[each].add(name)

    passes: dict[tuple[int, int], Pass] = {}
    depth: dict[Node, int] = {}  # how many passes must come before it is known
    for each in users:
        depth[each] = max((depth[arg] for arg in each.args), default=0)
        if each.op in REDUCTIONS:
            size = each.value.size
            passes.setdefault((depth[each], size), Pass(size)).reductions.append(each)
            depth[each] += 1
    per_row = []
    for name, output in formula.outputs.items():
        stores = [Store(name, *piece) for piece in enumerate(pieces[output])]
        if output.kind is Kind.ROW:
            size = formula.lengths[output].size
            first = max(depth[store.value] for store in stores)
            passes.setdefault((first, size), Pass(size)).stores += stores
        else:
            per_row += stores
    in_order = [passes[key] for key in sorted(passes)]
    _keep_costly_values(in_order)
    return Program(in_order, per_row, names, users)


def _keep_costly_values(passes: list[Pass]) -> None:
    first: dict[Node, Pass] = {}
    for one in passes:
        reached = set(one.roots)
        for each in reversed(ordered(one.roots)):
            if each not in reached or each.kind is not Kind.ROW:
                continue
            if each.op not in _COSTLY or first.setdefault(each, one) is one:
                reached.update(each.args)
            elif each not in first[each].keeps:
                first[each].keeps.append(each)


def _pieces(formula: Formula) -> dict[Node, list[Node]]:
    found: dict[Node, list[Node]] = {}
    for each in formula.nodes:
        args = [found[arg] for arg in each.args]
        count = formula.lengths.get(each, Length(0, 1)).pieces
        if each.op == "input":
            found[each] = [node("input", value=(each.value, piece)) for piece in range(count)]
        elif each.op == "part":
            found[each] = args[0][each.value[0] * count :][:count]
        elif each.op == "concat":
            found[each] = [piece for arg in args for piece in arg]
        elif each.op == "stretch":
            found[each] = args[0] * count
        elif each.op in REDUCTIONS:
            found[each] = [node(each.op, *args[0], value=formula.lengths[each.args[0]])]
        else:
            found[each] = [
                node(each.op, *(arg[piece % len(arg)] for arg in args), value=each.value)
                for piece in range(count)
            ]
    return found
