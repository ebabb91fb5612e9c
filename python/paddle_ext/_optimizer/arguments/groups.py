"""The optimizer's parameters, each with the rate and the rule of its group."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat
from operator import is_, is_not
from types import SimpleNamespace
from typing import Any

import numpy as np
from paddle.amp.auto_cast import amp_global_state
from paddle.base import core

from paddle_ext import _host
from paddle_ext._paddle import TENSORS

from ..rule import Exclusion, Rule, short_name
from .checks import function, number
from .settings import Settings

_EXCLUDE = "exclude_from_weight_decay_fn"

# Frozen parameters that the forward pass writes, so that they differ between ranks: the statistics
# of a batch norm, the vectors of a spectral norm, and the scales of quantization's observers.
STATISTICS = ("_mean", "_variance", "weight_u", "weight_v", "_scale", "_state", "_accum")


@dataclass(frozen=True)
class Group:
    index: int
    rate: float | None  # None leaves it to each parameter's ParamAttr
    rule: Rule
    exclude: Exclusion

    @cached_property
    def exclusions(self) -> list[Callable[[Any], bool]]:
        return [exclude for exclude in (self.exclude, self.rule.exclude) if exclude is not None]

    def decays(self, param: Any) -> bool:
        return not any(exclude(param) for exclude in self.exclusions)

    @cached_property
    def undecayed_rule(self) -> Rule:
        return replace(self.rule, **{self.rule.decay: 0.0})


@dataclass(frozen=True)
class ParamInfo:
    """A parameter, as it was when the optimizer last looked."""

    handle: Any  # see _host.view
    name: str
    shape: tuple[int, ...]
    dtype: str
    group: Group
    trained: bool
    decayed: bool
    clipped: bool
    rate_source: Any  # its `optimize_attr` multiplies the learning rate, and is read at each step
    expert: bool
    distributed: bool
    master_grad: bool  # its gradient is float32, even if it is half

    @property
    def rule(self) -> Rule:
        return self.group.rule if self.decayed else self.group.undecayed_rule

    @property
    def role(self) -> str:
        """What replicas must agree on, besides its shape and dtype."""
        if not self.trained:
            return "frozen"
        values = {name: getattr(self.rule, name) for name in self.rule.group_keys}
        if not self.decayed:
            values[self.rule.decay] = "none"
        values["rate"] = self.rate_source.optimize_attr["learning_rate"]
        return ", ".join(f"{short_name(name)} {value}" for name, value in values.items())

    @property
    def half(self) -> bool:
        return self.dtype != "float32"


def is_expert(tensor: Any) -> bool:
    """Whether ranks with other data hold other tensors in its place."""
    return bool(getattr(tensor, "no_sync", False))


def is_distributed(tensor: Any) -> bool:
    """Whether other tensor-parallel ranks hold the rest of it."""
    return bool(getattr(tensor, "is_distributed", False))


def need_clip(tensors: Iterable[Any]) -> list[bool]:
    """With no loop in Python, as every step asks."""
    marks = map(getattr, tensors, repeat("need_clip"), repeat(True))
    return list(map(is_not, marks, repeat(False)))


def has_main_grad(param: Any) -> bool:
    """Whether fleet's `MixPrecisionLayer` sums its gradient in `main_grad`, in place of `grad`."""
    return hasattr(param, "main_grad")


def with_master_grad(params: Iterable[Any]) -> set[int]:
    """By id, those whose gradients are float32 in dygraph, by either of Paddle's two means."""
    decorated = set(map(id, amp_global_state().model_parameters))
    return {id(param) for param in params if id(param) in decorated or has_main_grad(param)}


def _forgetting(edit: Callable[..., Any]) -> Any:
    def method(items: _Watched, *args: Any, **options: Any) -> Any:
        items.same_as = None
        return edit(items, *args, **options)

    return method


class _Watched(list[Any]):
    """A list that notices an edit, so that a step need not look at each item."""

    same_as: list[Any] | None = None


for _edit in (
    *("append", "clear", "extend", "insert", "pop", "remove", "reverse", "sort"),
    *("__delitem__", "__iadd__", "__imul__", "__setitem__"),
):
    setattr(_Watched, _edit, _forgetting(getattr(list, _edit)))


