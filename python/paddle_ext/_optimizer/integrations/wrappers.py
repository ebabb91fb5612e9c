"""Fits Paddle's dygraph wrappers to our optimizer: fleet's, `DataParallel` and `GradScaler`."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import paddle
from paddle.distributed.fleet.base import topology

from paddle_ext import _arrivals, _native
from paddle_ext._paddle import patches

from ..arguments.groups import Groups, has_main_grad, is_expert, with_master_grad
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
        if not isinstance(inner := _innermost(optimizer), ours):
            stock(wrapper, optimizer, hcg, strategy)
            return
        _require_wrappable(inner, strategy)
        stock(wrapper, optimizer, _NothingToReduce(), strategy)
        wrapper._hcg = hcg

    patches.wrap(HybridParallelOptimizer, "__init__", initialise)


@functools.cache
def patch_scaler(ours: Any) -> None:
    """A plain scaler would leave `main_grad` and shards scaled. fleet's replace this method."""

    def unscale(stock: Any, scaler: Any, optimizer: Any) -> None:
        if not (scaler._enable and isinstance(inner := _innermost(optimizer), ours)):
            stock(scaler, optimizer)
            return
        shards = inner._shards_to_unscale()  # first, as it empties `grad`
        for param in inner._current_groups().parameters:
            # As a weight has that is used transposed. Paddle would shuffle its elements.
            if (grad := param._grad_ivar()) is not None and not grad.is_contiguous():
                param._copy_gradient_from(_native.take_gradient(param))
        stock(scaler, optimizer)
        params = filter(has_main_grad, inner._current_groups().parameters)
        main_grads = [param.main_grad for param in params if param.main_grad is not None]
        for grads in filter(None, [main_grads, *([shard] for shard in shards)]):
            found = paddle.zeros([1], "bool")
            paddle._legacy_C_ops.check_finite_and_unscale(grads, scaler._scale, grads, found)
            scaler._found_inf = paddle.logical_or(scaler._found_inf, found)

    patches.wrap(paddle.amp.AmpScaler, "_unscale", unscale)


def _innermost(optimizer: Any) -> Any:
    return _innermost(optimizer._inner_opt) if hasattr(optimizer, "_inner_opt") else optimizer


def _require_wrappable(optimizer: Any, strategy: Any) -> None:
    for section, option in _OVERLAPS:
        if getattr(strategy.hybrid_configs[section], option, False):
            raise ValueError(
                f"turn off {option} in fleet's {section}: this optimizer reduces the "
                "gradients itself"
            )
    built_for, now = optimizer._grid, grid.find(None)
    if built_for != now and (now.cuts_model or built_for.replicas != now.replicas):
        raise ValueError(
            "this optimizer was not built for fleet's groups. Build it after fleet.init, and "
            "leave out group="
        )


def take_over_data_parallel(groups: Callable[[], Groups], ranks: Sequence[int]) -> None:
    """An optimizer averages over these ranks of the job the `groups` that its method returns.

    So a model whose gradients DataParallel would spoil can run as under `no_sync`. Each forward
    pass asks again, as a parameter may be added, unfrozen or cast before the step.
    """
    if not _optimizers:  # only before the first
        patches.wrap(paddle.DataParallel, "__call__", _call)
    _optimizers[:] = [entry for entry in _optimizers if entry[0]() is not None]
    _optimizers.append((weakref.WeakMethod(groups), list(ranks)))


def _spoiled(params: Sequence[Any]) -> set[int]:
    """By id. It sums in the parameter's dtype, and Gloo's float16 sums are infinite.

    And it would find no gradient where those are sharded.
    """
    halves = [param for param in params if param.dtype != paddle.float32]
    overflowing = {id(p) for p in halves if p.dtype == paddle.float16 and p.place.is_cpu_place()}
    elsewhere = {id(p) for p in params if has_main_grad(p) or _arrivals.is_taken(p)}
    return overflowing | with_master_grad(halves) | elsewhere


def _call(stock: Any, model: Any, /, *inputs: Any, **options: Any) -> Any:
    with model.no_sync() if model.grad_need_sync and _is_left_to_us(model) else nullcontext():
        return stock(model, *inputs, **options)


def _is_left_to_us(model: Any) -> bool:
    held = [(get().parameters or (), ranks) for method, ranks in _optimizers if (get := method())]
    if not (spoiled := _spoiled([param for params, _ in held for param in params])):
        return False
    synced = [p for p in model.parameters() if p.trainable and not is_expert(p)]
    ours = {id(param): ranks for params, ranks in held for param in params}
    if model.group is None or not any(id(param) in spoiled for param in synced):
        return False
    for param in synced:
        if ours.get(id(param)) != model.group.ranks:
            raise ValueError(
                "DataParallel cannot average master gradients, or float16 ones on the CPU, or "
                f"sharded ones, and no optimizer of ours averages '{param.name}' over the same "
                "ranks in its place. Give the optimizer all of the model's parameters"
            )
    return True
