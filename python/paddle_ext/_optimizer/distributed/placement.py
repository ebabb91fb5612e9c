"""Finds out who holds what of a dygraph model, from fleet's grid and the marks on parameters.

Every rank describes its parameters, and all draw the same conclusions from all descriptions.
"""

from __future__ import annotations

import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from paddle_ext import _groups, _host

from ..integrations import fleet
from ..arguments.groups import Member
from .part import Part, Region
from .ranks import Ranks
from ..arguments.settings import Settings
from ..buffers.state import Recipe


class _Claim(NamedTuple):
    """A rank's word on one of its parameters."""

    tensor: str  # equal for all pieces and copies of one tensor of the model
    name: str
    expert: bool
    trained: bool
    axis: int | None  # along which tensor parallelism cuts it
    shape: list[int]
    facts: str  # what else they must have in common
    checksum: int | None  # where replicas cannot be told from other experts by anything else


class _Holder(NamedTuple):
    piece: int
    replicas: list[list[int]]  # of the other parameters, and of the experts
    settings: list[str]
    claims: list[_Claim]


def recipes(
    settings: Settings,
    everyone: Ranks,
    parent: _groups.Group,
    grid: fleet.Grid,
    members: Sequence[Member],
) -> list[Recipe]:
    """Collective. A recipe for each kind of replicas that this rank has parameters of."""
    if everyone.size == 1:
        return [Recipe(settings, everyone, tuple(members))]
    claims = everyone.together(lambda: _claims(grid, members))
    if not any(everyone.gather(grid.cuts_model or any(claim.expert for claim in claims))):
        return [Recipe(settings, everyone, tuple(members))]
    everyone.together(lambda: _require_divisible(settings, everyone, members))

    replicas = [list(map(parent.members.index, r)) for r in (grid.replicas, grid.expert_replicas)]
    gathered = everyone.gather(_Holder(grid.piece, replicas, settings.describe(), claims))
    holders = [_Holder._make([*rest, list(map(_Claim._make, own))]) for *rest, own in gathered]
    _require_alike_replicas(holders)
    regions, sizes = _regions(holders, everyone.rank, grid.pieces)
    layout = f"fleet {[(holder.piece, holder.replicas) for holder in holders]}"

    def group_of(ranks: Sequence[int]) -> int:
        if len(ranks) == everyone.size:
            return parent.id
        return parent.subgroup([parent.members[rank] for rank in ranks])

    result = []
    for expert, ranks in zip((False, True), replicas, strict=True):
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
        is_cut = len(parts) > 1 and everyone.rank in parts
        part = Part(everyone, group_of(parts) if is_cut else None, regions, layout, sizes[expert])
        result.append(Recipe(settings, same, (), part, experts=expert).with_members(members))
    return result


def _claims(grid: fleet.Grid, members: Sequence[Member]) -> list[_Claim]:
    params = [member.handle for member in members]
    shared = fleet.shared_between_stages(params) if grid.stages > 1 else {}
    unsure = len(grid.expert_replicas) > 1 and not grid.syncs_experts
    claims, counts = [], Counter[bool]()
    for member, param in zip(members, params, strict=True):
        kind = f"expert {grid.expert}'s parameter" if member.expert else "parameter"
        tensor = shared.get(id(param), f"{kind} {counts[member.expert]} of stage {grid.stage}")
        counts[member.expert] += 1
        axis = _cut_axis(grid, member)
        if axis is None and member.distributed:
            tensor += f" on tensor-parallel rank {grid.piece}"
        checksum = None
        if member.expert and unsure:
            checksum = zlib.crc32(_host.view(param).tobytes())
        facts = f"{member.dtype}, {member.role}"
        shape = list(member.shape)
        claims.append(
            _Claim(tensor, member.name, member.expert, member.trained, axis, shape, facts, checksum)
        )
    return claims


def _cut_axis(grid: fleet.Grid, member: Member) -> int | None:
    if not member.distributed:
        return None
    axis = getattr(member.handle, "split_axis", None)
    # Mixtures of experts use the mark for whole tensors that no other rank has.
    if axis is None and (member.expert or hasattr(member.handle, "expert")) and grid.by_fleet:
        return None
    if not grid.by_fleet and not member.expert:
        raise ValueError(
            f"'{member.name}' is marked is_distributed, but no ranks are known to hold its other "
            "pieces. Call fleet.init first, and leave out group="
        )
    if grid.pieces == 1:
        return None
    if not -len(member.shape) <= (axis or 0) < len(member.shape):
        raise ValueError(
            f"'{member.name}' of shape {list(member.shape)} has no axis {axis or 0} to cut"
        )
    return (axis or 0) % len(member.shape)


def _require_divisible(settings: Settings, everyone: Ranks, members: Sequence[Member]) -> None:
    where = "when ranks hold different stages, pieces or experts"
    if everyone.nshards != everyone.size:
        raise ValueError(f"leave out nproc_per_node {where}")
    if not settings.clip_after_allreduce:
        raise ValueError(f"clip_after_allreduce must be True {where}")
    name, count = Counter(member.name for member in members).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{count} parameters are named '{name}', but names must differ {where}")


def _require_alike_replicas(holders: Sequence[_Holder]) -> None:
    """Before any weight is broadcast, which checks only its own group."""

    def describe(holder: _Holder, expert: bool) -> list[str]:
        own = (claim for claim in holder.claims if claim.expert == expert)
        return [f"{c.tensor} as {c.shape} ({c.facts})" for c in own]

    def checksums(holder: _Holder) -> list[int | None]:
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


def _regions(
    holders: Sequence[_Holder], rank: int, pieces: int
) -> tuple[dict[str, Region], Counter[bool]]:
    """This rank's by name, and how many tensors the model has that are, or are not, experts."""
    by_tensor: dict[str, dict[int, _Claim]] = defaultdict(dict)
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
            whole, box, piece = list(own.shape), [(0, size) for size in own.shape], 0
            if (axis := own.axis) is not None:
                lengths, piece = (
                    [claims[firsts[i]].shape[axis] for i in range(pieces)],
                    holders[rank].piece,
                )
                whole[axis], box[axis] = (
                    sum(lengths),
                    (sum(lengths[:piece]), sum(lengths[: piece + 1])),
                )
            replicas = tuple(holders[rank].replicas[own.expert])
            is_copy = firsts[piece] not in replicas
            regions[own.name] = Region(
                tuple(whole), tuple(box), is_copy, counts[own.expert], replicas
            )
        counts[sample.expert] += 1
    return regions, counts


def _outline(claim: _Claim) -> str:
    """What all pieces of a tensor have in common."""
    shape: list[Any] = ["cut" if i == claim.axis else size for i, size in enumerate(claim.shape)]
    return f"{claim.tensor} as {shape} ({claim.facts})"
