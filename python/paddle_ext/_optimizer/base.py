"""The optimizer's methods that save and load its state."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import paddle

from paddle_ext import _host
from paddle_ext._optimizer import checkpoint

from .checkpoint import state_dict as lamb_dict, sharded_state_dict as sharded_dict
from .integrations import trainers
from .checkpoint.run import Controls
from .checkpoint.hyperparameters import Dials, History
from .modes.dygraph import DygraphTrainer
from .modes.graph import GraphTrainer
from .arguments.groups import Groups
from .distributed.ranks import Ranks
from .buffers.shard import Shard


class Saving(paddle.optimizer.Optimizer):  # type: ignore[misc]
    _groups: Groups
    _ranks: Ranks
    _trainer: DygraphTrainer | GraphTrainer | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._param_groups = self._groups.entries
        self._history = History()
        self._dials.note_new()

    @property
    def _dials(self) -> Dials:
        return Dials(self, self._history)

    def set_lr(self, value: float) -> None:
        """As for Paddle's optimizers. A later `set_state_dict` keeps this rate."""
        super().set_lr(value)
        self._history.rate_was_set = True

    def save(
        self,
        folder: str | os.PathLike[str],
        model: paddle.nn.Layer | None = None,
        scaler: paddle.amp.GradScaler | None = None,
    ) -> None:
        """Saves weights, optimizer state and generators, atomically. Every rank must call it.

        With `model`, tensors are saved under its structured names, frozen weights and buffers too.
        With `scaler`, so is its dynamic loss scale.
        """
        self._refresh_together()
        checkpoint.save(*self._opened(folder), model, Controls(self, scaler))

    def load(
        self,
        folder: str | os.PathLike[str],
        model: paddle.nn.Layer | None = None,
        scaler: paddle.amp.GradScaler | None = None,
        *,
        recut: bool = False,
    ) -> None:
        """Loads what `save` wrote, from any number of ranks. Every rank must call it.

        With `model`, tensors match by its structured names; otherwise by position and shape. A
        checkpoint that is damaged or does not fit raises, and leaves the live state untouched.
        `recut` allows another `mp_degree` of fleet's, if each piece is a plain slice of its tensor.
        """
        self._refresh_together()
        with _host.editing():
            checkpoint.load(*self._opened(folder), model, Controls(self, scaler), recut=recut)
        if isinstance(self._trainer, DygraphTrainer):
            self._trainer.compare_weights_next()

    def attach(self, trainer: Any) -> None:
        """Makes a Trainer of PaddleNLP or PaddleFormers save and resume through `save` and `load`.

        Every rank must call it, before `trainer.train()`.
        """
        trainers.Attachment(self, trainer)

    def sharded_state_dict(self, model_sharded_state_dict: Mapping[str, Any]) -> dict[str, Any]:
        """This rank's share, for `paddle.distributed.save_state_dict` and `load_state_dict`.

        It takes `model.sharded_state_dict()`. The tensors are views of the live state, in dygraph.
        """
        trainer = self._started()
        if not isinstance(trainer, DygraphTrainer):
            raise RuntimeError("sharded_state_dict is for dygraph; use optimizer.save and load")
        shard = self._shard(refresh=trainer.recipe.everyone.size == 1)
        tensors = [weight.local_tensor for weight in model_sharded_state_dict.values()]
        tensors += [member.handle for member in shard.recipe.members]
        if shard.recipe.everyone.size > 1 and any(map(trainers.is_expert, tensors)):
            raise RuntimeError(
                "sharded_state_dict cannot hold experts; use optimizer.save and load"
            )
        return sharded_dict.export(shard, trainer.handles, model_sharded_state_dict)

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's share of the state, under the keys of `paddle.optimizer.Lamb`."""
        recipe = self._started().recipe
        trainers.refuse_unattached(is_whole=recipe.ranks.nshards == 1 and recipe.part is None)
        state = self._own_state()
        if self._ranks.nshards > 1:
            warnings.warn(
                f"this state_dict holds one of {self._ranks.nshards} shards. To resume, keep every "
                "rank's own, or use optimizer.save and optimizer.load",
                stacklevel=2,
            )
        return state

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes this rank's `state_dict`, or a whole one: a single process's or a stock Lamb's."""
        self._refuse_pieces("set_state_dict")
        with _host.editing():
            shard = self._shard(refresh=True)
            try:
                apply = lamb_dict.plan_import(shard, Controls(self, keeps_changes=True), state_dict)
            except ValueError as error:
                raise ValueError(f"cannot use this state_dict: {error}") from None
            apply()

    load_state_dict = set_state_dict

    def _own_state(self) -> dict[str, Any]:
        self._refuse_pieces("state_dict")
        # Laying the state out again is collective, and scripts call this on one rank only.
        return lamb_dict.export(self._shard(refresh=self._ranks.size == 1), Controls(self))

    def _started(self) -> DygraphTrainer | GraphTrainer:
        if self._trainer is None:
            raise RuntimeError("there is no state yet: call minimize, and run the startup program")
        return self._trainer

    def _shard(self, *, refresh: bool) -> Shard:
        trainer = self._started()
        if refresh:
            trainer.refresh()
        return trainer.shard()

    def _opened(self, folder: str | os.PathLike[str]) -> tuple[Path, Shard]:
        trainer = self._started()
        return trainer.recipe.everyone.together(lambda: (Path(folder), trainer.shard()))

    def _refresh_together(self) -> None:
        """A new layout needs all replicas, so none starts on one until all are known to follow."""
        trainer = self._started()
        if not isinstance(trainer, DygraphTrainer):
            return
        everyone, states = trainer.recipe.everyone, list(trainer._states)

        def find_moves() -> list[bool]:
            self._follow_changes()
            members = trainer._checked_members()
            return [not flat.fits(flat.recipe.with_members(members)) for flat in states]

        def compare(moves: list[bool]) -> None:
            answers = [s.recipe.ranks.gather(move) for s, move in zip(states, moves, strict=True)]
            if any(len(set(answer)) > 1 for answer in answers):
                raise ValueError("a parameter was unfrozen, cast or added on only some ranks")

        moves = everyone.together(find_moves)
        everyone.together(lambda: compare(moves))
        everyone.together(trainer.refresh)

    def _refuse_pieces(self, method: str) -> None:
        if (part := self._started().recipe.part) and part.group_id is not None:
            raise RuntimeError(
                f"{method} cannot describe the pieces of partitioned parameters; "
                "use optimizer.save and optimizer.load"
            )
