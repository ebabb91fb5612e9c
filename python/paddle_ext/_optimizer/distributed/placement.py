"""Who holds what of a model, which the partitioner and fleet's parallelism both say as a `Part`.

In dygraph it follows from a mesh, or from fleet's grid and the marks on parameters. With fleet,
every rank describes its parameters, and all draw the same conclusions from all descriptions.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

import paddle.distributed as dist

from paddle_ext import _groups, _host

from ..arguments.groups import ParamInfo, is_distributed
from ..arguments.settings import Settings
from .grid import Grid, shared_between_stages
from .layout import Box, Division, layout_of
from .ranks import Ranks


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
        if self.group_id is None:  # it still needs the op that can cut a step in two
            return {"part_group_id": -1}
        regions = [self.regions[name] for name in names]
        held = {region.index: index for index, region in enumerate(regions)}
        return {
            "part_group_id": self.group_id,
            "model_params": [held.get(index, -1) for index in range(self.model_size)],
            "copies": [index for index, region in enumerate(regions) if region.is_copy],
        }


def whole_box(shape: Sequence[int]) -> Box:
    return tuple((0, size) for size in shape)


class Claim(NamedTuple):
    """A rank's word on one of its parameters."""

    tensor: str  # equal for all pieces and copies of one tensor of the model
    name: str
    expert: bool
    trained: bool
    axis: int | None  # along which tensor parallelism cuts it
    shape: list[int]
    facts: str  # what else they must have in common
    checksum: int | None = None  # if nothing else tells an expert's replica from another expert


class Holder(NamedTuple):
    """What one rank holds."""

    piece: int
    replicas: list[list[int]]  # of the other parameters, and of the experts
    settings: list[str]
    claims: list[Claim]


def divide(
    settings: Settings,
    everyone: Ranks,
    parent: _groups.Group,
    grid: Grid,
    params: Sequence[ParamInfo],
) -> list[tuple[Ranks, Part | None]]:
    """Collective. The replicas and the part of this rank's parameters, and those of its experts."""
    if everyone.size == 1:
        return [(everyone, None)]
    if grid.division:
        return [_by_mesh(settings, everyone, grid.division, params)]
    claims = everyone.together(lambda: _claims(grid, params))
    if not any(everyone.gather(grid.cuts_model or any(claim.expert for claim in claims))):
        return [(everyone, None)]
    everyone.together(lambda: _require_divisible(settings, everyone, params))

    holders = gather_holders(everyone, grid, claims, settings.describe())
    _require_alike_replicas(holders)
    regions, sizes = find_regions(holders, everyone.rank, grid.pieces)

    def group_of(ranks: Sequence[int]) -> int:
        if len(ranks) == everyone.size:
            return parent.id
        return parent.subgroup([parent.members[rank] for rank in ranks])

    result: list[tuple[Ranks, Part | None]] = []
    for expert, ranks in zip((False, True), holders[everyone.rank].replicas, strict=True):
        if not any(claim.expert == expert for claim in claims):
            continue
        place = ranks.index(everyone.rank)
        same = Ranks(place, len(ranks), len(ranks), (group_of(ranks),))
        parts = [
            rank
            for rank, holder in enumerate(holders)
            if holder.replicas[expert].index(rank) == place
            and any(claim.expert == expert and claim.trained for claim in holder.claims)
        ]
        others = group_of(parts) if len(parts) > 1 and everyone.rank in parts else None
        result.append(
            (same, Part(everyone, others, regions, describe_layout(holders), sizes[expert], expert))
        )
    return result


def region_by_mesh(tensor: Any, index: int = 0) -> Region | None:
    """None unless `sharding.parallelize` has placed it."""
    layout = layout_of(tensor)
    return Region(layout.whole, layout.box, layout.is_copy, index) if layout else None


def _by_mesh(
    settings: Settings, everyone: Ranks, division: Division, params: Sequence[ParamInfo]
) -> tuple[Ranks, Part]:
    everyone.together(lambda: _require_divisible(settings, everyone, params))
    regions = {p.name: r for i, p in enumerate(params) if (r := region_by_mesh(p.handle, i))}
    own = [f"a {p.dtype}{list(regions[p.name].whole)} parameter ({p.role})" for p in params]
    described = everyone.gather([*settings.describe(), *own])
    for rank, theirs in enumerate(described):
        _require_equal(rank, theirs, 0, described[0])
    part = Part(everyone, division.parts.ring_ids[0], regions, division.description, len(params))
    return division.replicas, part


def gather_holders(
    everyone: Ranks, grid: Grid, claims: Sequence[Claim], settings: Sequence[str] = ()
) -> list[Holder]:
    """Collective. Ranks are numbered among `everyone`."""
    replicas = (grid.replicas, grid.expert_replicas)
    gathered = everyone.gather([dist.get_rank(), grid.piece, replicas, settings, claims])
    place = {rank: index for index, (rank, *_) in enumerate(gathered)}
    return [
        Holder(
            piece, [[place[r] for r in ranks] for ranks in kinds], facts, [Claim(*c) for c in own]
        )
        for _, piece, kinds, facts, own in gathered
    ]


def describe_layout(holders: Sequence[Holder]) -> str:
    return f"fleet {[(holder.piece, holder.replicas) for holder in holders]}"


