"""One call's arguments: what selects a trace, and the sizes that a trace may leave open."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import paddle
from paddle.base import core, framework
from paddle.static import InputSpec

from . import trees

# For each leaf of a call: a tensor's shape, an int alone, or nothing. None stands for any size.
Sizes: TypeAlias = tuple[tuple[int | None, ...], ...]


class Call:
    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any], specs: Any = None) -> None:
        """`specs` pairs arguments with their parts of the user's `input_spec`."""
        given: list[Any] = []
        self.tree = trees.flatten((tuple(args), dict(kwargs)), given)
        declared = dict(_declared(specs or ()))
        self.specs = [declared.get(id(leaf)) for leaf in given]
        # As `paddle.jit.to_static` does.
        self.leaves = [paddle.to_tensor(x) if isinstance(x, np.ndarray) else x for x in given]
        self.objects = [x for x in self.leaves if not is_tensor(x) and type(x) is not int]
        self.sizes: Sizes = tuple(map(_sizes, self.leaves))
        self.form: Hashable = (self.tree, tuple(map(_kind, self.leaves)))
        wanted = tuple(leaf.stop_gradient for leaf in self.leaves if is_tensor(leaf))
        self.signature: Hashable = (self.form, wanted, _mode())

    def fits(self, sizes: Sizes) -> bool:
        return all(
            wanted == size or (wanted is None and (size == 1 or self._may_be_open(index, axis)))
            for index, pair in enumerate(zip(sizes, self.sizes, strict=True))
            for axis, (wanted, size) in enumerate(zip(*pair, strict=True))
        )

    def ones(self, sizes: Sizes) -> frozenset[tuple[int, int]]:
        """The open sizes that are 1 in this call, though the user has not declared them open."""
        return frozenset(
            (index, axis)
            for index, wanted in enumerate(sizes)
            for axis, size in enumerate(wanted)
            if size is None and not self._may_be_open(index, axis)
        )

    def opened(self, seen: Sizes, ints: bool) -> Sizes:
        """Its sizes, but for those that have varied or that the user has left open."""
        return tuple(
            tuple(
                None
                if self._is_declared_open(index, axis)
                or (seen[index][axis] is None and self._may_be_open(index, axis))
                else size
                for axis, size in enumerate(sizes)
            )
            if ints or is_tensor(self.leaves[index])
            else sizes
            for index, sizes in enumerate(self.sizes)
        )

    def fed(self, sizes: Sizes) -> list[int]:
        """The leaves that are inputs of a trace with these sizes."""
        return [i for i, leaf in enumerate(self.leaves) if is_tensor(leaf) or None in sizes[i]]

    def _may_be_open(self, index: int, axis: int) -> bool:
        """Sizes of 0 and 1 change what broadcasting and `squeeze` do."""
        if type(self.leaves[index]) is int:
            return bool(abs(self.leaves[index]) < 2**31)
        return self.sizes[index][axis] not in (0, 1) or self._is_declared_open(index, axis)

    def _is_declared_open(self, index: int, axis: int) -> bool:
        spec = self.specs[index]
        return bool(spec and len(spec.shape) == len(self.sizes[index]) and spec.shape[axis] == -1)


def is_tensor(value: object) -> bool:
    return isinstance(value, core.eager.Tensor)


def merged(first: Sizes, second: Sizes) -> Sizes:
    return tuple(
        tuple(a if a == b else None for a, b in zip(*pair, strict=True))
        for pair in zip(first, second, strict=True)
    )


def is_open(sizes: Sizes) -> bool:
    return any(None in each for each in sizes)


def _sizes(leaf: Any) -> tuple[int, ...]:
    if is_tensor(leaf):
        return tuple(leaf.shape)
    return (leaf,) if type(leaf) is int else ()


def _kind(leaf: Any) -> object:
    return (leaf.dtype, leaf.ndim) if is_tensor(leaf) else type(leaf)


def _mode() -> Hashable:
    """The settings that decide which ops a function builds."""
    tracer = framework._dygraph_tracer()
    casts = None
    if tracer._amp_level != core.AmpLevel.O0:
        lists = map(frozenset, tracer._get_amp_op_list())
        casts = (tracer._amp_level, tracer._amp_dtype, tracer._use_promote, *lists)
    return paddle.is_grad_enabled(), casts, paddle.get_default_dtype(), paddle.get_device()


def _declared(pairs: Any) -> Iterator[tuple[int, InputSpec]]:
    for value, spec in pairs:
        if isinstance(spec, InputSpec):
            if is_tensor(value) or isinstance(value, np.ndarray):
                yield id(value), spec
        elif isinstance(spec, Mapping) and isinstance(value, Mapping):
            yield from _declared((value[key], spec[key]) for key in spec if key in value)
        elif isinstance(spec, (list, tuple)) and isinstance(value, (list, tuple)):
            yield from _declared(zip(value, spec, strict=False))
