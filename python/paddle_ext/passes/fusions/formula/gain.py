"""Refuses a match that the formula's op would not make faster."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

from paddle_ext import _pir
from paddle_ext._pir.match.checks import Candidate, Refusal
from paddle_ext_codegen.formula.graph import REDUCTIONS, UNARY, Formula, Kind

_COSTLY = frozenset({*UNARY, *REDUCTIONS, "power"}) - {"abs"}
# The kernel pays for each row that does not end with a whole vector. It shows in many short rows.
_VECTOR, _LONG_ROW, _FEW_ROWS = 16, 256, 128

Shapes = Mapping[str, list[int]]


def check_gain(formula: Formula, found: Candidate) -> None:
    given = {name: found.inputs[name].shape for name in formula.inputs}
    _check_repeats(formula, given, found.output.shape[:-1])
    _check_passes(found, given)
    for length, rows in _loops(formula, given, found.output.shape):
        if 0 < length < _LONG_ROW and length % _VECTOR and not 0 <= rows <= _FEW_ROWS:
            raise Refusal(
                f"it would be slower: its rows of {length} are short, and no multiple of {_VECTOR}"
            )


def _check_repeats(formula: Formula, given: Shapes, rows: list[int]) -> None:
    long = {formula.inputs[name].size for name in given if given[name][-1:] not in ([], [1])}
    for each in formula.nodes:
        if each.op in _COSTLY and each.kind is not Kind.SCALAR:
            is_long = each.kind is Kind.ROW and formula.lengths[each].size in long
            sources = formula.sources[each]
            if not _spans([given[name] for name in sources], [*rows, 2 if is_long else 1]):
                raise Refusal(
                    f"it would be slower: the op repeats {each.op} wherever {sources[0]} is "
                    "broadcast"
                )


def _check_passes(found: Candidate, given: Shapes) -> None:
    whole = [*found.output.shape[:-1], 2]
    large = {
        step.op.id()
        for step in found.data
        if step.dtype
        and (step.head != "copy" or _pir.kind(step.op) == "cast")
        and any(_spans([each.shape], whole) for each in (step, *step.operands) if each.dtype)
    }
    # Tensors of several dtypes are cast to a common one, and the result is cast back.
    dtypes = {found.output.dtype, *(found.inputs[name].dtype for name in given)}
    common = "float64" if "float64" in dtypes else "float32"
    others = (*found.results.values(), *(found.inputs[name] for name in given))
    ends = [found.output, *(each for each in others if _spans([each.shape], whole))]
    casts = sum(each.dtype != common for each in ends) if len(dtypes) > 1 else 0
    if len(large) - casts < 2:
        raise Refusal("it would be no faster: the op saves no pass over the data")


def _loops(formula: Formula, given: Shapes, result: list[int]) -> list[tuple[int, int]]:
    """The length of each of the kernel's inner loops, and how often it runs. -1 is unknown."""
    if not formula.is_elementwise:
        lengths = [(given[name] or [1])[-1] // x.pieces for name, x in formula.inputs.items()]
        return [(length, _count(result[:-1])) for length in lengths if length > 1]

    def keepers(back: int) -> list[bool]:
        return [len(shape) >= back and shape[-back] != 1 for shape in given.values()]

    # The last axes are one, as long as the same inputs are broadcast along them.
    axes = [back for back in range(1, len(result) + 1) if result[-back] != 1]
    inner, *outer = [[result[-i] for i in run] for _, run in itertools.groupby(axes, keepers)] or [
        []
    ]
    return [(_count(inner), _count([size for run in outer for size in run]))]


def _count(sizes: Sequence[int]) -> int:
    return -1 if -1 in sizes else math.prod(sizes)


def _spans(given: Sequence[list[int]], whole: list[int]) -> bool:
    """Whether those shapes together are broadcast along no axis of `whole`."""
    return all(
        size == 1 or any(len(shape) >= back and shape[-back] != 1 for shape in given)
        for back, size in enumerate(reversed(whole), 1)
    )