class Groups:
    """What the `parameters` argument says, whether it is a plain list or a list of groups."""

    def __init__(self, entries: list[Any] | None, settings: Settings, exclude: Exclusion) -> None:
        self._settings = settings
        self._default = Group(0, None, settings.rule, function(_EXCLUDE, exclude))
        self._by_key: dict[object, Group] = {}  # a dygraph tensor hashes by identity
        self.parameters: list[Any] | None = None
        self.entries = entries  # the optimizer's `_param_groups`
        self._seen: list[Any] | None = None  # None for a plain list
        if entries is None:
            return
        is_plain = not entries or not isinstance(entries[0], Mapping)
        groups = [{"params": entries}] if is_plain else entries
        self.parameters = []
        for index, entry in enumerate(groups):
            group = self._read_group(index, entry)
            params = entry["params"]
            if not isinstance(params, list):  # a generator can be read only once
                entry["params"] = _as_list(
                    "params", [params] if isinstance(params, TENSORS) else params
                )
            for param in entry["params"]:
                self._add(param, group, self.parameters)
        if not self.parameters:
            raise ValueError("parameters is empty")
        self._seen = None if is_plain else _contents(groups)

    def describes(self, entries: list[Any] | None, exclude: Exclusion) -> bool:
        """Whether these are still what was read. Every step asks."""
        if exclude is not self._default.exclude or entries is not self.entries:
            return False
        if entries is None:
            return True
        if self._seen is None:
            return _are_same(entries, self.parameters)
        return _are_same(_contents(entries), self._seen)

    def parameter_list(self) -> list[Any] | None:
        """For `_parameter_list`. As in Paddle, a plain list is `_param_groups` itself."""
        return self.entries if self._seen is None else _Watched(self.parameters or ())

    def lists(self, parameter_list: list[Any] | None) -> bool:
        """Whether `_parameter_list` says nothing that `_param_groups` does not."""
        return parameter_list is self.entries or _are_same(parameter_list, self.parameters)

    def require_all_of(self, earlier: Groups) -> None:
        if lost := [key for key in earlier._by_key if key not in self._by_key]:
            raise ValueError(
                f"'{getattr(lost[0], 'name', lost[0])}' was taken out of the optimizer's "
                "parameters. Freeze it instead. fleet's own sharding optimizers do this too, and "
                "are not needed: this optimizer shards its state itself"
            )

    def of(self, handle: Any) -> Group:
        return self._by_key.get(handle, self._default)

    def info(self, param: Any, *, trained: bool, master_grad: bool) -> ParamInfo:
        trained = trained and 0 not in param.shape
        group = self.of(_host.handle_of(param))
        if trained:
            self._refuse_unsupported(param)
        return ParamInfo(
            handle=_host.handle_of(param),
            name=param.name,
            shape=tuple(param.shape),
            dtype=_host.dtype_name(param.dtype),
            group=group,
            trained=trained,
            rate_source=group.rule.rate_source(param, _rate_source(group, param)),
            decayed=trained and group.decays(param),
            clipped=need_clip([param])[0],
            expert=is_expert(param),
            distributed=is_distributed(param),
            master_grad=master_grad,
        )

    def _add(self, param: Any, group: Group, parameters: list[Any]) -> None:
        if not isinstance(param, TENSORS):
            raise TypeError(f"parameters[{len(parameters)}] must be a parameter, got {param!r}")
        if _host.handle_of(param) in self._by_key:
            raise ValueError(
                f"parameters[{len(parameters)}] repeats '{param.name}'. List a tied parameter once"
            )
        self._by_key[_host.handle_of(param)] = group
        parameters.append(param)

    def _read_group(self, index: int, entry: Any) -> Group:
        where = f"parameters[{index}]"
        if not isinstance(entry, Mapping) or "params" not in entry:
            raise TypeError(f"{where} must be a parameter group: a dict with 'params'")
        rule = self._settings.rule
        own_keys = (key for keys in rule.group_keys.values() for key in keys)
        allowed = ("learning_rate", *own_keys, _EXCLUDE)
        for key, value in entry.items():
            if key == "params" or key in allowed:
                continue
            if key not in rule.hyperparameters or value != getattr(rule, key):
                raise ValueError(
                    f"{where} sets {key} = {value!r}, but a group can only set {allowed}"
                )
        rate = entry.get("learning_rate")
        return Group(
            index,
            None if rate is None else number(f"{where}['learning_rate']", rate, minimum=0),
            _own_rule(rule, where, entry),
            function(_EXCLUDE, entry.get(_EXCLUDE, self._default.exclude)),
        )

    def _refuse_unsupported(self, param: Any) -> None:
        """Paddle's optimizers honour these, so ignoring one would change the result in silence."""
        if getattr(param, "regularizer", None) is not None:
            problem = "has a regularizer; give its decay in a parameter group instead"
        elif getattr(param, "gradient_clip_attr", None) is not None:
            problem = "is clipped by set_gradient_clip; pass grad_clip to the optimizer instead"
        else:
            return
        raise ValueError(f"parameter '{param.name}' {problem}")


