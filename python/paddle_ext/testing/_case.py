"""One call of an op, seen as a function from a flat list of tensors to named results."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import paddle

from paddle_ext import _ext_ops
from paddle_ext._dispatch import Op
from paddle_ext._dispatch.schema import Schema
from paddle_ext.testing._arrays import Array, MismatchError, dtype_of, widened

SEED = 2024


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
        self.is_random = "drawn" in _parameters(reference) and "drawn" not in kwargs
        if self.is_random:
            paddle.seed(SEED)
            drawn = self._call(op, self.tensors_with_margins())
            self._reference = partial(reference, drawn=_as_arrays(drawn))
        self.expected = self.reference(self.inputs)
        if not self.expected:
            raise ValueError("check_op: the reference returns nothing, so nothing can be compared")

    def reference(self, inputs: Sequence[Array]) -> list[Array]:
        return self.reference_in_place([widened(array) for array in inputs])

    def reference_in_place(self, inputs: Sequence[Array]) -> list[Array]:
        return [np.array(value) for _, value in _leaves("", self._call(self._reference, inputs))]

    def op(self, tensors: Sequence[Any], seed: int | None = SEED) -> dict[str, Any]:
        """A graph is run right after it is built, so the seed holds for that too."""
        if self.is_random and seed is not None:
            paddle.seed(seed)
        outputs = dict(_leaves("output", self._call(self._op, tensors)))
        if len(outputs) != len(self.expected):
            raise MismatchError(
                f"the op returns {len(outputs)} tensors ({', '.join(outputs)}), "
                f"but the reference returns {len(self.expected)}"
            )
        return outputs

    def tensors_with_margins(self) -> list[Any]:
        """For an op that works in place. Only what a watched kernel allocates has margins."""
        copied = _ext_ops._snapshot_op.schema.native.dtypes
        tensors = ((paddle.to_tensor(array), dtype_of(array) in copied) for array in self.inputs)
        return [_ext_ops.snapshot(tensor) if can_copy else tensor for tensor, can_copy in tensors]

    def schemas(self) -> list[Schema]:
        """Those of the generated ops that it calls in dygraph."""
        tensors = self.tensors_with_margins()
        spying = mock.patch.object(Op, "__call__", autospec=True, side_effect=Op.__call__)
        with spying as spy, suppress(Exception):  # the check of values reports it
            self.op(tensors)
        return [call.args[0].schema for call in spy.call_args_list]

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


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # a built-in function
        return {}


def _as_arrays(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_as_arrays(item) for item in value]
    return None if value is None else widened(value.numpy())


def _names(op: Callable[..., Any], count: int) -> list[str]:
    parameters = _parameters(op).values()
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
