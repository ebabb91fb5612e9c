"""The state under the keys of paddle.optimizer.Lamb, so that a run can switch between the two."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from paddle_ext import _host
from paddle_ext._host import Array

from . import schedule
from .run import Controls
from ..buffers.shard import Piece, Shard

_OURS = "distributed_fused_lamb"  # holds what Lamb has no key for
_SCHEDULER = "LR_Scheduler"
_FORMAT = 1
_PROGRESS = ("nranks", "step", "skipped_steps", "accumulated_steps", "grad_norm")
_POWS = {"beta1_pow_acc": "beta1_pow", "beta2_pow_acc": "beta2_pow"}


def export(shard: Shard, controls: Controls) -> dict[str, Any]:
    """Copies of this rank's share. A piece of a parameter is flat; a whole one has its shape."""
    counters, scheduler = shard.counters(), controls.scheduler
    ours = {"format": _FORMAT, "rank": shard.recipe.ranks.rank, "ranges": {}, **counters}
    ours["controls"], dials = controls.describe()
    ours["dials"] = {m.name: dials[m.handle] for m in shard.recipe.members if m.handle in dials}
    if owner := _owner_of_experts(shard):
        ours["experts_of"] = owner
    result: dict[str, Any] = {_OURS: ours}
    if scheduler is not None:
        result[_SCHEDULER], ours["scheduler"] = scheduler.state_dict(), schedule.omitted(scheduler)
    for name, piece in _by_name(shard).items():
        shape = piece.member.shape if piece.is_whole else (-1,)
        if not piece.is_whole:
            ours["ranges"][name] = [piece.begin, piece.end]
        stem = _stem(name, has_master=piece.master is not None)
        for kind, attribute in _POWS.items():
            result[f"{stem}_{kind}_0"] = _copy(getattr(piece, attribute))
        result[f"{stem}_moment1_0"] = _copy(piece.moment1.reshape(shape))
        result[f"{stem}_moment2_0"] = _copy(piece.moment2.reshape(shape))
        if piece.master is not None:
            master = _copy(_current_master(piece.master, piece.weight()).reshape(shape), stem)
            result.setdefault("master_weights", {})[name] = master
        if counters["accumulated_steps"] and piece.accumulated_any:
            ours.setdefault("accumulated", {})[name] = _copy(_host.widen(piece.accumulated()))
    return result


def plan_import(shard: Shard, controls: Controls, state: Mapping[str, Any]) -> Callable[[], None]:
    """Checks everything, and returns the function that then changes the state."""
    pieces, scheduler = _by_name(shard), controls.scheduler
    found = _accumulators(state, {member.name for member in shard.recipe.members})
    ours = state.get(_OURS) or _stock_counters(shard, found)
    if ours["format"] > _FORMAT:
        raise ValueError(f"it has format {ours['format']}; upgrade paddle_ext to read it")
    shard.check_counters(ours)
    if ours["accumulated_steps"] and ours["rank"] != shard.recipe.ranks.rank:
        raise ValueError(f"it holds a half-done gradient accumulation of rank {ours['rank']}")
    if (owner := ours.get("experts_of")) and list(owner) != _owner_of_experts(shard):
        raise ValueError(
            f"it holds the experts of rank {owner[0]} of {ours['nranks']}, which are not this "
            "rank's. Give each rank its own state_dict, or use save and load"
        )

    copies: list[tuple[Array, Array]] = []
    for name, piece in pieces.items():
        if name in found:
            saved = {**found[name], "master": state.get("master_weights", {}).get(name)}
            copies += _copies(piece, saved, ours["ranges"].get(name))
        sums = ours.get("accumulated", {}).get(name)
        if sums is not None and piece.accumulated_any is not None:
            target = piece.accumulated()
            values = _floats(f"the accumulated gradient of '{name}'", sums, target.size)
            copies.append((target, _host.narrow(values, target.dtype)))
            copies.append((piece.accumulated_any, np.array(True)))

    restore_scheduler = None
    if scheduler is not None and _SCHEDULER in state:
        extras = ours.get("scheduler", {})
        restore_scheduler = schedule.plan_restore(scheduler, state[_SCHEDULER], extras)

    dials = {m.handle: ours.get("dials", {}).get(m.name, {}) for m in shard.recipe.members}
    restore_controls = controls.plan_restore(shard, ours.get("controls"), dials)

    def apply() -> None:
        restore_controls()
        if restore_scheduler is not None:
            restore_scheduler()
        for piece in pieces.values():
            shard.reset(piece)
        for target, source in copies:
            target[:] = source
        shard.restore_counters(ours)

    return apply


def is_ours(state: Mapping[str, Any]) -> bool:
    return _OURS in state


def is_whole(state: Mapping[str, Any]) -> bool:
    return not state[_OURS]["ranges"]


def world_size(state: Mapping[str, Any]) -> int:
    return int(state[_OURS]["nranks"])


