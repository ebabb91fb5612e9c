"""Works out how the last axes of a formula's inputs must relate."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

from ..spec.errors import Location, error
from .graph import Kind, Length, Node

MAX_PIECES = 16


def input_lengths(
    nodes: Sequence[Node], inputs: Sequence[str], places: Mapping[Node, Location]
) -> dict[str, Length]:
    """Rows that meet have one length, so each row's is a multiple of some input's."""
    ratios: dict[Node, tuple[Node, Fraction]] = {}
    for row in (each for each in nodes if each.kind is Kind.ROW):
        if row.op == "input":
            ratios[row] = (row, Fraction(1))
            continue
        first, *others = (arg for arg in row.args if arg.kind is Kind.ROW)
        base, ratio = ratios[first]
        for other in others:
            other_base, other_ratio = ratios[other]
            if other_base is base and other_ratio != ratio:
                raise error(
                    places[row],
                    f"this combines rows of {ratio} and {other_ratio} times the length of "
                    f"'{base.value}'; split or concat one of them, so that the lengths are equal",
                )
            for each, (its_base, its_ratio) in ratios.items():
                if its_base is other_base:
                    ratios[each] = (base, its_ratio * ratio / other_ratio)
        if row.op == "part":
            ratio /= row.value[1]
        elif row.op == "concat":
            ratio *= len(row.args)
        ratios[row] = (base, ratio)

    by_name = {row.value: row for row in ratios if row.op == "input"}
    lengths: dict[Node, Length] = {}
    for size, base in enumerate(dict.fromkeys(ratios[by_name[name]][0] for name in inputs)):
        related = {row: ratio for row, (its_base, ratio) in ratios.items() if its_base is base}
        pieces = math.lcm(*(ratio.denominator for ratio in related.values()))
        for row, ratio in related.items():
            lengths[row] = Length(size, int(ratio * pieces))
            if lengths[row].pieces > MAX_PIECES:
                raise error(
                    places[row],
                    f"this row is cut into more than the limit of {MAX_PIECES} pieces; "
                    "split and concat less",
                )
    return {name: lengths[by_name[name]] for name in inputs}
