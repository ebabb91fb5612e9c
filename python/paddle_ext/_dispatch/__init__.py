"""Sends each call of a generated function to the mode that Paddle is in."""

from __future__ import annotations

from pathlib import Path
from typing import Any

# Paddle comes first: our binaries link to the libraries that importing it loads.
import paddle
from paddle.framework import in_dynamic_mode, in_pir_mode

from paddle_ext import _native

from . import amp, in_place, old_ir, static, stock_names
from .schema import Schema

# Every loaded op, by its name in PIR.
schemas: dict[str, Schema] = {}
gradients: set[str] = set()  # the names of those that are another's backward op


def auto_cast(op: str, *inputs: Any) -> tuple[Any, ...]:
    """The first inputs of one of our ops, cast as it would cast them."""
    return amp.cast(schemas[f"pd_op.ext_{op}"], inputs)


class Op:
    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self._run_eager = schema.native.run_eager
        self._check_eager = in_place.eager_check(schema)
        self._returned = [i for i, slot in enumerate(schema.outputs) if not slot.intermediate]

    def __call__(self, inputs: tuple[Any, ...], attributes: tuple[Any, ...]) -> list[Any]:
        if in_dynamic_mode():
            if self._check_eager is not None:
                self._check_eager(inputs)
            if _native.may_cast():
                inputs = amp.cast(self.schema, inputs)
            return self._run_eager(inputs, attributes)
        schema = self.schema
        inputs = static.checked_inputs(schema, inputs)
        if in_pir_mode():
            outputs = schema.native.build_pir(amp.cast(schema, inputs), attributes)
            outputs = in_place.with_inputs_as_results(schema, inputs, outputs)
        else:
            outputs = old_ir.append_op(schema, inputs, attributes)
        return [outputs[index] for index in self._returned]


class _OpThatSendsGradient(Op):
    def __call__(self, inputs: tuple[Any, ...], attributes: tuple[Any, ...]) -> list[Any]:
        pairs = zip(self.schema.inputs, inputs, strict=True)
        tensors = [tensor for slot, value in pairs for tensor in slot.items(value)]
        if paddle.is_grad_enabled() and not all(getattr(t, "stop_gradient", True) for t in tensors):
            raise self.schema.unsent_gradient()
        return super().__call__(inputs, attributes)


class Library:
    """A compiled library of ops, as its generated Python module sees it."""

    def __init__(self, path: Path) -> None:
        self._native_ops = _native.load_library(str(path))

    def define(self, op_type: str, **fields: Any) -> Op:
        """The fields are those of a Schema."""
        schema = Schema(op_type, self._native_ops[op_type], **fields)
        schemas[schema.pir_name] = schema
        if schema.backward is not None:
            gradients.add(schema.backward.op.pir_name)
        old_ir.declare(schema)
        if schema.stock:
            stock_names.claim(schema)
        return _OpThatSendsGradient(schema) if schema.sends_gradient_by else Op(schema)
