"""Layers that the user points out: by values of a program, or by sublayers of a traced model."""

from __future__ import annotations

import bisect
import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import paddle

from paddle_ext import _pir
from paddle_ext._pir import facts
from paddle_ext._pir.dataflow import Tensor

from .training_graph import TrainingGraph

# Paddle copies a trace before it adds the backward pass, and attributes survive that.
_MARK = "paddle_ext_layer"
_OUTSIDE = -1


def between_values(
    program: _pir.Program, graph: TrainingGraph, boundaries: Sequence[Any]
) -> list[range]:
    def locate(value: Any, index: int) -> Tensor:
        if not isinstance(value, paddle.pir.Value):
            raise TypeError(f"boundaries[{index}] must be a Value, got a {type(value).__name__}")
        tensor = graph.find(_pir.own_value(program, value))
        if tensor is None or tensor.position >= len(graph.forward):
            raise ValueError(
                f"boundaries[{index}] is not computed by this program's forward pass, "
                "or only inside an if or a while"
            )
        return tensor

    if all(isinstance(each, (tuple, list)) and len(each) == 2 for each in boundaries):
        pairs = [(locate(x, i), locate(y, i)) for i, (x, y) in enumerate(boundaries)]
    else:
        pairs = list(itertools.pairwise(locate(each, i) for i, each in enumerate(boundaries)))
    if not pairs:
        raise ValueError("boundaries needs at least a layer's input and its output")
    spans: list[range] = []
    for index, (x, y) in enumerate(pairs):
        free = spans[-1].stop if spans else 0
        start = next((node.position for node in x.readers if node.position >= free), None)
        if start is None or start > y.position:
            raise ValueError(
                f"the output of layer {index} does not follow from its input. "
                "Give the boundaries in the order in which they are computed"
            )
        spans.append(range(start, y.position + 1))
    return spans


@contextlib.contextmanager
def watching(sublayers: Iterable[Any]) -> Iterator[list[int]]:
    """While a model is traced, collects the newest op's id as each sublayer starts and ends."""
    ids: list[int] = []
    depth = 0

    def note(change: int) -> None:
        nonlocal depth
        depth += change
        if depth == max(change, 0):  # only the outermost counts
            block = paddle.static.default_main_program().global_block()
            ids.append(-1 if block.empty() else block.back().id())

    with contextlib.ExitStack() as stack:
        for layer in sublayers:
            stack.callback(layer.register_forward_pre_hook(lambda *_: note(1)).remove)
            stack.callback(layer.register_forward_post_hook(lambda *_: note(-1)).remove)
        yield ids


def mark(program: _pir.Program, ids: list[int]) -> None:
    for op in program.global_block().ops:
        if op.name() != facts.PARAMETER:  # Paddle could not save one with another attribute
            passed = bisect.bisect_left(ids, op.id())
            op.set_int_attr(_MARK, passed // 2 if passed % 2 else _OUTSIDE)


def take_marked(graph: TrainingGraph) -> list[range]:
    """An op that a pass has added since has no mark, and goes with the op after it."""
    spans: dict[int, range] = {}
    layer = _OUTSIDE
    for node in reversed(graph.forward):
        if node.op.has_attr(_MARK):
            layer = node.op.int_attr(_MARK)
            node.op.erase_attr(_MARK)
        if layer != _OUTSIDE and node.kind != facts.PARAMETER:
            stop = spans[layer].stop if layer in spans else node.position + 1
            spans[layer] = range(node.position, stop)
    return list(spans.values())
