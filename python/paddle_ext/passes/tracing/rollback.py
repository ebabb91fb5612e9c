"""Takes back the effects of a run whose results are thrown away."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import paddle
from paddle.base import framework

from paddle_ext import _pir


def is_written(value: _pir.Value) -> bool:
    """Whether an op may overwrite it, or a view of it, or a list that holds it."""
    for op in value.all_used_ops():
        if op.name().endswith(("_", "batch_norm", "spectral_norm")):
            return True
        passes_on = op.name() == "builtin.combine" or op.name() in framework.stride_ops
        if passes_on and any(map(is_written, _pir.outputs(op))):
            return True
    return False


def communicates(program: _pir.Program) -> bool:
    """Such a run cannot be repeated, as other ranks would not join it."""
    return any(op.has_attr("ring_id") for op in _pir.walk(program.global_block()))


def prepare(tensors: Iterable[Any]) -> Callable[[], list[Any]]:
    """Returns what puts back the random generator and these tensors, and gives what they held."""
    generator = paddle.get_rng_state()
    copies = [(tensor, tensor.detach().clone()) for tensor in tensors]

    def restore() -> list[Any]:
        paddle.set_rng_state(generator)
        held = [
            copy if _bytes(tensor) == _bytes(copy) else tensor.detach().clone()
            for tensor, copy in copies
        ]
        for (tensor, copy), now in zip(copies, held, strict=True):
            if now is not copy:
                paddle.assign(copy, tensor.detach())
        return held

    return restore


def _bytes(tensor: Any) -> bytes:
    return bytes(tensor.numpy().tobytes())
