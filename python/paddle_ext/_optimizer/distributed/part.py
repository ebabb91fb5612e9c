"""Who holds what of a model. The partitioner and fleet's hybrid parallelism both say it so."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .ranks import Ranks

Box = tuple[tuple[int, int], ...]  # the start and the end in each dimension


@dataclass(frozen=True)
class Region:
    """Where this rank's piece lies in a tensor."""

    whole: tuple[int, ...]
    box: Box
    is_copy: bool  # an earlier part holds the same piece
    index: int = 0  # of the tensor among the model's; experts are counted by themselves
    replicas: tuple[int, ...] | None = None  # among everyone, if not the optimizer's own ranks


@dataclass(frozen=True)
class Part:
    everyone: Ranks  # of all parts; the optimizer's own ranks are the replicas of this one
    group_id: int | None  # has one rank from each part; None if there is only one
    regions: Mapping[str, Region]  # by the parameter's name
    layout: str  # equal for two jobs that cut a model alike
    model_size: int = 0  # bounds the indices; 0 if all parts train pieces of the same, in order
    experts: bool = False  # they have other replicas than the rest, and so a part of their own

    def attributes(self, names: Sequence[str]) -> dict[str, Any]:
        """Who holds what, as the update op of the parameters with these names takes it."""
        if self.group_id is None:
            return {}
        regions = [self.regions[name] for name in names]
        held = {region.index: index for index, region in enumerate(regions)}
        return {
            "part_group_id": self.group_id,
            "model_params": [held.get(index, -1) for index in range(self.model_size)],
            "copies": [index for index, region in enumerate(regions) if region.is_copy],
        }
