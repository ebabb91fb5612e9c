"""Runs the pass of `shard_parameters=True` on a Layer's traces."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import zip_longest

import paddle

from paddle_ext import _ext_ops, _paddle, _pir
from paddle_ext._optimizer.reduction.stream import background_group
from paddle_ext.passes.pipeline import Target
from paddle_ext.passes.tracing import rollback

from .. import zero
from ..run.plan import table
from ..stages.lower import Collective
from .weights import Weights


@dataclass(frozen=True)
class GatherReport:
    """What one trace sends along the data axis, in its forward and then its backward pass."""

    collectives: list[Collective]  # each with a layer's name as its cause
    contents: list[str]  # the weights in each

    def __str__(self) -> str:
        total = sum(call.bytes for call in self.collectives)
        rows = [(c.kind, *c.axes, f"{c.bytes:,} bytes", c.cause) for c in self.collectives]
        return "\n".join(table(f"{len(rows)} collectives of {total:,} bytes for the weights", rows))


class Gatherer:
    def __init__(self, model: paddle.nn.Layer, weights: Weights, axis: str) -> None:
        """Collective."""
        self._weights, self._axis = weights, axis
        self._ranks = ranks = weights.job.along((axis,))
        self.from_all, group = ranks.gather, ranks.ring_ids[0]
        beside = background_group(ranks) if paddle.get_device() == "cpu" else group
        self._gathering = zero.Gathering(group, beside, ranks.size)
        self._listed, layers = list(weights), zero.layers_of(model)
        self._pieces = {
            id(weight.tensor): zero.Piece(
                number,
                layers[id(weight.tensor)],
                tuple(weight.tensor.shape),
                next((dim for dim, axes in enumerate(weight.stored) if axis in axes), None),
            )
            for number, weight in enumerate(self._listed)
        }

    def forward(self, target: Target) -> GatherReport | None:
        pieces = self._pieces_of(target)
        cut = {index: piece for index, piece in pieces.items() if piece.axis is not None}
        values, results = [target.inputs[i] for i in cut], set(map(_pir.key, target.results))
        written = rollback.are_written(values, rollback.are_overwritten(target.program, values))
        for piece, value, is_written in zip(cut.values(), values, written, strict=True):
            name = self._listed[piece.number].name
            if is_written or _pir.key(value) in results:
                deed = f"changes '{name}' in place" if is_written else f"returns '{name}'"
                raise ValueError(
                    f"the model {deed}, but with shard_parameters=True a call has only a passing "
                    "copy of a parameter. Use a buffer for state, and clone what you return"
                )
        if target.trains:
            return None
        target.forward_end = len(target.program.global_block().ops)
        return self.backward(target)

    def backward(self, target: Target) -> GatherReport:
        pieces = self._pieces_of(target)
        target.forward_end, calls = self._gathering.run(
            target.program, target.inputs, pieces, target.forward_end, target.gradients
        )
        collectives = [Collective(c.kind, (self._axis,), c.bytes, c.layer) for c in calls]
        names = ([self._listed[number].name for number in call.weights] for call in calls)
        return GatherReport(collectives, list(map(", ".join, names)))

    def require_same_order(self, report: GatherReport) -> None:
        """Collective. Layers of one size could otherwise be mistaken for each other."""
        calls = zip(report.collectives, report.contents, strict=True)
        first, *others = self._weights.job.everyone.gather(
            [f"{call.kind} of {names}" for call, names in calls]
        )
        for rank, own in enumerate(others, 1):
            for one, other in zip_longest(first, own, fillvalue="end"):
                if one != other:
                    raise RuntimeError(
                        "with shard_parameters=True, all ranks must use and train the same weights "
                        f"in the same order. But rank {rank} comes to the {other}, where rank 0 "
                        f"comes to the {one}"
                    )

    @_paddle.without_casts()
    def meet(self, failure: str) -> None:
        """Collective, between passes. If some rank is still inside one, all raise at once."""
        size = self._ranks.size
        attributes = [0], [size], self._gathering.background_id, size
        try:
            sent = _ext_ops.send_gradients([paddle.zeros([size], "float32")], *attributes)
            _ext_ops.receive_gradients(sent, [paddle.zeros([1], "float32")], *attributes)
        except RuntimeError as error:
            cause = failure or error
            raise RuntimeError(f"some ranks are in the middle of the model: {cause}") from error

    def _pieces_of(self, target: Target) -> dict[int, zero.Piece]:
        captured = enumerate(target.captured, len(target.inputs) - len(target.captured))
        return {index: self._pieces[id(x)] for index, x in captured if id(x) in self._pieces}
