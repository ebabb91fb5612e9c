"""The numbers that a script may change between steps, and which of them a resume takes over."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import paddle
from paddle.optimizer.lr import LRScheduler

from paddle_ext import _host

from ..arguments import settings
from ..modes.graph import GraphTrainer
from ..arguments.groups import _DECAY_KEYS

RATE = "learning_rate"
_SETTINGS = ("lamb_weight_decay", "beta1", "beta2", "epsilon")

# By owner, which is None for the optimizer or else a parameter's handle, and by kind: the first
# and the present value. A value of None means that there is no such setting.
Readings = Mapping[Any, Mapping[str, Sequence[float | None]]]


@dataclass(frozen=True)
class _Dial:
    kind: str
    owners: Sequence[Any]  # a group's dial is saved with each parameter, as groups may change
    value: float | None
    turn: Callable[[Any], None]


@dataclass
class History:
    """What the optimizer keeps. It does not refer back, which would delay freeing the state."""

    first: dict[tuple[Any, str], float | None] = field(default_factory=dict)
    # By the constructor or a resume, and so not by the script.
    given: dict[tuple[Any, str], float | None] = field(default_factory=dict)
    rate_was_set: bool = False  # perhaps to the value that it had


class Dials:
    def __init__(self, optimizer: Any, history: History) -> None:
        self._optimizer, self._history = optimizer, history

    def note_new(self) -> None:
        """Takes the present values as the first ones of parameters that were not seen before."""
        for dial in self._all():
            for owner in dial.owners:
                self._history.first.setdefault((owner, dial.kind), dial.value)
                self._history.given.setdefault((owner, dial.kind), dial.value)

    def read(self) -> Readings:
        self.note_new()
        readings: dict[Any, dict[str, list[float | None]]] = {}
        for dial in self._all():
            for owner in dial.owners:
                first = self._history.first[owner, dial.kind]
                readings.setdefault(owner, {})[dial.kind] = [first, dial.value]
        return readings

    def plan_restore(self, saved: Readings, *, keep_changes: bool) -> Callable[[], None]:
        """With `keep_changes`, what the script has set on this optimizer wins over `saved`."""
        self.note_new()
        in_graph = isinstance(self._optimizer._trainer, GraphTrainer)
        turns = []
        for dial in self._all():
            is_fixed = in_graph and dial.kind != RATE
            if keep_changes and self._was_set(dial):
                continue
            votes = set()
            for owner in dial.owners:
                if reading := saved.get(owner, {}).get(dial.kind):
                    first, last = reading
                    is_same_run = first == self._history.first[owner, dial.kind] and not is_fixed
                    votes.add(last if last != first or is_same_run else dial.value)
            if len(votes) != 1:  # nothing was saved, or this group is a new mix of saved ones
                continue
            value = votes.pop()
            if is_fixed and value != dial.value:
                raise ValueError(
                    f"the saved run changed its {dial.kind} to {value}, but this static graph is "
                    f"built with {dial.value}. Give the optimizer that value before minimize"
                )
            turns.append((dial, value))

        def restore() -> None:
            for dial, value in turns:
                if value != dial.value:
                    dial.turn(value)
                self._history.given.update({(owner, dial.kind): value for owner in dial.owners})
                self._history.rate_was_set &= dial.kind != RATE

        return restore

    def _was_set(self, dial: _Dial) -> bool:
        if dial.kind == RATE and self._history.rate_was_set:
            return True
        return any(dial.value != self._history.given[owner, dial.kind] for owner in dial.owners)

    def _all(self) -> Iterator[_Dial]:
        optimizer = self._optimizer
        if not isinstance(rate := optimizer._learning_rate, LRScheduler):
            yield _Dial(RATE, [None], float(rate), self._set_rate)
        for name in _SETTINGS:
            yield _Dial(name, [None], getattr(optimizer._settings, name), partial(self._set, name))
        yield _Dial("clip_norm", [None], settings.clip_norm(optimizer._grad_clip), self._set_clip)
        for group in self._groups():
            owners = [_host.handle_of(param) for param in group["params"]]
            yield _entry("group_rate", owners, group, ("learning_rate",))
            yield _entry("group_decay", owners, group, _DECAY_KEYS)
        for param in optimizer._groups.parameters or ():
            if "learning_rate" in (own := getattr(param, "optimize_attr", None) or {}):
                yield _entry("parameter_rate", [_host.handle_of(param)], own, ("learning_rate",))

    def _groups(self) -> list[Any]:
        entries = self._optimizer._param_groups or ()
        return [e for e in entries if isinstance(e, Mapping) and isinstance(e["params"], list)]

    def _set_rate(self, rate: float) -> None:
        self._optimizer._learning_rate = rate
        for variable in self._optimizer._learning_rate_map.values():  # a graph reads it there
            _host.view(_host.handle_of(variable))[...] = rate

    def _set(self, name: str, value: Any) -> None:
        for group in self._groups():
            if name in group and name not in _DECAY_KEYS:  # it may only repeat the optimizer's
                group[name] = value
        self._optimizer._change(replace(self._optimizer._settings, **{name: value}))

    def _set_clip(self, norm: float | None) -> None:
        if norm is not None and self._optimizer._grad_clip is not None:
            self._optimizer._grad_clip.clip_norm = norm  # the script may hold on to the object
        else:
            self._optimizer._grad_clip = norm and paddle.nn.ClipGradByGlobalNorm(norm)


def _entry(kind: str, owners: Sequence[Any], holder: Any, keys: Sequence[str]) -> _Dial:
    """A number in a dict, under any of `keys`."""
    present = [key for key in keys if key in holder]

    def turn(value: float | None) -> None:
        for key in present or keys[-1:]:
            if value is None:
                del holder[key]
            else:
                holder[key] = value

    value = holder[present[0]] if present else None
    if present and keys is _DECAY_KEYS:
        value = value or 0.0  # a decay of None is none, where a rate of None is no setting
    return _Dial(kind, owners, None if value is None else float(value), turn)
