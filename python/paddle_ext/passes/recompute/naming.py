"""Keeps one of `to_static`'s own steps from growing with the ops that recompute adds.

After the backward pass is built, Paddle appends an op for each parameter and each gradient. To find
the block's end, it lists all the ops every time: three seconds for 48 layers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import paddle

from paddle_ext import _pir
from paddle_ext._paddle import patches


@functools.cache
def count_ops_without_listing() -> None:
    owner = paddle.jit.dy2static.pir_partial_program.ValuePreservePass
    patches.replace(owner, "attach_preserved_name", staticmethod(_name))


def _name(
    value: _pir.Value, program: _pir.Program, names: Any, new_name: Callable[[], str]
) -> str | None:
    if paddle.pir.is_fake_value(value):
        return None
    if value not in names:
        names[value], end = new_name(), len(program.global_block())
        paddle.base.libpaddle.pir.append_shadow_output(program, value, names[value], end)
    name: str = names[value]
    return name
