"""The ops of one library, with each forward op wired to its backward op."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from . import model
from .errors import Problems, error, unknown
from .resolve import FORWARD_ONLY, Op, Slot, resolve_op


@dataclass(frozen=True)
class Source:
    """The slot of the forward op that feeds an input of the backward op."""

    kind: Literal["Input", "Output", "OutputGrad"]
    index: int


@dataclass(frozen=True)
class Backward:
    op: Op
    sources: tuple[Source, ...]
    attributes: tuple[int, ...]  # indices into the forward op's
    gradient_of: tuple[int, ...]  # for each output, the forward input


@dataclass(frozen=True)
class Library:
    ops: tuple[Op, ...]  # backward ops first, so that each is defined before it is named
    backwards: dict[str, Backward]  # by the forward op's name


def resolve_library(specs: Sequence[model.Op]) -> Library:
    problems = Problems()
    ops: dict[str, Op] = {}
    for spec in specs:
        with problems.collecting():
            op = resolve_op(spec)
            for other in ops.values():
                if op.name == other.name or op.python_name == other.python_name:
                    raise error(
                        spec.where, f"'{spec.name}' clashes with the op at {other.spec.where}"
                    )
            ops[op.name] = op
    problems.raise_if_any()

    backwards: dict[str, Backward] = {}
    for op in ops.values():
        with problems.collecting():
            if op.spec.forward:
                _check_backward_op(op, op.spec.forward, ops)
            elif op.spec.backward:
                backwards[op.name] = _wire(op, op.spec.backward, ops)
    problems.raise_if_any()
    forward_ops = (op for op in ops.values() if not op.spec.forward)
    return Library((*(backward.op for backward in backwards.values()), *forward_ops), backwards)


def _check_backward_op(op: Op, forward: model.Forward, ops: dict[str, Op]) -> None:
    if op.spec.backward:
        raise error(op.spec.backward.where, "the backward of a backward op is not supported")
    if forward.name not in ops:
        raise error(forward.where, unknown("op", forward.name, ops))
    named = ops[forward.name].spec.backward
    if named is None or named.value != op.name:
        raise error(forward.where, f"'{forward.name}' must say `backward : {op.name}`")


def _wire(op: Op, name: model.Text, ops: dict[str, Op]) -> Backward:
    candidates = {key: other for key, other in ops.items() if other.spec.forward}
    if name.value not in candidates:
        raise error(name.where, unknown("backward_op", name.value, candidates))
    if FORWARD_ONLY in op.traits:
        raise error(name.where, f"'{op.name}' has a backward, so it cannot be {FORWARD_ONLY}")
    backward = candidates[name.value]
    restated = backward.spec.forward
    assert restated is not None
    if restated.name != op.name or _outline(restated.signature) != _outline(op.spec.signature):
        raise error(
            restated.where,
            f"'forward' disagrees with {op.spec.where}, which declares "
            f"{op.name} {_outline(op.spec.signature)}",
        )

    sources = {slot.name: Source("Input", i) for i, slot in enumerate(op.inputs)}
    sources |= {slot.name: Source("Output", i) for i, slot in enumerate(op.outputs)}
    sources |= {f"{slot.name}_grad": Source("OutputGrad", i) for i, slot in enumerate(op.outputs)}
    gradients = {f"{slot.name}_grad": Source("Input", i) for i, slot in enumerate(op.inputs)}
    signature = backward.spec.signature
    feeds = [_match(op, tensor, sources) for tensor in signature.inputs]
    targets = [_match(op, tensor, gradients) for tensor in signature.outputs]

    def inherit(slots: tuple[Slot, ...], origins: list[Source]) -> tuple[Slot, ...]:
        """What may be absent from the forward op may be absent from the backward op."""
        return tuple(
            replace(slot, optional=slot.optional or _slot(op, origin).optional)
            for slot, origin in zip(slots, origins, strict=True)
        )

    return Backward(
        replace(
            backward,
            inputs=inherit(backward.inputs, feeds),
            outputs=inherit(backward.outputs, targets),
        ),
        tuple(feeds),
        tuple(_attribute_index(op, attribute) for attribute in signature.attributes),
        tuple(target.index for target in targets),
    )


def _slot(op: Op, source: Source) -> Slot:
    return (op.inputs if source.kind == "Input" else op.outputs)[source.index]


def _match(op: Op, tensor: model.Input | model.Output, known: dict[str, Source]) -> Source:
    if tensor.name not in known:
        raise error(tensor.where, unknown(f"tensor of '{op.name}'", tensor.name, known))
    if tensor.is_list != _slot(op, known[tensor.name]).is_list:
        raise error(
            tensor.where, f"'{tensor.name}' must be a list exactly when it is in '{op.name}'"
        )
    return known[tensor.name]


def _attribute_index(op: Op, wanted: model.Attribute) -> int:
    for index, attribute in enumerate(op.spec.signature.attributes):
        if (attribute.name, attribute.type) == (wanted.name, wanted.type):
            return index
    raise error(wanted.where, f"'{op.name}' has no attribute `{wanted.type} {wanted.name}`")


def _outline(signature: model.Signature) -> str:
    """The signature without defaults and sizes, which a backward entry need not repeat."""
    arguments = [f"Tensor{'[]' * t.is_list} {t.name}" for t in signature.inputs]
    arguments += [f"{attribute.type} {attribute.name}" for attribute in signature.attributes]
    outputs = [f"Tensor{'[]' * t.is_list}({t.name})" for t in signature.outputs]
    return f"({', '.join(arguments)}) -> {', '.join(outputs)}"
