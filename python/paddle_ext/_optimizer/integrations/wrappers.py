"""Keeps fleet's wrapper and `paddle.DataParallel` from doing what our optimizer does itself."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import paddle
from paddle.distributed.fleet.base import topology

from paddle_ext._paddle import patches

from ..arguments.groups import Groups, is_expert
from ..distributed import grid

# These reduce gradients in buffers of fleet's own, and look for them in its sharding optimizer.
_OVERLAPS = (
    ("pp_configs", "dp_comm_overlap"),
    ("pp_configs", "sharding_comm_overlap"),
    ("sharding_configs", "comm_overlap"),
)
_optimizers: list[tuple[weakref.WeakMethod[Callable[[], Groups]], list[int]]] = []


class _NothingToReduce:
    """fleet's groups, as its wrapper must see them to leave gradients, state and clip alone."""

    def get_sharding_parallel_world_size(self) -> int:
        return 1

    get_data_parallel_world_size = get_sep_parallel_world_size = get_sharding_parallel_world_size

    def get_parallel_mode(self) -> int:
        return int(topology.ParallelMode.DATA_PARALLEL)


@functools.cache
def patch_fleet(ours: type) -> None:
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


def take_over_data_parallel(groups: Callable[[], Groups], ranks: Sequence[int]) -> None:
    """An optimizer averages over these ranks of the job the `groups` that its method returns.

    Gloo's float16 sums are infinite, so a model with such gradients runs as under `no_sync`. Each
    forward pass asks again, as a parameter may be added, unfrozen or cast before the step.
    """
    if not _optimizers:  # only before the first
        patches.wrap(paddle.DataParallel, "__call__", _call)
    _optimizers[:] = [entry for entry in _optimizers if entry[0]() is not None]
    _optimizers.append((weakref.WeakMethod(groups), list(ranks)))


def _overflows(param: Any) -> bool:
    return bool(param.dtype == paddle.float16 and param.place.is_cpu_place())


def _call(stock: Any, model: Any, /, *inputs: Any, **options: Any) -> Any:
    with model.no_sync() if model.grad_need_sync and _is_left_to_us(model) else nullcontext():
        return stock(model, *inputs, **options)


def _is_left_to_us(model: Any) -> bool:
    held = [(get().parameters or (), ranks) for method, ranks in _optimizers if (get := method())]
    if not any(any(map(_overflows, params)) for params, _ in held):
        return False
    synced = [p for p in model.parameters() if p.trainable and not is_expert(p)]
    ours = {id(param): ranks for params, ranks in held for param in params}
    if model.group is None or not any(id(param) in ours and _overflows(param) for param in synced):
        return False
    for param in synced:
        if ours.get(id(param)) != model.group.ranks:
            raise ValueError(
                "DataParallel cannot average float16 gradients on the CPU, and no "
                f"optimizer of ours averages '{param.name}' over the same ranks in its place. "
                "Give the optimizer all of the model's parameters"
            )
    return True
