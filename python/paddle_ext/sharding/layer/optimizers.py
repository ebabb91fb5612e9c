"""Fits Paddle's optimizers, clips and scaler to pieces of parameters, or refuses them."""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import paddle
from paddle import nn
from paddle.base import framework
from paddle.distributed.fleet.meta_optimizers import HybridParallelOptimizer
from paddle.distributed.fleet.utils import hybrid_parallel_util
from paddle.optimizer import Optimizer

from paddle_ext import _ext_ops
from paddle_ext._optimizer.base import FusedOptimizer
from paddle_ext._optimizer.distributed.grid import live_layers
from paddle_ext._optimizer.distributed.layout import first_cut, layout_of
from paddle_ext._optimizer.distributed.ranks import Ranks
from paddle_ext._paddle import patches

from .weights import Weights

# They update each element by itself.
_ELEMENTWISE = "ASGD Adadelta Adagrad Adam Adamax AdamW Momentum NAdam RAdam RMSProp Rprop SGD"
_PIECES = "paddle_ext_pieces"  # in the state of one of Paddle's optimizers: whose they are


def require_no_earlier_optimizer(weights: Weights) -> None:
    """Ours has laid out its state for the whole parameters, and one of Paddle's may have."""

    def find() -> Any:
        for optimizer in live_layers(Optimizer):
            if any(map(weights.of, _parameters(optimizer))):
                return optimizer
        return None

    if find() is not None:
        gc.collect()  # an optimizer that has been dropped is in a cycle
        if (optimizer := find()) is not None:
            raise RuntimeError(
                f"a {type(optimizer).__name__} has been built for the whole parameters of this "
                "model. Call parallelize first, and then build the optimizer"
            )


@functools.cache
def fit_paddle() -> None:
    patches.wrap(Optimizer, "__init__", _build_optimizer)
    patches.wrap(Optimizer, "_create_optimization_pass", _update)
    patches.wrap(Optimizer, "state_dict", _export_state)
    for name in ("set_state_dict", "load_state_dict"):
        if hasattr(Optimizer, name):
            patches.wrap(Optimizer, name, _import_state)
    patches.wrap(nn.ClipGradByGlobalNorm, "_dygraph_clip", _clip_by_global_norm)
    patches.wrap(nn.ClipGradByNorm, "_dygraph_clip", _clip_by_norm)
    patches.wrap(paddle.amp.AmpScaler, "_unscale", _unscale)
    patches.wrap(HybridParallelOptimizer, "__init__", _wrap_optimizer)
    patches.wrap(hybrid_parallel_util, "fused_allreduce_gradients_with_group", _all_reduce)
    kind = framework.EagerParamBase
    patches.replace(kind, "grad_", _refusing_norms(kind.grad_))


def _parameters(optimizer: Any) -> list[Any]:
    listed = vars(optimizer).get("_parameter_list") or ()
    return [p for each in listed for p in (each["params"] if isinstance(each, dict) else [each])]


def _parts(params: Iterable[Any]) -> Ranks | None:
    """The ranks that hold the other pieces, if any of these is cut."""
    layout = layout_of(first_cut(params))
    return layout.division.parts if layout else None


def _build_optimizer(stock: Any, optimizer: Any, /, *args: Any, **options: Any) -> None:
    stock(optimizer, *args, **options)
    if isinstance(optimizer, FusedOptimizer) or (cut := first_cut(_parameters(optimizer))) is None:
        return
    known = [getattr(paddle.optimizer, name) for name in _ELEMENTWISE.split()]
    kind = type(optimizer)
    if not any(
        kind.step is each.step and kind._append_optimize_op is each._append_optimize_op
        for each in known
    ):
        raise TypeError(
            f"{kind.__name__} may need all of '{cut.name}', of which this rank holds a piece. Use "
            "DistributedFusedAdamW, DistributedFusedLamb, or one of Paddle's that updates each "
            "element by itself, such as AdamW or SGD"
        )


def _update(stock: Any, optimizer: Any, pairs: Any, /, *args: Any, **options: Any) -> Any:
    for param, _ in pairs["params"] if isinstance(pairs, dict) else pairs:
        if (layout := layout_of(param)) and layout.is_averaged_in_step:
            raise RuntimeError(
                f"the gradient of '{param.name}' has not been averaged along data_axis, as that is "
                "left to the fused optimizer that was built for it. Train it with that one"
            )
    return stock(optimizer, pairs, *args, **options)


def _pieces_of(optimizer: Any) -> str | None:
    layout = layout_of(first_cut(_parameters(optimizer)))
    return f"{layout.division.parts.rank} of {layout.division.description}" if layout else None


