"""Names the ops that keep a pattern from matching at all, for the report."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from paddle_ext import _pir
from paddle_ext._pir import lists
from paddle_ext._pir.facts import kinds
from paddle_ext._pir.match.checks import CONSTANT_KINDS

_PRODUCTS = kinds("matmul bmm einsum linear_v2 addmm baddbmm")
_FARTHEST = 14  # ops. `where` alone takes two

Path = list[_pir.Operation]


def from_product(value: _pir.Value) -> Path:
    """The fewest ops that lead from a product to the value, with the product. Empty if none do."""

    def sources(op: _pir.Operation) -> Iterable[_pir.Operation | None]:
        items = (each for operand in _pir.inputs(op) for each in lists.items(operand))
        return map(_pir.producer, filter(_pir.holds_floats, items))

    return _shortest([_pir.producer(value)], sources)[::-1]


def to_product(value: _pir.Value) -> Path:
    """Likewise from the value to a product."""

    def users(op: _pir.Operation) -> Iterable[_pir.Operation]:
        return (user for each in _pir.outputs(op) for user in each.all_used_ops())

    return _shortest(value.all_used_ops(), users)


def names(path: Path) -> str:
    """Without the ops that any pattern sees through."""
    found = (_pir.kind(op) for op in path)
    return ", ".join(kind for kind in found if kind not in ("cast", "assign", lists.PACK))


def _shortest(
    first: Iterable[_pir.Operation | None],
    neighbours: Callable[[_pir.Operation], Iterable[_pir.Operation | None]],
) -> Path:
    pending, seen = [[op] for op in first if op is not None], set()
    for path in pending:
        if (kind := _pir.kind(last := path[-1])) in _PRODUCTS:
            return path
        if last.id() not in seen and kind not in CONSTANT_KINDS and len(path) < _FARTHEST:
            seen.add(last.id())
            pending += [[*path, op] for op in neighbours(last) if op is not None]
    return []
