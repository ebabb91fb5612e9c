"""One call of an op, seen as a function from a flat list of tensors to named results."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from paddle_ext.testing._arrays import Array, MismatchError, widened


class Case:
    def __init__(
        self,
        op: Callable[..., Any],
        reference: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        self._op, self._reference = op, reference
        self._args, self._kwargs = args, kwargs
        named = [*zip(_names(op, len(args)), args, strict=True), *kwargs.items()]
        leaves = [leaf for name, value in named for leaf in _leaves(name, value)]
        for label, value in leaves:
            if isinstance(value, paddle.Tensor):
                raise TypeError(f"check_op: {label} must be a NumPy array, got a Tensor")
        self.labels = [label for label, value in leaves if isinstance(value, np.ndarray)]
        self.inputs = [np.array(v, order="C") for _, v in leaves if isinstance(v, np.ndarray)]
        if not self.inputs:
            raise TypeError("check_op: no argument is a NumPy array, so the op has no input")
        self.expected = self.reference(self.inputs)
        if not self.expected:
            raise ValueError("check_op: the reference returns nothing, so nothing can be compared")

    def reference(self, inputs: Sequence[Array]) -> list[Array]:
        return self.reference_in_place([widened(array) for array in inputs])

    def reference_in_place(self, inputs: Sequence[Array]) -> list[Array]:
        return [np.array(value) for _, value in _leaves("", self._call(self._reference, inputs))]

    def op(self, tensors: Sequence[Any]) -> dict[str, Any]:
        outputs = dict(_leaves("output", self._call(self._op, tensors)))
        if len(outputs) != len(self.expected):
            raise MismatchError(
                f"the op returns {len(outputs)} tensors ({', '.join(outputs)}), "
                f"but the reference returns {len(self.expected)}"
            )
        return outputs

    def _call(self, function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        rest = iter(inputs)
        args = [_filled(value, rest) for value in self._args]
        return function(*args, **{name: _filled(v, rest) for name, v in self._kwargs.items()})


class Graph(paddle.nn.Layer):  # type: ignore[misc]
    """A case as `to_static` and `jit.save` take it."""

    def __init__(self, case: Case) -> None:
        super().__init__()

        def run(tensors: list[Any]) -> list[Any]:
            return list(case.op([paddle.assign(tensor) for tensor in tensors]).values())

        paddle.jit.not_to_static(run)  # it is traced as it is
        self._run = run

    def forward(self, tensors):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
        return self._run(tensors)


def _names(op: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(op).parameters.values())
    except ValueError:  # a built-in function
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [*names[:count], *(f"args[{index}]" for index in range(len(names), count))]


def _leaves(label: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (list, tuple)):
        fields = getattr(value, "_fields", None)
        for index, item in enumerate(value):
            yield from _leaves(f"{label}.{fields[index]}" if fields else f"{label}[{index}]", item)
    elif value is not None:
        yield label, value


def _filled(value: Any, rest: Iterator[Any]) -> Any:
    """`value`, with the next of `rest` in place of each array."""
    if isinstance(value, (list, tuple)):
        items = [_filled(item, rest) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return next(rest) if isinstance(value, np.ndarray) else value
