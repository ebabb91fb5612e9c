"""Makes `paddle.Model` keep every rank's share of our state, where it would keep the first's.

Each rank writes a file of its own and waits for no other, as scripts call `Model.save` and
`Model.load` on one rank too.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.callbacks import ModelCheckpoint

from paddle_ext._optimizer.checkpoint import folders
from paddle_ext._paddle import patches

from ..checkpoint import generators, state_dict as lamb_dict
from . import trainers
from ..base import Saving

_GENERATORS = "generators"


def patch() -> None:
    for owner, name, replacement in (
        (paddle.Model, "save", _save),
        (paddle.Model, "load", _load),
        (ModelCheckpoint, "on_train_begin", _follow_first_rank),
        (ModelCheckpoint, "_is_save", _is_save),
        (ModelCheckpoint, "on_epoch_end", _on_all_ranks),
        (ModelCheckpoint, "on_train_end", _on_all_ranks),
    ):
        patches.replace(owner, name, _for_ours(getattr(owner, name), replacement))


def _for_ours(stock: Any, replacement: Any) -> Callable[..., Any]:
    """The replacement gets the stock method and the optimizer, and then the method's arguments."""

    @functools.wraps(stock)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        model = self if isinstance(self, paddle.Model) else getattr(self, "model", None)
        optimizer = getattr(model, "_optimizer", None)
        optimizer = getattr(optimizer, "_inner_opt", optimizer)  # within fleet's
        if (
            isinstance(optimizer, Saving)
            and optimizer._trainer is not None
            and optimizer._trainer.recipe.everyone.size == dist.get_world_size()
        ):
            return replacement(stock, optimizer, self, *args, **kwargs)
        return stock(self, *args, **kwargs)

    return method


def _file(path: Any, rank: int) -> str:
    return f"{path}.rank-{rank}.pdopt" if rank else f"{path}.pdopt"


def _save(stock: Any, optimizer: Saving, model: Any, path: str, training: bool = True) -> None:
    _refuse_divided(optimizer, model)
    if not training:
        stock(model, path, training)
        return
    state = {**optimizer._own_state(), _GENERATORS: generators.capture().decode()}
    prepared, model._optimizer = model._optimizer, None
    try:
        folders.refresh(Path(path).parent)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        stock(model, path)
    finally:
        model._optimizer = prepared
    paddle.save(state, _file(path, dist.get_rank()))


def _refuse_divided(optimizer: Saving, model: Any) -> None:
    recipe = optimizer._started().recipe
    is_marked = any(
        trainers.is_expert(tensor) or getattr(tensor, "is_distributed", False)
        for tensor in model.network.state_dict(use_hook=False).values()
    )
    if recipe.everyone.size > 1 and (is_marked or (recipe.part and paddle.in_dynamic_mode())):
        raise RuntimeError(
            "paddle.Model saves only the first rank's weights, but the ranks hold different "
            "experts, stages or pieces. Leave out save_dir, and use optimizer.save(folder, "
            "model.network) and optimizer.load"
        )


def _load(
    stock: Any,
    optimizer: Saving,
    model: Any,
    path: str,
    skip_mismatch: bool = False,
    reset_optimizer: bool = False,
) -> None:
    stem, rank = Path(path).with_suffix(""), dist.get_rank()
    folders.refresh(stem.parent)
    mismatch = skip_mismatch and not _fits(model, stem)
    states = [] if reset_optimizer or mismatch else _read_all(stem)
    if not states:
        stock(model, path, skip_mismatch, reset_optimizer)
        return
    try:
        whole = lamb_dict.join(states, rank)
    except ValueError as error:
        raise ValueError(f"cannot resume from {stem}: {error}") from None
    stock(model, path, skip_mismatch, reset_optimizer=True)
    optimizer.set_state_dict(whole)
    if len(states) == dist.get_world_size() and _GENERATORS in whole:
        generators.restore(whole[_GENERATORS].encode())


def _fits(model: Any, stem: Path) -> bool:
    """If not, Paddle loads no optimizer."""
    saved = paddle.load(f"{stem}.pdparams", return_numpy=True)
    return all(
        name in saved and list(saved[name].shape) == list(tensor.shape)
        for name, tensor in model.network.state_dict().items()
    )


def _read_all(stem: Path) -> list[Any]:
    """Each rank's state, or nothing if the first file is not one that we read."""
    if not Path(_file(stem, 0)).exists():
        return []
    first = paddle.load(_file(stem, 0), return_numpy=True)
    if not lamb_dict.is_ours(first):
        return []
    files = [_file(stem, rank) for rank in range(1, lamb_dict.world_size(first))]
    if missing := [file for file in files if not Path(file).exists()]:
        if lamb_dict.is_whole(first):
            return [first]
        raise FileNotFoundError(
            f"{missing[0]} is missing: Model.save must be called on every rank. "
            "Pass reset_optimizer=True to load only the weights"
        )
    return [first, *(paddle.load(file, return_numpy=True) for file in files)]


def _follow_first_rank(stock: Any, optimizer: Saving, callback: Any, logs: Any = None) -> None:
    """Scripts often give a save_dir to that rank alone."""
    own = [callback.save_dir and str(callback.save_dir), callback.save_freq]
    everyone = optimizer._started().recipe.everyone
    callback.save_dir, callback.save_freq = everyone.gather(own)[0]
    if callback.save_dir:  # now, and not after an epoch that would be lost
        everyone.together(lambda: _refuse_divided(optimizer, callback.model))
    stock(callback, logs)


def _is_save(stock: Any, optimizer: Saving, callback: Any) -> bool:
    return bool(callback.save_dir)


def _on_all_ranks(stock: Any, optimizer: Saving, callback: Any, *args: Any, **kwargs: Any) -> None:
    """No rank goes on until all have saved."""
    optimizer._started().recipe.everyone.together(lambda: stock(callback, *args, **kwargs))
