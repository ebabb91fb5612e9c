"""Who holds what of all that a checkpoint covers, which is more than the optimizer has placed."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import paddle.distributed as dist

from paddle_ext._optimizer.distributed import placement
from paddle_ext._optimizer.buffers.shard import Shard

from .entries import Entry, live_entries


class Holdings(NamedTuple):
    entries: list[Entry]
    is_divided: bool  # some ranks hold other tensors, or other pieces, than the rest
    layout: str | None  # equal for two jobs that would divide a model alike


def survey(shard: Shard, model: Any, optimizer: Any) -> Holdings:
    """Collective. Reads the marks of the tensors that only the model knows."""
    everyone, part, grid = shard.recipe.everyone, shard.recipe.part, optimizer._grid
    in_graph = isinstance(shard.recipe.members[0].handle, str)
    if everyone.size == 1 or (part and in_graph):  # the partitioner has placed all of them
        entries = everyone.together(lambda: live_entries(shard, model))
        return Holdings(entries, part is not None, part.layout if part else None)

    # Nothing has made sure that such replicas agree, so each rank keeps its own experts.
    is_unsure = len(grid.expert_replicas) > 1 and not grid.syncs_experts
    copy = grid.expert_replicas.index(dist.get_rank()) if is_unsure else 0

    def look() -> tuple[list[Entry], list[Any]]:
        entries = live_entries(shard, model)
        outside = (entry for entry in entries if entry.group is None)
        return entries, [claim for entry in outside if (claim := _claim(entry, optimizer, copy))]

    entries, claims = everyone.together(look)
    own = [dist.get_rank(), grid.piece, [grid.replicas, grid.expert_replicas], claims]
    gathered = everyone.gather(own)
    index = {job_rank: rank for rank, (job_rank, *_) in enumerate(gathered)}
    holders = [
        placement._Holder(
            piece=piece,
            replicas=[[index[rank] for rank in ranks] for ranks in replicas],
            settings=[],
            claims=list(map(placement._Claim._make, theirs)),
        )
        for _, piece, replicas, theirs in gathered
    ]
    layout = part.layout if part else f"fleet {[(h.piece, h.replicas) for h in holders]}"
    if part is None and not any(claim.expert for holder in holders for claim in holder.claims):
        return Holdings(entries, False, layout)

    if is_unsure:
        holders = [h._replace(replicas=[h.replicas[0], [r]]) for r, h in enumerate(holders)]
    regions, _ = placement._regions(holders, everyone.rank, grid.pieces)
    for position, entry in enumerate(entries):
        if entry.group is None and entry.name in regions:
            entries[position] = entry.within(regions[entry.name])
    return Holdings(entries, True, layout)


def _claim(entry: Entry, optimizer: Any, copy: int) -> Any:
    """None for an unmarked buffer, of which every rank saves its own anyway."""
    grid, member = optimizer._grid, optimizer._groups.member(entry.tensor, trained=False)
    if member.distributed and not grid.by_fleet:  # no rank is known to hold the same
        member = replace(member, expert=True)
    if entry.is_buffer and not (member.expert or member.distributed):
        return None
    axis, tensor = placement._cut_axis(grid, member), f"'{entry.name}'"
    if "shared_layers" not in str(entry.name).split("."):  # where a PipelineLayer keeps those
        tensor += f" of stage {grid.stage}"
    if member.expert:
        tensor += f" in copy {copy} of expert {grid.expert}"
    if axis is None:
        tensor += f" {entry.shape}" + f" on tensor-parallel rank {grid.piece}" * member.distributed
    return placement._Claim(
        tensor, str(entry.name), member.expert, False, axis, list(entry.shape), entry.dtype, None
    )
