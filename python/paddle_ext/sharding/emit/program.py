"""Writes the lowered steps as one rank's PIR program."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import paddle
from paddle.base.libpaddle import pir

from paddle_ext import _pir
from paddle_ext._pir import Value, facts, lists
from paddle_ext._pir.dataflow import Node, Slot
from paddle_ext._pir.partitioned import MARK

from ..mesh import Mesh, axes_of
from ..rules import seed_operand
from ..stages.lower import Move
from ..stages.read import MarkedGraph
from ..steps import Compute, Piece, Step, Steps
from . import classes, losses, shapes  # noqa: F401 (they fill REWRITES)
from .rank import REWRITES, Rank, masked, scaled
from .transfers import GroupIds, transfer

SEED = "paddle_ext_dropout_seed"  # a feed: one int32 from 1 to MAX_SEED, the same on all ranks
MAX_SEED = 1 << 30


class RankProgram:
    def __init__(
        self,
        graph: MarkedGraph,
        steps: Steps,
        mesh: Mesh,
        rank: int,
        group_id: GroupIds,
        program: _pir.Program | None = None,
    ) -> None:
        self._mesh, self._place, self._group_id = mesh, mesh.place(rank), group_id
        self.steps, self._anchor = steps, graph.nodes[-1].op
        self.values: dict[Piece, Value] = {}
        self._seeds = 0  # how many have been handed out
        self.seed: Value | None = None
        self.sources: dict[str, Value] = {}
        self._checks: list[str] = []  # what to say if one of them fails a run
        self.program = paddle.pir.Program() if program is None else program
        uncertain = _unsure_of_ndim(steps)
        with self.building():
            for step in steps.steps:
                operands = [self.values[piece] for piece in step.operands]
                if isinstance(step, Compute):
                    results = self._compute(step, operands)
                elif isinstance(step, Move):
                    results = [transfer(step, operands[0], mesh, self._place, group_id)]
                else:
                    results = [paddle._C_ops.assign_out_(*operands)]
                if step in uncertain:
                    results[0] = self._with_ndim_checked(results[0], step.node)
                self.values.update(zip(step.results, results, strict=True))
        self.fetches = [self.values[piece] for piece in steps.fetches]

    @contextmanager
    def building(self, *startup: _pir.Program) -> Iterator[None]:
        """Paddle's functions add to this program and that one, whatever Paddle's mode."""
        guard = paddle.pir.core.program_guard(self.program, *startup)
        with _pir.inserting_after(self._anchor), guard:
            yield

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Around a run."""
        try:
            yield
        except (ValueError, IndexError) as error:
            if message := next((each for each in self._checks if each in str(error)), None):
                raise ValueError(message) from None
            raise

    def _with_ndim_checked(self, value: Value, squeeze: Node) -> Value:
        """The same values, from an op that fails on another number of dimensions."""
        self._checks.append(
            f"the squeeze at {_pir.where(squeeze.op)} did not give the {value.ndim} dimensions "
            f"that the program declares for its input of shape {list(squeeze.operands[0].shape)}, "
            "so its result cannot be sharded. Name exactly the axes that have size 1"
        )
        result = paddle._C_ops.transpose(value, list(range(value.ndim)))
        result.get_defining_op().callstack = self._checks[-1:]  # which its error quotes
        return result

    @functools.cached_property
    def _rank(self) -> Rank:
        return Rank(self._mesh, self._place, self._clone, self.steps.uses(), self._checks)

    def _shape(self, piece: Piece) -> list[int]:
        return self._mesh.local_shape(piece.tensor.shape, piece.sharding, self._place)

    def _compute(self, step: Compute, operands: list[Value]) -> list[Value]:
        node = step.node
        if node.is_input:
            source = self.sources[node.results[0].name] = self._source(step)
            return [source]
        if node.is_mark and not any(t.overwritten for t in (*node.operands, *node.results)):
            return operands
        if node.kind == "add_n":  # which may have been split in two
            return [paddle.add_n(operands)]
        if name := seed_operand(node):
            seed = self._next_seed(step)
            if name == "fixed_seed_offset":  # which is a seed and an offset, on the host
                seed = paddle.concat([seed, paddle.zeros_like(seed)]).astype("int64").cpu()
            return self._clone(step, operands, {name: seed})
        if step.axes and (special := _SPECIAL.get(node.kind)):
            return special(self, step, operands)
        if step.axes and (rewrite := REWRITES.get(node.kind)):
            return rewrite(self._rank, step, operands)
        results = self._clone(step, operands)
        if step.rule.drawn and any(self._place.values()):
            return list(map(_zeroed, results))
        return results

    def _source(self, step: Compute) -> Value:
        node, (piece,) = step.node, step.results
        if node.kind == facts.PARAMETER:
            return self._clone(step, [])[0]
        original = node.op.result(0)
        place = node.attrs.get("place", paddle.base.core.Place())
        value = paddle._pir_ops.data(piece.tensor.name, self._shape(piece), original.dtype, place)
        value.persistable, value.stop_gradient = piece.tensor.persistent, original.stop_gradient
        return value

    def _clone(
        self, step: Compute, operands: Sequence[Value], given: Mapping[str, Value] | None = None
    ) -> list[Value]:
        """The op on this rank's pieces. `given` takes the place of some operands."""
        node, remaining = step.node, iter(operands)
        inputs = [_packed(slot, [next(remaining) for _ in slot.tensors]) for slot in node.inputs]
        for name, value in (given or {}).items():
            inputs[list(node.slots).index(name)] = value
        count = len(inputs) - len(node.captured)
        captured = dict(zip(map(_pir.key, node.captured), inputs[count:], strict=True))
        (copy,) = _pir.clone([node.op], captured)
        for operand, value in zip(copy.operands(), inputs, strict=False):
            if value is not None:
                operand.set_source(value)
        if copy.has_attr(MARK):
            copy.erase_attr(MARK)

        results, pieces = [], iter(step.results)
        for slot, value in zip(node.outputs, copy.results(), strict=True):
            types = [self._type(next(pieces)) for _ in slot.tensors]
            if slot.is_list:
                value.set_type(pir.create_vec_type(types))
                results += lists.unpack(value)
            elif types:
                value.set_type(types[0])
                results.append(value)
        return results

    def _type(self, piece: Piece) -> object:
        if not any(piece.sharding):
            return piece.tensor.type
        return pir.create_shaped_type(piece.tensor.type, self._shape(piece))

    def _shared_seed(self) -> Value:
        return paddle._pir_ops.data(SEED, [1], paddle.int32, paddle.base.core.Place())

    def _next_seed(self, step: Compute) -> Value:
        """One for each piece of each dropout, so replicas agree and other ranks are independent."""
        if self.seed is None:
            self.seed = self._shared_seed()
        axes = axes_of(step.axes.values())
        offset = self._seeds + self._mesh.index(self._place, axes)
        self._seeds += self._mesh.count(axes)
        return self.seed + paddle.full([1], offset % MAX_SEED, "int32")

    def _mean(self, step: Compute, operands: list[Value]) -> list[Value]:
        """A piece's mean, and its gradient, count by the piece's share of the elements."""
        x = step.operands[0]
        out = step.rule.operands[1] if step.node.kind == "mean_grad" else step.rule.results[0]
        share = 1.0
        for factor, size, own, axes in zip(
            step.rule.operands[0], x.tensor.shape, self._shape(x), x.sharding, strict=True
        ):
            if axes and factor not in out:
                share *= own / size if size > 0 else 1 / self._mesh.count(axes)
        if step.node.kind == "mean_grad":
            return self._clone(step, operands, {"out_grad": scaled(operands[1], share)})
        return [scaled(self._clone(step, operands)[0], share)]

    def _linear(self, step: Compute, operands: list[Value]) -> list[Value]:
        """Of the ranks whose products are summed, only the first adds the bias."""
        if self._mesh.index(self._place, step.axes.get("k", ())) == 0 or len(operands) < 3:
            return self._clone(step, operands)
        return self._clone(step, operands, {"bias": _zeroed(operands[2])})

    def _whole_shape(self, step: Compute, operands: list[Value]) -> list[Value]:
        (local,), (x,) = self._clone(step, operands), step.operands
        sizes = list(zip(x.tensor.shape, x.sharding, strict=True))
        pieces = [self._mesh.count(axes) if size < 0 else 0 for size, axes in sizes]
        known = [max(size, 0) for size, _ in sizes]
        dtype = step.results[0].tensor.dtype
        times, plus = (paddle.assign(np.array(numbers, dtype)) for numbers in (pieces, known))
        return [local * times + plus]


