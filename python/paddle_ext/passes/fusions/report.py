"""What the fusions did. It holds no part of the program, so it may outlive that."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from paddle_ext import _pir
from paddle_ext._pir.match.search import Found

from ..products import Outcome


@dataclass(frozen=True)
class Fused:
    """Ops that were replaced with one. `where` is the file and line that built them."""

    kind: str
    where: str
    shape: tuple[int, ...]  # of its first input
    begin_norm_axis: int | None  # None where the op has no such argument
    epsilon: float | None
    has_scale: bool
    has_bias: bool
    note: str = ""

    def __str__(self) -> str:
        text = f"{self.kind} at {self.where}: {list(self.shape)}"
        text += "" if self.begin_norm_axis is None else f" from axis {self.begin_norm_axis}"
        text += "" if self.epsilon is None else f", epsilon {self.epsilon:g}"
        text += ", scale" * self.has_scale + ", bias" * self.has_bias
        return text + f" ({self.note})" * bool(self.note)


@dataclass(frozen=True)
class Skipped:
    """Ops that came close to a fusion but were left alone, and why."""

    kind: str
    where: str
    reason: str

    def __str__(self) -> str:
        return f"{self.kind} at {self.where}: {self.reason}"


@dataclass(frozen=True)
class FusionReport:
    """What a pass fused and what it skipped. Print it to read it."""

    fused: list[Fused] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    name: str = "fuse"  # of the pass

    def __add__(self, later: FusionReport) -> FusionReport:
        return FusionReport(self.fused + later.fused, self.skipped + later.skipped, self.name)

    def __str__(self) -> str:
        lines = [f"{self.name}: {len(self.fused)} fused, {len(self.skipped)} skipped"]
        for verb, entries in (("fused", self.fused), ("skipped", self.skipped)):
            for text, count in Counter(map(str, entries)).items():  # as from a stack of layers
                lines.append(f"  {verb} {text}" + f" ({count} times)" * (count > 1))
        return "\n".join(lines)


def describe(found: list[Found]) -> FusionReport:
    report = FusionReport()
    for each in found:
        kind, where = each.rule.name, _pir.where(each.anchor.op)
        if each.candidate is None:
            report.skipped.append(Skipped(kind, where, str(each.refusal)))
            continue
        inputs = each.candidate.inputs
        shape = tuple(inputs[next(iter(each.candidate.tensors or inputs))].shape)
        axis, epsilon = each.settings.get("begin_norm_axis"), each.settings.get("epsilon")
        extras = "scale" in inputs, "bias" in inputs
        report.fused.append(Fused(kind, where, shape, axis, epsilon, *extras, each.note))
    return report


def describe_products(outcomes: list[Outcome]) -> FusionReport:
    report = FusionReport()
    for where, shape, has_bias, reason in outcomes:
        if reason:
            report.skipped.append(Skipped("product", where, reason))
        else:
            report.fused.append(Fused("product", where, shape, None, None, False, has_bias))
    return report
