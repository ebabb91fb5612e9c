"""The Trainers of PaddleNLP and PaddleFormers, which ask one rank for the optimizer's state.

Neither library is imported. Both have the same methods for saving and resuming.
"""

from __future__ import annotations

import inspect
import traceback
from pathlib import Path
from typing import Any

import paddle
from paddle.distributed import fleet

from ..arguments.groups import is_expert
from ..checkpoint import generators, manifest
from ..distributed.layout import division_of
from ..distributed.ranks import Ranks
from . import mesh_trainers

_FOLDER = "paddle_ext"  # within a Trainer's checkpoint
_STOCK_FILE = "scheduler.pdparams"  # which a Trainer writes whenever it saves an optimizer itself
_LIBRARIES = ("paddlenlp.trainer.", "paddleformers.trainer.")


class Attachment:
    """Stands in for three methods of one Trainer."""

    def __init__(self, optimizer: Any, everyone: Ranks, trainer: Any) -> None:
        if not hasattr(trainer, "_load_optimizer_and_scheduler"):
            raise TypeError(
                f"attach takes a Trainer of PaddleNLP or PaddleFormers, got {trainer!r}"
            )
        if "skip_save_model_weight" in (trainer.args.unified_checkpoint_config or ()):
            raise ValueError(
                "with skip_save_model_weight, the Trainer looks for the model in optimizer files "
                "that it will not write. Take it out of unified_checkpoint_config"
            )
        self._optimizer, self._trainer, self._args = optimizer, trainer, trainer.args
        self._everyone = everyone
        self._is_flex = getattr(self._args, "save_checkpoint_format", None) == "flex_checkpoint"
        if division := division_of(optimizer._parameter_list):
            mesh_trainers.adapt(trainer, division)
        everyone.together(self._refuse_lost_experts)
        if self._is_flex and paddle.get_device() == "cpu":
            # Paddle needs a GPU to load what another rank has saved.
            self._args.replicate_saved_into_local = True
        if self._is_flex and not hasattr(fleet.fleet, "_hcg"):
            fleet.init(is_collective=True)  # its loader needs fleet's groups, even on one rank
        self._generators_at_epoch = generators.capture()
        events = trainer.callback_handler
        self._stock_begin_epoch, events.on_epoch_begin = events.on_epoch_begin, self._begin_epoch
        self._stock_save, trainer._save_checkpoint = trainer._save_checkpoint, self._save
        self._stock_load = trainer._load_optimizer_and_scheduler
        trainer._load_optimizer_and_scheduler = self._load

    def _refuse_lost_experts(self) -> None:
        tensors = self._trainer.model.state_dict(use_hook=False).values()
        if self._everyone.size == 1 or not any(map(is_expert, tensors)):
            return
        if self._is_flex:
            raise ValueError("flex_checkpoint cannot hold experts; choose another format")
        if not self._args.use_expert_parallel:
            raise ValueError(
                "the model has experts (no_sync), but the Trainer would save only the first "
                "rank's. Set use_expert_parallel=True in its arguments"
            )

    def _begin_epoch(self, *args: Any, **kwargs: Any) -> Any:
        self._generators_at_epoch = generators.capture()
        return self._stock_begin_epoch(*args, **kwargs)

    def _save(self, *args: Any, **kwargs: Any) -> Any:
        if self._args.ignore_save_lr_and_optim or self._is_flex:  # which asks every rank
            return self._stock_save(*args, **kwargs)
        # Ours is written last, so that it marks a whole checkpoint. Only then may older ones go.
        rotate, rotations = self._trainer._rotate_checkpoints, []
        self._trainer._rotate_checkpoints = lambda *args, **kwargs: rotations.append((args, kwargs))
        self._args.ignore_save_lr_and_optim = True
        try:
            result = self._stock_save(*args, **kwargs)
        finally:
            self._trainer._rotate_checkpoints, self._args.ignore_save_lr_and_optim = rotate, False
        self._save_optimizer()
        for arguments, options in rotations:
            rotate(*arguments, **options)
        return result

    def _save_optimizer(self) -> None:
        """Within an epoch, with the generators of its start.

        A resumed Trainer shuffles the epoch again, skips what is done, and then sets them itself.
        """
        state, now = self._trainer.state, generators.capture()
        if not float(state.epoch).is_integer():
            generators.restore(self._generators_at_epoch)
        try:
            checkpoint = Path(self._args.output_dir, f"checkpoint-{state.global_step}")
            self._optimizer.save(checkpoint / _FOLDER, *self._model_and_scaler())
        finally:
            generators.restore(now)
        (checkpoint / _STOCK_FILE).unlink(missing_ok=True)

    def _load(self, checkpoint: Any) -> None:
        if checkpoint is None or self._args.ignore_load_lr_and_optim:
            self._stock_load(checkpoint)
            return
        ranks = self._everyone
        # Our save removes that file, so it is the later one if a folder was used twice.
        if any(ranks.gather(Path(checkpoint, _STOCK_FILE).exists())):
            self._stock_load(checkpoint)
        elif any(ranks.gather(Path(checkpoint, _FOLDER, manifest.NAME).exists())):
            self._optimizer.load(Path(checkpoint, _FOLDER), *self._model_and_scaler())
        else:
            raise FileNotFoundError(
                f"{checkpoint} holds no state of an optimizer, as after a save that was cut short. "
                "Delete it, or name an earlier checkpoint in resume_from_checkpoint"
            )

    def _model_and_scaler(self) -> tuple[Any, Any]:
        """A layer of the optimizer's parameters and the experts. The Trainer saves the rest."""
        trainer, layer = self._trainer, paddle.nn.Layer()
        ours = set(self._optimizer._parameter_list)
        for name, tensor in trainer.model.state_dict(use_hook=False).items():
            if tensor in ours or is_expert(tensor):
                layer._parameters[name] = tensor  # add_parameter refuses the dots
        return layer, trainer.scaler if trainer.do_grad_scaling else None


def refuse_unattached(*, is_whole: bool) -> None:
    """Raises if a Trainer wants a state_dict that it could not resume from.

    Only the caller tells such a save from a script that keeps each rank's own dict.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(_LIBRARIES):
            continue
        if frame.f_code.co_name == "_save_checkpoint" and not is_whole:
            problem = "would keep only one rank's shard of the optimizer's state"
        elif frame.f_code.co_name == "save_unified_optimizer":
            problem = "has no place for the optimizer's counters in a unified checkpoint"
        else:
            continue
        raise RuntimeError(
            f"the Trainer {problem}. Call optimizer.attach(trainer) before trainer.train()"
        )
