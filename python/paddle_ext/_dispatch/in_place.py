"""Refuses a call of an in-place op that would lose an update or spoil a gradient."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import paddle
from paddle.base import core
from paddle.framework import in_pir_mode

from paddle_ext import _paddle

from .schema import Schema, Slot

Inputs = tuple[Any, ...]

# What to use in place of an op that is only in place, by its name in PIR.
alternatives: dict[str, str] = {}
admitted: set[str] = set()  # the in-place ops that some graph of this process has


class LostGradientError(RuntimeError, ValueError):
    """An op without a gradient would overwrite a tensor that has one. Callers catch either base."""


def overwritten_error(reader: str, writer: Schema) -> RuntimeError:
    return RuntimeError(
        f"the gradient of {reader} needs a tensor that {writer.native.name} then changes in place. "
        f"Use {writer.out_of_place or alternatives.get(writer.pir_name, 'a copy')}"
    )


def eager_check(schema: Schema) -> Callable[[Inputs], None] | None:
    """What a call in dygraph needs first, if anything."""
    lists = [index for index in schema.updated if schema.inputs[index].is_list]
    unseen = _unseen_by_autograd(schema)
    if schema.optimizer or not (lists or unseen):
        return None

    def check(inputs: Inputs) -> None:
        for index in lists:
            _require_apart(schema, schema.inputs[index], inputs[index])
        _require_no_gradient(schema, unseen, inputs)

    return check


def admit(schema: Schema, inputs: Inputs) -> None:
    """Lets an in-place op into a graph, which keeps no old values to differentiate with."""
    for index in schema.updated:
        _require_distinct(schema, schema.inputs[index], inputs[index])
    if schema.out_of_place and paddle.is_grad_enabled():
        for slot, value in zip(schema.inputs, inputs, strict=True):
            if not all(item.stop_gradient for item in slot.items(value)):
                raise RuntimeError(
                    f"{schema.native.name}: {slot.name} needs a gradient, which an in-place op has "
                    f"only in dygraph; use {schema.out_of_place}"
                )
    if not schema.optimizer:
        _require_no_gradient(schema, _unseen_by_autograd(schema), inputs)
    admitted.add(schema.type)


def with_inputs_as_results(schema: Schema, inputs: Inputs, outputs: list[Any]) -> list[Any]:
    """Of two values for the same memory, PIR would overwrite one while the other is needed."""
    pairs = zip(schema.outputs, outputs, strict=True)
    return [
        value if slot.updates is None or value is None else inputs[slot.updates]
        for slot, value in pairs
    ]


def _unseen_by_autograd(schema: Schema) -> list[int]:
    """The updated inputs that get no gradient. For a collective that is by design, as in Paddle."""
    if schema.native.collective and not schema.out_of_place:
        return []
    seen = schema.backward.gradient_of if schema.backward else ()
    return [index for index in schema.updated if index not in seen]


def _require_no_gradient(schema: Schema, unseen: Sequence[int], inputs: Inputs) -> None:
    """An op that is only in place may update a parameter, whose gradient has no history."""
    if not paddle.is_grad_enabled():
        return
    for index in unseen:
        slot = schema.inputs[index]
        for position, tensor in enumerate(slot.items(inputs[index])):
            if getattr(tensor, "stop_gradient", True):
                continue
            if schema.out_of_place or _is_computed(tensor):
                other = schema.out_of_place
                raise LostGradientError(
                    f"{schema.native.name}: {slot.label(position)} would keep the gradient of its "
                    "old values, as the op has none; detach it, or "
                    + (f"use {other}" if other else "call the op under no_grad")
                )


def _is_computed(tensor: Any) -> bool:
    if isinstance(tensor, core.eager.Tensor):
        return not tensor.is_leaf
    if not in_pir_mode():
        return not (tensor.persistable or tensor.is_data)
    source = tensor.get_defining_op()
    return source is not None and source.name() not in ("builtin.parameter", "pd_op.data")


def _require_distinct(schema: Schema, slot: Slot, value: Any) -> None:
    first: dict[object, int] = {}
    for index, item in enumerate(slot.items(value)):
        earlier = first.setdefault(_paddle.identity(item), index)
        if earlier != index and not _paddle.sot_only_infers_shapes():
            raise _updated_twice(schema, slot, index, "repeats", earlier)


def _require_apart(schema: Schema, slot: Slot, value: Any) -> None:
    """In dygraph, different tensors may be views of the same memory."""
    tensors = slot.items(value)
    for (_, end, one), (begin, _, other) in pairwise(sorted(_extents(tensors))):
        if begin < end:
            verb = "repeats" if tensors[one] is tensors[other] else "shares memory with"
            raise _updated_twice(schema, slot, max(one, other), verb, min(one, other))


def _extents(tensors: Sequence[Any]) -> Iterator[tuple[int, int, int]]:
    """Strided tensors may interleave, so only their first elements count."""
    for index, tensor in enumerate(tensors):
        is_dense = isinstance(tensor, core.eager.Tensor) and tensor.is_dense()
        if is_dense and tensor._is_initialized() and tensor.size:  # the runtime checks the rest
            begin, count = tensor.data_ptr(), tensor.size if tensor.is_contiguous() else 1
            yield begin, begin + count * tensor.element_size(), index


def _updated_twice(schema: Schema, slot: Slot, index: int, verb: str, earlier: int) -> ValueError:
    return ValueError(
        f"{schema.native.name}: {slot.label(index)} {verb} {slot.label(earlier)}, "
        "but each is updated in place"
    )
