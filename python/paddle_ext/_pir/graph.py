"""Reads a program's structure, and the constants in it.

`block.ops` builds a new list at every access, so a linear pass reads it once for each block.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import paddle

Program: TypeAlias = Any
Block: TypeAlias = Any
Operation: TypeAlias = Any
Value: TypeAlias = Any
Type: TypeAlias = Any


def require_paddle_3(caller: str) -> None:
    if paddle.__version__.startswith("2."):
        raise RuntimeError(f"{caller} needs Paddle 3, but this is Paddle {paddle.__version__}")


def require_program(program: object, caller: str) -> None:
    require_paddle_3(caller)
    if isinstance(program, paddle.pir.Program):
        return
    if isinstance(program, paddle.base.framework.Program):
        raise TypeError(
            f"{caller} needs a PIR program, but this one is in the old IR. "
            "Convert it with paddle.pir.translate_to_pir(program.desc)"
        )
    hint = ". For a Layer or a function, use paddle_ext.to_static" if callable(program) else ""
    if type(program).__name__ == "Plan":
        hint = ". fuse_norms comes before partition, and recompute_layers takes plan.program"
    raise TypeError(f"{caller} needs a paddle.static.Program, got a {type(program).__name__}{hint}")


def key(value: Value) -> int:
    """A value's identity, for sets and dicts: `==` on values builds an op. Ops have `id()`."""
    identity: int = value.hash()
    return identity


def kind(op: Operation) -> str:
    """`matmul` for `pd_op.matmul`. Other dialects keep their prefix, as in `builtin.combine`."""
    name: str = op.name()
    return name.removeprefix("pd_op.")


def producer(value: Value) -> Operation | None:
    """None for a block's argument, and for an optional operand that was left out."""
    return value.get_defining_op() if value.initialized() else None


def inputs(op: Operation) -> list[Value]:
    """The operands that are present. Inspecting an absent one can crash Python."""
    return [value for value in op.operands_source() if value.initialized()]


def outputs(op: Operation) -> list[Value]:
    """The results that are present."""
    return [value for value in op.results() if value.initialized()]


def holds_floats(value: Value) -> bool:
    return bool(value.is_dense_tensor_type() and "FLOAT" in value.dtype.name)


def walk(block: Block) -> Iterator[Operation]:
    """Every op in program order, each before those of its sub-blocks."""
    for op in block.ops:
        yield op
        if op.num_regions():
            for inner in op.blocks():
                yield from walk(inner)


def holds(program: Program, wanted: Callable[[Operation], object]) -> bool:
    return any(map(wanted, walk(program.global_block())))


def nested(op: Operation) -> list[Operation]:
    """The ops in its blocks, at any depth."""
    return [each for block in op.blocks() for each in walk(block)] if op.num_regions() else []


def with_nested(op: Operation) -> list[Operation]:
    return [op, *nested(op)]


def captured(op: Operation) -> list[Value]:
    """For an op with blocks, the values from outside that it or they read."""
    values = paddle.base.libpaddle.pir.get_used_external_value(op) if op.num_regions() else ()
    return [value for value in values if value.initialized()]


def scalar(value: Value) -> float | None:
    """The number in every element of a constant of any shape, before rounding to its dtype."""
    if (op := producer(value)) is None:
        return None
    name = kind(op)
    if name in ("full", "full_batch_size_like"):
        number = op.attrs()["value"]
    elif name == "full_like":
        return scalar(op.operand_source(1))
    elif name == "full_with_tensor":
        return scalar(op.operand_source(0))
    elif name.rstrip("_") == "assign_value" and len(numbers := set(op.attrs()["values"])) == 1:
        (number,) = numbers
    else:
        return None
    return float(number) if isinstance(number, (int, float)) else None


def integers(value: Value) -> list[int] | None:
    """A constant list of axes or sizes."""
    if (op := producer(value)) is None:
        return None
    if kind(op) == "full_int_array":
        return list(op.attrs()["value"])
    if kind(op) == "full" and value.shape in ([], [1]):
        return [int(op.attrs()["value"])]
    return None
