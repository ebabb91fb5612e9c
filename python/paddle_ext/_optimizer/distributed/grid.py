"""How `paddle.distributed.fleet` or `sharding.parallelize` has divided the job."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import paddle.distributed as dist
from paddle.distributed.fleet.base import topology
from paddle.distributed.fleet.meta_parallel import PipelineLayer

from ..arguments.groups import is_distributed
from .layout import Division, division_of


@dataclass(frozen=True)
class Grid:
    """This rank's place among those that hold a model. Ranks are numbered as in the job."""

    replicas: tuple[int, ...]  # with the same stage and piece
    expert_replicas: tuple[int, ...]
    expert: int  # equal on the ranks that hold the same experts, or pieces of them
    stage: int = 0
    stages: int = 1
    piece: int = 0  # of tensor parallelism
    pieces: int = 1
    by_fleet: bool = False
    experts_may_differ: bool = False  # fleet does not give an expert's replicas the same weights
    division: Division | None = None  # by `sharding.parallelize`, if that has cut the model

    @property
    def cuts_model(self) -> bool:
        return self.stages * self.pieces > 1 or self.division is not None


def find(group: Any, params: Sequence[Any] = ()) -> Grid:
    """A `group` trains a model of its own, unless it is this rank's replicas of a divided one."""
    rank, groups = dist.get_rank(), topology._HYBRID_PARALLEL_GROUP
    members = tuple(range(dist.get_world_size()) if group is None else group.ranks)
    if division := division_of(params):
        if group is not None:
            raise ValueError("the mesh decides which ranks train together, so leave out group=")
        cut = division if division.parts.size > 1 else None
        return Grid(division.replica_ranks, (rank,), rank, division=cut)
    if not isinstance(groups, topology.HybridCommunicateGroup):
        return Grid(members, (rank,), rank)
    places = [groups.topology().get_coord(other) for other in range(dist.get_world_size())]
    own = places[rank]
    replicas = tuple(r for r, p in enumerate(places) if (p.pipe, p.model) == (own.pipe, own.model))
    stages, pieces = groups.get_pipe_parallel_world_size(), groups.get_model_parallel_world_size()
    is_whole = stages == 1 < pieces and not any(map(is_distributed, params))
    if group is not None and (members != replicas or is_whole):
        return Grid(members, (rank,), rank)
    if groups.get_sep_parallel_world_size() > 1 or getattr(groups, "_cp_degree", 1) > 1:
        raise ValueError("fleet's sep_degree and cp_degree must be 1 for this optimizer")

    # Without an ep_degree, experts differ along the data axis.
    has_ep = hasattr(groups, "get_expert_parallel_group")
    sharding = (
        groups.get_moe_sharding_parallel_group if has_ep else groups.get_sharding_parallel_group
    )
    return Grid(
        replicas,
        tuple(sharding().ranks),
        groups.get_expert_parallel_group().ranks.index(rank) if has_ep else own.data,
        own.pipe,
        stages,
        own.model,
        pieces,
        by_fleet=True,
        experts_may_differ=not has_ep and len(sharding().ranks) > 1,
    )


def live_layers(kind: type) -> list[Any]:
    """An optimizer is given no way from a parameter to its layer."""
    return [found for found in gc.get_objects() if issubclass(type(found), kind)]


def shared_between_stages(params: Sequence[Any]) -> dict[int, str]:
    """By id, the parameters that other stages hold too, each with a name that all stages use."""
    # Paddle 3.3 never sets `is_firstly_shared`. A layer lacks `shared_comm` if its __init__ failed.
    layers = [layer for layer in live_layers(PipelineLayer) if hasattr(layer, "shared_comm")]
    staged = {id(param) for layer in layers for param in layer.parameters()}
    for param in params:
        if id(param) not in staged:
            raise ValueError(
                f"with pp_degree above 1, '{param.name}' must belong to a PipelineLayer, which "
                "says whether other stages hold it too"
            )
    return {
        id(getattr(shared, attribute)): f"{name}.{attribute}"
        for layer in layers
        for name, shared in layer.shared_layers.items()
        for link in layer.shared_comm.values()
        if link["layer"] is shared
        for attribute in link["weight_attr"]
    }
