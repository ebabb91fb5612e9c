"""Makes `paddle.Model` keep every rank's share of our state, where it would keep the first's.

Each rank writes a file of its own and waits for no other, as scripts call `Model.save` and
`Model.load` on one rank too.
"""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.callbacks import ModelCheckpoint

from paddle_ext._paddle import patches

from ..arguments.groups import is_distributed, is_expert
from ..checkpoint import folders, generators, state_dict
from ..rule import Rule

_GENERATORS = "generators"


def patch(ours: type) -> None:
    """`ours` is the base class of our optimizers."""
    for owner, name, replacement in (
        (paddle.Model, "save", _save),
        (paddle.Model, "load", _load),
        (ModelCheckpoint, "on_train_begin", _follow_first_rank),
        (ModelCheckpoint, "_is_save", _is_save),
        (ModelCheckpoint, "on_epoch_end", _on_all_ranks),
        (ModelCheckpoint, "on_train_end", _on_all_ranks),
    ):
        patches.wrap(owner, name, partial(_if_ours, ours, replacement))


def _if_ours(
    ours: Any, replacement: Any, stock: Any, owner: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """The replacement gets the stock method and the optimizer, and then the method's arguments."""
    model = owner if isinstance(owner, paddle.Model) else getattr(owner, "model", None)
    optimizer: Any = getattr(model, "_optimizer", None)
    optimizer = getattr(optimizer, "_inner_opt", optimizer)  # within fleet's
    is_started = isinstance(optimizer, ours) and optimizer._mode is not None
    if is_started and optimizer._everyone().size == dist.get_world_size():
        return replacement(stock, optimizer, owner, *args, **kwargs)
    return stock(owner, *args, **kwargs)


def _file(path: Any, rank: int) -> str:
    return f"{path}.rank-{rank}.pdopt" if rank else f"{path}.pdopt"


def _save(stock: Any, optimizer: Any, model: Any, path: str, training: bool = True) -> None:
    _refuse_divided(optimizer, model)
    if not training:
        stock(model, path, training)
        return
    state = {**optimizer._own_state_dict(), _GENERATORS: generators.capture().decode()}
    prepared, model._optimizer = model._optimizer, None
    try:
        folders.refresh(Path(path).parent)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        stock(model, path)
    finally:
        model._optimizer = prepared
    paddle.save(state, _file(path, dist.get_rank()))


def _refuse_divided(optimizer: Any, model: Any) -> None:
    config = optimizer._started().config
    tensors = model.network.state_dict(use_hook=False).values()
    is_marked = any(is_expert(tensor) or is_distributed(tensor) for tensor in tensors)
    if config.everyone.size > 1 and (is_marked or (config.part and paddle.in_dynamic_mode())):
        raise RuntimeError(
            "paddle.Model saves only the first rank's weights, but the ranks hold different "
            "experts, stages or pieces. Leave out save_dir, and use optimizer.save(folder, "
            "model.network) and optimizer.load"
        )


def _load(
    stock: Any,
    optimizer: Any,
    model: Any,
    path: str,
    skip_mismatch: bool = False,
    reset_optimizer: bool = False,
) -> None:
    stem, rule = Path(path).with_suffix(""), optimizer._settings.rule
    folders.refresh(stem.parent)
    mismatch = skip_mismatch and not _fits(model, stem)
    states = [] if reset_optimizer or mismatch else _read_all(rule, stem)
    if not states:
        stock(model, path, skip_mismatch, reset_optimizer)
        return
    try:
        whole = state_dict.join(rule, states, dist.get_rank())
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


def _read_all(rule: Rule, stem: Path) -> list[Any]:
    """Each rank's state, or nothing if the first file is not one that we read."""
    if not Path(_file(stem, 0)).exists():
        return []
    first = paddle.load(_file(stem, 0), return_numpy=True)
    if rule.key not in first:
        return []
    files = [_file(stem, rank) for rank in range(1, first[rule.key]["nranks"])]
    if missing := [file for file in files if not Path(file).exists()]:
        if not first[rule.key]["ranges"]:  # it is whole
            return [first]
        raise FileNotFoundError(
            f"{missing[0]} is missing: Model.save must be called on every rank. "
            "Pass reset_optimizer=True to load only the weights"
        )
    return [first, *(paddle.load(file, return_numpy=True) for file in files)]


def _follow_first_rank(stock: Any, optimizer: Any, callback: Any, logs: Any = None) -> None:
    """Scripts often give a save_dir to that rank alone."""
    own = [callback.save_dir and str(callback.save_dir), callback.save_freq]
    everyone = optimizer._everyone()
    callback.save_dir, callback.save_freq = everyone.gather(own)[0]
    if callback.save_dir:  # now, and not after an epoch that would be lost
        everyone.together(lambda: _refuse_divided(optimizer, callback.model))
    stock(callback, logs)


def _is_save(stock: Any, optimizer: Any, callback: Any) -> bool:
    return bool(callback.save_dir)


def _on_all_ranks(stock: Any, optimizer: Any, callback: Any, *args: Any, **kwargs: Any) -> None:
    """No rank goes on until all have saved."""
    optimizer._everyone().together(lambda: stock(callback, *args, **kwargs))
