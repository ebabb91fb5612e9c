"""Refuses the calls, wrappers and files that would take a piece of a parameter for all of it."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import paddle
from paddle import nn
from paddle.distributed.fleet.meta_parallel.meta_parallel_base import MetaParallelBase

from paddle_ext._optimizer.distributed.layout import first_cut, is_cut, layout_of
from paddle_ext._paddle import patches
from paddle_ext.passes.tracing import reserved

from .weights import Weights

WRAPPERS = (paddle.DataParallel, MetaParallelBase)


def guard_layers(model: nn.Layer, weights: Weights) -> None:
    def refuse(layer: nn.Layer, _: Any) -> None:
        if not weights.seem_whole:
            raise RuntimeError(
                f"this {type(layer).__name__} holds only a piece of its weights, so it runs only "
                "inside a call of the model that parallelize was given"
            )

    paddle.jit.not_to_static(refuse)
    for layer in model.sublayers():
        if any(map(is_cut, layer.parameters())):
            layer.register_forward_pre_hook(refuse)
    for layer in model.sublayers(include_self=True):
        if hasattr(layer, "save_pretrained"):  # which writes safetensors without `paddle.save`
            layer.save_pretrained = functools.partial(_save_pretrained, layer)


def require_no_hooks(weights: Weights) -> None:
    """The hook of `guard_gradients` must be the first."""
    for weight in weights:
        if any(weight.stored) and reserved.has_hooks(weight.tensor):
            raise ValueError(
                f"'{weight.name}' has a gradient hook, but is about to be divided. Register hooks "
                "after parallelize"
            )


def guard_gradients(weights: Weights) -> None:
    for weight in weights:
        if any(weight.stored):
            reserved.reserve(
                weight.tensor,
                f"'{weight.name}' is used outside the model's forward, where it is only this "
                "rank's piece. Compute with it inside forward, or for an L2 term use the "
                "optimizer's weight_decay",
            )


@functools.cache
def guard_paddle() -> None:
    patches.wrap(paddle, "save", _save)
    patches.wrap(paddle.distributed, "save_state_dict", _save)
    for name in ("set_state_dict", "set_dict", "load_dict"):
        patches.wrap(nn.Layer, name, _load)
    for wrapper in WRAPPERS:
        patches.wrap(wrapper, "__init__", _wrap_model)


def _wrap_model(stock: Any, wrapper: Any, layers: Any, *args: Any, **options: Any) -> None:
    if isinstance(layers, nn.Layer) and any(map(layout_of, layers.parameters())):
        raise TypeError(
            f"{type(wrapper).__name__} cannot wrap a parallelized model, whose data_axis takes its "
            "place. For a Trainer, call optimizer.attach(trainer) before trainer.train()"
        )
    stock(wrapper, layers, *args, **options)


def _load(stock: Any, layer: Any, state_dict: Any, *args: Any, **options: Any) -> Any:
    """Paddle would skip a whole tensor with a warning, as it does not fit the piece."""
    for name, tensor in layer.named_parameters():
        given = state_dict.get(name, state_dict.get(tensor.name)) if is_cut(tensor) else None
        if given is not None and list(given.shape) != tensor.shape:
            raise ValueError(
                f"this rank holds only a piece of '{name}'. Call set_state_dict on the model that "
                "parallelize was given"
            )
    return stock(layer, state_dict, *args, **options)


def _save(stock: Any, *args: Any, **options: Any) -> Any:
    _require_whole([args, options])
    return stock(*args, **options)


def _save_pretrained(layer: Any, /, *args: Any, **options: Any) -> Any:
    _require_whole([args, options.get("state_dict") or layer.state_dict()])
    return type(layer).save_pretrained(layer, *args, **options)


def _require_whole(saved: Any) -> None:
    if (cut := first_cut(_contents(saved))) is not None:
        raise ValueError(
            f"this would save only one rank's piece of '{cut.name}'. Save "
            "sharding.whole_state_dict(model), or a checkpoint with optimizer.save"
        )


def _contents(saved: Any) -> Iterator[Any]:
    if isinstance(saved, (dict, list, tuple)):
        for each in saved.values() if isinstance(saved, dict) else saved:
            yield from _contents(each)
    else:
        yield getattr(saved, "local_tensor", saved)  # as `sharded_state_dict` wraps it
