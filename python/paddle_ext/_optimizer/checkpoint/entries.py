"""The live tensors that a checkpoint covers, who holds them, and which saved ones they match."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import paddle
from paddle.distributed.fleet.meta_parallel.meta_parallel_base import MetaParallelBase

from paddle_ext import _host

from ..arguments.groups import STATISTICS, is_distributed, is_expert
from ..buffers.shard import Piece, Shard
from ..distributed import placement
from ..distributed.grid import Grid
from ..distributed.layout import Box
from ..distributed.placement import Region, whole_box
from .hyperparameters import Values
from .run import Run

_Records = Mapping[int, dict[str, Any]]  # by index into the manifest's tensors


@dataclass(frozen=True)
class Entry:
    handle: Any  # see _host.view
    name: str | None  # structured; None without a model
    shape: tuple[int, ...]
    dtype: str
    group: int | None  # None for a tensor that only the model knows
    piece: Piece | None  # None unless it is trained
    is_buffer: bool  # may differ between ranks, like a batch norm's statistics
    region: Region | None = None  # in a partitioned model, where `shape` is that of a piece
    tensor: Any = None  # the model's, with its marks

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return self.region.whole if self.region else self.shape

    @property
    def box(self) -> Box | None:
        """None if this rank has all of the tensor."""
        return self.region.box if self.region and self.region.whole != self.shape else None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def replicas(self) -> tuple[int, ...] | None:
        """The ranks that hold the same, if they are not the optimizer's own."""
        return self.region.replicas if self.region else None

    def describe(self, hyperparameters: Values) -> dict[str, Any]:
        piece, own = self.piece, hyperparameters.get(self.handle)
        return {
            "name": self.name,
            "shape": self.whole_shape,
            "dtype": self.dtype,
            "group": self.group,
            "beta_pows": piece and [power.item() for power in piece.powers.values()],
            **({"dials": own} if own else {}),
        }

    def within(self, region: Region | None) -> Entry:
        """A buffer that is cut is saved in pieces, like a weight."""
        placed = replace(self, region=region)
        return replace(placed, is_buffer=self.is_buffer and placed.box is None)

    def as_whole(self, *, is_copy: bool) -> Entry:
        """As a tensor of its own, whatever it may be a piece of."""
        region = Region(self.shape, whole_box(self.shape), is_copy, replicas=self.replicas)
        return replace(self, region=region)


class Inventory(NamedTuple):
    entries: list[Entry]
    is_divided: bool  # some ranks hold other tensors, or other pieces, than the rest
    layout: str | None  # equal for two jobs that would divide a model alike


def take_inventory(run: Run, model: object) -> Inventory:
    """Collective. Reads the marks of the tensors that only the model knows."""
    everyone, part, grid = run.shard.config.everyone, run.shard.config.part, run.grid
    entries = everyone.together(lambda: _live_entries(run.shard, model))
    if everyone.size == 1 or (part and run.shard.in_graph):  # the partitioner has placed them all
        return Inventory(entries, part is not None, part.layout if part else None)

    if part and grid.division:
        placed = [e if e.region else e.within(placement.region_by_mesh(e.tensor)) for e in entries]
        return Inventory(placed, True, part.layout)

    outside = [entry for entry in entries if entry.group is None]
    claims = everyone.together(lambda: [claim for e in outside if (claim := _claim(e, grid))])
    holders = placement.gather_holders(everyone, grid, claims)
    layout = part.layout if part else placement.describe_layout(holders)
    if part is None and not any(claim.expert for holder in holders for claim in holder.claims):
        return Inventory(entries, False, layout)

    if grid.experts_may_differ:  # so each rank keeps its own
        holders = [h._replace(replicas=[h.replicas[0], [r]]) for r, h in enumerate(holders)]
    regions, _ = placement.find_regions(holders, everyone.rank, grid.pieces)
    for position, entry in enumerate(entries):
        if entry.group is None and entry.name in regions:
            entries[position] = entry.within(regions[entry.name])
    return Inventory(entries, True, layout)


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
        rank = paddle.distributed.get_rank()
        copy = grid.expert_replicas.index(rank) if grid.experts_may_differ else 0
        tensor += f" in copy {copy} of expert {grid.expert}"
    if axis is None:
        tensor += f" {entry.shape}" + f" on tensor-parallel rank {grid.piece}" * distributed
    return placement.Claim(
        tensor, str(entry.name), expert, False, axis, list(entry.shape), entry.dtype
    )


