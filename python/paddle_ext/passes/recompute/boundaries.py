"""Layers that the user points out: by values of a program, or by sublayers of a traced model."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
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
def watching(settings: Any, model: object) -> Iterator[Callable[[_pir.Program], None]]:
    """Around a trace. Yields what marks the sublayers of `settings` in the traced program."""
    if settings is None or settings.boundaries is None:
        yield lambda program: None
        return
    # A deep copy of the model has other sublayers, under the same names.
    names = {layer.full_name() for layer in settings.boundaries}
    own = model.sublayers(include_self=True) if isinstance(model, paddle.nn.Layer) else []
    sublayers = {*settings.boundaries, *(layer for layer in own if layer.full_name() in names)}
    ids: list[int] = []  # the newest op's, as each sublayer starts and ends
    if model in sublayers:  # a part of a model that was not traced whole
        ids, sublayers = [-1, sys.maxsize], set()
    depth = 0

    def note(change: int) -> None:
        nonlocal depth
        depth += change
        if depth == max(change, 0):  # only the outermost counts
            block = paddle.static.default_main_program().global_block()
            ids.append(-1 if block.empty() else block.back().id())

    def mark(program: _pir.Program) -> None:
        for op in program.global_block().ops:
            if op.name() != facts.PARAMETER:  # Paddle could not save one with another attribute
                passed = bisect.bisect_left(ids, op.id())
                op.set_int_attr(_MARK, passed // 2 if passed % 2 else _OUTSIDE)

    with contextlib.ExitStack() as stack:
        for layer in sublayers:
            stack.callback(layer.register_forward_pre_hook(lambda *_: note(1)).remove)
            stack.callback(layer.register_forward_post_hook(lambda *_: note(-1)).remove)
        yield mark


def inherit_mark(new: _pir.Operation, old: _pir.Operation) -> None:
    if old.has_attr(_MARK):
        new.set_int_attr(_MARK, old.int_attr(_MARK))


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
