"""Decides what each layer computes again, and when. It leaves the program alone."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import paddle

from paddle_ext import _ext_ops, _paddle, _pir
from paddle_ext._pir import facts
from paddle_ext._pir.dataflow import Node, Tensor

from .detect import Layer
from .training_graph import TrainingGraph

# Sizes, axes and scalars cost nothing, however early they are computed.
_TINY = 16
# They draw a mask at one bit an element, which is how any dropout's is kept.
_PACKED_DRAWS = ("ext_attention_dropout", "ext_draw_dropout")
_COPIED = ("float16", "bfloat16", "float32", "float64", "int32", "int64", "uint8", "bool")


@dataclass
class Step:
    """An op to add: one of ours, or a clone. `operands` are in the order of that op's own."""

    kind: str
    before: int
    operands: list[Tensor]
    reads: list[Tensor]
    results: list[Tensor]
    cloned: Node | None = None
    attributes: tuple[float | None, ...] = ()


@dataclass
class Plan:
    layer: Layer
    steps: list[Step] = field(default_factory=list)
    # What ops of the backward pass read in place of what.
    swaps: dict[Node, dict[Tensor, Tensor]] = field(default_factory=lambda: defaultdict(dict))
    kept: set[str] = field(default_factory=set)  # the kinds of op that could not run again
    start: int | None = None  # where the first result is computed again


def make_plans(graph: TrainingGraph, layers: list[Layer], selective: bool) -> list[Plan]:
    plans = [Plan(layer) for layer in layers]
    constants: dict[str, Tensor] = {}
    segments = [
        _Segment(graph, ops, plan, constants)
        for plan in plans
        for ops in (_attention_spans(plan.layer) if selective else [plan.layer.ops])
    ]
    depths = _depths(graph, segments)
    for segment in segments:
        segment.plan(depths)
    return plans


def _attention_spans(layer: Layer) -> list[range]:
    """Overlapping ones are joined, as when heads are computed side by side."""
    spans: list[range] = []
    for attention in sorted(layer.attentions, key=lambda each: each.scores.position):
        start, stop = attention.scores.position, attention.mix.position + 1
        if spans and start < spans[-1].stop:
            previous = spans.pop()
            start, stop = previous.start, max(stop, previous.stop)
        spans.append(range(start, stop))
    return spans


def _depths(graph: TrainingGraph, segments: list[_Segment]) -> dict[Tensor, int]:
    """For each gradient, the set of segments whose backward it has come through, as bits."""
    own: dict[Node, int] = defaultdict(int)
    for index, segment in enumerate(segments):
        for reader in segment.readers:
            own[reader] |= 1 << index
        segment.bit = 1 << index
    depths = dict.fromkeys(graph.seeds, 0)
    for node in graph.backward:
        passed = [depths[tensor] for tensor in node.operands if tensor in depths]
        if passed or node.is_gradient:
            bits = functools.reduce(operator.or_, passed, own[node])
            depths.update(dict.fromkeys(node.results, bits))
    return depths


