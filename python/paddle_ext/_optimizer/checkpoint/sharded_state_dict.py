"""The state as `paddle.distributed.save_state_dict` and `load_state_dict` take it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import paddle
from paddle.utils import dlpack

from ..buffers.shard import Shard

_COUNTERS = ("step", "skipped_steps", "grad_norm")


def export(shard: Shard, handles: Mapping[str, Any], weights: Mapping[str, Any]) -> dict[str, Any]:
    """Views of the live state, which Paddle loads into, under the keys that its AdamW has."""
    if shard.counters()["accumulated_steps"]:
        raise RuntimeError(
            "sharded_state_dict cannot hold a half-done gradient accumulation; use optimizer.save"
        )
    names: dict[str, str] = {}
    for key in sorted(weights):
        names.setdefault(weights[key].local_tensor.name, key)  # a tied one by its first name
    states = [_replicated(f"distributed_fused_lamb.{kind}", handles[kind]) for kind in _COUNTERS]
    for index, piece in enumerate(shard.pieces.values()):
        if (name := names.get(piece.member.name)) is None:
            raise ValueError(f"the model's sharded_state_dict lacks '{piece.member.name}'")
        for kind in ("beta1_pow", "beta2_pow"):
            power = _view(handles[kind], slice(index, index + 1))
            states.append(_replicated(f"{name}.{kind}_acc_0", power))
        if piece.begin == piece.end:
            continue
        buffers = {f"{kind}_0": (kind, piece.in_moments) for kind in ("moment1", "moment2")}
        if piece.master is not None:
            buffers["w_0"] = ("fp32_fused_param", piece.in_masters)
        weight = weights[name]
        for suffix, (kind, where) in buffers.items():
            values = _view(handles[kind], where)
            if piece.is_whole:
                values.get_tensor()._set_dims(list(weight.local_shape))
            states.append(
                paddle.distributed.ShardedWeight(
                    f"{name}.{suffix}",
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
