"""Divides a pass into visits: stretches of ops for which one layer's weights are gathered once."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from paddle_ext import _pir


class Touch(NamedTuple):
    """An op reads a weight, or has computed a term of its gradient."""

    position: int
    layer: str
    weight: int
    term: _pir.Value | None = None
    recomputes: bool = False  # so a gradient op is going to need the weight too


@dataclass
class Visit:
    layer: str
    touches: list[Touch] = field(default_factory=list)

    @property
    def reads(self) -> list[Touch]:
        return [touch for touch in self.touches if touch.term is None]

    @property
    def terms(self) -> list[Touch]:
        return [touch for touch in self.touches if touch.term is not None]


def find_visits(touches: Iterable[Touch]) -> list[Visit]:
    """A visit ends once two other layers have been touched, as between a tied weight's two uses.

    One is no sign of an end, since a fused op may join the work of two neighbours.
    """
    visits: list[Visit] = []
    current: dict[str, tuple[Visit, set[str]]] = {}  # with the layers touched since, by layer
    for touch in sorted(touches, key=lambda touch: touch[:3]):
        if touch.layer not in current:
            visits.append(visit := Visit(touch.layer))
            current[touch.layer] = visit, set()
        visit, since = current[touch.layer]
        visit.touches.append(touch)
        since.clear()
        for layer, (visit, since) in list(current.items()):
            since.update({touch.layer} - {layer})
            if len(since) > 1 and not visit.touches[-1].recomputes:
                del current[layer]
    return visits
