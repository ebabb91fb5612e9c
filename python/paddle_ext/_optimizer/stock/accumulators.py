"""The state with which a stock update op accumulates gradients.

Paddle's kernel allocates it at its first call, so no startup program does. Our op takes it as an
input, and its size is known only once the startup program has run. So it is put into the scope just
before an executor is made.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.base import core, executor
from paddle.base.data_feeder import convert_dtype

from paddle_ext._paddle import patches

_Type = core.VarDesc.VarType


class _Zeros(NamedTuple):
    beside: str  # a tensor of the same optimizer, whose scope and device it shares
    dtype: str
    size: int | None = None  # or that tensor's
    on_host: bool = False


_wanted: dict[str, _Zeros] = {}


def declare(block: Any, op: Any) -> None:
    """Gives the variables of `op` the dtypes that our op needs, and adds the one that it lacks."""
    if not _wanted:
        patches.wrap(executor._StandaloneExecutor, "__init__", _fill_scope)

    def want(slot: str, beside: str, dtype: Any, size: int | None = None) -> None:
        if not (names := op.outputs().get(slot)):
            raise ValueError(f"distributed_fused_lamb: acc_steps > 1 needs the output {slot}")
        name = names[0].encode()
        variable = block.find_var_recursive(name) or block.var(name)
        variable.set_dtype(dtype)
        variable.set_shape([size or -1])
        variable.set_persistable(True)
        _wanted[names[0]] = _Zeros(beside, convert_dtype(dtype), size, on_host=slot == "AccStep")

    for precision in ("FP32", "FP16"):
        for flat in op.inputs().get(f"{precision}FusedGrad", ()):
            own = block.find_var_recursive(flat.encode()).dtype()
            dtype = _Type.FP32 if op.attr("use_master_acc_grad") else own
            want(f"{precision}AccFusedGrad", flat, dtype)
    (moment,) = op.input("Moment1")
    want("AccStep", moment, _Type.INT64, 1)
    has_grad = [f"{op.output('AccStep')[0]}.has_grad"]
    op.set_input("AccHasGrad", has_grad)
    op.set_output("AccHasGrad", has_grad)
    want("AccHasGrad", moment, _Type.BOOL, len(op.input("Param")))


def _fill_scope(stock: Any, self: Any, place: Any, plan: Any, scope: Any) -> None:
    for name, zeros in _wanted.items():
        if (beside := _tensor(scope, zeros.beside)) is None:
            continue
        shape = [zeros.size] if zeros.size else beside.shape()
        if (present := _tensor(scope, name)) is None or present.shape() != shape:
            home = paddle.CPUPlace() if zeros.on_host else place
            variable = scope.find_var(name) or scope.var(name)
            variable.get_tensor().set(np.zeros(shape, zeros.dtype), home)
    stock(self, place, plan, scope)


def _tensor(scope: Any, name: str) -> Any:
    variable = scope.find_var(name)
    return variable.get_tensor() if variable and variable.get_tensor()._is_initialized() else None
