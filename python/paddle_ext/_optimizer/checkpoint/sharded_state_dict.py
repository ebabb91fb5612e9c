"""The state as `paddle.distributed.save_state_dict` and `load_state_dict` take it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import paddle
from paddle.utils import dlpack

from ..arguments.groups import is_expert
from ..buffers.shard import COUNTERS, Shard


def export(shard: Shard, weights: Mapping[str, Any]) -> dict[str, Any]:
    """Views of the live state, which Paddle loads into, under the keys that its AdamW has."""
    recipe = shard.recipe
    tensors = [*(w.local_tensor for w in weights.values()), *(p.handle for p in recipe.params)]
    if recipe.everyone.size > 1 and any(map(is_expert, tensors)):
        raise RuntimeError("sharded_state_dict cannot hold experts; use optimizer.save and load")
    if shard.counters()["accumulated_steps"]:
        raise RuntimeError(
            "sharded_state_dict cannot hold a half-done gradient accumulation; use optimizer.save"
        )
    names: dict[str, str] = {}
    for key in sorted(weights):
        names.setdefault(weights[key].local_tensor.name, key)  # a tied one by its first name
    states = [_replicated(f"{recipe.settings.rule.key}.{k}", shard.handles[k]) for k in COUNTERS]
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