def _live_entries(shard: Shard, model: Any) -> list[Entry]:
    """The optimizer's parameters in order, then the rest of the model."""
    if model is not None and not hasattr(model, "named_sublayers"):
        raise TypeError(f"model must be a paddle.nn.Layer, got a {type(model).__name__}")
    while isinstance(model, (paddle.DataParallel, MetaParallelBase)):
        model = model._layers
    # A hook, such as amp.decorate's for save_dtype, would hand out copies.
    tensors = {} if model is None else model.state_dict(use_hook=False)
    named: dict[Any, tuple[str, Any]] = {}
    for name, tensor in tensors.items():
        named.setdefault(_host.handle_of(tensor), (name, tensor))  # a tied one by its first name
    buffers = set() if model is None else _buffers(model, tensors.values())

    entries = []
    outside = 0
    for position, param in enumerate(shard.config.params):
        name, tensor = named.pop(param.handle, (None, None))
        if model is not None and name is None:
            name, outside = f"<parameter {outside} outside the model>", outside + 1
        piece = shard.pieces.get(position)
        shape, dtype = _host.outline(param.handle)
        is_buffer = piece is None and (model is None or param.handle in buffers)
        group = param.group.index
        entries.append(
            Entry(param.handle, name, shape, dtype, group, piece, is_buffer, tensor=tensor)
        )
    for handle, (name, tensor) in named.items():
        outline = _host.outline(handle)
        entries.append(Entry(handle, name, *outline, None, None, handle in buffers, tensor=tensor))
    if (part := shard.config.part) is None:
        return entries
    if shard.in_graph:  # whose ranks compute as one device, and never differ
        return [replace(e, region=part.regions.get(e.handle), is_buffer=False) for e in entries]
    # The optimizer has placed only its own.
    return [e if e.group is None else e.within(part.regions.get(e.handle.name)) for e in entries]


def _buffers(model: Any, saved: Iterable[Any]) -> set[Any]:
    statistics = (
        param
        for name, param in model.named_parameters()
        if name.rpartition(".")[2] in STATISTICS or name.endswith(("_mean", "_variance"))
    )
    persistent = {id(tensor) for tensor in saved}
    return {_host.handle_of(t) for t in (*model.buffers(), *statistics) if id(t) in persistent}


def match(
    live: Sequence[Entry], records: Sequence[dict[str, Any]], rank: int, all_names: set[str | None]
) -> list[tuple[Entry, int]]:
    """Each live entry with the index of its saved one. `all_names` are those of all ranks."""
    saved = {i: record for i, record in enumerate(records) if rank in record.get("ranks", [rank])}
    by_name = live[0].name is not None
    indices = _match_names(live, saved, all_names) if by_name else _match_positions(live, saved)
    pairs = [
        (entry.as_whole(is_copy=False) if "ranks" in saved[index] else entry, index)
        for entry, index in zip(live, indices, strict=True)
    ]
    for position, (entry, index) in enumerate(pairs):
        label = f"'{entry.name}'" if by_name else f"parameters[{position}]"
        record = saved[index]
        if (list(entry.whole_shape), entry.dtype) != (record["shape"], record["dtype"]):
            raise ValueError(
                f"{label} is {entry.dtype}{list(entry.whole_shape)}, "
                f"but was saved as {record['dtype']}{record['shape']}"
            )
        if not by_name and entry.group != record["group"]:
            raise ValueError(
                f"{label} is in group {entry.group}, but was saved in group {record['group']}. "
                "To change the grouping, save and load with model="
            )
    return pairs


def _match_names(live: Sequence[Entry], saved: _Records, all_names: set[str | None]) -> list[int]:
    if any(record["name"] is None for record in saved.values()):
        raise ValueError("it was saved without model=, so it has no names; load it without model=")
    indices = {record["name"]: index for index, record in saved.items()}
    names = {entry.name for entry in live}
    for odd, problem in (
        (names - indices.keys(), "lacks"),
        (indices.keys() - all_names, "has an extra"),
    ):
        if odd:
            more = f" (and {len(odd) - 1} more)" if len(odd) > 1 else ""
            raise ValueError(f"compared with the model, it {problem} '{min(map(str, odd))}'{more}")
    return [indices[entry.name] for entry in live]


def _match_positions(live: Sequence[Entry], saved: _Records) -> list[int]:
    indices = [index for index, record in saved.items() if record["group"] is not None]
    if len(indices) != len(live):
        raise ValueError(f"it has {len(indices)} parameters, but the optimizer has {len(live)}")
    if others := [record["name"] for record in saved.values() if record["group"] is None]:
        warnings.warn(
            f"'{others[0]}' and the checkpoint's other {len(others) - 1} tensors "
            "that only the model knows are not loaded; pass model= to load them",
            stacklevel=2,
        )
    return indices
