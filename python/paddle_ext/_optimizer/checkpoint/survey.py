"""Who holds what of all that a checkpoint covers, which is more than the optimizer has placed."""

from __future__ import annotations

from typing import NamedTuple

import paddle.distributed as dist

from ..arguments.groups import is_distributed, is_expert
from ..distributed import placement
from ..distributed.grid import Grid
from .entries import Entry, live_entries
from .run import Run


class Survey(NamedTuple):
    entries: list[Entry]
    is_divided: bool  # some ranks hold other tensors, or other pieces, than the rest
    layout: str | None  # equal for two jobs that would divide a model alike


def survey(run: Run, model: object) -> Survey:
    """Collective. Reads the marks of the tensors that only the model knows."""
    everyone, part, grid = run.shard.recipe.everyone, run.shard.recipe.part, run.grid
    entries = everyone.together(lambda: live_entries(run.shard, model))
    if everyone.size == 1 or (part and run.shard.in_graph):  # the partitioner has placed them all
        return Survey(entries, part is not None, part.layout if part else None)

    outside = [entry for entry in entries if entry.group is None]
    claims = everyone.together(lambda: [claim for e in outside if (claim := _claim(e, grid))])
    holders = placement.gather_holders(everyone, grid, claims)
    layout = part.layout if part else placement.layout_of(holders)
    if part is None and not any(claim.expert for holder in holders for claim in holder.claims):
        return Survey(entries, False, layout)

    if grid.experts_may_differ:  # so each rank keeps its own
        holders = [h._replace(replicas=[h.replicas[0], [r]]) for r, h in enumerate(holders)]
    regions, _ = placement.find_regions(holders, everyone.rank, grid.pieces)
    for position, entry in enumerate(entries):
        if entry.group is None and entry.name in regions:
            entries[position] = entry.within(regions[entry.name])
    return Survey(entries, True, layout)


def _claim(entry: Entry, grid: Grid) -> placement.Claim | None:
    """None for an unmarked buffer, of which every rank saves its own anyway."""
    distributed = is_distributed(entry.tensor)
    # Without fleet, no rank is known to hold the same.
    expert = is_expert(entry.tensor) or (distributed and not grid.by_fleet)
    if entry.is_buffer and not (expert or distributed):
        return None
    axis, tensor = placement.cut_axis(grid, entry.tensor, expert=expert), f"'{entry.name}'"
    if "shared_layers" not in str(entry.name).split("."):  # where a PipelineLayer keeps those
        tensor += f" of stage {grid.stage}"
    if expert:
        copy = grid.expert_replicas.index(dist.get_rank()) if grid.experts_may_differ else 0
        tensor += f" in copy {copy} of expert {grid.expert}"
    if axis is None:
        tensor += f" {entry.shape}" + f" on tensor-parallel rank {grid.piece}" * distributed
    return placement.Claim(
        tensor, str(entry.name), expert, False, axis, list(entry.shape), entry.dtype
    )
