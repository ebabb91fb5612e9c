"""What the optimizer knows of `paddle.distributed.fleet`, and how fleet wraps it."""

from __future__ import annotations

import functools
import gc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import paddle.distributed as dist
from paddle.distributed.fleet.base import topology

from paddle_ext._paddle import patches

# These reduce gradients in buffers of fleet's own, and look for them in its sharding optimizer.
_OVERLAPS = (
    ("pp_configs", "dp_comm_overlap"),
    ("pp_configs", "sharding_comm_overlap"),
    ("sharding_configs", "comm_overlap"),
)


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
    syncs_experts: bool = False  # fleet itself starts an expert's replicas from the same weights

    @property
    def cuts_model(self) -> bool:
        return self.stages * self.pieces > 1


def _groups_of_fleet() -> Any:
    groups = topology._HYBRID_PARALLEL_GROUP
    return groups if isinstance(groups, topology.HybridCommunicateGroup) else None


def grid(group: Any, params: Sequence[Any] = ()) -> Grid:
    """A `group` trains a model of its own, unless it is this rank's replicas of a divided one."""
    rank, groups = dist.get_rank(), _groups_of_fleet()
    members = tuple(range(dist.get_world_size()) if group is None else group.ranks)
    if groups is None:
        return Grid(members, (rank,), rank)
    places = [groups.topology().get_coord(other) for other in range(dist.get_world_size())]
    own = places[rank]
    replicas = tuple(r for r, p in enumerate(places) if (p.pipe, p.model) == (own.pipe, own.model))
    stages, pieces = groups.get_pipe_parallel_world_size(), groups.get_model_parallel_world_size()
    is_whole = stages == 1 < pieces and not any(getattr(p, "is_distributed", False) for p in params)
    if group is not None and (members != replicas or is_whole):
        return Grid(members, (rank,), rank)
    if groups.get_sep_parallel_world_size() > 1 or getattr(groups, "_cp_degree", 1) > 1:
        raise ValueError("fleet's sep_degree and cp_degree must be 1 for DistributedFusedLamb")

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
        syncs_experts=has_ep,
    )


def shared_between_stages(params: Sequence[Any]) -> dict[int, str]:
    """By id, the parameters that other stages hold too, each with a name that all stages use."""
    from paddle.distributed.fleet.meta_parallel import PipelineLayer

    # Only the layer knows: Paddle 3.3 never sets `is_firstly_shared`, and an optimizer is given no
    # way from a parameter to its layer.
    layers = [found for found in gc.get_objects() if issubclass(type(found), PipelineLayer)]
    layers = [
        layer for layer in layers if hasattr(layer, "shared_comm")
    ]  # else its __init__ failed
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


class _NothingToReduce:
    """fleet's groups, as its wrapper must see them to leave gradients, state and clip alone."""

    def get_sharding_parallel_world_size(self) -> int:
        return 1

    get_data_parallel_world_size = get_sep_parallel_world_size = get_sharding_parallel_world_size

    def get_parallel_mode(self) -> int:
        return int(topology.ParallelMode.DATA_PARALLEL)


@functools.cache
def patch(ours: type) -> None:
    """`ours` is the optimizer's class. A pipeline accepts nothing but fleet's own wrapper."""
    from paddle.distributed.fleet.meta_optimizers import HybridParallelOptimizer

    stock = HybridParallelOptimizer.__init__

    @functools.wraps(stock)
    def wrap(wrapper: Any, optimizer: Any, hcg: Any, strategy: Any) -> None:
        inner = optimizer
        while hasattr(inner, "_inner_opt"):
            inner = inner._inner_opt
        if not isinstance(inner, ours):
            stock(wrapper, optimizer, hcg, strategy)
            return
        _require_wrappable(inner, strategy)
        stock(wrapper, optimizer, _NothingToReduce(), strategy)
        wrapper._hcg = hcg

    patches.replace(HybridParallelOptimizer, "__init__", wrap)


def _require_wrappable(optimizer: Any, strategy: Any) -> None:
    for section, option in _OVERLAPS:
        if getattr(strategy.hybrid_configs[section], option, False):
            raise ValueError(
                f"turn off {option} in fleet's {section}: DistributedFusedLamb reduces the "
                "gradients itself"
            )
    if any(hasattr(param, "main_grad") for param in optimizer._parameter_list):
        raise ValueError("the parameters keep their gradients in main_grad, which is not supported")
    built_for, now = optimizer._grid, grid(None)
    if built_for != now and (now.cuts_model or built_for.replicas != now.replicas):
        raise ValueError(
            "this optimizer was not built for fleet's groups. Build it after fleet.init, and "
            "leave out group="
        )
