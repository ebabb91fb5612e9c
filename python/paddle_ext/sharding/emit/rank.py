"""What the ops that are rewritten for a rank's pieces know of that rank, and their shared steps."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import paddle

from paddle_ext._pir import Value
from paddle_ext._pir.dataflow import Node

from ..mesh import Mesh, Place
from ..steps import Compute, Piece


class _Clone(Protocol):
    def __call__(
        self, step: Compute, operands: Sequence[Value], given: Mapping[str, Value] | None = None
    ) -> list[Value]: ...


@dataclass
class Rank:
    mesh: Mesh
    place: Place
    clone: _Clone  # the op as it is. `given` takes the place of some operands
    uses: Counter[Piece]
    checks: list[str]  # what to say if one of them fails a run
    kept: dict[Node, Sequence[Value]] = field(default_factory=dict)  # for an op's later steps

    def shape(self, piece: Piece) -> list[int]:
        return self.mesh.local_shape(piece.tensor.shape, piece.sharding, self.place)

    def span(self, piece: Piece, dim: int) -> range:
        return self.mesh.span(piece.tensor.shape[dim], piece.sharding[dim], self.place)

    def explain(self, value: Value, message: str) -> Value:
        """Gives the cause of a failure of the op that makes `value`."""
        self.checks.append(message)
        value.get_defining_op().callstack = [message]  # which its error quotes
        return value


# A rewrite must have the op's gradient too: a Layer's rank program is differentiated as it is.
_Rewrite = Callable[[Rank, Compute, list[Value]], list[Value]]
REWRITES: dict[str, _Rewrite] = {}


def rewrite_of(kinds: str, factor: str = "") -> Callable[[_Rewrite], _Rewrite]:
    """It takes the op's place if that factor is cut, or by default if any is."""

    def register(rewrite: _Rewrite) -> _Rewrite:
        def chosen(rank: Rank, step: Compute, operands: list[Value]) -> list[Value]:
            if factor and factor not in step.axes:
                return rank.clone(step, operands)
            return rewrite(rank, step, operands)

        REWRITES.update(dict.fromkeys(kinds.split(), chosen))
        return rewrite

    return register


def cast(value: Value, dtype: object) -> Value:
    wanted = paddle.pir.core.convert_np_dtype_to_dtype_(dtype) if isinstance(dtype, str) else dtype
    return value if value.dtype == wanted else paddle.cast(value, wanted)


def wide(value: Value) -> Value:
    """The CPU has few kernels for half types."""
    return value if value.dtype == paddle.float64 else cast(value, "float32")


def scaled(value: Value, factor: float) -> Value:
    if factor == 1:
        return value
    if value.dtype == paddle.float64:  # `scale` takes its factor as a float32
        return value * paddle.full([], factor, "float64")
    if value.is_complex():
        return paddle.scale(value, factor)
    return paddle.scale(value.astype("float32"), factor).astype(value.dtype)


def masked(value: Value, keep: Value) -> Value:
    values = wide(value)
    if keep.shape != values.shape:
        keep = paddle.expand_as(keep, values)
    return cast(paddle._C_ops.where(keep, values, paddle.zeros_like(values)), value.dtype)


def part(value: Value, dim: int, start: int, size: int = 1) -> Value:
    return paddle._C_ops.slice(value, [dim], [start], [start + size], [1], [])


def stopped(value: Value) -> Value:
    """For a value that nothing else reads."""
    value.stop_gradient = True
    return value
