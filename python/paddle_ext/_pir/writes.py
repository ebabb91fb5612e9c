"""Finds where ops overwrite a value's memory, which a graph's edges do not show."""

from __future__ import annotations

from collections.abc import Sequence

import paddle

from .graph import Operation, Value, inputs, key, kind, outputs

# A result of these may share memory with the first operand, or with all in the case of `combine`.
_VIEWS = frozenset(
    {
        *("reshape", "flatten", "squeeze", "unsqueeze", "transpose", "slice", "strided_slice"),
        *("as_strided", "view_shape", "view_dtype", "share_data", "share_data_"),
        *("builtin.combine", "builtin.split", "builtin.slice"),
    }
)


class Writes:
    def __init__(self, ops: Sequence[Operation]) -> None:
        """`ops` is the whole program, as `walk` gives it."""
        self._parent: dict[int, int] = {}
        self._last: dict[int, Operation] = {}
        self._position: dict[int, int] = {}
        if not any(op.name().endswith("_") for op in ops):
            return
        written = []
        for position, op in enumerate(ops):
            name = kind(op)
            self._position[op.id()] = position
            if name in _VIEWS:
                shared = inputs(op) if name == "builtin.combine" else inputs(op)[:1]
                self._join([*shared, *outputs(op)])
            elif name.endswith("_"):
                pairs = paddle.base.libpaddle.pir.get_op_inplace_info(op)
                for result, operand in pairs.items():
                    self._join([op.operand_source(operand), op.result(result)])
                targets = map(op.operand_source, pairs.values()) if pairs else inputs(op)
                written += [(value, op) for value in targets if value.initialized()]
        self._last = {self._memory(key(value)): op for value, op in written}

    def after(self, value: Value, ops: Sequence[Operation]) -> Operation | None:
        """An op that overwrites `value`, or a view of it, later than the first of `ops`."""
        if not self._last or (writer := self._last.get(self._memory(key(value)))) is None:
            return None
        first = min(self._position[op.id()] for op in ops)
        return writer if self._position[writer.id()] > first else None

    def _join(self, values: list[Value]) -> None:
        roots = [self._memory(key(value)) for value in values if value.initialized()]
        self._parent.update((root, roots[0]) for root in roots if root != roots[0])

    def _memory(self, identity: int) -> int:
        while (parent := self._parent.get(identity)) is not None:
            self._parent[identity] = self._parent.get(parent, parent)  # halves the path
            identity = self._parent[identity]
        return identity
