"""Follows the settings and groups that a script changes between steps, as Paddle lets it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import paddle
from paddle.optimizer.lr import LRScheduler

from paddle_ext import _host

from .arguments.checks import number
from .arguments.clip import Clip, read_clip
from .arguments.groups import Groups, own_copy
from .arguments.settings import Settings
from .checkpoint.hyperparameters import RATE, History, Hyperparameter
from .modes.dygraph import DygraphMode
from .modes.graph import GraphMode
from .rule import Exclusion, Rule, short_name


def hyperparameter(name: str) -> property:
    """A field of the rule, as the attribute that scripts assign to."""
    return property(
        lambda optimizer: getattr(optimizer._settings.rule, name),
        lambda optimizer, value: optimizer._change_rule(name, value),
    )


class ChangeableOptimizer(paddle.optimizer.Optimizer):  # type: ignore[misc]
    """Keeps `_settings` and `_groups` in step with the attributes that Paddle's optimizers have."""

    _beta1 = hyperparameter("beta1")
    _beta2 = hyperparameter("beta2")
    _epsilon = hyperparameter("epsilon")

    def __init__(
        self,
        rule: Rule,
        learning_rate: float | LRScheduler,
        parameters: Any,
        grad_clip: Any,
        exclude: Exclusion,
        name: str | None,
        **options: Any,
    ) -> None:
        """`options` are the rest of `Settings`."""
        if not isinstance(learning_rate, LRScheduler):
            learning_rate = number("learning_rate", learning_rate, minimum=0)
        first_rate = float(learning_rate() if callable(learning_rate) else learning_rate)
        settings = Settings(rule, first_rate, read_clip(grad_clip), **options)
        if parameters is None and paddle.in_dynamic_mode():
            raise ValueError("parameters is required in dygraph; pass model.parameters()")
        groups = Groups(None if parameters is None else own_copy(parameters), settings, exclude)
        # Paddle's class sees one plain list: it would turn a group's decay into a regularizer.
        super().__init__(learning_rate, groups.parameters, grad_clip=grad_clip, name=name)
        self._exclude_from_weight_decay_fn = exclude
        self._mode: DygraphMode | GraphMode | None = None
        self._history = History()
        self._adopt(settings, groups)

    def set_lr(self, value: float) -> None:
        """As for Paddle's optimizers. A later `set_state_dict` keeps this rate."""
        super().set_lr(value)
        self._history.rate_was_set = True

    def _add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Every rank must add the same."""
        entries = self._param_groups or []
        if entries and not isinstance(entries[0], Mapping):
            entries = [{"params": entries}]
        self._change(self._settings, [*entries, *own_copy([param_group])])

    def _current_groups(self) -> Groups:
        if isinstance(self._mode, DygraphMode):
            with suppress(ValueError, TypeError):  # the step raises these, on all ranks
                self._follow_changes()
        return self._groups

    def _follow_changes(self) -> None:
        """Scripts change the clip, the groups and the exclusion in place."""
        clip = read_clip(self._grad_clip)
        if not (
            clip == self._settings.clip
            and self._groups.describes(self._param_groups, self._exclude_from_weight_decay_fn)
            and self._is_listed_in(self._groups)
        ):
            self._change(replace(self._settings, clip=clip))

    def _is_listed_in(self, groups: Groups) -> bool:
        """In a static graph `minimize` follows `_parameter_list`, which `paddle.Model` sets."""
        return not isinstance(self._mode, DygraphMode) or groups.lists(self._parameter_list)

    def _change_rule(self, name: str, value: Any) -> None:
        self._change(replace(self._settings, rule=replace(self._settings.rule, **{name: value})))

    def _change(self, settings: Settings, entries: list[Any] | None = None) -> None:
        if isinstance(self._mode, GraphMode):
            raise RuntimeError("in a static graph, change settings and groups before minimize")
        groups = Groups(entries or self._param_groups, settings, self._exclude_from_weight_decay_fn)
        groups.require_all_of(self._groups)
        if not (self._is_listed_in(self._groups) or self._is_listed_in(groups)):
            raise ValueError(
                "_parameter_list no longer lists the parameters of _param_groups, which are what a "
                "step trains. Change those instead, or call _add_param_group"
            )
        self._adopt(settings, groups)
        if self._mode is not None:
            self._mode.follow(settings, groups)

    def _adopt(self, settings: Settings, groups: Groups) -> None:
        self._settings: Settings = settings
        self._groups: Groups = groups
        self._parameter_list: Any = groups.parameter_list()
        self._param_groups: Any = groups.entries
        self._history.note_new(self._hyperparameters())

    def _hyperparameters(self) -> Iterator[Hyperparameter]:
        """All numbers that a script may change, each with the way for a resume to set it."""
        rule = self._settings.rule
        if not isinstance(self._learning_rate, LRScheduler):
            yield Hyperparameter(RATE, [None], float(self._learning_rate), self._restore_rate)
        for name in rule.hyperparameters:
            yield Hyperparameter(name, [None], getattr(rule, name), partial(self._restore, name))
        clip = read_clip(self._grad_clip)  # as a plain tuple, since a state dict is pickled
        yield Hyperparameter("clip", [None], clip and tuple(clip), self._restore_clip)
        for group in self._group_dicts():
            owners = [_host.handle_of(param) for param in group["params"]]
            for name, keys in {RATE: (RATE,), **rule.group_keys}.items():
                none_means = 0.0 if name == rule.decay else None
                yield _in_dict(f"group_{short_name(name)}", owners, group, keys, none_means)
        for param in self._groups.parameters or ():
            if RATE in (own := getattr(param, "optimize_attr", None) or {}):
                yield _in_dict("parameter_rate", [_host.handle_of(param)], own, (RATE,), None)

    def _group_dicts(self) -> list[Any]:
        entries = self._param_groups or ()
        return [e for e in entries if isinstance(e, Mapping) and isinstance(e["params"], list)]

    def _restore_rate(self, rate: float) -> None:
        self._learning_rate = rate
        for variable in self._learning_rate_map.values():  # a graph reads it there
            _host.view(_host.handle_of(variable))[...] = rate

    def _restore(self, name: str, value: float) -> None:
        for group in self._group_dicts():
            if name in group and name not in self._settings.rule.group_keys:
                group[name] = value  # it may only repeat the optimizer's
        self._change_rule(name, value)

    def _restore_clip(self, clip: Sequence[Any] | None) -> None:
        self._grad_clip: Any = clip and Clip(*clip).as_object(self._grad_clip)


def _in_dict(
    kind: str, owners: Sequence[Any], holder: Any, keys: Sequence[str], none_means: float | None
) -> Hyperparameter:
    """A number that `holder` may have under any of `keys`."""
    present = [key for key in keys if key in holder]

    def assign(value: float | None) -> None:
        for key in present or keys[-1:]:
            if value is None:
                del holder[key]
            else:
                holder[key] = value

    if not present:
        return Hyperparameter(kind, owners, None, assign)
    value = holder[present[0]]
    return Hyperparameter(kind, owners, none_means if value is None else float(value), assign)