def _claims(grid: Grid, params: Sequence[ParamInfo]) -> list[Claim]:
    shared = shared_between_stages([param.handle for param in params]) if grid.stages > 1 else {}
    claims, counts = [], Counter[bool]()
    for param in params:
        kind = f"expert {grid.expert}'s parameter" if param.expert else "parameter"
        tensor = shared.get(
            id(param.handle), f"{kind} {counts[param.expert]} of stage {grid.stage}"
        )
        counts[param.expert] += 1
        axis = cut_axis(grid, param.handle, expert=param.expert)
        if axis is None and param.distributed:
            tensor += f" on tensor-parallel rank {grid.piece}"
        checksum = (
            _host.checksum(param.handle) if param.expert and grid.experts_may_differ else None
        )
        facts, shape = f"{param.dtype}, {param.role}", list(param.shape)
        claims.append(
            Claim(tensor, param.name, param.expert, param.trained, axis, shape, facts, checksum)
        )
    return claims


def cut_axis(grid: Grid, tensor: Any, *, expert: bool) -> int | None:
    if not is_distributed(tensor):
        return None
    axis, shape = getattr(tensor, "split_axis", None), list(tensor.shape)
    # Mixtures of experts use the mark for whole tensors that no other rank has.
    if axis is None and (expert or hasattr(tensor, "expert")) and grid.by_fleet:
        return None
    if not grid.by_fleet and not expert:
        raise ValueError(
            f"'{tensor.name}' is marked is_distributed, but no ranks are known to hold its other "
            "pieces. Call fleet.init first, and leave out group="
        )
    if grid.pieces == 1:
        return None
    if not -len(shape) <= (axis or 0) < len(shape):
        raise ValueError(f"'{tensor.name}' of shape {shape} has no axis {axis or 0} to cut")
    return (axis or 0) % len(shape)


def _require_divisible(settings: Settings, everyone: Ranks, params: Sequence[ParamInfo]) -> None:
    where = "when ranks hold different stages, pieces or experts"
    if everyone.nshards != everyone.size:
        raise ValueError(f"leave out nproc_per_node {where}")
    if not settings.clip_after_allreduce:
        raise ValueError(f"clip_after_allreduce must be True {where}")
    name, count = Counter(param.name for param in params).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{count} parameters are named '{name}', but names must differ {where}")


def _require_alike_replicas(holders: Sequence[Holder]) -> None:
    """Before any weight is broadcast, which checks only its own group."""

    def describe(holder: Holder, expert: bool) -> list[str]:
        own = (claim for claim in holder.claims if claim.expert == expert)
        return [f"{c.tensor} as {c.shape} ({c.facts})" for c in own]

    def checksums(holder: Holder) -> list[int | None]:
        return [claim.checksum for claim in holder.claims if claim.expert]

    for rank, holder in enumerate(holders):
        _require_equal(rank, holder.settings, 0, holders[0].settings)
        for expert in (False, True):
            first = holder.replicas[expert][0]
            _require_equal(rank, describe(holder, expert), first, describe(holders[first], expert))
        if checksums(holder) != checksums(holders[first]):
            raise ValueError(
                f"ranks {first} and {rank} are in one sharding group, and so train the same "
                "experts, but their no_sync parameters differ. Start them from the same weights, "
                "or use ep_degree for experts that differ within that group"
            )


def _require_equal(rank: int, own: Sequence[str], other: int, theirs: Sequence[str]) -> None:
    for one, another in zip_longest(own, theirs, fillvalue="no such parameter"):
        if one != another:
            raise ValueError(
                f"the ranks built different models: rank {rank} has {one}, but rank {other} has "
                f"{another}"
            )


def find_regions(
    holders: Sequence[Holder], rank: int, pieces: int
) -> tuple[dict[str, Region], Counter[bool]]:
    """This rank's by name, and how many tensors the model has that are, or are not, experts."""
    by_tensor: dict[str, dict[int, Claim]] = defaultdict(dict)
    for other, holder in enumerate(holders):
        for claim in holder.claims:
            by_tensor[claim.tensor][other] = claim

    regions, counts = {}, Counter[bool]()
    for claims in by_tensor.values():
        first, sample = next(iter(claims.items()))
        firsts: dict[int, int] = {}  # the first rank that holds each piece
        for other, claim in claims.items():
            _require_equal(other, [_outline(claim)], first, [_outline(sample)])
            firsts.setdefault(0 if claim.axis is None else holders[other].piece, other)
        if sample.axis is not None and len(firsts) != pieces:
            raise ValueError(
                f"only {len(firsts)} of {pieces} ranks hold a piece of {sample.tensor}"
            )
        if own := claims.get(rank):
            whole, box, piece = list(own.shape), list(whole_box(own.shape)), 0
            if (axis := own.axis) is not None:
                piece = holders[rank].piece
                lengths = [claims[firsts[i]].shape[axis] for i in range(pieces)]
                whole[axis] = sum(lengths)
                box[axis] = (sum(lengths[:piece]), sum(lengths[: piece + 1]))
            replicas = tuple(holders[rank].replicas[own.expert])
            is_copy = firsts[piece] not in replicas
            regions[own.name] = Region(
                tuple(whole), tuple(box), is_copy, counts[own.expert], replicas
            )
        counts[sample.expert] += 1
    return regions, counts


def _outline(claim: Claim) -> str:
    """What all pieces of a tensor have in common."""
    shape: list[Any] = ["cut" if i == claim.axis else size for i, size in enumerate(claim.shape)]
    return f"{claim.tensor} as {shape} ({claim.facts})"
