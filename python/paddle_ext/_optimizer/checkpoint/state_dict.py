"""The state under the keys of Paddle's optimizer of the same rule, so that a run can switch."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle.utils import dlpack

from paddle_ext import _host
from paddle_ext._host import Array

from ..arguments.groups import is_expert
from ..buffers.config import StateConfig
from ..buffers.shard import COUNTERS, Piece, Shard
from ..rule import KEY_PREFIX, POWERS, Rule
from .run import Restore, Run

_SCHEDULER = "LR_Scheduler"
_FORMAT = 1
_PROGRESS = ("nranks", "step", "skipped_steps", "accumulated_steps", "grad_norm")


def refuse_parts(config: StateConfig, method: str) -> None:
    if config.part and config.part.group_id is not None:
        raise RuntimeError(
            f"{method} cannot describe the pieces of partitioned parameters; "
            "use optimizer.save and optimizer.load"
        )


def export(run: Run) -> dict[str, Any]:
    """Copies of this rank's share. A piece of a parameter is flat; a whole one has its shape."""
    shard, scheduler, rule = run.shard, run.scheduler, run.shard.config.settings.rule
    # What Paddle's optimizer has no key for.
    ours = {"format": _FORMAT, "rank": shard.config.ranks.rank, "ranges": {}, **shard.counters()}
    ours["controls"], values = run.describe()
    ours["dials"] = {p.name: values[p.handle] for p in shard.config.params if p.handle in values}
    if owner := _owner_of_experts(shard):
        ours["experts_of"] = owner
    result: dict[str, Any] = {rule.key: ours}
    if scheduler is not None:
        result[_SCHEDULER], ours["scheduler"] = scheduler.state_dict(), run.scheduler_extras()
    for name, piece in _by_name(shard).items():
        shape = piece.param.shape if piece.is_whole else (-1,)
        if not piece.is_whole:
            ours["ranges"][name] = [piece.begin, piece.end]
        stem = _stem(name, has_master=piece.param.half)
        for kind, power in piece.powers.items():
            result[f"{stem}_{kind}_acc_0"] = _copy(power)
        for kind in rule.moments:
            result[f"{stem}_{kind}_0"] = _copy(piece.sharded[kind].reshape(shape))
        if piece.param.half:
            master = _copy(_current_master(piece).reshape(shape), stem)
            result.setdefault("master_weights", {})[name] = master
        if ours["accumulated_steps"] and piece.accumulated_any:
            ours.setdefault("accumulated", {})[name] = _copy(_host.widen(piece.accumulated()))
    return result


def export_sharded(shard: Shard, weights: Mapping[str, Any]) -> dict[str, Any]:
    """Views of the live state, which `paddle.distributed.load_state_dict` loads into."""
    config = shard.config
    tensors = [*(w.local_tensor for w in weights.values()), *(p.handle for p in config.params)]
    if config.everyone.size > 1 and any(map(is_expert, tensors)):
        raise RuntimeError("sharded_state_dict cannot hold experts; use optimizer.save and load")
    if shard.counters()["accumulated_steps"]:
        raise RuntimeError(
            "sharded_state_dict cannot hold a half-done gradient accumulation; use optimizer.save"
        )
    names: dict[str, str] = {}
    for key in sorted(weights):
        names.setdefault(weights[key].local_tensor.name, key)  # a tied one by its first name
    states = [_replicated(f"{config.settings.rule.key}.{k}", shard.handles[k]) for k in COUNTERS]
    for piece in shard.pieces.values():
        if (name := names.get(piece.param.name)) is None:
            raise ValueError(f"the model's sharded_state_dict lacks '{piece.param.name}'")
        for kind in piece.powers:
            states.append(_replicated(f"{name}.{kind}_acc_0", _view(*piece.spans[kind])))
        weight = weights[name]
        for kind in piece.sharded if piece.begin < piece.end else ():
            values = _view(*piece.spans[kind])
            if piece.is_whole:
                values.get_tensor()._set_dims(list(weight.local_shape))
            states.append(
                paddle.distributed.ShardedWeight(
                    f"{name}.w_0" if kind == "master" else f"{name}.{kind}_0",
                    values,
                    weight.local_shape,
                    weight.global_shape,
                    weight.global_offset,
                    is_flattened=not piece.is_whole,
                    flattened_range=None if piece.is_whole else slice(piece.begin, piece.end),
                )
            )
    return {state.key: state for state in states}