def _own_rule(rule: Rule, where: str, entry: Mapping[str, Any]) -> Rule:
    """With the values that a group sets for itself."""
    for name, keys in rule.group_keys.items():
        given = {key: entry[key] for key in keys if key in entry}
        if name == rule.decay:
            given = {key: value or 0.0 for key, value in given.items()}
        values = sorted({rule.hyperparameters[name](f"{where}['{k}']", given[k]) for k in given})
        if len(values) > 1:
            raise ValueError(f"{where} has two {short_name(name)}s, {values}; give one of {keys}")
        rule = replace(rule, **{name: values[0]}) if values else rule
    return rule


def own_copy(parameters: Any) -> list[Any]:
    """As in Paddle's optimizers, later changes go to `_param_groups`, not to the caller's dicts."""
    entries = _as_list("parameters", parameters)
    return _Watched(
        {k: list(v) if isinstance(v, list) else v for k, v in entry.items()}
        if isinstance(entry, Mapping)
        else entry
        for entry in entries
    )


def by_parameter(params_grads: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """The gradients, by the handles of their parameters."""
    grads: dict[Any, Any] = {}
    for param, grad in params_grads:
        if (handle := _host.handle_of(param)) in grads and not _is_same(grads[handle], grad):
            raise ValueError(
                f"params_grads repeats '{param.name}' with another gradient. List a tied "
                "parameter once"
            )
        grads[handle] = grad
    return grads


def _is_same(one: Any, other: Any) -> bool:
    """A tied parameter may be listed twice, and each `p.grad * scale` is a new tensor."""
    if one is other:
        return True
    if not all(isinstance(grad, core.eager.Tensor) for grad in (one, other)):
        return False
    return np.array_equal(one.numpy(), other.numpy(), equal_nan=True)


def _rate_source(group: Group, param: Any) -> Any:
    """The parameter itself if its ParamAttr decides, or else a stand-in for it."""
    if group.rate is None and "learning_rate" in (getattr(param, "optimize_attr", None) or ()):
        return param
    return SimpleNamespace(
        optimize_attr={"learning_rate": 1.0 if group.rate is None else group.rate}
    )


def _are_same(one: list[Any] | None, other: list[Any] | None) -> bool:
    """By identity, as == on tensors compares their elements. `other` is never edited."""
    if one is None or other is None:
        return one is other
    if isinstance(one, _Watched) and one.same_as is other:
        return True
    same = len(one) == len(other) and all(map(is_, one, other))
    if same and isinstance(one, _Watched):
        one.same_as = other
    return same


def _contents(entries: list[Any]) -> list[Any]:
    """Objects that are replaced if the groups change."""
    contents: list[Any] = []
    for entry in entries:
        contents += (*entry, *entry.values(), *entry["params"])
    return contents


def _as_list(name: str, items: Any) -> list[Any]:
    # A set's order differs between ranks.
    if isinstance(items, (*TENSORS, Mapping, set, str)) or not isinstance(items, Iterable):
        raise TypeError(f"{name} must be a list, got a {type(items).__name__}")
    return list(items)
