"""What the partitioner leaves on programs, so that a pass can tell where it is in the order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .erase import current, was_replaced
from .graph import Program, Value, key
from .user_code import warn

MARK = "paddle_ext_sharding"  # the attribute in which `constrain` records a spec
ORIGIN = "_paddle_ext_origin"  # on a rank's program: its `Origin`
# On a program that has been partitioned: how many ops updated weights in it at the time.
PLANNED = "_paddle_ext_planned_updates"


class Origin(NamedTuple):
    program: Program  # the user's, for a single device
    pieces: Mapping[int, Value]  # this rank's, by the `key` of that program's values
    fetches: Sequence[Value]  # of the rank's program


def warn_if_partitioned(program: Program, caller: str, advice: str) -> None:
    """No error, as the program may yet be run by itself or partitioned again."""
    if hasattr(program, PLANNED):
        warn(
            f"{caller} does not change the plan that partition has already made from a copy of "
            f"this program. {advice}"
        )


def fetched_by_plan(program: Program) -> list[Value]:
    origin = getattr(program, ORIGIN, None)
    return [current(program, value) for value in origin.fetches] if origin else []


def own_value(program: Program, value: Value) -> Value:
    """As `current`. A rank's program also takes the values of the one that it was made from."""
    if origin := getattr(program, ORIGIN, None):
        if key(value) not in origin.pieces and was_replaced(origin.program, value):
            value = current(origin.program, value)
        value = origin.pieces.get(key(value), value)
    return current(program, value)
