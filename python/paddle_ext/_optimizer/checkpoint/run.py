"""All that this package sees of an optimizer, and the one way in which it changes one."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import paddle
from paddle.base import core
from paddle.optimizer.lr import LRScheduler

from paddle_ext import _host

from ..arguments.groups import Groups
from ..buffers.shard import Piece, Shard
from ..distributed.grid import Grid
from .hyperparameters import RATE, History, Hyperparameter, Values

# CosineAnnealingWarmRestarts counts with these, but leaves them out of its state_dict.
_OMITTED = ("T_cur", "T_i")
NO_SCHEDULER = "constant learning rate"


@dataclass(frozen=True)
class Run:
    """A training run on this rank, for the length of one save or load."""

    shard: Shard
    grid: Grid
    scheduler: LRScheduler | None
    hyperparameters: Sequence[Hyperparameter]
    history: History
    current_groups: Callable[[], Groups]  # which change when hyperparameters are assigned
    loss_scale: Any  # as the script gave it: None, a number or a tensor
    scaler: Any  # a GradScaler, or None

    def describe(self) -> tuple[dict[str, Any], Values]:
        """The stored `controls`, and each parameter's hyperparameters, stored as `dials`."""
        by_parameter = self.history.values(self.hyperparameters)
        own = by_parameter.pop(None)
        return {
            "rates": own.pop(RATE, None),
            "settings": own,
            "scale": [_host.view(handle).item() for handle in self.scale_handles()],
            "scale_is_variable": self.scale_is_variable,
            "scaler": self.scaler_state(),
        }, by_parameter

    def scheduler_kind(self) -> str:
        return " of ".join(type(part).__name__ for part in _nested(self.scheduler)) or NO_SCHEDULER

    def scheduler_extras(self) -> dict[str, Any]:
        parts = map(vars, _nested(self.scheduler))
        return {key: part[key] for part in parts for key in _OMITTED if key in part}

    def scaler_state(self) -> dict[str, Any]:
        if not isinstance(self.scaler, (paddle.amp.AmpScaler, type(None))):
            raise TypeError(f"scaler must be a paddle.amp.GradScaler, got {self.scaler!r}")
        if self.scaler is None or not paddle.in_dynamic_mode():  # a graph has it in its variables
            return {}
        return {key: np.asarray(value).item() for key, value in self.scaler.state_dict().items()}

    @property
    def scale_is_variable(self) -> bool:
        return not isinstance(self.loss_scale, (float, type(None)))

    def scale_handles(self) -> list[Any]:
        """The scale and, if a graph adjusts it, its counts of good and bad steps."""
        scale, handles = self.loss_scale, [self.shard.handles["global_scale"]]
        if not self.scale_is_variable or isinstance(scale, core.eager.Tensor):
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


class Restore:
    """Collects the changes to a run while everything is checked. Only `apply` makes them."""

    def __init__(self, run: Run, counters: Mapping[str, Any]) -> None:
        run.shard.check_counters(counters)
        self._run, self._counters = run, counters
        self._changes: deque[Callable[[], object]] = deque()

    def add(self, change: Callable[[], object]) -> None:
        self._changes.append(change)

    def assign(self, target: _host.Array, values: Any) -> None:
        self.add(partial(target.__setitem__, ..., values))

    def reset(self, piece: Piece) -> None:
        self.add(lambda: piece.reset(self._restored_groups.of(piece.param.handle).rule))

    def scheduler(self, state: Mapping[str, Any], extras: Mapping[str, Any]) -> None:
        """It is tried on a copy first, so that it is restored wholly or not at all."""

        def restore(target: Any) -> None:
            target.set_state_dict(copy.deepcopy(state))
            for part in _nested(target):
                vars(part).update({key: extras[key] for key in extras if key in vars(part)})

        try:
            restore(copy.deepcopy(self._run.scheduler))
        except (KeyError, RuntimeError) as error:
            kind = self._run.scheduler_kind()
            raise ValueError(f"its scheduler's state does not fit a {kind}: {error}") from None
        self.add(partial(restore, self._run.scheduler))

    def controls(
        self, saved: Mapping[str, Any] | None, by_parameter: Values, *, keep_changes: bool
    ) -> None:
        """What the script has chosen anew stays: another first value, or a number as the scale."""
        run, has_scaler = self._run, bool(self._run.scaler_state())
        if saved is None:
            return
        values = {**by_parameter, None: {**saved["settings"], RATE: saved["rates"]}}
        restore = run.history.plan_restore(
            run.hyperparameters, values, in_graph=run.shard.in_graph, keep_changes=keep_changes
        )
        self._changes.appendleft(restore)  # fresh beta powers start from the restored betas
        if saved["scale_is_variable"]:
            takes_scale = run.scale_is_variable
        else:  # a graph's fixed scale is built into its loss
            takes_scale = run.loss_scale is None and paddle.in_dynamic_mode()
        if takes_scale:
            for handle, value in zip(run.scale_handles(), saved["scale"], strict=False):
                self.assign(_host.view(handle), value)
        if saved["scaler"] and has_scaler:
            state = {**saved["scaler"], "scale": np.array([saved["scaler"]["scale"]])}
            self.add(partial(run.scaler.load_state_dict, state))

    def apply(self) -> None:
        """Drops each change, as some refer back to this plan and would keep the state alive."""
        while self._changes:
            self._changes.popleft()()
        self._run.shard.restore_counters(self._counters)

    @cached_property
    def _restored_groups(self) -> Groups:
        return self._run.current_groups()


def _nested(scheduler: Any) -> Iterator[Any]:
    """A warm-up wraps another scheduler."""
    while isinstance(scheduler, LRScheduler):
        yield scheduler
        scheduler = getattr(scheduler, "learning_rate", None)
