"""What `sharding.parallelize` leaves on each parameter, for the optimizers and the checkpoints."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from .ranks import Ranks

Box = tuple[tuple[int, int], ...]  # the start and the end in each dimension

ATTRIBUTE = "paddle_ext_layout"


@dataclass(frozen=True)
class Division:
    """How a mesh divides a model, as one rank sees it."""

    replicas: Ranks  # they hold the same pieces, and their gradients have yet to be averaged
    replica_ranks: tuple[int, ...]  # numbered as in the job
    parts: Ranks  # one from each set of replicas, so they hold the whole model between them
    description: str  # equal for two jobs that divide a model alike
    batches: tuple[int, int]  # this rank's place along the data axis, and the size of that


@dataclass
class Layout:
    division: Division
    whole: tuple[int, ...]
    box: Box  # of this rank's piece
    is_copy: bool  # an earlier part holds the same piece
    is_averaged_in_step: bool = False  # by an optimizer of ours, so the backward pass need not

    @property
    def is_cut(self) -> bool:
        return tuple(end - start for start, end in self.box) != self.whole


def layout_of(tensor: Any) -> Layout | None:
    layout: Layout | None = getattr(tensor, ATTRIBUTE, None)
    return layout


def is_cut(tensor: Any) -> bool:
    return (layout := layout_of(tensor)) is not None and layout.is_cut


def first_cut(tensors: Iterable[Any]) -> Any:
    return next(filter(is_cut, tensors), None)


def division_of(params: Sequence[Any]) -> Division | None:
    """That of them all, or None if they are not those of a parallelized model."""
    divisions = [layout.division if layout else None for layout in map(layout_of, params)]
    if (first := next(filter(None, divisions), None)) is None:
        return None
    for param, other in zip(params, divisions, strict=True):
        if other is None or (other.replicas, other.parts) != (first.replicas, first.parts):
            raise ValueError(
                f"'{param.name}' is not parallelized as the optimizer's other parameters are. Put "
                "all that you train in one Layer, and give that to sharding.parallelize"
            )
    return first
