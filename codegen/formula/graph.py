"""A formula as a graph of immutable nodes, in which equal expressions are one node.

Every tensor is seen as rows along its last axis. All other axes broadcast into one set of rows,
which all outputs share. So a value is a scalar, one number for each row, or a row.
"""

from __future__ import annotations

import enum
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from ..spec.errors import Location

UNARY = ("abs", "sqrt", "rsqrt", "exp", "log", "log1p", "tanh", "sigmoid", "erf", "sin", "cos")
REDUCTIONS = ("sum", "mean", "amax")
COMPARISONS = ("less", "less_equal", "equal", "not_equal")
CONDITIONS = (*COMPARISONS, "and", "or", "not", "flag")


class Kind(enum.IntEnum):
    SCALAR = 0
    PER_ROW = 1
    ROW = 2


class Length(NamedTuple):
    """The length of a row: `pieces` times a size, which the op's inputs give when it runs."""

    size: int  # which of the formula's sizes, from 0
    pieces: int


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """Made only by `node`, so that `is` compares whole expressions.

    `value` is the name of an "input", "per_row", "attribute" or "flag" (a bool attribute), the
    float of a "number", the (index, count) of a "part", and the Length of a "stretch" or a
    "length".
    """

    op: str
    args: tuple[Node, ...]
    value: Any
    kind: Kind

    @property
    def is_condition(self) -> bool:
        return self.op in CONDITIONS

    def __repr__(self) -> str:
        return f"<{self.op}{'' if self.value is None else f' {self.value}'}>"


_NODES: weakref.WeakValueDictionary[object, Node] = weakref.WeakValueDictionary()


def node(op: str, *args: Node, value: Any = None) -> Node:
    if op in ("input", "part", "concat", "stretch"):
        kind = Kind.ROW
    elif op in (*REDUCTIONS, "per_row"):
        kind = Kind.PER_ROW
    else:
        kind = max((arg.kind for arg in args), default=Kind.SCALAR)
    key = (op, args, repr(value))  # repr tells 0.0 from -0.0
    return _NODES.setdefault(key, Node(op, args, value, kind))


def number(value: float) -> Node:
    return node("number", value=float(value))


def power(base: Node, exponent: Node) -> Node:
    """Common exponents become cheaper operations."""
    match exponent.value if exponent.op == "number" else None:
        case 1:
            return base
        case 2:
            return node("multiply", base, base)
        case 3:
            return node("multiply", node("multiply", base, base), base)
        case 4:
            return power(power(base, number(2)), number(2))
        case -1:
            return node("divide", number(1), base)
        case 0.5:
            return node("sqrt", base)
        case -0.5:
            return node("rsqrt", base)
    return node("power", base, exponent)


def ordered(roots: Iterable[Node]) -> list[Node]:
    """All that the roots need, each node once and after its arguments."""
    done: dict[Node, None] = {}
    stack = list(roots)[::-1]
    while stack:
        if waiting := [arg for arg in stack[-1].args if arg not in done]:
            stack += waiting[::-1]
        else:
            done[stack.pop()] = None
    return list(done)


def rebuilt(root: Node, change: Callable[[Node], Node]) -> Node:
    """With `change` applied to each node, after its arguments."""
    new: dict[Node, Node] = {}
    for each in ordered([root]):
        new[each] = change(node(each.op, *(new[arg] for arg in each.args), value=each.value))
    return new[root]


@dataclass(frozen=True, eq=False)
class Formula:
    inputs: Mapping[str, Length]  # in the op's order. One whose last axis is 1 is stretched
    outputs: Mapping[str, Node]
    names: Mapping[Node, str] = field(default_factory=dict)  # of the steps; no two are alike
    places: Mapping[Node, Location] = field(default_factory=dict)
    attributes: Mapping[str, str] = field(default_factory=dict)  # their types, in the op's order

    @cached_property
    def nodes(self) -> list[Node]:
        return ordered(self.outputs.values())

    @property
    def is_elementwise(self) -> bool:
        """Whether its last axis is like any other."""
        return all(length.size == 0 for length in self.inputs.values()) and not any(
            each.op in (*REDUCTIONS, "part", "concat") for each in self.nodes
        )

    @cached_property
    def lengths(self) -> dict[Node, Length]:
        """Of each node that is a row."""
        found: dict[Node, Length] = {}
        for row in (each for each in self.nodes if each.kind is Kind.ROW):
            if row.op in ("input", "stretch"):
                found[row] = self.inputs[row.value] if row.op == "input" else row.value
                continue
            size, pieces = next(found[arg] for arg in row.args if arg in found)
            if row.op == "part":
                pieces //= row.value[1]
            elif row.op == "concat":
                pieces *= len(row.args)
            found[row] = Length(size, pieces)
        return found

    @cached_property
    def sources(self) -> dict[Node, tuple[str, ...]]:
        """The inputs that each node depends on."""
        found: dict[Node, tuple[str, ...]] = {}
        for each in self.nodes:
            own = {each.value} if each.op == "input" else set()
            own.update(name for arg in each.args for name in found[arg])
            found[each] = tuple(name for name in self.inputs if name in own)
        return found

    @cached_property
    def unstretched(self) -> list[tuple[str, ...]]:
        """Groups of inputs, in each of which one at least must have its full length.

        A row that is an output, or is reduced, split or joined, cannot also be stretched.
        """
        givers: dict[Node, set[str] | None] = {}  # None for a row that always has its length
        whole = list(self.outputs.values())
        for each in self.nodes:
            rows = [givers[arg] for arg in each.args if arg.kind is Kind.ROW]
            if each.op in (*REDUCTIONS, "part", "concat"):
                whole += each.args
            if each.op == "input":
                givers[each] = {each.value}
            elif each.op in ("part", "concat", "stretch") or None in rows:
                givers[each] = None
            else:
                givers[each] = {name for row in rows for name in row or ()}
        groups = [names for row in whole if row.kind is Kind.ROW and (names := givers[row])]
        least = (group for group in groups if not any(other < group for other in groups))
        return list(dict.fromkeys(tuple(n for n in self.inputs if n in group) for group in least))