def _view(buffer: Any, where: slice) -> Any:
    """Through DLPack, because Paddle copies the whole buffer each time it saves a slice of it."""
    return dlpack.from_dlpack(dlpack.to_dlpack(buffer._slice(where.start, where.stop)))


def _replicated(key: str, vector: Any) -> Any:
    shape = tuple(vector.shape)
    return paddle.distributed.ShardedWeight(key, vector, shape, shape, (0,) * len(shape))


def restore(run: Run, state: Mapping[str, Any]) -> None:
    try:
        plan = _plan(run, state)
    except ValueError as error:
        raise ValueError(f"cannot use this state_dict: {error}") from None
    plan.apply()


def _plan(run: Run, state: Mapping[str, Any]) -> Restore:
    shard, rule = run.shard, run.shard.config.settings.rule
    pieces, params = _by_name(shard), {param.name: param for param in shard.config.params}
    if others := [key for key in state if key.startswith(KEY_PREFIX) and key != rule.key]:
        raise ValueError(f"it is the state of {others[0]}, but this optimizer is {rule.name}")
    found = _accumulators(rule, state, set(params))
    if not (ours := state.get(rule.key)):
        step = max((_steps(params[name].rule, found[name]) for name in found), default=0)
        fresh = {"step": step, "skipped_steps": [0, 0], "grad_norm": 0.0, "accumulated_steps": 0}
        ours = {**shard.counters(), **fresh, "format": _FORMAT, "ranges": {}}
    if ours["format"] > _FORMAT:
        raise ValueError(f"it has format {ours['format']}; upgrade paddle_ext to read it")
    plan = Restore(run, ours)
    if ours["accumulated_steps"] and ours["rank"] != shard.config.ranks.rank:
        raise ValueError(f"it holds a half-done gradient accumulation of rank {ours['rank']}")
    if (owner := ours.get("experts_of")) and list(owner) != _owner_of_experts(shard):
        raise ValueError(
            f"it holds the experts of rank {owner[0]} of {ours['nranks']}, which are not this "
            "rank's. Give each rank its own state_dict, or use save and load"
        )

    for name, piece in pieces.items():
        plan.reset(piece)
        if name in found:
            saved = {**found[name], "master": state.get("master_weights", {}).get(name)}
            _plan_piece(plan, piece, saved, ours["ranges"].get(name))
        sums = ours.get("accumulated", {}).get(name)
        if sums is not None and piece.accumulated_any is not None:
            target = piece.accumulated()
            floats = _floats(f"the accumulated gradient of '{name}'", sums, target.size)
            plan.assign(target, _host.narrow(floats, target.dtype))
            plan.assign(piece.accumulated_any, True)
    if run.scheduler is not None and _SCHEDULER in state:
        plan.scheduler(state[_SCHEDULER], ours.get("scheduler", {}))
    values = {p.handle: ours.get("dials", {}).get(p.name, {}) for p in shard.config.params}
    plan.controls(ours.get("controls"), values, keep_changes=True)
    return plan


def join(rule: Rule, states: Sequence[Mapping[str, Any]], rank: int) -> dict[str, Any]:
    """A whole dict for `rank`, from the dicts of all ranks of one save, which hold arrays."""
    marks = {repr([state[rule.key][key] for key in _PROGRESS]) for state in states}
    if len(marks) > 1:
        raise ValueError("the ranks' files are from different saves")
    whole = dict(states[rank % len(states)])
    cut = {name for state in states for name in state[rule.key]["ranges"]}

    def joined(name: str, pieces: Iterable[Any]) -> Array:
        spans = [state[rule.key]["ranges"].get(name) for state in states]
        # Another node repeats the same spans, and a rank that has no span has everything.
        by_span = {tuple(span or ()): piece for span, piece in zip(spans, pieces, strict=True)}
        return np.concatenate([np.ravel(by_span[span]) for span in sorted(by_span)])

    masters, ranges = dict(whole.get("master_weights", {})), {}
    for name in cut:
        stem = _stem(name, has_master=name in masters)
        for key in (f"{stem}_{kind}_0" for kind in rule.moments):
            whole[key] = joined(name, (state[key] for state in states))
            ranges[name] = [0, whole[key].size]
        if name in masters:
            masters[name] = joined(name, (state["master_weights"][name] for state in states))
    return {**whole, "master_weights": masters, rule.key: {**whole[rule.key], "ranges": ranges}}


