"""Generated operators for PaddlePaddle, and the optimizers and collectives built on them."""

import importlib as _importlib
from typing import TYPE_CHECKING as _TYPE_CHECKING

from paddle_ext_codegen.builder import ensure_built as _ensure_built

# The binaries and the generated functions fit one Paddle build, so they live in a folder of their
# own, which is compiled now if need be.
__path__.append(str(_ensure_built()))

from paddle_ext import _lazy, collectives
from paddle_ext._attention import attention
from paddle_ext._cross_entropy import linear_cross_entropy
from paddle_ext._ext_ops import (
    distributed_fused_lamb,
    distributed_fused_lamb_init,
    layer_norm,
    rms_norm,
)
from paddle_ext._optimizer.adamw import DistributedFusedAdamW
from paddle_ext._optimizer.base import FusedOptimizer as _FusedOptimizer
from paddle_ext._optimizer.integrations import hapi as _hapi
from paddle_ext._optimizer.integrations import static as _static
from paddle_ext._optimizer.lamb import DistributedFusedLamb
from paddle_ext._optimizer.paddle_lamb import incubate as _incubate
from paddle_ext._optimizer.paddle_lamb import ops as _paddle_ops
from paddle_ext._packages import load_ops
from paddle_ext._pir import guards as _guards

# Each mends something in Paddle that could only raise or concerns only our ops, or takes notes.
_guards.install()
_hapi.patch(_FusedOptimizer)
_static.patch()
_lazy.patch()
_incubate.patch()
_paddle_ops.patch()  # last, so that the others see our ops in place of Paddle's

__version__ = "0.1.0"

__all__ = [
    "DistributedFusedAdamW",
    "DistributedFusedLamb",
    "attention",
    "collectives",
    "distributed_fused_lamb",
    "distributed_fused_lamb_init",
    "layer_norm",
    "linear_cross_entropy",
    "load_ops",
    "passes",
    "rms_norm",
    "sharding",
    "testing",
    "to_static",
]

# What rewrites graphs is imported at its first use.
if _TYPE_CHECKING:
    from paddle_ext import passes, sharding, testing
    from paddle_ext.passes.tracing.static_function import to_static
else:

    def __getattr__(name: str) -> object:
        if name == "to_static":
            return _importlib.import_module("paddle_ext.passes.tracing.static_function").to_static
        if name in __all__:
            return _importlib.import_module(f"paddle_ext.{name}")
        raise AttributeError(f"module 'paddle_ext' has no attribute '{name}'")
