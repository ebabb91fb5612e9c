"""The shapes of a formula's outputs, and which shapes of inputs it accepts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from .graph import Formula, Kind

Shape = tuple[int, ...]


def sizes(formula: Formula, shapes: Mapping[str, Sequence[int]]) -> dict[int, int]:
    """The value of each `Length.size`. Raises ValueError if the last axes do not fit."""
    last = {name: shapes[name][-1] if shapes[name] else 1 for name in formula.inputs}
    found = dict.fromkeys((length.size for length in formula.inputs.values()), 1)
    found |= {
        size: last[n] // pieces for n, (size, pieces) in formula.inputs.items() if last[n] != 1
    }
    full = {name: found[size] * pieces for name, (size, pieces) in formula.inputs.items()}
    for name, length in last.items():
        if length not in (1, full[name]):
            raise ValueError(f"the last axis of '{name}' is {length}, but must be {full[name]}")
    for group in formula.unstretched:
        if all(last[name] != full[name] for name in group):
            raise ValueError(f"the last axis of '{group[0]}' is 1, but must be {full[group[0]]}")
    return found


def output_shapes(formula: Formula, shapes: Mapping[str, Sequence[int]]) -> dict[str, Shape]:
    """Those that NumPy gives. Raises ValueError for inputs that the op refuses."""
    known = sizes(formula, shapes)
    rows = np.broadcast_shapes(*(tuple(shapes[name][:-1]) for name in formula.inputs))
    results = {}
    for name, output in formula.outputs.items():
        own = [tuple(shapes[source]) for source in formula.sources[output]]
        its_rows = np.broadcast_shapes(*(shape[:-1] for shape in own))
        if (1,) * (len(rows) - len(its_rows)) + its_rows != rows:
            raise ValueError(f"'{name}' has the rows {its_rows}, but all outputs must have {rows}")
        length = 1
        if output.kind is Kind.ROW:
            length = known[formula.lengths[output].size] * formula.lengths[output].pieces
        results[name] = (*its_rows, length) if any(own) or length != 1 else ()
    return results
