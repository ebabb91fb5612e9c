"""Takes back the effects of a run whose results are thrown away."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import paddle

from paddle_ext import _paddle, _pir
from paddle_ext._pir import facts
from paddle_ext._pir.writes import Writes

# They write to operands without being in place by name.
_UPDATE_STATISTICS = ("batch_norm", "spectral_norm")


def are_overwritten(program: _pir.Program, values: Iterable[_pir.Value]) -> list[bool]:
    """By an op that is in place by name."""
    writes = Writes(list(_pir.walk(program.global_block())))
    return [writes.after(value, [value.get_defining_op()]) is not None for value in values]


def are_written(values: Sequence[_pir.Value], overwritten: Sequence[bool]) -> list[bool]:
    """By any op. `overwritten` comes from `are_overwritten`."""
    return [
        is_overwritten or any(_pir.kind(op) in _UPDATE_STATISTICS for op in value.all_used_ops())
        for value, is_overwritten in zip(values, overwritten, strict=True)
    ]


def is_possible(program: _pir.Program) -> bool:
    """Other ranks would not join a second collective, and an untagged kernel may do anything."""
    return not any(
        facts.communicates(op) or ((ours := facts.schema(op)) is not None and not ours.tag)
        for op in _pir.walk(program.global_block())
    )


@_paddle.without_casts()
def prepare(tensors: Iterable[Any]) -> Callable[[], list[Any]]:
    """Returns what puts back the random generator and these tensors, and gives what they held."""
    generator = paddle.get_rng_state()
    copies = [(tensor, tensor.detach().clone()) for tensor in tensors]

    @_paddle.without_casts()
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
