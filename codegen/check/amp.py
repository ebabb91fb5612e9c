"""Reads `amp`, which says how `paddle.amp.auto_cast` casts an op's inputs."""

from __future__ import annotations

import re

from ..spec.errors import error, quote, unknown
from .resolved import Op

# Each mode, with the dtypes of which it needs a kernel for one.
_MODES = {
    "half": ("float16", "bfloat16"),
    "float32": ("float32",),
    "promote": (),
    "keep": (),
    "none": (),
}


def casts_of(op: Op) -> tuple[str, tuple[int, ...]] | None:
    """The mode and the inputs that it applies to. None if nothing is ever cast."""
    castable = {slot.name: i for i, slot in enumerate(op.inputs) if not slot.skip_transform}
    never = {
        "a backward op takes the dtypes that its forward op had": op.spec.forward,
        "an in-place op would write to the cast copy": op.in_place,
        "a view would share the cast copy's memory": any(s.views is not None for s in op.outputs),
        "the op has no kernel": not op.runs,
        "the op has no input to cast": not castable,
    }
    obstacle = next((reason for reason, holds in never.items() if holds), None)
    if (text := op.spec.amp) is None:
        return None if obstacle else ("keep", tuple(castable.values()))

    if not (match := re.fullmatch(r"\s*(\w+)\s*(?:\(\s*(\w[\w\s,]*)\)\s*)?", text.value)):
        raise error(text.where, f"cannot read {quote(text.value)}; write `half` or `half(x, y)`")
    mode, names = match[1], re.findall(r"\w+", match[2] or "")
    if mode not in _MODES:
        raise error(text.where, unknown("way to cast", mode, _MODES))
    if mode == "none":
        if names:
            raise error(text.where, "`none` takes no inputs; name those that are cast, as keep(x)")
        return None
    if obstacle:
        raise error(text.where, f"{obstacle}; remove 'amp'")
    if _MODES[mode] and set(_MODES[mode]).isdisjoint(op.dtypes):
        wanted = " or ".join(_MODES[mode])
        raise error(text.where, f"the op has no kernel for {wanted}; add it to kernel.dtypes")
    for name in names:
        if name not in castable:
            raise error(text.where, unknown("input that can be cast", name, castable))
    return mode, tuple(index for name, index in castable.items() if name in names or not names)
