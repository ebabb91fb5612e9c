"""Divides a program into its forward and backward pass, and says what they overwrite."""

from __future__ import annotations

from collections.abc import Iterable

from paddle_ext import _pir
from paddle_ext._pir.dataflow import Graph, Node, Tensor
from paddle_ext._pir.writes import Writes


class TrainingGraph(Graph):
    """`forward` ends where the backward pass starts, and `backward` before the optimizer.

    Paddle may have decomposed the gradient ops of a traced function, so its tracer tells us where
    they start, and which values are the `seeds` that flow into them.
    """

    def __init__(
        self,
        program: _pir.Program,
        forward_end: int | None = None,
        seeds: Iterable[_pir.Value] = (),
    ) -> None:
        super().__init__(program.global_block().ops)
        self.note_readers(lambda node: node.reads)
        self.seeds = [tensor for seed in seeds if (tensor := self.find(seed))]
        end = len(self.nodes)
        if forward_end is None:
            gradients = [node.position for node in self.nodes if node.is_gradient]
            forward_end, end = (gradients[0], gradients[-1] + 1) if gradients else (end, end)
        self.forward, self.backward = self.nodes[:forward_end], self.nodes[forward_end:end]
        self._writes = Writes([op for node in self.nodes[:end] for op in _pir.with_nested(node.op)])
        # A loop's body may overwrite the values that it starts from.
        self._looped = {t for node in self.forward if node.kind == "while" for t in node.operands}

    def is_overwritten(self, tensor: Tensor, after: Node) -> bool:
        """Whether an op may change it in place, later than `after` and before the optimizer."""
        if tensor.indirect or tensor in self._looped:
            return True
        return tensor.value is not None and self._writes.after(tensor.value, [after.op]) is not None
