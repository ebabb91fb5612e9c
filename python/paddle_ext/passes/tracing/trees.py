"""Takes nested arguments and results apart, and builds them again around other leaves."""

from __future__ import annotations

import dataclasses
import enum
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import paddle
from paddle.base import core

# Hashable: a leaf's index, (type, constant) or (type, items, attributes).
Tree: TypeAlias = Any

CONSTANTS = (
    *(type(None), bool, float, complex, str, bytes, range, type, enum.Enum, np.generic, np.dtype),
    *(paddle.dtype, core.VarDesc.VarType, core.DataType),
)
_SEQUENCES = (list, tuple, getattr(paddle, "Size", list))


def flatten(value: Any, leaves: list[Any]) -> Tree:
    """Adds the tensors, ints and unknown objects to `leaves`, unless they are there already."""
    return _visit(value, leaves, {id(leaf): index for index, leaf in enumerate(leaves)})


def _visit(value: Any, leaves: list[Any], known: dict[int, int]) -> Tree:
    def pairs(mapping: dict[Any, Any]) -> Tree:
        return tuple((key, _visit(item, leaves, known)) for key, item in mapping.items())

    kind = type(value)
    if isinstance(value, CONSTANTS):
        return kind, value
    if kind in _SEQUENCES or (isinstance(value, tuple) and hasattr(value, "_make")):
        return kind, tuple(_visit(item, leaves, known) for item in value), ()
    if kind in (dict, OrderedDict):
        return kind, pairs(value), ()
    if dataclasses.is_dataclass(kind) and hasattr(value, "__dict__"):
        return kind, pairs(value) if isinstance(value, dict) else (), pairs(vars(value))
    if kind is int or id(value) not in known:  # equal ints are one object only by chance
        known[id(value)] = len(leaves)
        leaves.append(value)
    return known[id(value)]


def rebuild(tree: Tree, leaves: Sequence[Any]) -> Any:
    if isinstance(tree, int):
        return leaves[tree]
    if len(tree) == 2:
        return tree[1]
    kind, items, attributes = tree
    if issubclass(kind, (list, tuple)):
        return getattr(kind, "_make", kind)([rebuild(item, leaves) for item in items])
    # Not through the class's own methods, which have already had their effect.
    result = kind.__new__(kind)
    base: Any = OrderedDict if issubclass(kind, OrderedDict) else dict
    for key, item in items:
        base.__setitem__(result, key, rebuild(item, leaves))
    for name, item in attributes:
        vars(result)[name] = rebuild(item, leaves)
    return result
