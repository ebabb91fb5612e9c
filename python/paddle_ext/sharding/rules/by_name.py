"""What the rules that are functions share: they give factors to an op's tensors by name.

One function serves an op and its gradient op: `x_grad` has the factors of `x`, and is summed over
those that it lacks. An operand left out is replicated.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence

from paddle_ext import _pir
from paddle_ext._pir.dataflow import Node

from ..mesh import Shape
from .factors import Dims, FittedRule, UnfitError, checked

_Rule = Callable[[Node], FittedRule]
RULES: dict[str, _Rule] = {}


def rule_for(names: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def named(
    node: Node,
    dims: Mapping[str, Dims],
    reduced: Collection[str | None] = (),
    reduction: str = "sum",
    *,
    divisors: Mapping[str, int] | None = None,
    unaffected: Collection[str] = (),
    broadcast: bool = False,
) -> FittedRule:
    listed = []
    for name, slot in node.slots.items():
        forward = name.removesuffix("@GRAD").removesuffix("_grad").removesuffix("_out")
        factors = dims.get(name, dims.get(forward))
        for tensor in slot.tensors:
            if factors is None and node.is_gradient and tensor in node.results:
                raise UnfitError(f"its rule does not cover {name}")
            skipped = len(factors) - len(tensor.shape) if broadcast and factors else 0
            listed.append(factors and factors[skipped:])
    if node.is_gradient:
        reduced, reduction = [factor for factors in dims.values() for factor in factors], "sum"
    free = [t for name in unaffected if name in node.slots for t in node.slots[name].tensors]
    summed = set(filter(None, reduced))
    return checked(node, listed, summed, reduction, divisors=divisors, unaffected=free)


def shape_of(node: Node, *names: str) -> Shape:
    """Of the first of these tensors that the op has, itself or as a gradient."""
    for name in (name + suffix for name in names for suffix in ("", "_grad", "@GRAD")):
        if name in node.slots and node.slots[name].tensors:
            return node.slots[name].tensors[0].shape
    raise UnfitError(f"it has no {names[0]}")


def constant(node: Node, name: str) -> list[int]:
    """An attribute, or an operand that stands for one."""
    if name not in node.slots:
        if (value := node.attrs.get(name)) is None:  # another Paddle may have another name
            raise UnfitError(f"it has no {name}")
        return list(value) if isinstance(value, list) else [value]
    values = _pir.integers(node.op.operand_source(list(node.slots).index(name)))
    if values is None:
        raise UnfitError(f"its {name} is not a constant")
    return values


def axes_in(node: Node, ndim: int, name: str = "axis") -> list[int]:
    return [axis % max(ndim, 1) for axis in constant(node, name)]


def letters(ndim: int, whole: Collection[int] = (), prefix: str = "d") -> Dims:
    return tuple(None if dim in whole else f"{prefix}{dim}" for dim in range(ndim))


def without(dims: Dims, dropped: Collection[int]) -> Dims:
    return tuple(factor for dim, factor in enumerate(dims) if dim not in dropped)


def same_size(factor: str, *sizes: int) -> dict[str, int]:
    """The divisor for sizes that the op needs to be equal, if the graph knows only some."""
    return {factor: max(sizes)} if min(sizes) < 0 < max(sizes) else {}


def following(node: Node, forward: Node, dims: Sequence[Dims | None]) -> FittedRule:
    """For a gradient op that reads what each rank kept of its own pieces in the `forward` op.

    `dims` are taken from that op's rule, and none of their factors may be lost.
    """
    factors = {factor for each in dims for factor in each or () if factor}
    absent = [tensor for tensor in node.results if not tensor.dtype]
    kept = dict.fromkeys(factors, 0) | dict(RULES[forward.kind](forward).divisors)
    rule = checked(node, dims, factors, divisors=kept, unaffected=absent)
    return dataclasses.replace(rule, cut_like=forward)
