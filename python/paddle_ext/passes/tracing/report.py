"""What `to_static` is asked to do, and what it did."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from .. import fusions
from ..recompute import traced as recomputing

# Paddle hands its keyword arguments on to each copy of a function, and to each trace.
OPTIONS = "paddle_ext_options"


class UntraceableError(Exception):
    """A trace cannot stand in for this call, though it may for others. The message says why."""


@dataclass(frozen=True)
class Options:
    fuse: fusions.Choice
    recompute: recomputing.Settings | None
    stock: dict[str, Any]  # what Paddle's own `to_static` made of its arguments
    partition: Any = None  # the `Partitioner` of `sharding.parallelize`
    gather: Any = None  # and its `Gatherer`, if it shards the parameters

    def without_budget(self, feed_shapes: dict[str, Any] | None = None) -> Options:
        """For a trace of other sizes, or of less of the model, than the user has described."""
        recompute = self.recompute and replace(self.recompute, budget=None, feed_shapes=feed_shapes)
        return replace(self, recompute=recompute)

    def for_export(self) -> Options:
        """A saved program has no fusion but the norms, so that it needs no other op to load."""
        return replace(self, fuse=replace(self.fuse, others=False))


@dataclass
class Reports:
    """What the passes did to one traced program. None where a pass has not run."""

    fuse_norms: fusions.FusionReport | None = None
    recompute: recomputing.RecomputeReport | None = None
    part: str = ""  # the sublayer's name, if the model runs in parts
    not_traced: str | None = None  # why there is no program
    fuse: fusions.FusionReport | None = None  # every fusion, the norms included
    partition: Any = None  # the plan, under `sharding.parallelize`
    gather: Any = None  # what its `shard_parameters=True` sends

    def __str__(self) -> str:
        if self.not_traced:
            return f"{self.part or 'The whole'} was not traced: {self.not_traced}"
        done = [
            report
            for report in (self.partition, self.gather, self.fuse, self.recompute)
            if report is not None
        ]
        heading = f"{self.part}:\n" if self.part else ""
        return heading + ("\n".join(map(str, done)) or "No pass has run.")