def join(states: Sequence[Mapping[str, Any]], rank: int) -> dict[str, Any]:
    """A whole dict for `rank`, from the dicts of all ranks of one save, which hold arrays."""
    marks = {repr([state[_OURS][key] for key in _PROGRESS]) for state in states}
    if len(marks) > 1:
        raise ValueError("the ranks' files are from different saves")
    whole = dict(states[rank % len(states)])
    cut = {name for state in states for name in state[_OURS]["ranges"]}

    def joined(name: str, pieces: Iterable[Any]) -> Array:
        spans = [state[_OURS]["ranges"].get(name) for state in states]
        # Another node repeats the same spans, and a rank that has no span has everything.
        by_span = {tuple(span or ()): piece for span, piece in zip(spans, pieces, strict=True)}
        return np.concatenate([np.ravel(by_span[span]) for span in sorted(by_span)])

    masters, ranges = dict(whole.get("master_weights", {})), {}
    for name in cut:
        stem = _stem(name, has_master=name in masters)
        for key in (f"{stem}_moment1_0", f"{stem}_moment2_0"):
            whole[key] = joined(name, (state[key] for state in states))
            ranges[name] = [0, whole[key].size]
        if name in masters:
            masters[name] = joined(name, (state["master_weights"][name] for state in states))
    return {**whole, "master_weights": masters, _OURS: {**whole[_OURS], "ranges": ranges}}


def _owner_of_experts(shard: Shard) -> list[Any] | None:
    """Other ranks' experts have the same names and shapes, so nothing else tells them apart."""
    recipe = shard.recipe
    if recipe.part and any(piece.member.expert for piece in shard.pieces.values()):
        return [recipe.everyone.rank, recipe.part.layout]
    return None


def _stem(name: str, *, has_master: bool) -> str:
    return f"{name}_fp32_master_0" if has_master else name


def _by_name(shard: Shard) -> dict[str, Piece]:
    pieces = {piece.member.name: piece for piece in shard.pieces.values()}
    if len(pieces) != len(shard.pieces):
        raise ValueError("two parameters have the same name; use save and load instead")
    return pieces


def _copy(values: Array, name: str | None = None) -> Any:
    if not paddle.in_dynamic_mode():
        return values.copy()
    tensor = paddle.to_tensor(values)
    if name is not None:
        tensor.name = name  # Lamb names a master's moments after it
    return tensor


def _current_master(master: Array, weight: Array) -> Array:
    """As the kernel has it: a weight that was set since the last step wins over its master."""
    return np.where(_host.narrow(master, weight.dtype) == weight, master, _host.widen(weight))


def _accumulators(state: Mapping[str, Any], names: set[str]) -> dict[str, dict[str, Any]]:
    """By parameter and kind. Lamb has none for a parameter that never had a gradient."""
    found: dict[str, dict[str, Any]] = {}
    for key, value in state.items():
        match = re.fullmatch(r"(.+)_(moment[12]|beta[12]_pow_acc)_\d+", key)
        if match is None:
            continue
        name = match[1]
        while name not in names and "_" in name:  # past a master's or an optimizer's name
            name = name.rpartition("_")[0]
        # Two keys for one accumulator come from parameters such as 'w' and 'w_1'.
        if name not in names or match[2] in found.get(name, ()):
            raise ValueError(
                f"'{key}' belongs to none of the parameters, or is a second {match[2]} of one. "
                "Paddle's automatic names depend on what was built before; save and load with "
                "model= do not"
            )
        found.setdefault(name, {})[match[2]] = value
    if not found and state.keys() - {_SCHEDULER}:  # which is all that a new Lamb has
        raise ValueError("it has no moments, so it is not the state of a LAMB optimizer")
    return found


def _stock_counters(shard: Shard, found: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Lamb keeps no step count, but its beta powers tell it."""
    beta2 = float(np.float32(shard.recipe.settings.beta2))
    powers = [np.asarray(kinds.get("beta2_pow_acc", beta2)).min() for kinds in found.values()]
    lowest = max(float(min(powers, default=beta2)), float(np.finfo(np.float32).tiny))
    step = max(round(math.log(lowest) / math.log(beta2)) - 1, 0) if beta2 > 0 else 0
    fresh = {"step": step, "skipped_steps": [0, 0], "grad_norm": 0.0, "accumulated_steps": 0}
    return {**shard.counters(), **fresh, "format": _FORMAT, "ranges": {}}


def _copies(piece: Piece, saved: Mapping[str, Any], held: Any) -> list[tuple[Array, Array]]:
    name, shape = piece.member.name, piece.member.shape
    if missing := sorted({"moment1", "moment2", *_POWS} - saved.keys()):
        raise ValueError(f"it has no {missing[0]} for '{name}'")
    begin, end = held or (0, math.prod(shape))
    if piece.begin < piece.end and not begin <= piece.begin < piece.end <= end:
        raise ValueError(
            f"it holds elements {begin} to {end} of '{name}', but this rank needs {piece.begin} to "
            f"{piece.end}. Give each rank its own state_dict, or use save and load"
        )
    if held is None and tuple(saved["moment1"].shape) != shape:
        raise ValueError(f"'{name}' has shape {list(shape)}, not {list(saved['moment1'].shape)}")
    copies = [
        (getattr(piece, attribute), _floats(f"{kind} of '{name}'", saved[kind], 1))
        for kind, attribute in _POWS.items()
    ]
    for kind, target in piece.sharded().items():
        if saved[kind] is not None and target.size:
            values = _floats(f"{kind} of '{name}'", saved[kind], end - begin)
            copies.append((target, values[piece.begin - begin : piece.end - begin]))
    return copies


def _floats(what: str, value: Any, size: int) -> Array:
    values = np.asarray(value).reshape(-1)
    if values.size != size:
        raise ValueError(f"{what} has {values.size} elements instead of {size}")
    return values if values.dtype == np.float32 else _host.widen(values)
