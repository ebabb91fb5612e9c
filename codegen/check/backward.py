"""Checks each backward op against its forward op, and wires the two together."""

from __future__ import annotations

from dataclasses import replace

from ..spec import model
from ..spec.errors import Problems, closest, error, quote, unknown
from .resolved import Backward, Op, Slot, Source
from .traits import FORWARD_ONLY, PURE
from .unsupported import is_only_composite


def without_composite_derivatives(specs: list[model.Op], problems: Problems) -> list[model.Op]:
    """A higher derivative that is only `composite` has no kernel, but the lower ones are sound."""
    backward_ops = {spec.name: spec for spec in specs if spec.forward}
    left_out: set[str] = set()
    for spec in specs:
        if spec.forward and spec.forward.name in backward_ops and is_only_composite(spec):
            problems.warn(
                spec.where,
                f"'{spec.name}' is left out, as 'composite' is not supported; "
                f"give it a kernel to differentiate '{spec.forward.name}'",
            )
            higher: model.Op | None = spec
            while higher and higher.name not in left_out:
                left_out.add(higher.name)
                higher = backward_ops.get(higher.backward.value) if higher.backward else None
    return [
        replace(spec, backward=None)
        if spec.forward and spec.backward and spec.backward.value in left_out
        else spec
        for spec in specs
        if spec.name not in left_out
    ]


def without_gradient_senders(specs: list[model.Op], problems: Problems) -> list[model.Op]:
    """A backward op that gives no input a gradient can only send it away, as to a server.

    Autograd has no reason to call it, so it becomes an op of its own, or gives way to the one that
    it invokes. Old programs hold it as that.
    """
    by_name = {spec.name: spec for spec in specs}
    senders: dict[str, str] = {}
    for spec in specs:
        if spec.forward is None or spec.forward.name not in by_name:
            continue
        gradients = {f"{tensor.name}_grad" for tensor in spec.forward.signature.inputs}
        worker = by_name.get(spec.invoke.value.partition("(")[0].strip()) if spec.invoke else spec
        if worker is None or any(output.name in gradients for output in spec.signature.outputs):
            continue
        if {t.name for t in worker.signature.outputs} <= {pair.value for pair in worker.inplace}:
            senders[spec.name] = worker.name
            problems.warn(
                spec.where,
                f"'{spec.name}' gives no input a gradient, so autograd never calls it; "
                f"'{worker.name}' is an op of its own, and '{spec.forward.name}' refuses an input "
                "that needs a gradient",
            )
    kept = []
    for spec in specs:
        if spec.backward and (sender := senders.get(spec.backward.value)):
            spec = replace(spec, backward=None, sends_gradient_by=sender)
        if senders.get(spec.name, spec.name) == spec.name:
            kept.append(replace(spec, forward=None) if spec.name in senders else spec)
    return kept


def check_links(specs: dict[str, model.Op], is_whole: bool, problems: Problems) -> None:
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
    declared = f"{forward.name} {_outline(forward.signature)}"
    if restated.name != forward.name or not _agrees(forward, restated):
        problems.add(
            restated.where,
            f"'forward' disagrees with {forward.where}; write `forward : {declared}`",
        )
    else:
        if not forward.forward and _outline(restated.signature) != _outline(forward.signature):
            message = f"'forward' has names of its own; they stand for those of `{declared}`"
            problems.warn(restated.where, message)
        forward = _as_restated(forward, restated)
    for tensors, known in (
        (backward.signature.inputs, _feeds(forward)),
        (backward.signature.outputs, _gradients(forward)),
    ):
        for tensor in tensors:
            with problems.collecting():
                _check_tensor(forward, tensor, known)
    types = {attribute.name: attribute.type for attribute in forward.signature.attributes}
    for wanted in backward.signature.attributes:
        if wanted.name not in types and wanted.default is not None:
            _report_constant(wanted, forward, backward, restated, problems)
            continue
        if _family(actual := types.get(wanted.name, "")) != _family(wanted.type):
            fix = f"write `{actual} {wanted.name}`" if actual else "add it there, or remove it here"
            problems.add(
                wanted.where,
                f"'{forward.name}' has no attribute `{wanted.type} {wanted.name}`; {fix}",
            )


def _report_constant(
    attribute: model.Attribute,
    forward: model.Op,
    backward: model.Op,
    restated: model.Forward,
    problems: Problems,
) -> None:
    """One that was meant to be the forward op's would make the gradient wrong."""
    own, theirs, renamed = (
        [item.name for item in signature.attributes]
        for signature in (backward.signature, forward.signature, restated.signature)
    )
    meant = dict(zip(renamed, theirs, strict=False)).get(attribute.name)
    lacks = f"'{forward.name}' has no attribute '{attribute.name}'"
    if meant := meant or closest(attribute.name, set(theirs) - set(own), likeness=0.7):
        problems.add(attribute.where, f"{lacks}; did you mean '{meant}'?")
    else:
        problems.warn(attribute.where, f"{lacks}; it always has its default here")


def _agrees(forward: model.Op, restated: model.Forward) -> bool:
    """Names may differ, as `grad_out` does from `out_grad`, but may not change places."""
    old, new = forward.signature, restated.signature
    if _kinds(old) != _kinds(new):
        return False
    ours, theirs = ([item.name for item in s.arguments] for s in (old, new))
    if not forward.forward:
        ours += [tensor.name for tensor in old.outputs]
        theirs += [tensor.name for tensor in new.outputs]
    return all(a == b or b not in ours for a, b in zip(ours, theirs, strict=True))


def _kinds(signature: model.Signature) -> tuple[list[bool], list[str], list[bool]]:
    return (
        [tensor.is_list for tensor in signature.inputs],
        [_family(attribute.type) for attribute in signature.attributes],
        [tensor.is_list for tensor in signature.outputs],
    )


def _as_restated(forward: model.Op, restated: model.Forward) -> model.Op:
    """The op with its tensors named as its backward op knows them."""
    old, new = forward.signature, restated.signature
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


def wire(op: Op, backward: Op) -> Backward:
    assert backward.spec.forward is not None
    restated = _as_restated(op.spec, backward.spec.forward)
    sources, gradients = _feeds(restated), _gradients(restated)
    feeds = [sources[slot.name] for slot in backward.inputs]
    targets = [gradients[slot.name] for slot in backward.outputs]
    shared = {attribute.name: attribute for attribute in op.attributes}
    constants = {constant.name: constant for constant in op.constants}
    inherits_purity = op.tag == PURE and not (backward.effects or backward.collective)

    def inherit(slots: tuple[Slot, ...], origins: list[Source]) -> tuple[Slot, ...]:
        """What may be absent from the forward op may be absent from the backward op."""
        return tuple(
            replace(slot, optional=slot.optional or _slot(op, origin).optional)
            for slot, origin in zip(slots, origins, strict=True)
        )

    return Backward(
        replace(
            backward,
            tag=backward.tag or (PURE if inherits_purity else None),
            inputs=inherit(backward.inputs, feeds),
            outputs=inherit(backward.outputs, targets),
            # With the forward op's type, which says how a Scalar is stored.
            attributes=tuple(
                item
                if item.type == shared[item.name].type
                else replace(shared[item.name], legacy_name=item.legacy_name)
                for item in backward.attributes
                if item.name in shared
            ),
            constants=tuple(
                constants.get(item.name, item)
                for item in backward.attributes
                if item.name not in shared
            ),
        ),
        tuple(feeds),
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
    return str(model.Signature(signature.inputs, attributes, outputs))
