"""What every pass needs to read and rewrite a PIR program.

Paddle's PIR is touched only when a function is called, so this imports on Paddle 2.
"""

from .constants import integers, scalar
from .edit import clone, inserting_after, inserting_before, replace
from .erase import erase_unused
from .facts import has_backward
from .graph import (
    Block,
    Operation,
    Program,
    Value,
    holds_floats,
    inputs,
    key,
    kind,
    nested,
    outputs,
    producer,
    require_paddle_3,
    require_program,
    walk,
)
from .held import current, settle
from .partitioned import own_value, warn_if_partitioned
from .user_code import warn, where

__all__ = [
    "Block",
    "Operation",
    "Program",
    "Value",
    "clone",
    "current",
    "erase_unused",
    "has_backward",
    "holds_floats",
    "inputs",
    "inserting_after",
    "inserting_before",
    "integers",
    "key",
    "kind",
    "nested",
    "outputs",
    "own_value",
    "producer",
    "replace",
    "require_paddle_3",
    "require_program",
    "scalar",
    "settle",
    "walk",
    "warn",
    "warn_if_partitioned",
    "where",
]
