"""The ops of one library, with each forward op wired to its backward op."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from . import model
from .clashes import check_clashes
from .errors import Problems, error, quote, unknown
from .printer import format_signature
from .reader import Reading, duplicate_op, read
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
    backwards: dict[str, Backward]  # by the name of the op that each differentiates


def load_library(paths: Iterable[Path]) -> Library:
    """Raises one SpecError with the problems of every stage."""
    return _resolve(read(paths))


def resolve_library(specs: Sequence[model.Op]) -> Library:
    return _resolve(Reading(list(specs)))


def _resolve(reading: Reading) -> Library:
    problems = reading.problems
    specs: dict[str, model.Op] = {}
    ops: dict[str, Op] = {}
    for spec in reading.ops:
        problems.stop_if_too_many(spec.where)
        if (first := specs.setdefault(spec.name, spec)) is not spec:
            problems.add(spec.where, duplicate_op(spec.name, first.where))
        with problems.collecting():
            ops.setdefault(spec.name, resolve_op(spec))
    check_clashes(list(ops.values()), problems)
    _check_links(specs, reading.is_whole, problems)
    problems.raise_if_any()

    forward_ops = [op for op in ops.values() if not op.spec.forward]
    backwards: dict[str, Backward] = {}
    backward_ops: list[Op] = []
    for op in forward_ops:
        chain = [op]
        while name := chain[-1].spec.backward:
            backwards[chain[-1].name] = backward = _wire(chain[-1], ops[name.value])
            chain.append(backward.op)
        backward_ops += reversed(chain[1:])
    for name in ops.keys() - {op.spec.name for op in (*backward_ops, *forward_ops)}:
        problems.add(specs[name].where, f"'{name}' is its own derivative; start from an `op`")
    problems.raise_if_any()
    return Library((*backward_ops, *forward_ops), backwards)


def _check_links(specs: dict[str, model.Op], is_whole: bool, problems: Problems) -> None:
    """Works on the specs, so that an op's other mistakes do not hide these."""
    by_backward = {spec.backward.value: spec.name for spec in specs.values() if spec.backward}
    by_forward = {spec.forward.name: spec.name for spec in specs.values() if spec.forward}
    for spec in specs.values():
        problems.stop_if_too_many(spec.where)
        name = spec.backward
        if name and (backward := specs.get(name.value)) and backward.forward:
            _check_pair(spec, backward, backward.forward, problems)
        elif name and is_whole:
            problems.add(name.where, _missing("backward_op", name.value, by_forward.get(spec.name)))

        if (restated := spec.forward) is None:
            continue
        if (forward := specs.get(restated.name)) is None:
            if is_whole:
                message = _missing("op", restated.name, by_backward.get(spec.name))
                problems.add(restated.where, message)
        elif forward.backward is None or (
            # A name that is nobody's has been reported at the forward op.
            forward.backward.value != spec.name and by_forward[forward.name] != spec.name
        ):
            problems.add(
                restated.where,
                f"'{forward.name}' does not name this op; give it `backward : {spec.name}`",
            )
        elif forward.backward.value != spec.name and forward.backward.value in specs:
            problems.add(restated.where, f"'{forward.name}' has another backward; keep only one")


def _missing(kind: str, name: str, partner: str | None) -> str:
    fix = f"did you mean '{partner}'?" if partner else "declare it, or pass the file that does"
    return f"unknown {kind} {quote(name)}; {fix}"


