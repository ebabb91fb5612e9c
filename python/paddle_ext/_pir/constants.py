"""Reads the values that are known while a graph is built."""

from __future__ import annotations

from .graph import Value, kind, producer

_FILLS = ("full", "full_batch_size_like")
_LISTS = ("assign_value", "assign_value_")


def scalar(value: Value) -> float | None:
    """The number in every element of a constant of any shape, before rounding to its dtype."""
    if (op := producer(value)) is None:
        return None
    name = kind(op)
    if name in _FILLS:
        number = op.attrs()["value"]
    elif name == "full_like":
        return scalar(op.operand_source(1))
    elif name == "full_with_tensor":
        return scalar(op.operand_source(0))
    elif name in _LISTS and len(numbers := set(op.attrs()["values"])) == 1:
        (number,) = numbers
    else:
        return None
    return float(number) if isinstance(number, (int, float)) else None


def integers(value: Value) -> list[int] | None:
    """A constant list of axes or sizes."""
    if (op := producer(value)) is None:
        return None
    if kind(op) == "full_int_array":
        return list(op.attrs()["value"])
    if kind(op) == "full" and value.shape in ([], [1]):
        return [int(op.attrs()["value"])]
    return None
