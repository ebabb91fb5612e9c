"""Reads the program and its marks.

It takes our copy of the program, with its backward pass if it trains. It leaves a `MarkedGraph`:
the ops that a fetch, a gradient or a stored tensor needs, in which every in-place write makes a new
tensor, with each mark checked against the mesh. No later stage reads the program itself.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from paddle_ext import _pir
from paddle_ext._pir import facts, lists
from paddle_ext._pir.dataflow import Graph, Node, Tensor
from paddle_ext._pir.partitioned import MARK

from .. import marks
from ..mesh import Mesh, Sharding


class MarkedGraph(Graph):
    def __init__(
        self,
        program: _pir.Program,
        mesh: Mesh,
        fetches: Sequence[_pir.Value],
        gradients: Iterable[tuple[_pir.Value, _pir.Value]] = (),
    ) -> None:
        self._program = program  # which owns the ops
        super().__init__(
            op for op in program.global_block().ops if not marks.is_for_a_parameter(op)
        )
        self.follow_writes()
        self.marks: dict[Tensor, Sharding] = {}
        self.notes: list[str] = []
        self._leaders: dict[Tensor, Tensor] = {}
        for node in self.nodes:
            _require_own_operands(node)
            self._note_writes(node)
            self._note_marks(node, mesh)
        self.fetches = list(map(self._final, fetches))
        self.fetches_whole = False  # whether the program itself must gather them
        # By parameter: what our optimizer is to be given.
        self.gradients = {self.leader(self._final(p)): self._final(g) for p, g in gradients}
        for param, grad in self.gradients.items():
            if grad not in self.marks:
                self._leaders.setdefault(grad, param)
        self.nodes = _needed(self.nodes, {*self.fetches, *self.gradients.values()})
        self.note_readers(lambda node: node.operands)
        for node in self.nodes:
            self._require_no_write_through_detach(node)

    def leader(self, tensor: Tensor) -> Tensor:
        """The tensor whose sharding it must have, which is mostly itself."""
        while tensor in self._leaders:
            tensor = self._leaders[tensor]
        return tensor

    @property
    def inputs(self) -> list[Tensor]:
        return [node.results[0] for node in self.nodes if node.is_input]

    def _final(self, value: _pir.Value) -> Tensor:
        return self.latest(self.tensor(value))

    def _note_writes(self, node: Node) -> None:
        for tensor in node.results:
            if (storage := tensor.storage) and tensor.shape == storage.shape:
                self._leaders[tensor] = storage
            elif storage and storage.persistent:
                raise NotImplementedError(
                    f"cannot partition {node.kind}, which reshapes '{storage.name}'"
                )

    def _note_marks(self, node: Node, mesh: Mesh) -> None:
        if (node.is_input or node.is_mark) and (holder := marks.holder(node.op)) is not None:
            (result,) = node.results
            sharding, note = marks.resolve(holder, result.shape, mesh)
            if result.dtype.startswith("complex") and any(sharding):
                raise TypeError(f"{marks.describe(result.value)} is complex, and cannot be sharded")
            self.marks[result] = sharding
            self.notes += [note] * bool(note)
            if node.is_mark:
                self.marks.setdefault(self.leader(node.operands[0]), sharding)
        for op in _pir.nested(node.op) if node.captured else ():
            if op.has_attr(MARK) and any(marks.resolve(op, tuple(op.result(0).shape), mesh)[0]):
                name = marks.describe(op.result(0))
                self.notes.append(f"{name} is replicated despite its mark: it is inside {node}")

    def _require_no_write_through_detach(self, node: Node) -> None:
        """Two pieces of one memory would not follow each other's changes."""
        aliases = (*node.operands, *node.results) if node.kind == facts.DETACH else ()
        if any(t.overwritten and not self.leader(t).persistent for t in aliases):
            raise NotImplementedError(
                "cannot partition a program that detaches a tensor and changes it in place; "
                "clone it first"
            )


def _require_own_operands(node: Node) -> None:
    for tensor in node.operands:
        if tensor.producer is None:
            name = "a list" if tensor.value is None else marks.describe(tensor.value)
            raise ValueError(
                f"{name} is used in the program, but is not a part of it. "
                "Build the whole model under one program_guard, and before any pass runs"
            )


def _needed(nodes: Sequence[Node], wanted: set[Tensor]) -> list[Node]:
    kept = []
    for node in reversed(nodes):
        if node.kind == lists.PACK or node.kind in lists.UNPACK:
            continue
        lasts = any((tensor.storage or tensor).persistent for tensor in node.results)
        if lasts or not wanted.isdisjoint(node.results) or facts.acts_unseen(node.op):
            wanted.update(node.operands)
            kept.append(node)
    return kept[::-1]
