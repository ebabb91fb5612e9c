"""Finds a transformer's layers from the flow of data alone.

A residual block is a sum `x + f(x)` with a matrix product in `f`. A layer starts at a block that
holds self-attention, and takes in the blocks that follow it up to the next such one. Norms play no
part, so neither their place nor their spelling matters.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from paddle_ext._pir.dataflow import Node, Tensor
from paddle_ext._pir.facts import FEEDS, formula, kinds
from paddle_ext_codegen.formula.graph import Kind

from .training_graph import TrainingGraph

PRODUCTS = kinds(
    "matmul bmm einsum addmm baddbmm linear linear_v2 fused_gemm_epilogue conv2d ext_product"
)
_SOFTMAXES = kinds("softmax softmax_ exp fused_softmax_mask fused_softmax_mask_upper_triangle")
FUSED_ATTENTION = kinds(
    """flash_attn flash_attn_qkvpacked flash_attn_unpadded flash_attn_varlen_qkvpacked flash_attn_v3
    flash_attn_v3_varlen flashmask_attention flashmask_attention_v2 fused_dot_product_attention
    memory_efficient_attention variable_length_memory_efficient_attention sparse_attention
    ext_attention"""
)
_SUMS = kinds(
    """add add_ add_n lerp fused_dropout_add fused_bias_dropout_residual_layer_norm
    fused_bias_residual_layernorm rms_norm fused_rms_norm_quant ext_dropout_add"""
)
# What may stand between x and the sum.
_SCALINGS = kinds("scale scale_ multiply divide cast assign reshape transpose slice dropout")
# Every search is bounded, which keeps the pass linear.
_NEARBY = 48
_NESTED_BLOCKS = 8
_BRANCH = 4096


@dataclass(frozen=True)
class Attention:
    scores: Node  # the product of queries and keys
    mix: Node  # the product with the values; the same node in a fused op


@dataclass
class Layer:
    ops: range  # positions in the block
    attentions: list[Attention]


@dataclass
class _Block:
    x: Tensor
    join: Node
    start: int
    attends: bool = False
    attends_to_x: bool = False


@dataclass
class _Group:
    """The blocks of one layer."""

    blocks: list[_Block]
    norm: list[Node] = field(default_factory=list)  # what follows a sum, in a post-norm layer


def find_layers(graph: TrainingGraph, spans: Iterable[range] | None = None) -> list[Layer]:
    """With `spans`, the layers are given, and only the attention in them is to be found."""
    varying = _varying(graph)
    attentions = _attentions(graph, varying)
    if spans is None:
        groups = _grouped(_Blocks(varying, attentions).find(graph.forward))
        spans = (range(min(block.start for block in g.blocks), _last(g) + 1) for g in groups)
    at = {node.position: attention for node, attention in attentions.items()}
    layers: list[Layer] = []
    for span in sorted(spans, key=lambda span: span.stop):
        ops = range(max(span.start, layers[-1].ops.stop if layers else 0), span.stop)
        inside = [at[i] for i in ops if i in at and at[i].scores.position in ops]
        layers.append(Layer(ops, inside))
    return layers


def _varying(graph: TrainingGraph) -> set[Tensor]:
    """Activations, as opposed to weights and constants. A graph may be fed its weights."""
    found: set[Tensor] = set()
    for node in graph.forward:
        if node.kind in FEEDS:
            found.update(t for t in node.results if len(t.shape) > 2 or not t.floating)
        elif node.kind in PRODUCTS or any(tensor in found for tensor in node.reads):
            found.update(node.results)
    return found


def _computes(node: Node, operation: str) -> bool:
    """Whether it has a formula with that operation on whole rows, as after a fusion."""
    steps = known.nodes if (known := formula(node.op)) else ()
    return any(x.op == operation and all(arg.kind is Kind.ROW for arg in x.args) for x in steps)


def _producers(node: Node) -> Iterator[Node]:
    """Of its floating-point operands and tensor arrays: a size or an index carries no signal."""
    for tensor in node.reads:
        if tensor.producer and (tensor.floating or not tensor.itemsize):
            yield tensor.producer


def _consumers(node: Node) -> Iterator[Node]:
    return (user for tensor in node.results for user in tensor.readers if not user.is_gradient)


def _nearest_products(start: Node, neighbours: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    queue, seen = deque([start]), {start}
    while queue and len(seen) < _NEARBY:
        for node in neighbours(queue.popleft()):
            if node not in seen:
                seen.add(node)
                if node.kind in PRODUCTS:
                    yield node
                else:
                    queue.append(node)


def _attentions(graph: TrainingGraph, varying: set[Tensor]) -> dict[Node, Attention]:
    """By their last node. A router's or a classifier's softmax follows a product with a weight."""

    def mixing(nodes: Iterable[Node]) -> Node | None:
        return next((n for n in nodes if sum(t in varying for t in n.reads) > 1), None)

    found = {}
    for node in graph.forward:
        if node.kind in FUSED_ATTENTION:
            found[node] = Attention(node, node)
        elif (
            (node.kind in _SOFTMAXES or _computes(node, "exp"))
            and (scores := mixing(_nearest_products(node, _producers)))
            and (mix := mixing(_nearest_products(node, _consumers)))
        ):
            found[mix] = Attention(scores, mix)
    return found


class _Blocks:
    def __init__(self, varying: set[Tensor], attentions: dict[Node, Attention]) -> None:
        self._varying, self._attentions = varying, attentions
        self._by_join: dict[Node, _Block] = {}

    def find(self, nodes: Sequence[Node]) -> list[_Block]:
        for node in nodes:
            if (node.kind in _SUMS or _computes(node, "add")) and (
                block := self._block_ending_at(node)
            ):
                self._by_join[node] = block
        return list(self._by_join.values())

    def _block_ending_at(self, join: Node) -> _Block | None:
        rank = len(join.results[0].shape)
        terms = [
            t for t in join.reads if t in self._varying and t.floating and len(t.shape) == rank
        ]
        for skip, branch in itertools.permutations(terms[:4], 2):
            if branch.producer is None or not (sources := self._sources(skip)):
                continue
            above, nested = self._ancestors(branch.producer, min(x.position for x in sources))
            for x in sources:
                if block := self._block(x, join, above, nested):
                    return block
        return None

    def _sources(self, term: Tensor) -> list[Tensor]:
        """What a term may be a scaled copy of, nearest first."""
        found = [term]
        for tensor in found:
            if (node := tensor.producer) is None or len(found) > 6:
                continue
            if node in self._by_join:  # x + attention(x) + mlp(x)
                found.append(self._by_join[node].x)
            elif node.kind in _SCALINGS or node.kind in _SUMS or _computes(node, "add"):
                found += [t for t in node.reads if t in self._varying and t.floating]
        return found

    def _ancestors(self, last: Node, after: int) -> tuple[list[Node], dict[Node, _Block]]:
        """In program order. An earlier block, such as an adapter, is crossed in one step."""
        seen: set[Node] = set()
        nested: dict[Node, _Block] = {}
        pending = [last]
        while pending and len(seen) < _BRANCH:
            node = pending.pop()
            if node in seen or node.position <= after:
                continue
            seen.add(node)
            if (block := self._by_join.get(node)) is None:
                pending += _producers(node)
            elif not block.attends and len(nested) < _NESTED_BLOCKS:
                nested[node] = block
                pending += [block.x.producer] if block.x.producer else []
        return sorted(seen, key=lambda node: node.position), nested

    def _block(
        self, x: Tensor, join: Node, above: list[Node], nested: dict[Node, _Block]
    ) -> _Block | None:
        # A formula's op may give a sum together with its norm.
        from_x = set(x.producer.results) if x.producer and formula(x.producer.op) else {x}
        branch = []
        for node in above:
            if node in self._by_join and node not in nested:
                continue
            if not from_x.isdisjoint([nested[node].x] if node in nested else node.reads):
                from_x.update(node.results)
                branch.append(node)
        if not any(node.kind in PRODUCTS or node in self._attentions for node in branch):
            return None
        block = _Block(x, join, branch[0].position)
        for attention in filter(None, map(self._attentions.get, branch)):
            queries_and_keys = [t for t in attention.scores.reads if t in self._varying][:2]
            block.attends = True
            block.attends_to_x |= from_x.issuperset(queries_and_keys)
        return block


def _outermost(blocks: list[_Block]) -> list[_Block]:
    """Drops blocks inside another's branch, and joins those that run side by side from one x."""
    kept: list[_Block] = []
    for block in blocks:
        while kept and not kept[-1].attends and kept[-1].x.position >= block.start:
            kept.pop()
        if kept and kept[-1].x is block.x and not (kept[-1].attends_to_x and block.attends_to_x):
            beside = kept.pop()
            block.start = min(block.start, beside.start)
            block.attends |= beside.attends
            block.attends_to_x |= beside.attends_to_x
        kept.append(block)
    return kept