def _export_state(stock: Any, optimizer: Any) -> Any:
    pieces = _pieces_of(optimizer)
    return stock(optimizer) | ({_PIECES: pieces} if pieces else {})


def _import_state(stock: Any, optimizer: Any, state_dict: Any) -> None:
    """Another rank's moments have the same names and shapes."""
    state = dict(state_dict)
    if state.pop(_PIECES, None) != _pieces_of(optimizer) and state.keys() - {"LR_Scheduler"}:
        raise ValueError(
            f"this state is not that of this rank's pieces. With {type(optimizer).__name__}, each "
            "rank must save and load a file of its own, on the same mesh. The checkpoints of "
            "DistributedFusedAdamW load on any"
        )
    stock(optimizer, state)


def _clip_by_global_norm(stock: Any, clip: Any, pairs: Sequence[tuple[Any, Any]]) -> Any:
    if (parts := _parts(param for param, _ in pairs)) is None:
        return stock(clip, pairs)
    present = [(param, grad) for param, grad in pairs if grad is not None]
    total = paddle.zeros([1], "float64")
    for param, grad in present:
        if (layout := layout_of(param)) is None:
            raise ValueError(f"'{param.name}' is clipped with parallelized parameters, but is none")
        if param.need_clip and not layout.is_copy:
            total += _widened(grad).square().sum().astype("float64")
    norm = _ext_ops.all_reduced(total, "sum", parts.ring_ids[0], parts.size).sqrt().reshape([])
    factor = clip.clip_norm / norm.clip(min=clip.clip_norm)

    def clipped(grad: Any) -> Any:
        wide = _widened(grad)
        return (wide * factor.astype(wide.dtype)).astype(grad.dtype)

    return [(param, clipped(grad) if param.need_clip else grad) for param, grad in present]


def _widened(grad: Any) -> Any:
    return grad if grad.dtype == paddle.float64 else grad.astype("float32")


def _clip_by_norm(stock: Any, clip: Any, pairs: Sequence[tuple[Any, Any]]) -> Any:
    if (cut := first_cut(param for param, _ in pairs)) is not None:
        raise TypeError(
            f"ClipGradByNorm would measure only this rank's piece of '{cut.name}'. Use "
            "ClipGradByGlobalNorm, or DistributedFusedAdamW"
        )
    return stock(clip, pairs)


def _refusing_norms(stock: Any) -> property:
    """Guards what `clip_grad_norm_` reads, since that may have been imported by name already."""
    source = nn.utils.clip_grad_norm_.__code__.co_filename

    def read(param: Any) -> Any:
        layout = layout_of(param)
        if layout and (layout.is_cut or layout.is_averaged_in_step):
            frame: Any = sys._getframe(1)
            if source in (
                frame.f_code.co_filename,
                frame.f_back and frame.f_back.f_code.co_filename,
            ):
                raise RuntimeError(
                    f"clip_grad_norm_ would see only this rank's part of the gradient of "
                    f"'{param.name}'. Give the optimizer grad_clip=paddle.nn.ClipGradByGlobalNorm"
                )
        return stock.__get__(param)

    return property(read, stock.__set__, doc=stock.__doc__)


def _unscale(stock: Any, scaler: Any, optimizer: Any) -> None:
    """All pieces must skip a step together. Ours see to that themselves."""
    stock(scaler, optimizer)
    is_stock = scaler._enable and not isinstance(optimizer, FusedOptimizer)
    if is_stock and (parts := _parts(_parameters(optimizer))):
        found = scaler._found_inf.astype("int32")
        found = _ext_ops.all_reduced(found, "max", parts.ring_ids[0], parts.size)
        scaler._found_inf = found.astype("bool")


def _wrap_optimizer(stock: Any, wrapper: Any, optimizer: Any, *args: Any, **options: Any) -> None:
    if any(map(layout_of, _parameters(optimizer))):
        raise TypeError("fleet cannot wrap the optimizer of a parallelized model; use it as it is")
    stock(wrapper, optimizer, *args, **options)


def _all_reduce(stock: Any, params: Sequence[Any], *args: Any, **options: Any) -> Any:
    """As a Trainer calls it after `no_sync`. It would mix up the pieces."""
    for layout in filter(None, (layout_of(param) for param in params if not param.stop_gradient)):
        if layout.division.replicas.size > 1 and not layout.is_averaged_in_step:
            raise RuntimeError(
                "fused_allreduce_gradients does not know the mesh. To average a parallelized "
                "model's gradients, make its last call outside no_sync"
            )
    return stock([param for param in params if not layout_of(param)], *args, **options)
