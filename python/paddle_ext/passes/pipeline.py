"""The passes that a trace goes through, in their order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from paddle_ext import _pir

from . import fusions, products
from .fusions.report import describe_products
from .recompute import traced as recomputing

# Paddle adds the backward pass between the two. An export or an evaluation has only the first.
Stage = Literal["forward", "backward"]


@dataclass
class Target:
    """What a pass is given. It keeps this up to date for the next."""

    program: _pir.Program
    results: Sequence[_pir.Value]
    inputs: Sequence[_pir.Value] = ()  # the call's, and then one for each of `captured`
    captured: Sequence[Any] = ()  # the weights and the other tensors that the function reaches
    trains: bool = False
    forward_end: int = 0  # this and the rest belong to the backward stage
    result_gradients: Sequence[_pir.Value] = ()
    gradients: list[Any] = field(default_factory=list)  # of `inputs`, each of which may be None
    read_again: set[str] = field(default_factory=set)  # inputs that must not change until then


class Pass(NamedTuple):
    name: str  # of its option in `to_static`, and of its report
    stage: Stage
    run: Callable[[Target, Any], object]  # takes the option's value, and returns any report


def _fuse(target: Target, choice: fusions.Choice) -> fusions.FusionReport:
    report = fusions.apply(target.program, choice.rules(for_trace=True), target.results)
    target.results = [_pir.current(target.program, result) for result in target.results]
    return report


def _replace_products(target: Target, choice: fusions.Choice) -> fusions.FusionReport | None:
    """Late, so that the patterns and the sharding rules need to know only Paddle's products."""
    if not choice.others:
        return None
    outcomes = products.replace_products(target.program, target.results)
    target.results = [_pir.current(target.program, result) for result in target.results]
    return describe_products(outcomes)


def _trim_gradients(target: Target, choice: fusions.Choice) -> None:
    if choice.others:
        fusions.formula.release_unread_inputs(
            target.program.global_block().ops[target.forward_end :]
        )


def _recompute(target: Target, settings: recomputing.Settings) -> recomputing.RecomputeReport:
    report, target.forward_end, target.read_again = recomputing.recompute_traced(
        target.program, settings, target.forward_end, target.result_gradients
    )
    return report


PASSES = (
    Pass("fuse", "forward", _fuse),
    Pass("partition", "forward", lambda target, partitioner: partitioner.forward(target)),
    Pass("fuse", "forward", _replace_products),
    Pass("gather", "forward", lambda target, gatherer: gatherer.forward(target)),
    Pass("partition", "backward", lambda target, partitioner: partitioner.backward(target)),
    Pass("fuse", "backward", _trim_gradients),
    Pass("recompute", "backward", _recompute),
    Pass("gather", "backward", lambda target, gatherer: gatherer.backward(target)),
    Pass("partition", "backward", lambda target, partitioner: partitioner.sum_gradients(target)),
)


def run(stage: Stage, target: Target, options: object, reports: object) -> None:
    """Runs that stage's passes. Each has an attribute in `options`, and one in `reports`."""
    for each in PASSES:
        option = getattr(options, each.name) if each.stage == stage else None
        if option and (report := each.run(target, option)) is not None:
            earlier = getattr(reports, each.name, None)
            setattr(reports, each.name, report if earlier is None else earlier + report)