def _grouped(blocks: list[_Block]) -> list[_Group]:
    groups: list[_Group] = []
    by_join: dict[Node, _Group] = {}
    for block in _outermost(blocks):
        previous, between = _previous_sum(block.x, by_join)
        if previous and between:
            previous.norm = between
        if previous and _continues(previous, block):
            group = previous
        else:
            groups.append(group := _Group([], previous.norm if previous else []))
        group.blocks.append(block)
        by_join[block.join] = group
    return [group for group in groups if any(block.attends for block in group.blocks)]


def _continues(group: _Group, block: _Block) -> bool:
    """Cross-attention belongs to the self-attention just before it, if there is one."""
    return not block.attends or (not block.attends_to_x and group.blocks[-1].attends_to_x)


def _previous_sum(x: Tensor, by_join: dict[Node, _Group]) -> tuple[_Group | None, list[Node]]:
    """The group whose sum gives `x` with no product in between, and the ops that are."""
    seen: set[Node] = set()
    pending, joins = [x.producer] if x.producer else [], []
    while pending:
        node = pending.pop()
        if node in by_join:
            joins.append(node)
        elif node not in seen:
            if node.kind in PRODUCTS or len(seen) > _NEARBY:
                return None, []
            seen.add(node)
            pending += _producers(node)
    if not joins:
        return None, []
    join = max(joins, key=lambda node: node.position)
    return by_join[join], [node for node in _descendants(join) if node in seen]


def _descendants(start: Node) -> list[Node]:
    """The nearest ones, in program order."""
    found: list[Node] = []
    frontier = set(_consumers(start))
    while frontier and len(found) < _NEARBY:
        found.append(node := min(frontier, key=lambda node: node.position))
        frontier.remove(node)
        frontier.update(_consumers(node))
    return found


def _last(group: _Group) -> int:
    """A post-norm layer ends with the ops that follow its other sums, too."""
    join, norm = group.blocks[-1].join, group.norm
    following = _descendants(join)[: len(norm)] if norm else []
    if following and [node.kind for node in following] == [node.kind for node in norm]:
        return following[-1].position
    return join.position