def _check_pair(
    forward: model.Op, backward: model.Op, restated: model.Forward, problems: Problems
) -> None:
    for trait in forward.traits:
        if trait.value == FORWARD_ONLY:
            problems.add(
                trait.where,
                f"'{forward.name}' has a backward, so it cannot be {FORWARD_ONLY}; remove one",
            )
    forward = _as_restated(forward, restated)
    declared = f"{forward.name} {_outline(forward.signature)}"
    if f"{restated.name} {_outline(restated.signature)}" != declared:
        problems.add(
            restated.where,
            f"'forward' disagrees with {forward.where}; write `forward : {declared}`",
        )
    for tensors, known in (
        (backward.signature.inputs, _feeds(forward)),
        (backward.signature.outputs, _gradients(forward)),
    ):
        for tensor in tensors:
            with problems.collecting():
                _check_tensor(forward, tensor, known)
    types = {attribute.name: attribute.type for attribute in forward.signature.attributes}
    for wanted in backward.signature.attributes:
        if _family(actual := types.get(wanted.name, "")) != _family(wanted.type):
            fix = f"write `{actual} {wanted.name}`" if actual else "add it there, or remove it here"
            problems.add(
                wanted.where,
                f"'{forward.name}' has no attribute `{wanted.type} {wanted.name}`; {fix}",
            )


def _as_restated(forward: model.Op, restated: model.Forward) -> model.Op:
    """A second derivative renames the tensors of the first, as `out_grad` to `grad_out`."""
    old, new = forward.signature, restated.signature
    counts = [(len(signature.inputs), len(signature.outputs)) for signature in (old, new)]
    if not forward.forward or counts[0] != counts[1]:
        return forward
    inputs = (replace(a, name=b.name) for a, b in zip(old.inputs, new.inputs, strict=True))
    outputs = (replace(a, name=b.name) for a, b in zip(old.outputs, new.outputs, strict=True))
    return replace(forward, signature=replace(old, inputs=(*inputs,), outputs=(*outputs,)))


def _check_tensor(
    forward: model.Op, tensor: model.Input | model.Output, known: dict[str, Source]
) -> None:
    if (source := known.get(tensor.name)) is None:
        raise error(tensor.where, unknown(f"tensor of '{forward.name}'", tensor.name, known))
    signature = forward.signature
    origin = (signature.inputs if source.kind == "Input" else signature.outputs)[source.index]
    if tensor.is_list != origin.is_list:
        raise error(
            tensor.where,
            f"'{tensor.name}' must be a list exactly when it is in '{forward.name}'; "
            f"make it a Tensor{'[]' * origin.is_list}",
        )


def _feeds(forward: model.Op) -> dict[str, Source]:
    inputs, outputs = forward.signature.inputs, forward.signature.outputs
    return (
        {tensor.name: Source("Input", i) for i, tensor in enumerate(inputs)}
        | {tensor.name: Source("Output", i) for i, tensor in enumerate(outputs)}
        | {f"{tensor.name}_grad": Source("OutputGrad", i) for i, tensor in enumerate(outputs)}
    )


def _gradients(forward: model.Op) -> dict[str, Source]:
    inputs = forward.signature.inputs
    return {f"{tensor.name}_grad": Source("Input", i) for i, tensor in enumerate(inputs)}


def _wire(op: Op, backward: Op) -> Backward:
    assert backward.spec.forward is not None
    restated = _as_restated(op.spec, backward.spec.forward)
    sources, gradients = _feeds(restated), _gradients(restated)
    feeds = [sources[slot.name] for slot in backward.inputs]
    targets = [gradients[slot.name] for slot in backward.outputs]
    attributes = [attribute.name for attribute in op.attributes]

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
        tuple(attributes.index(attribute.name) for attribute in backward.attributes),
        tuple(target.index for target in targets),
    )


def _slot(op: Op, source: Source) -> Slot:
    return (op.inputs if source.kind == "Input" else op.outputs)[source.index]


def _family(type_name: str) -> str:
    """Paddle's backward entries write Scalar for the forward op's Scalar(int)."""
    return type_name.partition("(")[0]


def _outline(signature: model.Signature) -> str:
    """The signature without defaults and sizes, which a backward entry need not repeat."""
    attributes = tuple(
        replace(attribute, type=_family(attribute.type), default=None)
        for attribute in signature.attributes
    )
    outputs = tuple(replace(output, size=None) for output in signature.outputs)
    return format_signature(model.Signature(signature.inputs, attributes, outputs))
