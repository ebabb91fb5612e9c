"""What a run changes besides its tensors: its dials, such as the rate, and the loss scale."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import paddle
from paddle.base import core
from paddle.optimizer.lr import LRScheduler

from paddle_ext import _host

from .hyperparameters import RATE, Readings
from ..buffers.shard import Shard


@dataclass(frozen=True)
class Controls:
    optimizer: Any
    scaler: Any = None  # a GradScaler
    keeps_changes: bool = False  # a dial that the script has set wins over the saved one

    @property
    def scheduler(self) -> LRScheduler | None:
        rate = self.optimizer._learning_rate
        return rate if isinstance(rate, LRScheduler) else None

    def describe(self) -> tuple[dict[str, Any], Readings]:
        """As plain values: the optimizer's, and each parameter's. `schedule` has the scheduler."""
        by_parameter = dict(self.optimizer._dials.read())
        own = dict(by_parameter.pop(None))
        scaler = {}
        if self.scaler is not None:
            if not isinstance(self.scaler, paddle.amp.AmpScaler):
                raise TypeError(f"scaler must be a paddle.amp.GradScaler, got {self.scaler!r}")
            if paddle.in_dynamic_mode():  # a graph has it in its variables
                scaler = self.scaler.state_dict()
        return {
            "rates": own.pop(RATE, None),
            "settings": own,
            "scale": [_host.view(handle).item() for handle in self._scale_handles()],
            "scale_is_variable": self._scale_is_variable(),
            "scaler": {key: np.asarray(value).item() for key, value in scaler.items()},
        }, by_parameter

    def plan_restore(
        self, shard: Shard, saved: Mapping[str, Any] | None, by_parameter: Readings
    ) -> Callable[[], None]:
        """What the script has chosen anew stays: another first value, or a number as the scale."""
        now, _ = self.describe()
        if saved is None:
            return lambda: None
        if saved["scale_is_variable"]:
            takes_scale = now["scale_is_variable"]
        else:  # a graph's fixed scale is built into its loss
            takes_scale = self.optimizer._scale is None and paddle.in_dynamic_mode()
        handles = self._scale_handles() if takes_scale else []
        own = {**saved.get("settings", {}), RATE: saved["rates"]}
        restore_dials = self.optimizer._dials.plan_restore(
            {**by_parameter, None: own}, keep_changes=self.keeps_changes
        )

        def restore() -> None:
            restore_dials()
            # Fresh beta powers start from the restored betas.
            shard.recipe = replace(shard.recipe, settings=self.optimizer._settings)
            for handle, value in zip(handles, saved["scale"], strict=False):
                _host.view(handle)[...] = value
            if saved["scaler"] and now["scaler"]:
                scale = np.array([saved["scaler"]["scale"]])
                self.scaler.load_state_dict({**saved["scaler"], "scale": scale})

        return restore

    def _scale_is_variable(self) -> bool:
        return not isinstance(self.optimizer._scale, (float, type(None)))

    def _scale_handles(self) -> list[Any]:
        """The scale and, if a graph adjusts it, its counts of good and bad steps."""
        scale, handles = self.optimizer._scale, [self.optimizer._trainer.handles["global_scale"]]
        if not self._scale_is_variable() or isinstance(scale, core.eager.Tensor):
            return handles
        if isinstance(scale, paddle.static.Variable):
            for op in scale.block.ops:
                if op.type == "update_loss_scaling" and scale.name in op.input_arg_names:
                    handles += [*op.input("InGoodSteps"), *op.input("InBadSteps")]
        else:
            for op in scale.all_used_ops():
                if op.name() == "pd_op.update_loss_scaling_":
                    handles += [count.name for count in op.operands_source()[3:5]]
        return handles
