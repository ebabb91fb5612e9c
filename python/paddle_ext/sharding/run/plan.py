"""What `partition` returns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_ext._host import Array, numpy_dtype
from paddle_ext._optimizer.distributed.ranks import dygraph
from paddle_ext._pir.dataflow import Tensor

from ..emit.program import MAX_SEED, SEED, RankProgram
from ..mesh import NOMINAL_SIZE, Mesh, Sharding, show
from ..rules import Rules
from ..stages import lower, propagate
from ..stages.read import MarkedGraph
from ..stages.source import Source
from ..stages.training import Fused
from ..steps import Steps
from . import optimizer
from .job import Job
from .stored import Stored


class Stages(NamedTuple):
    graph: MarkedGraph
    rules: Rules
    shardings: propagate.Shardings
    explicit: Steps
    lowered: Steps


class Plan:
    """How a mesh runs a program. Every rank calls the same methods with the same arguments.

    Attributes:
        collectives: Those of one run, in order.
    """

    def __init__(
        self, mesh: Mesh, source: Source, stages: Stages, startup: Any, fused: Fused | None
    ) -> None:
        self._mesh, self._source, self._stages, self._startup = mesh, source, stages, startup
        sources = {tensor: stages.shardings[tensor] for tensor in stages.graph.inputs}
        self._state = {t: sharding for t, sharding in sources.items() if t.persistent}
        self._feeds = {t: sharding for t, sharding in sources.items() if not t.persistent}
        self.collectives: list[lower.Collective] = lower.collectives(stages.lowered, mesh)
        if fused:
            replicas = mesh.replicating(self._state.values())
            self.collectives += optimizer.collectives(fused, stages.lowered, replicas, mesh)

        self._initialized = fused is None
        self._is_running = sorted(mesh.ranks) == list(range(dist.get_world_size()))
        if self._is_running:
            self._job = job = Job(mesh)
            graph, steps = stages.graph, stages.lowered
            self._local = local = RankProgram(graph, steps, mesh, job.rank, job.group_id)
            values = {
                piece.tensor: value
                for piece, value in local.values.items()
                if piece.sharding == stages.shardings[piece.tensor] and not piece.partial
            }
            source.link(local.program, local.fetches, graph, values)
            self._stored = Stored(self._state, job)
            self._optimizer_startup = fused and optimizer.add(fused, self._state, local, job)
        if dist.get_world_size() > 1:
            self._require_ranks()

    @property
    def program(self) -> paddle.static.Program:
        """This rank's program, for `passes.recompute_layers`."""
        self._require_ranks()
        return self._local.program

    def initialize(self, executor: paddle.static.Executor) -> None:
        """Runs the startup program, and keeps this rank's shard of the first rank's values."""
        self._source.warn_of_late_optimizer(self.program)
        self._stored.initialize(executor, self._startup)
        if self._optimizer_startup is not None:
            executor.run(self._optimizer_startup)
        self._initialized = True

    def run(
        self, executor: paddle.static.Executor, feed: Mapping[str, Any] | None = None
    ) -> list[Array]:
        """Takes whole arrays by name, and returns the whole of each tensor in `fetch_list`."""
        self._source.warn_of_late_optimizer(self.program)
        job, local = self._job, self._local
        pieces = {
            tensor.name: job.piece_of(self._fed(feed or {}, tensor, cut), cut)
            for tensor, cut in self._feeds.items()
        }
        if not self._initialized:
            raise RuntimeError("the optimizer has no state yet; call plan.initialize first")
        self._stored.require_pieces()
        if local.seed is not None:
            with dygraph():
                drawn = paddle.randint(1, MAX_SEED, [1], "int32").numpy()
            pieces[SEED] = job.everyone.from_first(drawn)
        with local.explaining_errors():
            results = executor.run(local.program, feed=pieces, fetch_list=local.fetches)
        return [
            job.joined(np.asarray(result), piece.tensor.shape, piece.sharding)
            for result, piece in zip(results, self._stages.lowered.fetches, strict=True)
        ]

    def state_dict(self) -> dict[str, Array]:
        """The whole of each parameter and other persistent tensor of the program, by name."""
        self._require_ranks()
        return self._stored.read()

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """After `initialize`, sets some or all tensors of `state_dict` from whole arrays."""
        self._require_ranks()
        self._stored.write(state_dict)

    def stage(self, name: str) -> str:
        """The output of a stage, to read: "rules", "propagation", "reshards" or "lowering"."""
        _, rules, shardings, explicit, lowered = self._stages
        lines: dict[str, Iterable[str]] = {
            "rules": (f"{node}: {rule.note or rule}" for node, rule in rules.items()),
            "propagation": (f"{t.name} {list(t.shape)} {show(s)}" for t, s in shardings.items()),
            "reshards": map(str, explicit.steps),
            "lowering": map(str, lowered.steps),
        }
        if name not in lines:
            raise ValueError(f"name must be one of {tuple(lines)}, got {name!r}")
        return "\n".join(lines[name])

    def __str__(self) -> str:
        lines = [f"Plan for the mesh {self._mesh}"]
        cut = {t: sharding for t, sharding in (self._feeds | self._state).items() if any(sharding)}
        rows = [(t.name, str(list(t.shape)), show(sharding)) for t, sharding in cut.items()]
        lines += table(f"{len(rows)} sharded feeds and parameters", rows)
        return "\n".join(lines + tell_of(self.collectives, self._stages.rules, self._stages.graph))

    def _require_ranks(self) -> None:
        if not self._is_running:
            sharded = [t for t, s in (self._feeds | self._state).items() if any(s)]
            sharded += [t for t, s in self._stages.shardings.items() if any(s)]
            subject = f"'{sharded[0].name}' is sharded" if sharded else "the program is planned"
            ranks = self._mesh.ranks
            raise ValueError(
                f"{subject} on a mesh ({self._mesh}) of {len(ranks)} ranks, numbered {min(ranks)} "
                f"to {max(ranks)}, but the world size is {dist.get_world_size()}. Start one "
                "process for each with paddle.distributed.launch"
            )

    def _fed(self, feed: Mapping[str, Any], tensor: Tensor, sharding: Sharding) -> Array:
        name, shape, dtype = tensor.name, tensor.shape, numpy_dtype(tensor.dtype)
        if name not in feed:
            raise ValueError(f"feed lacks '{name}'")
        values = np.asarray(feed[name])
        if isinstance(feed[name], (int, float, list, tuple)) and tensor.dtype != "bfloat16":
            fits = np.can_cast(values.dtype, dtype, "same_kind")
            values = values.astype(dtype) if fits else values
        sizes = zip(shape, values.shape, strict=False)
        if values.ndim != len(shape) or any(size not in (-1, given) for size, given in sizes):
            raise ValueError(
                f"feed '{name}' has shape {list(values.shape)}, but the program takes "
                f"{list(shape)}. Give every rank the whole array"
            )
        if values.dtype != dtype:
            raise ValueError(
                f"feed '{name}' is {values.dtype}, but the program takes {tensor.dtype}"
            )
        for dim, (size, given, axes) in enumerate(zip(shape, values.shape, sharding, strict=True)):
            if size < 0 and axes and (given % self._mesh.count(axes) or not given):
                raise ValueError(
                    f"feed '{name}' has size {given} in dimension {dim}, which is not a multiple "
                    f"of its {self._mesh.count(axes)} pieces. Only a size that the program "
                    "declares can be cut unevenly"
                )
        return values


def tell_of(
    collectives: Sequence[lower.Collective], rules: Rules, graph: MarkedGraph, when: str = " in all"
) -> list[str]:
    """The lines of a plan that say what is sent, and what could not be divided."""
    total = sum(call.bytes for call in collectives)
    calls = [(c.kind, "*".join(c.axes), f"{c.bytes:,} bytes", c.cause) for c in collectives]
    noun = "collective" if len(calls) == 1 else "collectives"
    lines = table(f"{len(calls)} {noun} of {total:,} bytes{when}", calls)
    reasons = Counter((node.kind, rule.note) for node, rule in rules.items() if rule.note)
    lines += [
        f"{kind} runs replicated{f' {count} times' * (count > 1)}: {reason}"
        for (kind, reason), count in reasons.items()
    ]
    lines += graph.notes
    if any(-1 in tensor.shape for tensor in graph.inputs):
        lines.append(f"In the bytes, an unknown size counts as {NOMINAL_SIZE}")
    return lines


def table(title: str, rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    body = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return [title + ":" * bool(rows), *body]
