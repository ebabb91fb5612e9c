"""Lists of tensors. In PIR a list is one value, which built-in ops pack and unpack."""

from __future__ import annotations

from collections.abc import Iterable

import paddle

from .graph import Operation, Type, Value, inputs, producer

PACK, SPLIT, _SLICE = "builtin.combine", "builtin.split", "builtin.slice"
UNPACK = (SPLIT, _SLICE)


def pack(values: list[Value]) -> Value:
    return paddle._pir_ops.builtin_combine(values)


def unpack(value: Value) -> list[Value]:
    return list(paddle._pir_ops.builtin_split(value))


def packer(operand: Value) -> Operation | None:
    """The op that packed this list, if it is one."""
    op = producer(operand)
    return op if op is not None and op.name() == PACK else None


def items(operand: Value) -> list[Value]:
    """The tensors that an operand stands for."""
    if (op := packer(operand)) is not None:
        return inputs(op)
    return [operand] if operand.initialized() else []


def unpackers(result: Value) -> list[Operation]:
    """The ops that take tensors out of this list, if it is one."""
    if not result.initialized() or result.is_dense_tensor_type():
        return []
    return [user for user in result.all_used_ops() if user.name() in UNPACK]


def taken_by(unpacker: Operation) -> Iterable[tuple[int, Value]]:
    """Its results, each with its index in the list."""
    first = unpacker.attrs()["index"] if unpacker.name() == _SLICE else 0
    return enumerate(unpacker.results(), first)


def dense_items(result: Value) -> list[tuple[int, Value]]:
    """The dense tensor that a result is, or those taken out of it, each with its index."""
    found = [item for op in unpackers(result) for item in taken_by(op)] or [(0, result)]
    return [
        (i, value) for i, value in found if value.initialized() and value.is_dense_tensor_type()
    ]


def item_types(whole: Type) -> list[tuple[Type, bool]]:
    """For a list's type, each item's and whether it is dense. Python can tell only by the text."""
    types = whole.as_vec_type().as_list() if str(whole).startswith("vec[") else []
    return [(each, str(each).startswith(("tensor<", "builtin.tensor<"))) for each in types]
