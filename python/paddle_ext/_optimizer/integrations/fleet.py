"""Keeps fleet's wrapper from reducing, sharding and clipping what our optimizer does itself."""

from __future__ import annotations

import functools
from typing import Any

from paddle.distributed.fleet.base import topology

from paddle_ext._paddle import patches

from ..distributed import grid

# These reduce gradients in buffers of fleet's own, and look for them in its sharding optimizer.
_OVERLAPS = (
    ("pp_configs", "dp_comm_overlap"),
    ("pp_configs", "sharding_comm_overlap"),
    ("sharding_configs", "comm_overlap"),
)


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

    def initialise(stock: Any, wrapper: Any, optimizer: Any, hcg: Any, strategy: Any) -> None:
        inner = optimizer
        while hasattr(inner, "_inner_opt"):
            inner = inner._inner_opt
        if not isinstance(inner, ours):
            stock(wrapper, optimizer, hcg, strategy)
            return
        _require_wrappable(inner, strategy)
        stock(wrapper, optimizer, _NothingToReduce(), strategy)
        wrapper._hcg = hcg

    patches.wrap(HybridParallelOptimizer, "__init__", initialise)


def _require_wrappable(optimizer: Any, strategy: Any) -> None:
    for section, option in _OVERLAPS:
        if getattr(strategy.hybrid_configs[section], option, False):
            raise ValueError(
                f"turn off {option} in fleet's {section}: this optimizer reduces the "
                "gradients itself"
            )
    if any(hasattr(param, "main_grad") for param in optimizer._parameter_list):
        raise ValueError("the parameters keep their gradients in main_grad, which is not supported")
    built_for, now = optimizer._grid, grid.find(None)
    if built_for != now and (now.cuts_model or built_for.replicas != now.replicas):
        raise ValueError(
            "this optimizer was not built for fleet's groups. Build it after fleet.init, and "
            "leave out group="
        )