class _Segment:
    """Forward ops whose results are dropped together, and computed again together."""

    bit = 0

    def __init__(
        self, graph: TrainingGraph, ops: range, plan: Plan, constants: dict[str, Tensor]
    ) -> None:
        self._graph, self._ops, self._plan, self._constants = graph, ops, plan, constants
        self._nodes = graph.nodes[ops.start : ops.stop]
        self._backward = range(len(graph.forward), len(graph.forward) + len(graph.backward))
        self._inner = {t for node in self._nodes for t in node.results if self._is_private(t)}
        readers = {node for tensor in self._inner for node in self._late_readers(tensor, 0)}
        self.readers = sorted(readers, key=lambda node: node.position)
        self._again: dict[Tensor, Tensor] = {}
        self._copies: dict[Tensor, Tensor] = {}
        self._bits: dict[Node, Tensor] = {}
        self._held_back: set[Tensor] = set()

    def plan(self, depths: dict[Tensor, int]) -> None:
        if (found := self._find_start(depths)) is None:
            return
        self._start, self._gradient = found
        count = len(self._plan.steps)
        for node in self._needed_nodes():
            self._run_again(node)
        swaps = {**self._again, **{t: c for t, c in self._copies.items() if self._is_private(t)}}
        for old, new in swaps.items():
            for reader in self._late_readers(old, self._start):
                self._plan.swaps[reader][old] = new
        for node in self._nodes:
            if node.draws_mask:
                self._unpack_mask(node)
        if len(self._plan.steps) > count:
            self._plan.start = min(self._start, self._plan.start or self._start)

    def _find_start(self, depths: dict[Tensor, int]) -> tuple[int, Tensor] | None:
        """The first op to read the segment with a gradient that has come the longest way.

        An auxiliary loss reaches every layer at once, so its gradient would hold nothing back.
        """
        best, found = -1, None
        for reader in self.readers:
            for tensor in reader.operands:
                if tensor.itemsize and tensor.value is not None and tensor in depths:
                    depth = (depths[tensor] & ~self.bit).bit_count()
                    if depth > best:
                        best, found = depth, (reader.position, tensor)
        return found

    def _is_private(self, tensor: Tensor) -> bool:
        """Whether nothing but this segment and the backward pass needs it."""
        if tensor.given or tensor.exported or tensor.alias_of:
            return False
        if tensor.producer is None or self._graph.is_overwritten(tensor, tensor.producer):
            return False
        return all(
            node.position in self._ops or node.position in self._backward for node in tensor.readers
        )

    def _late_readers(self, tensor: Tensor, start: int) -> list[Node]:
        return [
            node
            for node in tensor.readers
            if node.position >= start
            and node.position in self._backward
            and not node.op.num_regions()
        ]

    def _needed_nodes(self) -> list[Node]:
        wanted = {tensor for tensor in self._inner if self._late_readers(tensor, self._start)}
        needed = []
        for node in reversed(self._nodes):
            results = node.results[:1] if node.kind == "dropout" else node.results
            if wanted.isdisjoint(results):
                continue
            if self._can_run_again(node):
                needed.append(node)
                wanted.update(self._inner.intersection(node.reads))
            elif not all(map(_is_tiny, results)) and node.kind not in _PACKED_DRAWS:
                self._plan.kept.add(node.kind)
        return needed[::-1]

    def _can_run_again(self, node: Node) -> bool:
        if any(self._graph.is_overwritten(t, node) for t in (*node.reads, *node.results)):
            return False
        if node.draws_mask:
            return _dropout_divisor(node) is not None
        return facts.is_pure(node.op)

    def _run_again(self, node: Node) -> None:
        drops = node.draws_mask
        inputs, reads = (node.operands[:1],) * 2 if drops else (node.operands, node.reads)
        swaps = {t: self._again[t] for t in inputs if t in self._again}
        held_back = not self._held_back.isdisjoint(swaps.values())
        if not held_back and not all(map(_is_tiny, node.results)):
            if (operand := self._operand_to_copy(reads)) is None:
                self._share_constant(node)
                return
            swaps[operand], held_back = self._copy(operand), True
        swaps = {
            t: self._copies[t] for t in reads if t in self._copies and self._is_private(t)
        } | swaps
        operands, reads = [swaps.get(t, t) for t in inputs], [swaps.get(t, t) for t in reads]
        originals = node.results[:1] if drops else node.results
        results = [tensor.another() for tensor in originals]
        step = Step(node.kind, self._start, operands, reads, results, node)
        if drops:
            reads, divisor = [*operands, self._packed_mask(node)], _dropout_divisor(node)
            step = Step("replay_dropout", self._start, reads, reads, results, None, (divisor,))
        self._plan.steps.append(step)
        pairs = zip(originals, results, strict=True)
        self._again.update((old, new) for old, new in pairs if old in self._inner)
        if held_back:
            self._held_back.update(results)

    def _operand_to_copy(self, reads: Iterable[Tensor]) -> Tensor | None:
        """Best is one that is copied already, and then one whose copy can take its place."""

        def cost(tensor: Tensor) -> tuple[bool, bool, bool, float]:
            size = float("inf") if tensor.numel is None else tensor.nbytes
            # A GPU's sizes and scalars are on the host, and copying one would wait for the GPU.
            return tensor not in self._copies, _is_tiny(tensor), not self._is_private(tensor), size

        return min((tensor for tensor in reads if tensor.dtype in _COPIED), key=cost, default=None)

    def _copy(self, tensor: Tensor) -> Tensor:
        if tensor not in self._copies:
            source = self._again.get(tensor, tensor)
            copy = self._copies[tensor] = tensor.another()
            step = Step("copy_after", self._start, [source, self._gradient], [source], [copy])
            self._plan.steps.append(step)
        return self._copies[tensor]

    def _share_constant(self, node: Node) -> None:
        """Nothing can hold back an op without operands, so one result serves all equal ones."""
        if node.kind == "full" and (result := node.results[0]) in self._inner:
            name = str([node.attrs[each] for each in ("shape", "value", "dtype", "place")])
            if (first := self._constants.setdefault(name, result)) is not result:
                self._again[result] = first

    def _packed_mask(self, node: Node) -> Tensor:
        if node not in self._bits:
            mask = node.results[1]
            size = -1 if mask.numel is None else (mask.numel + 7) // 8
            bits = self._bits[node] = Tensor((size,), "uint8", 1)
            self._plan.steps.append(Step("pack_mask", node.position + 1, [mask], [mask], [bits]))
        return self._bits[node]

    def _unpack_mask(self, node: Node) -> None:
        if (mask := node.results[1]) not in self._inner:
            return
        for reader in self._late_readers(mask, self._start):
            if reader.kind == "dropout_grad":
                bits, gradient = self._packed_mask(node), reader.operands[1]
                again = self._plan.swaps[reader][mask] = mask.another()
                step = Step("unpack_mask", reader.position, [bits, gradient], [bits], [again])
                self._plan.steps.append(step)


