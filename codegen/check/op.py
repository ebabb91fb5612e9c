"""Resolves every name in a parsed op, and checks that code can be generated from it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..spec import cpp_expression, model, sharding_rule
from ..spec.attribute_types import ATTRIBUTE_TYPES, DTYPES, TYPES, bad_default
from ..spec.cpp_constants import Enumerator, evaluate
from ..spec.errors import Problems, error, quote, unknown
from ..spec.grammar import each
from ..spec.model import has
from . import kernel_choice, list_sizes
from .names import check_aliases, check_names, legacy_attribute, legacy_name, require
from .resolved import Attribute, Choice, Literal, Op, Passed, Slot
from .shape_rules import check_rules, sized_by_data, unshaped
from .traits import COLLECTIVE, HINT_TRAITS, tag_of
from .unsupported import unsupported

# Paddle's executors give attributes with these names a meaning of their own.
_RESERVED = ("op_name", "stop_gradient", "persistable", "op_role", "op_device")


def resolve_op(spec: model.Op) -> Op:
    """Without `op_`, the in-place form that `inplace` asks for unless the op has only that one."""
    problems = Problems()
    _check_support(spec, problems)
    check_names(spec, problems)
    check_aliases(spec, problems)
    own_form = spec if spec.name.endswith("_") else replace(spec, inplace=())
    check_rules(own_form, problems)
    _check_sizes_by_data(spec, problems)
    attributes = []
    for attribute in spec.signature.attributes:
        with problems.collecting():
            legacy = legacy_attribute(spec, attribute.name)
            attributes.append(replace(_attribute(attribute), legacy_name=legacy))
    outputs = []
    for output in spec.signature.outputs:
        with problems.collecting():
            outputs.append(_output(spec, output))
    op = Op(
        spec=spec,
        name=spec.name.removesuffix("_"),
        inputs=tuple(_input(spec, tensor) for tensor in spec.signature.inputs),
        attributes=tuple(attributes),
        outputs=tuple(outputs),
        traits=tuple(dict.fromkeys(t.value for t in spec.traits if t.value not in HINT_TRAITS)),
        # Paddle keeps ops with a ring in program order too.
        collective=has(spec.traits, COLLECTIVE) or any(a.name == "ring_id" for a in attributes),
        tag=tag_of(spec, problems),
        has_shapes=not unshaped(own_form),
    )
    with problems.collecting():
        op = replace(op, infer_meta_arguments=_infer_meta_arguments(spec))
    with problems.collecting():
        op = replace(op, sharding=_sharding(spec))
    if spec.kernel:
        op = _with_kernel(op, spec.kernel, problems)
    elif spec.no_kernel:  # one function that raises serves every dtype
        choices = (Choice("Constant", "float32"),)
        op = replace(op, on_cpu=False, dtype_choices=choices, dtypes=("float32",))
    problems.raise_if_any()
    return op


def in_place_form(op: Op) -> Op | None:
    spec = op.spec
    if not spec.inplace or op.in_place or spec.forward:
        return None
    inputs = [slot.name for slot in op.inputs]
    updates = {pair.value: inputs.index(pair.key) for pair in spec.inplace}
    name = f"{op.name}_"
    changed = ", ".join(f"`{pair.key}`" for pair in spec.inplace)

    def overwriting(slot: Slot) -> Slot:
        if (source := updates.get(slot.name)) is None:
            return slot
        optional = slot.optional or op.inputs[source].optional
        return replace(slot, updates=source, views=None, optional=optional)

    return replace(
        op,
        spec=replace(
            spec,
            name=name,
            stock_name=None,
            python_name=model.Text(spec.where, f"{op.python_name}_"),
            doc=f"The form of `{op.python_name}` that overwrites {changed}.",
        ),
        name=name,
        outputs=tuple(map(overwriting, op.outputs)),
        out_of_place=op,
        amp=None,
    )


def _check_support(spec: model.Op, problems: Problems) -> None:
    if not (spec.kernel or spec.no_kernel or spec.invoke):
        problems.add(spec.where, f"'{spec.name}' has no kernel; add `kernel :` with a `func`")
    if (spec.kernel or spec.no_kernel) and spec.invoke:
        problems.add(spec.invoke.where, "the op has a kernel too; keep 'invoke' or 'kernel'")
    required = [tensor for tensor in spec.signature.inputs if not has(spec.optional, tensor.name)]
    if not (spec.signature.outputs or required):
        problems.add(spec.where, f"'{spec.name}' has no output and no required input; add one")
    if (function := spec.infer_meta.func) and "::" in function.value.removeprefix("phi::"):
        what = f"the namespace in '{function.value}'"
        problems.add(function.where, unsupported(what, "name a function of your own, or of `phi`"))
    if spec.forward and (spec.python_name or spec.positional is not None):
        problems.add(spec.where, "a backward op has no Python function; remove 'python'")


def _check_sizes_by_data(spec: model.Op, problems: Problems) -> None:
    for name, rule in sized_by_data(spec).items():
        lead = f"the size of '{name}' depends on the data, so"
        if any(pair.value == name for pair in (*spec.inplace, *spec.view)):
            problems.add(rule.where, f"{lead} it cannot share an input's memory; remove that pair")
        if spec.sharding:
            problems.add(spec.sharding.where, f"{lead} ranks would disagree; remove 'sharding'")


def _with_kernel(op: Op, kernel: model.Kernel, problems: Problems) -> Op:
    spec, signature = op.spec, op.spec.signature
    require(kernel.dtypes, "dtype", DTYPES, problems)
    require(kernel.devices, "device", ("cpu", "gpu"), problems)
    tensors = [t.name for t in signature.inputs] + [t.name for t in signature.outputs]
    require(kernel.host, "tensor", tensors, problems)
    with problems.collecting():
        op = replace(op, kernel=kernel_choice.dense_kernel(kernel))
    with problems.collecting():
        op = replace(op, dtype_choices=kernel_choice.dtype_choices(spec, kernel))
    with problems.collecting():
        op = replace(op, device_choices=kernel_choice.device_choices(spec, kernel))
    op = replace(op, kernel_arguments=tuple(argument.name for argument in signature.arguments))
    if kernel.param is not None:
        with problems.collecting():
            op = replace(op, kernel_arguments=_param_list(kernel.param, signature))
    dtypes = tuple(dict.fromkeys(dtype.value for dtype in kernel.dtypes)) or _default_dtypes(op)
    on_cpu, on_gpu = has(kernel.devices, "cpu") or not kernel.devices, has(kernel.devices, "gpu")
    if on_gpu and not on_cpu and op.dtype_input is None and not kernel.backend:
        problems.add(
            kernel.devices[0].where,
            "nothing would choose the GPU in dygraph; add a required input, "
            "or name a Place attribute in kernel.backend",
        )
    return replace(op, dtypes=dtypes, on_cpu=on_cpu, on_gpu=on_gpu)


def _default_dtypes(op: Op) -> tuple[str, ...]:
    match op.dtype_choices[:1]:
        case (Choice("Constant", dtype),):
            return (dtype,)
        case (Choice("ComplexOf"),):
            return ("complex64", "complex128")
    return ("float32", "float64")


def _infer_meta_arguments(spec: model.Op) -> tuple[Passed, ...]:
    """As in Paddle, InferMeta knows no device."""
    places = [item.name for item in spec.signature.attributes if item.type == "Place"]
    if spec.infer_meta.param is None:
        return tuple(item.name for item in spec.signature.arguments if item.name not in places)
    for text in spec.infer_meta.param:
        if text.value in places:
            raise error(text.where, f"InferMeta cannot take a Place; remove '{text.value}'")
    return _param_list(spec.infer_meta.param, spec.signature)


def _param_list(texts: Sequence[model.Text], signature: model.Signature) -> tuple[Passed, ...]:
    return each(lambda text: _parameter(text, signature), texts)


def _parameter(text: model.Text, signature: model.Signature) -> Passed:
    names = [argument.name for argument in signature.arguments]
    if text.value in names:
        return text.value
    try:
        value = evaluate(cpp_expression.parse(text.value))
        if isinstance(value, Enumerator):
            type_name = value.type
        else:
            type_name = {bool: "bool", int: "int", float: "double", str: "str"}[type(value)]
        return Literal(ATTRIBUTE_TYPES[type_name], ATTRIBUTE_TYPES[type_name].convert(value))
    except (ValueError, KeyError):
        if text.value.isidentifier():
            raise error(text.where, unknown("argument", text.value, names)) from None
        message = f"cannot pass {quote(text.value)}; write an argument's name or a constant"
        raise error(text.where, message) from None


def _sharding(spec: model.Op) -> str | None:
    if spec.sharding is None:
        return None
    signature = spec.signature
    integers = ("int", "int64_t", "Scalar(int)", "Scalar(int64_t)")
    rule = sharding_rule.read(
        spec.sharding.value,
        spec.sharding.where,
        inputs=[tensor.name for tensor in signature.inputs],
        outputs=[tensor.name for tensor in signature.outputs],
        integers={item.name for item in signature.attributes if item.type in integers},
    )
    return str(rule)


def _on_host(spec: model.Op, *names: str) -> bool:
    return spec.kernel is not None and any(has(spec.kernel.host, name) for name in names)


def _input(spec: model.Op, tensor: model.Input) -> Slot:
    return Slot(
        tensor.name,
        legacy_name(spec, tensor.name),
        tensor.is_list,
        optional=has(spec.optional, tensor.name),
        no_need_buffer=has(spec.no_need_buffer, tensor.name),
        skip_transform=has(spec.skip_transform, tensor.name),
        on_host=_on_host(spec, tensor.name),
    )


def _output(spec: model.Op, tensor: model.Output) -> Slot:
    inputs = {source.name: index for index, source in enumerate(spec.signature.inputs)}
    in_place = spec.inplace if spec.name.endswith("_") else ()
    updated = next((pair.key for pair in in_place if pair.value == tensor.name), "")
    viewed = next((pair.key for pair in spec.view if pair.value == tensor.name), "")
    source = updated or viewed
    if tensor.kind:
        raise error(tensor.where, unsupported(f"'@{tensor.kind}'", "outputs are dense tensors"))
    if tensor.size and not tensor.is_list:
        raise error(tensor.where, f"'{tensor.name}' has a size; make it a Tensor[]")
    slot = Slot(
        tensor.name,
        legacy_name(spec, tensor.name),
        tensor.is_list,
        optional=has(spec.optional, tensor.name) or has(spec.optional, source),
        intermediate=has(spec.intermediate, tensor.name),
        if_wanted=bool(spec.forward) and has(spec.optional, tensor.name) and not tensor.is_list,
        on_host=_on_host(spec, tensor.name, source),
        sized_by_data=tensor.name in sized_by_data(spec),
        updates=inputs.get(updated),
        views=None if updated else inputs.get(viewed),
    )
    return _with_size(slot, spec, tensor, updated) if tensor.is_list else slot


def _with_size(slot: Slot, spec: model.Op, tensor: model.Output, updated: str) -> Slot:
    lists = {f"{t.name}.size()": i for i, t in enumerate(spec.signature.inputs) if t.is_list}
    # A gradient is as long as its input, and so is an in-place output.
    implied = updated or (tensor.name.removesuffix("_grad") if spec.forward else "")
    if (size := tensor.size or f"{implied}.size()") in lists:
        return replace(slot, sized_by=lists[size])
    if tensor.size is None or updated:
        example = f"{updated}.size()" if updated else next(iter(lists), "2")
        raise error(tensor.where, f"list '{tensor.name}' needs a size; write {{{example}}}")
    return replace(slot, size=list_sizes.read(tensor, spec.signature))


def _attribute(attribute: model.Attribute) -> Attribute:
    where, name, default = attribute.where, attribute.name, attribute.default
    if attribute.type not in ATTRIBUTE_TYPES:  # which the reader has said, in the same words
        raise error(where, unknown("type", attribute.type, TYPES))
    if name in _RESERVED:
        raise error(where, f"Paddle reserves the attribute name '{name}'; rename it")
    type_ = ATTRIBUTE_TYPES[attribute.type]
    try:
        return Attribute(name, type_, None if default is None else type_.parse_default(default))
    except ValueError:
        raise error(where, bad_default(name, attribute.type, str(default))) from None
