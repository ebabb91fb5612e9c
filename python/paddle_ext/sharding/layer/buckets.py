"""All-reduces many tensors in few calls, in dygraph or in a graph."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import paddle

from paddle_ext import _ext_ops
from paddle_ext._optimizer.distributed.ranks import Ranks

_SMALL = 1 << 14  # elements. Up to here, a call costs more than two copies.


def is_small(tensor: Any) -> bool:
    return min(tensor.shape, default=1) > 0 and math.prod(tensor.shape) <= _SMALL


def all_reduced(tensors: Mapping[int, Any], reduction: str, ranks: Ranks) -> dict[int, Any]:
    """Those of one dtype travel together."""
    buckets: dict[Any, dict[int, Any]] = defaultdict(dict)
    for key, tensor in tensors.items():
        buckets[tensor.dtype][key] = tensor
    results: dict[int, Any] = {}
    for bucket in buckets.values():
        parts, ops, how = list(bucket.values()), paddle._C_ops, (ranks.ring_ids[0], ranks.size)
        if len(parts) == 1:
            reduced = [_ext_ops.all_reduced(parts[0], reduction, *how)]
        else:
            flat = ops.concat([ops.reshape(part, [-1]) for part in parts], 0)
            flat = _ext_ops.all_reduced(flat, reduction, *how)
            flats = ops.split(flat, [math.prod(part.shape) for part in parts], 0)
            reduced = [ops.reshape(x, part.shape) for x, part in zip(flats, parts, strict=True)]
        results.update(zip(bucket, reduced, strict=True))
    return results
