"""Makes a traced function's writes to its arguments and buffers look as they do in dygraph.

A graph takes each tensor for a contiguous one with memory of its own, and tells autograd nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from paddle_ext import _host, _paddle

from . import facts
from .graph import key, walk
from .writes import Writes, targets


def watch(layer: Any) -> None:
    """`layer` is a `PartialProgramLayer`."""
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

    def run(self: Any, entry: Any, inputs: Sequence[Any]) -> Any:
        given = [*inputs, *self._params]
        tensors = list(given)
        for index in _overlapping(given) & written.keys():
            if not written[index].optimizer:  # whose tensors are views of its buffers, by design
                raise ValueError(
                    f"{written[index].native.name} changes a tensor in place that may share memory "
                    "with another input of the traced function. Pass a clone"
                )
        for index in written:
            if given[index]._is_initialized() and not given[index].is_contiguous():
                with _paddle.without_casts():
                    tensors[index] = given[index].clone().contiguous()
        parameters, self._params = self._params, tensors[len(inputs) :]
        try:
            results = entry(self, tensors[: len(inputs)])
        finally:
            self._params = parameters
        for index, schema in written.items():
            if tensors[index] is not given[index]:
                values = _host.view(tensors[index])
                with _host.editing():
                    _host.view(given[index])[...] = values
            if not schema.optimizer:
                given[index]._bump_inplace_version()  # an earlier op's gradient may need it
        return results

    stock = type(layer)
    entries = {
        "__call__": lambda self, inputs: run(self, stock.__call__, self._prepare_inputs(inputs)),
        "sot_call": lambda self, inputs: run(self, stock.sot_call, inputs),
    }
    layer.__class__ = type(stock.__name__, (stock,), entries)


def _overlapping(tensors: Sequence[Any]) -> set[int]:
    dense = (i for i, t in enumerate(tensors) if t.is_dense() and t._is_initialized() and t.size)
    found: set[int] = set()
    reach, furthest = 0, 0
    for begin, end, index in sorted((*_extent(tensors[i]), i) for i in dense):
        if begin < reach:
            found |= {index, furthest}
        if end > reach:
            reach, furthest = end, index
    return found


def _extent(tensor: Any) -> tuple[int, int]:
    reach = [(n - 1) * stride for n, stride in zip(tensor.shape, tensor.get_strides(), strict=True)]
    low, high = sum(r for r in reach if r < 0), sum(r for r in reach if r > 0) + 1
    first, size = tensor.data_ptr(), tensor.element_size()
    return first + low * size, first + high * size