def _is_tiny(tensor: Tensor) -> bool:
    size = tensor.numel
    return bool(tensor.itemsize) and len(tensor.shape) < 2 and size is not None and size <= _TINY


def _dropout_divisor(node: Node) -> float | None:
    """What `replay_dropout` takes to repeat this dropout exactly, or None if it cannot."""
    rate = node.attrs["p"] if "p" in node.attrs else _pir.scalar(node.op.operand_source(2))
    if rate is None or not 0 <= rate < 1:
        return None
    return _checked_divisor(paddle.get_device(), node.results[0].dtype, rate, node.attrs["mode"])


@functools.cache
def _checked_divisor(device: str, dtype: str, rate: float, mode: str) -> float | None:
    """Paddle's rounding differs by device and may by version, so we try it on this one."""
    keep = float(np.float32(1) - np.float32(rate)) if mode == "upscale_in_train" else 1.0
    if device == "cpu" and dtype not in ("float32", "float64"):
        return None
    numbers = np.random.default_rng(0).standard_normal(1 << 16)
    with paddle.base.dygraph.guard(), paddle.no_grad(), _paddle.without_casts():
        x = paddle.to_tensor(numbers).astype(dtype)
        # A fixed seed leaves the user's generator alone.
        drawn = paddle._C_ops.dropout(x, None, rate, False, mode, 1, True)
        bits = _ext_ops.pack_mask((drawn.astype("float64") != 0).astype("uint8"))
        replayed = _ext_ops.replay_dropout(x, bits, keep)
        return keep if drawn.numpy().tobytes() == replayed.numpy().tobytes() else None
