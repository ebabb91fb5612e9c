"""What every pass needs to read and rewrite a PIR program.

To read: `graph` (ops and values), `lists`, `constants`, `facts` (what an op does), `views` and
`writes` (which values share memory), and `dataflow` (a whole block as plain Python objects).
To rewrite: `edit` and `erase`, with `stale` for the erased values that a user still has.
`match` finds a formula and replaces it.
`guards` keeps Paddle from getting our in-place ops wrong, with `isolate`, `export` and `arguments`.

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
    captured,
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
    with_nested,
)
from .partitioned import own_value, warn_if_partitioned
from .stale import current, settle
from .user_code import warn, where

__all__ = [
    "Block",
    "Operation",
    "Program",
    "Value",
    "captured",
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
    "with_nested",
]
