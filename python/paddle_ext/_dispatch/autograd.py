"""Records an op that has a backward entry in dygraph's autograd."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import paddle
from paddle.autograd import PyLayer

from .schema import Backward, Schema, Slot


def is_needed(backward: Backward, inputs: tuple[Any, ...]) -> bool:
    if not paddle.is_grad_enabled():
        return False
    values = (inputs[index] for index in backward.gradient_of)
    return any(
        not getattr(tensor, "stop_gradient", True)
        for value in values
        for tensor in (value if isinstance(value, (list, tuple)) else (value,))
    )


def run(schema: Schema, inputs: tuple[Any, ...], attributes: tuple[Any, ...]) -> list[Any]:
    # Run first: that checks the arguments, and PyLayer would wrap the errors.
    outputs = schema.native.run_eager(inputs, attributes, True)
    call = _Call(schema, inputs, attributes, outputs)
    tracked = _Node.apply(call, *call.differentiable_inputs)
    return _unflatten(schema.outputs, call.output_counts, tracked)


def _flatten(slots: Iterable[Slot], values: Iterable[Any]) -> list[Any]:
    return [item for slot, value in zip(slots, values, strict=True) for item in slot.items(value)]


def _unflatten(slots: Iterable[Slot], counts: Iterable[int], items: Sequence[Any]) -> list[Any]:
    rest = iter(items)
    return [slot.pack(list(islice(rest, n))) for slot, n in zip(slots, counts, strict=True)]


class _Call:
    """One forward call. PyLayer sees only flat lists of tensors, so this keeps their structure."""

    def __init__(
        self,
        schema: Schema,
        inputs: tuple[Any, ...],
        attributes: tuple[Any, ...],
        outputs: list[Any],
    ) -> None:
        assert schema.backward is not None
        self.schema = schema
        self.backward = schema.backward
        self.attributes = tuple(attributes[index] for index in self.backward.attributes)
        self.differentiable_inputs = [
            item for i in self.backward.gradient_of for item in schema.inputs[i].items(inputs[i])
        ]
        self.outputs = _flatten(schema.outputs, outputs)
        self.output_counts = [len(s.items(v)) for s, v in zip(schema.outputs, outputs, strict=True)]
        sides = {"Input": inputs, "Output": outputs, "OutputGrad": [None] * len(outputs)}
        self.operands = [sides[kind][index] for kind, index in self.backward.sources]


class _Node(PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs: paddle.Tensor) -> tuple[paddle.Tensor, ...]:
        slots = call.backward.op.inputs
        saved = _flatten(slots, call.operands)
        # Detached, because an output that its own node refers to would never be freed.
        ctx.save_for_backward(*(tensor.detach() for tensor in saved))
        read = (
            not s.no_need_buffer
            for s, v in zip(slots, call.operands, strict=True)
            for _ in s.items(v)
        )
        ctx.versions = [t.inplace_version if r else None for t, r in zip(saved, read, strict=True)]
        ctx.counts = [len(s.items(v)) for s, v in zip(slots, call.operands, strict=True)]
        ctx.wanted = [not tensor.stop_gradient for tensor in inputs]
        ctx.schema, ctx.attributes, ctx.output_counts = (
            call.schema,
            call.attributes,
            call.output_counts,
        )
        ctx.set_materialize_grads(False)  # Paddle 3.0 crashes making zeros for an unused output
        ctx.output_metas = [(tensor.shape, tensor.dtype) for tensor in call.outputs]
        return tuple(call.outputs)

    @staticmethod
    def backward(ctx: Any, *output_grads: paddle.Tensor | None) -> tuple[paddle.Tensor | None, ...]:
        schema: Schema = ctx.schema
        backward = schema.backward
        assert backward is not None
        name = schema.native.name
        if paddle.is_grad_enabled():
            raise NotImplementedError(f"{name} has no second derivative: use create_graph=False")
        saved = ctx.saved_tensor() if ctx.versions else ()
        if any(
            v not in (None, t.inplace_version) for t, v in zip(saved, ctx.versions, strict=True)
        ):
            raise RuntimeError(f"a tensor that the gradient of {name} needs was changed in place")

        operands = _unflatten(backward.op.inputs, ctx.counts, saved)
        pairs = zip(output_grads, ctx.output_metas, strict=True)
        filled = [paddle.zeros(*meta) if grad is None else grad for grad, meta in pairs]
        grads = _unflatten(schema.outputs, ctx.output_counts, filled)
        for position, (kind, index) in enumerate(backward.sources):
            if kind == "OutputGrad":
                operands[position] = grads[index]
        results = backward.op.native.run_eager(tuple(operands), ctx.attributes, True)
        computed = _flatten(backward.op.outputs, results)
        return tuple(g if wanted else None for g, wanted in zip(computed, ctx.wanted, strict=True))