def _owner_of_experts(shard: Shard) -> list[Any] | None:
    """Other ranks' experts have the same names and shapes, so nothing else tells them apart."""
    config = shard.config
    if config.part and any(piece.param.expert for piece in shard.pieces.values()):
        return [config.everyone.rank, config.part.layout]
    return None


def _stem(name: str, *, has_master: bool) -> str:
    return f"{name}_fp32_master_0" if has_master else name


def _by_name(shard: Shard) -> dict[str, Piece]:
    pieces = {piece.param.name: piece for piece in shard.pieces.values()}
    if len(pieces) != len(shard.pieces):
        raise ValueError("two parameters have the same name; use save and load instead")
    return pieces


def _copy(values: Array, name: str | None = None) -> Any:
    if not paddle.in_dynamic_mode():
        return values.copy()
    tensor = paddle.to_tensor(values)
    if name is not None:
        tensor.name = name  # Paddle names a master's moments after it
    return tensor


def _current_master(piece: Piece) -> Array:
    """As the kernel has it: a weight that was set since the last step wins over its master."""
    master, weight = piece.sharded["master"], piece.weight()
    return np.where(_host.narrow(master, weight.dtype) == weight, master, _host.widen(weight))


def _accumulators(
    rule: Rule, state: Mapping[str, Any], names: set[str]
) -> dict[str, dict[str, Any]]:
    """By parameter and kind. Paddle has none for a parameter that never had a gradient."""
    kinds = "|".join([*rule.moments, *(f"{power}_acc" for power in POWERS)])
    found: dict[str, dict[str, Any]] = {}
    for key, value in state.items():
        match = re.fullmatch(rf"(.+)_({kinds})_\d+", key)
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
    if not found and state.keys() - {_SCHEDULER}:  # which is all that a new one of Paddle's has
        raise ValueError(f"it has no moments, so it is not the state of a {rule.name} optimizer")
    return found


def _steps(rule: Rule, saved: Mapping[str, Any]) -> int:
    """Paddle keeps no step count, but the second beta power, which shrinks slowest, tells it."""
    beta, tiny = float(np.float32(rule.beta2)), float(np.finfo(np.float32).tiny)
    lowest = max(float(np.asarray(saved.get("beta2_pow_acc", beta)).min()), tiny)
    return max(round(math.log(lowest) / math.log(beta)) - 1, 0) if beta > 0 else 0


def _plan_piece(plan: Restore, piece: Piece, saved: Mapping[str, Any], held: Any) -> None:
    name, shape, moments = piece.param.name, piece.param.shape, piece.param.rule.moments
    powers = {f"{kind}_acc": power for kind, power in piece.powers.items()}
    if missing := sorted({*moments, *powers} - saved.keys()):
        raise ValueError(f"it has no {missing[0]} for '{name}'")
    begin, end = held or (0, math.prod(shape))
    if piece.begin < piece.end and not begin <= piece.begin < piece.end <= end:
        raise ValueError(
            f"it holds elements {begin} to {end} of '{name}', but this rank needs {piece.begin} to "
            f"{piece.end}. Give each rank its own state_dict, or use save and load"
        )
    if held is None and tuple(saved[moments[0]].shape) != shape:
        raise ValueError(f"'{name}' has shape {list(shape)}, not {list(saved[moments[0]].shape)}")
    for kind, power in powers.items():
        plan.assign(power, _floats(f"{kind} of '{name}'", saved[kind], 1))
    for kind, target in piece.sharded.items():
        if saved[kind] is not None and target.size:
            values = _floats(f"{kind} of '{name}'", saved[kind], end - begin)
            plan.assign(target, values[piece.begin - begin : piece.end - begin])


def _floats(what: str, value: Any, size: int) -> Array:
    values = np.asarray(value).reshape(-1)
    if values.size != size:
        raise ValueError(f"{what} has {values.size} elements instead of {size}")
    return values if values.dtype == np.float32 else _host.widen(values)
