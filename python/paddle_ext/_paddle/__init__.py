"""What Paddle's versions and modes spell differently in Python. For C++, see runtime/."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from paddle.base import core, framework
from paddle.jit.sot.utils import paddle_api_config as sot

PADDLE2 = paddle.__version__.startswith("2.")
# Whether `maximum`, `minimum` and `max` are known to divide the gradient of a tie equally.
SHARES_TIES = (int(paddle.version.major), int(paddle.version.minor)) >= (3, 3)

TENSORS = (core.eager.Tensor, paddle.pir.Value, paddle.static.Variable)
DenseTensor: Any = getattr(core, "DenseTensor", None) or core.LoDTensor
DENSE_TYPES = ("DENSE_TENSOR", "LOD_TENSOR")

# The functions that the bytecode tracer records as they are, and those that end a graph.
sot_ops: list[Any] = sot.paddle_api_list
sot_breaks: set[Any] = (
    sot.break_graph_set if hasattr(sot, "break_graph_set") else sot.break_graph_functions
)

# Paddle 3's function without the last underscore gives no place while a PIR program is built.
default_place: Any = getattr(
    framework, "_current_expected_place_", framework._current_expected_place
)

# auto_cast's level and dtype for the current thread. Paddle 2 has them only in dygraph.
amp_state: Any = getattr(core, "_get_amp_attrs", framework._dygraph_tracer)
# Its white list and its black list.
amp_lists: Any = getattr(core, "_get_amp_op_list", lambda: amp_state()._get_amp_op_list())


@contextmanager
def without_casts() -> Iterator[None]:
    """For our own use of Paddle's ops, since `auto_cast` also casts for a clone or a view.

    `auto_cast(enable=False)` would leave its dtype behind for `GradScaler` to find.
    """
    state = amp_state()
    level, state._amp_level = state._amp_level, core.AmpLevel.O0
    try:
        yield
    finally:
        state._amp_level = level


def identity(tensor: Any) -> object:
    """Equal for two handles to the same tensor of a graph."""
    return hash(tensor) if isinstance(tensor, paddle.pir.Value) else tensor.name


def sot_only_infers_shapes() -> bool:
    """Tensors of one shape are then one value. The bytecode tracer builds its graph later."""
    scratch = paddle.jit.sot.infer_meta.VariableCreator().main_program
    return paddle.static.default_main_program() is scratch


def alias(dense: Any) -> Any:
    """Another dense tensor on the same memory, which it keeps alive."""
    other = DenseTensor()
    getattr(other, "_share_data_nocheck_with", other._share_data_with)(dense)
    return other
