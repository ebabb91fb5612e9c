"""Takes back the effects of a run whose results are thrown away."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import paddle

from paddle_ext import _pir


def may_write(op: _pir.Operation) -> bool:
    return bool(op.name().endswith(("_", "batch_norm", "spectral_norm")))


def communicates(program: _pir.Program) -> bool:
    """Such a run cannot be repeated, as other ranks would not join it."""
    return any(op.has_attr("ring_id") for op in _pir.walk(program.global_block()))


def prepare(tensors: Iterable[Any]) -> Callable[[], None]:
    """Returns what puts back the random generator and these tensors' elements."""
    generator = paddle.get_rng_state()
    copies = [(tensor, tensor.detach().clone()) for tensor in tensors]

    def restore() -> None:
        paddle.set_rng_state(generator)
        for tensor, copy in copies:
            if tensor.numpy().tobytes() != copy.numpy().tobytes():
                paddle.assign(copy, tensor.detach())

    return restore
