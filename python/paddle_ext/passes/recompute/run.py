"""Runs the stages in turn: detect, plan, predict, rewrite."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from paddle_ext import _pir

from . import detect, memory, rewrite, sizes
from .boundaries import between_values
from .plan import Plan, make_plans
from .report import LayerReport, RecomputeReport, show_bytes
from .training_graph import TrainingGraph


@dataclass(frozen=True)
class Settings:
    policy: str = "layer"
    budget: float | None = None
    boundaries: Sequence[Any] | None = None
    feed_shapes: Mapping[str, Sequence[int]] | None = None

    def __post_init__(self) -> None:
        if self.policy not in ("layer", "selective"):
            raise ValueError(f"policy must be 'layer' or 'selective', got {self.policy!r}")
        budget: object = self.budget
        if isinstance(budget, bool) or not isinstance(budget, (numbers.Real, type(None))):
            raise TypeError(f"budget must be a number of bytes, got {budget!r}")
        if self.budget is not None and not self.budget > 0:
            raise ValueError(f"budget must be positive, got {budget!r}")
        if not isinstance(self.boundaries, (list, tuple, type(None))):
            raise TypeError(f"boundaries must be a list, got a {type(self.boundaries).__name__}")
        if not isinstance(self.feed_shapes, (Mapping, type(None))):
            raise TypeError("feed_shapes must map the names of feeds to their shapes")


def recompute_layers(
    program: _pir.Program,
    policy: Literal["layer", "selective"] = "layer",
    *,
    budget: float | None = None,
    boundaries: Sequence[Any] | None = None,
    feed_shapes: Mapping[str, Sequence[int]] | None = None,
) -> RecomputeReport:
    """Keeps only each transformer layer's input, and computes the rest again in its backward.

    Call it once, after the backward pass has been added. The gradients keep their bits.

    Args:
        policy: "layer" drops all that is inside a layer, "selective" only attention's matrices.
        budget: Bytes that a step may allocate. Only the cheapest layers that reach it are
            recomputed. If none do, a `ValueError` gives the lowest peak, and nothing changes.
        boundaries: In place of detection, each layer's input and then the last one's output, or
            an (input, output) pair for each layer.
        feed_shapes: The shapes to predict for, by the names of feeds with dynamic sizes. The
            program still runs with any.
    """
    _pir.require_program(program, "recompute_layers")
    settings = Settings(policy, budget, boundaries, feed_shapes)
    if not _pir.has_backward(program):
        raise ValueError(
            "recompute_layers needs the backward pass: call it after optimizer.minimize, "
            "append_backward or gradients. With the partitioner, pass optimizer= to partition, "
            "and then call it on plan.program"
        )
    _pir.settle(program)
    graph = TrainingGraph(program)
    if any(node.kind in rewrite.ADDED_KINDS for node in graph.nodes):
        raise ValueError(
            "recompute_layers has already rewritten this program. "
            "To try other settings, build it again, or clone it before the first call"
        )
    _pir.warn_if_partitioned(program, "recompute_layers", "Call it on plan.program")
    spans = None if boundaries is None else between_values(program, graph, boundaries)
    advice = "boundaries=[x0, x1, ..., xn], each layer's input and then the last one's output"
    return run(graph, spans, settings, advice)


def run(
    graph: TrainingGraph, spans: list[range] | None, settings: Settings, advice: str
) -> RecomputeReport:
    unknown = sizes.resolve(graph, settings.feed_shapes or {})
    layers = detect.find_layers(graph, spans)
    if not layers:
        _pir.warn(
            "recompute found no transformer layer outside if and while, and changed nothing. "
            f"Give the layers by hand: {advice}"
        )
        return RecomputeReport()
    plans = make_plans(graph, layers, selective=settings.policy == "selective")
    chosen: Sequence[Plan] = [plan for plan in plans if plan.steps]
    if settings.budget is not None:
        if unknown:
            raise ValueError(f"a budget needs a prediction, but there is none: {unknown}")
        chosen = memory.within_budget(graph, chosen, settings.budget)
    before, after = memory.simulate(graph, ()), memory.simulate(graph, chosen)
    if settings.budget is not None and after.peak > settings.budget:
        raise ValueError(
            f"a budget of {show_bytes(int(settings.budget))} cannot be met: the lowest predicted "
            f"peak with policy='{settings.policy}' is {after.peak} bytes "
            f"({show_bytes(after.peak)}), from {show_bytes(before.peak)}"
        )
    rewrite.apply(graph, chosen)
    saved = dict(zip(map(id, chosen), memory.savings(chosen, before, after), strict=True))
    entries = [
        LayerReport(
            plan.layer.ops,
            len(plan.layer.attentions),
            recomputed=id(plan) in saved,
            saved_bytes=None if unknown else saved.get(id(plan), 0),
            kept=tuple(sorted(plan.kept)),
        )
        for plan in plans
    ]
    if unknown:
        return RecomputeReport(entries, unknown_sizes=unknown)
    return RecomputeReport(entries, before.peak, after.peak)
