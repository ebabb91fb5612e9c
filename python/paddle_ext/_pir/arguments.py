"""Makes a traced function's writes to its arguments and buffers look as they do in dygraph.

A graph takes each tensor for a contiguous one with memory of its own, and tells autograd nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from paddle_ext import _host

from . import facts
from .graph import key, walk
from .writes import Writes, targets


def watch(layer: Any) -> None:
    """`layer` is a `PartialProgramLayer`, which Paddle runs through this method."""
    if (stock := getattr(type(layer), "call_run_impl_with_hook", None)) is None:
        return
    ops = list(walk(layer._origin_main_program.global_block()))
    writes = Writes(ops)
    writers = {
        writes.memory(target): schema
        for op in ops
        if (schema := facts.schema(op))
        for target in targets(op)
    }
    values = (*layer._inputs.var_list, *layer._param_values)
    written = {i: writers[key(value)] for i, value in enumerate(values) if key(value) in writers}
    if not written:
        return

    def run(self: Any, inputs: Sequence[Any], parameters: Sequence[Any], *others: Any) -> Any:
        given = [*inputs, *parameters]
        tensors = list(given)
        for index, schema in written.items():
            if schema.optimizer:  # its tensors are views of its buffers, by design
                continue
            if any(_overlap(given[index], t) for i, t in enumerate(given) if i != index):
                raise ValueError(
                    f"{schema.native.name} changes a tensor in place that shares memory with "
                    "another input of the traced function. Pass a clone"
                )
            if not given[index].is_contiguous():
                tensors[index] = given[index].clone().contiguous()
        results = stock(self, tensors[: len(inputs)], tensors[len(inputs) :], *others)
        for index, schema in written.items():
            if tensors[index] is not given[index]:
                values = _host.view(tensors[index])
                with _host.editing():
                    _host.view(given[index])[...] = values
            if not schema.optimizer:
                given[index]._bump_inplace_version()  # an earlier op's gradient may need it
        return results

    layer.__class__ = type(type(layer).__name__, (type(layer),), {"call_run_impl_with_hook": run})


def _overlap(one: Any, other: Any) -> bool:
    if not (other.is_dense() and one._is_shared_buffer_with(other)):
        return False
    (begin, end), (other_begin, other_end) = _extent(one), _extent(other)
    return begin < other_end and other_begin < end


def _extent(tensor: Any) -> tuple[int, int]:
    reach = [(n - 1) * stride for n, stride in zip(tensor.shape, tensor.get_strides(), strict=True)]
    low, high = sum(r for r in reach if r < 0), sum(r for r in reach if r > 0) + 1
    first, size = tensor.data_ptr(), tensor.element_size()
    return (first + low * size, first + high * size) if tensor.size else (first, first)
