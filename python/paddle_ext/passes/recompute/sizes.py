"""Works out the dynamic sizes of a graph from those of its feeds, for the prediction only.

Paddle's own shape analysis gives Python no numbers, and knows neither gradients nor our ops.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence

from paddle_ext import _pir
from paddle_ext._pir import facts
from paddle_ext._pir.dataflow import Node, Tensor

from .detect import FUSED_ATTENTION, PRODUCTS
from .training_graph import TrainingGraph

Shape = Sequence[int]

_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": lambda a, b: a // (b or 1),
    "maximum": max,
    "minimum": min,
}
_MOVES = frozenset({"stack", "concat", "cast", "assign", "reshape", "squeeze", "unsqueeze"})


def resolve(graph: TrainingGraph, feed_shapes: Mapping[str, Shape]) -> str | None:
    """Fills the shapes in. Returns why some size is still unknown, if one is."""
    feeds = {t.name: t for node in graph.nodes if node.kind in facts.FEEDS for t in node.results}
    for name, shape in feed_shapes.items():
        if name not in feeds:
            raise ValueError(f"feed_shapes has '{name}', but the feeds are {sorted(feeds)}")
        if not _fits(shape, feeds[name].shape):
            raise ValueError(
                f"feed_shapes gives '{name}' the shape {list(shape)}, "
                f"but the program declares {list(feeds[name].shape)}"
            )
        feeds[name].shape = tuple(shape)
    if dynamic := [name for name, feed in feeds.items() if feed.numel is None and feed.readers]:
        return f"give the dynamic sizes, as in feed_shapes={{'{dynamic[0]}': [...]}}"
    if all(tensor.numel is not None for node in graph.nodes for tensor in node.results):
        return None
    return _Sizes().resolve(graph.nodes)


def _fits(shape: Shape | None, declared: Shape) -> bool:
    if shape is None or len(shape) != len(declared):
        return False
    return all(
        size >= 0 and known in (-1, size) for size, known in zip(shape, declared, strict=True)
    )


def _broadcast(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes), default=0)
    padded = ([1] * (rank - len(shape)) + list(shape) for shape in shapes)
    return [max(sizes) for sizes in zip(*padded, strict=True)]


class _Sizes:
    def resolve(self, nodes: Sequence[Node]) -> str | None:
        self._numbers: dict[Tensor, list[int]] = {}  # the elements of tensors that hold sizes
        for node in nodes:
            for tensor in node.results:
                if tensor.numel is None and not tensor.given and tensor.value is not None:
                    if facts.is_sized_by_data(node.op):
                        return f"the size of a result of {node.kind} depends on the data"
                    guesses = (self._by_kind(node, tensor), *self._by_analogy(node, tensor))
                    shape = next((each for each in guesses if _fits(each, tensor.shape)), None)
                    if shape is None:
                        return f"the size of a result of {node.kind} cannot be worked out"
                    tensor.shape = tuple(shape)
            if node.results and len(node.results[0].shape) < 2 and (numbers := self._fold(node)):
                self._numbers[node.results[0]] = numbers
        return None

    def _operand(self, node: Node, index: int) -> list[int] | None:
        """The numbers in an operand, if they are known."""
        return self._joined(node.inputs[index].tensors) if index < len(node.inputs) else None

    def _joined(self, tensors: Sequence[Tensor]) -> list[int] | None:
        if not all(tensor in self._numbers for tensor in tensors):
            return None
        return [number for tensor in tensors for number in self._numbers[tensor]]

    def _fold(self, node: Node) -> list[int] | None:
        if node.kind in ("full", "full_int_array"):
            number = node.attrs["value"]
            whole = number.is_integer() if type(number) is float else isinstance(number, int | list)
            return _pir.integers(node.results[0].value) if whole else None
        if node.kind in ("shape", "shape64"):
            return list(node.operands[0].shape)
        if not node.operands or (first := self._operand(node, 0)) is None:
            return None
        if node.kind in _MOVES:
            return first
        if (second := self._operand(node, 1)) is None:
            return None
        if node.kind == "slice" and (ends := self._operand(node, 2)):
            return first[second[0] : ends[0]]
        if node.kind == "scale":
            return [int(number * second[0] + node.attrs["bias"]) for number in first]
        if node.kind in _ARITHMETIC and len(second) == 1:
            return [_ARITHMETIC[node.kind](number, second[0]) for number in first]
        return None

    def _by_kind(self, node: Node, result: Tensor) -> Shape | None:
        if node.is_gradient:
            return self._gradient(node, result)
        method = getattr(self, f"_{node.kind.removesuffix('_').removeprefix('ext_')}_shape", None)
        try:
            shape: Shape | None = method(node, result) if method else None
        except (LookupError, ValueError):  # a form of the op that the method does not know
            return None
        return shape

    def _by_analogy(self, node: Node, result: Tensor) -> list[Shape]:
        """Elementwise ops broadcast. Most others hand an operand's dynamic sizes on, in order."""
        inputs = node.operands
        contracts = node.kind in PRODUCTS or node.kind in FUSED_ATTENTION
        guesses = [] if contracts else [_broadcast([t.shape for t in inputs if t.itemsize])]
        for tensor in (tensor for tensor in inputs if tensor.itemsize):
            declared = tensor.type.shape
            sizes = [size for size, known in zip(tensor.shape, declared, strict=True) if known < 0]
            if len(sizes) >= result.shape.count(-1):
                remaining = iter(sizes)
                guesses.append([next(remaining) if size < 0 else size for size in result.shape])
        return guesses + [tensor.shape for tensor in inputs]

    def _gradient(self, node: Node, result: Tensor) -> Shape | None:
        name, slot = next(each for each in node.slots.items() if result in each[1].tensors)
        if slot.is_list:  # of concat or stack, which take the list first
            index = slot.tensors.index(result)
            return node.operands[index].shape if index < len(node.operands) else None
        if (of := node.slots.get(name.removesuffix("_grad").removesuffix("@GRAD"))) and of.tensors:
            return of.tensors[0].shape
        if node.kind == "transpose_grad":
            order = [axis % len(result.shape) for axis in node.attrs["perm"]]
            return [node.operands[0].shape[order.index(axis)] for axis in range(len(order))]
        return None

    def _split_with_num_shape(self, node: Node, result: Tensor) -> Shape:
        (axis,) = self._operand(node, 1) or []
        return _resized(node.operands[0], axis, lambda size: size // len(node.results))

    def _matmul_shape(self, node: Node, result: Tensor) -> Shape | None:
        (x, y), attributes = (tensor.shape for tensor in node.operands[:2]), node.attrs
        if min(len(x), len(y)) < 2:
            return None
        rows = x[-1] if attributes.get("transpose_x") else x[-2]
        columns = y[-2] if attributes.get("transpose_y") else y[-1]
        return [*_broadcast([x[:-2], y[:-2]]), rows, columns]

    _bmm_shape = _product_shape = _matmul_shape

    def _linear_cross_entropy_shape(self, node: Node, result: Tensor) -> Shape:
        x, _, label = node.operands[:3]
        if result in node.slots["prepared_weight"].tensors:
            return [min(math.prod(label.shape), x.shape[-1]), result.shape[1]]
        return label.shape if result is node.results[0] else x.shape

    def _attention_shape(self, node: Node, result: Tensor) -> Shape:
        (q, _, v, *_), axes = (tensor.shape for tensor in node.operands), node.attrs["head_axes"]
        return [q[0], *(q[1:3] if axes[0] == axes[3] else q[2:0:-1]), v[3]]

    def _attention_dropout_shape(self, node: Node, result: Tensor) -> Shape:
        (q, k, *_), axes = (tensor.shape for tensor in node.operands), node.attrs["head_axes"]
        return [q[0], q[axes[0]], q[3 - axes[0]], (k[3 - axes[1]] + 7) // 8]

    def _einsum_shape(self, node: Node, result: Tensor) -> Shape | None:
        if result is not node.results[0]:  # the others are caches for its gradient
            return None
        terms, _, output = node.attrs["equation"].partition("->")
        pairs = zip(terms.split(","), node.operands, strict=False)
        sizes = {a: n for term, t in pairs for a, n in zip(term, t.shape, strict=False)}
        return [sizes.get(letter, -1) for letter in output]

    def _transpose_shape(self, node: Node, result: Tensor) -> Shape:
        return [node.operands[0].shape[axis] for axis in node.attrs["perm"]]

    def _reshape_shape(self, node: Node, result: Tensor) -> Shape:
        x, shape = node.operands[0].shape, list(result.shape)
        if len(asked := self._operand(node, 1) or []) == len(shape):
            shape = [
                x[axis] if size == 0 and axis < len(x) else size for axis, size in enumerate(asked)
            ]
        if shape.count(-1) == 1:
            shape[shape.index(-1)] = math.prod(x) // (-math.prod(shape) or 1)
        return shape

    def _flatten_shape(self, node: Node, result: Tensor) -> Shape:
        x = node.operands[0].shape
        start = node.attrs["start_axis"] % len(x)
        stop = start + len(x) - len(result.shape) + 1
        return [*x[:start], math.prod(x[start:stop]), *x[stop:]]

    def _expand_shape(self, node: Node, result: Tensor) -> Shape:
        return _broadcast([node.operands[0].shape, self._operand(node, 1) or []])

    def _tile_shape(self, node: Node, result: Tensor) -> Shape:
        ones = [1] * len(result.shape)
        x, times = (
            [*ones, *each][-len(ones) :]
            for each in (node.operands[0].shape, self._operand(node, 1) or [])
        )
        return [size * count for size, count in zip(x, times, strict=True)]

    def _full_with_tensor_shape(self, node: Node, result: Tensor) -> Shape | None:
        return self._operand(node, 1)

    def _uniform_shape(self, node: Node, result: Tensor) -> Shape | None:
        return self._operand(node, 0)

    _gaussian_shape = _uniform_shape

    def _arange_shape(self, node: Node, result: Tensor) -> Shape | None:
        bounds = self._joined(node.operands)
        return [len(range(*bounds))] if bounds and len(bounds) == 3 and bounds[2] else None

    def _slice_shape(self, node: Node, result: Tensor) -> Shape | None:
        attributes, shape = node.attrs, list(node.operands[0].shape)
        starts, ends = self._operand(node, 1), self._operand(node, 2)
        if starts is None or ends is None:
            return None
        steps = self._operand(node, 3) or [1] * len(starts)
        for axis, *bounds in zip(attributes["axes"], starts, ends, steps, strict=False):
            shape[axis] = len(range(shape[axis])[slice(*bounds)])
        dropped = attributes.get("decrease_axis", ())
        return [size for axis, size in enumerate(shape) if axis not in dropped]

    _strided_slice_shape = _slice_shape

    def _concat_shape(self, node: Node, result: Tensor) -> Shape:
        (axis,), parts = self._operand(node, 1) or [], node.inputs[0].tensors
        return _resized(parts[0], axis, lambda _: sum(part.shape[axis] for part in parts))

    def _all_gather_shape(self, node: Node, result: Tensor) -> Shape:
        axis, ranks = node.attrs.get("axis", 0), node.attrs["nranks"]
        change = operator.mul if "gather" in node.kind else operator.floordiv
        return _resized(node.operands[0], axis, lambda size: change(size, ranks))

    _reduce_scatter_shape = _all_gather_shape


def _resized(tensor: Tensor, axis: int, change: Callable[[int], int]) -> Shape:
    shape = list(tensor.shape)
    shape[axis] = change(shape[axis])
    return shape
