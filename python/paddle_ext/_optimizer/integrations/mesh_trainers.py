"""Fits a Trainer, which knows only fleet's ways of dividing a model, to a parallelized one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import paddle

from paddle_ext._paddle import patches

from ..distributed.layout import Division

_BATCHES = "paddle_ext_batches"  # on a Trainer's arguments: this rank's batch, and their number


def adapt(trainer: Any, division: Division) -> None:
    args, model = trainer.args, trainer.model
    if not hasattr(model.forward, "whole_state_dict"):
        raise ValueError("give the Trainer the model that sharding.parallelize has returned")
    if args.use_hybrid_parallel:
        raise ValueError(
            "the mesh takes the place of the Trainer's parallel degrees and of its sharding. Leave "
            "the degrees at 1, and set sharding=''"
        )
    formats = (getattr(args, f"{way}_checkpoint_format", None) for way in ("save", "load"))
    if args.unified_checkpoint or {"flex_checkpoint", "unified_checkpoint"}.intersection(formats):
        raise ValueError(
            "a unified or flex checkpoint would take one rank's pieces for the weights. Use "
            "PaddleNLP's default format, or PaddleFormers' sharding_io"
        )
    _read_batches_from_instances(args.__class__)
    setattr(args, _BATCHES, division.batches)
    for name, change in (
        ("_wrap_model", _without_data_parallel),
        ("save_model", _with_whole_weights),
        ("_load_from_checkpoint", _on_every_rank),
    ):
        setattr(trainer, name, functools.partial(change, trainer, getattr(trainer, name)))


@functools.cache
def _read_batches_from_instances(kind: Any) -> None:
    """Not in a subclass, which the Trainer could not pickle."""

    def overridden(stock: Any, index: int) -> property:
        def read(args: Any) -> Any:
            return vars(args)[_BATCHES][index] if _BATCHES in vars(args) else stock.__get__(args)

        return property(read)

    for index, name in enumerate(("dataset_rank", "dataset_world_size")):
        patches.replace(kind, name, overridden(getattr(kind, name), index))


class _Unwrapped:
    def __new__(cls, model: Any, **_: Any) -> Any:
        return model


def _without_data_parallel(_: Any, stock: Callable[..., Any], *args: Any, **options: Any) -> Any:
    with patches.replacing((paddle, "DataParallel", _Unwrapped)):
        return stock(*args, **options)


def _with_whole_weights(trainer: Any, stock: Callable[..., Any], *args: Any, **options: Any) -> Any:
    model = trainer.model
    whole = model.forward.whole_state_dict(keep=trainer.args.should_save_model_state)
    model.state_dict = lambda *_, **__: dict(whole)
    try:
        return stock(*args, **options)
    finally:
        del model.state_dict


def _on_every_rank(trainer: Any, stock: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """The Trainer loads weights where the batch is the first, and counts on a broadcast."""
    batches = getattr(trainer.args, _BATCHES)
    setattr(trainer.args, _BATCHES, (0, batches[1]))
    try:
        return stock(*args, **options)
    finally:
        setattr(trainer.args, _BATCHES, batches)