# The ops whose attributes or meaning depend on the size of what is sharded.
_SPECIAL: dict[str, Callable[[RankProgram, Compute, list[Value]], list[Value]]] = {
    **dict.fromkeys(("mean", "mean_grad"), RankProgram._mean),
    **dict.fromkeys(("linear_v2", "fused_gemm_epilogue", "ext_product"), RankProgram._linear),
    **dict.fromkeys(("shape", "shape64"), RankProgram._whole_shape),
}


def _unsure_of_ndim(program: Steps) -> set[Step]:
    """The squeezes that may give another number of dimensions than the graph says.

    Later ops would then take their pieces along the wrong ones, so only a squeeze on whose result
    something sharded depends is a risk.
    """
    relied_on: set[Piece] = set()
    found: set[Step] = set()
    for step in reversed(program.steps):
        is_squeeze = isinstance(step, Compute) and step.node.kind.rstrip("_") == "squeeze"
        if is_squeeze and not relied_on.isdisjoint(step.results):
            shape = step.operands[0].tensor.shape
            axes = _pir.integers(step.node.op.operand_source(1))
            if -1 in ([shape[axis] for axis in axes] if axes and shape else shape):
                found.add(step)
        if any(piece in relied_on or any(piece.sharding) for piece in step.results):
            relied_on.update(step.operands)
    return found


def _zeroed(value: Value) -> Value:
    """With a gradient, so that a backward pass has the same collectives on every rank."""
    if value.stop_gradient or not _pir.holds_floats(value):
        return paddle.zeros_like(value)
    return masked(value, paddle.full([], False, "bool"))


def _packed(slot: Slot, values: list[Value]) -> Value | None:
    if slot.is_list:
        return lists.pack(values)
    return values[0] if values else None
