"""Resolves every name in a parsed op, and checks that code can be generated from it."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from . import model
from .errors import Location, Problems, error, quote, unknown
from .grammar import NAME
from .rule_checks import check_rules
from .spelling import ATTRIBUTE_TYPES, DTYPES, TYPES, AttributeType, Scalar, bad_default

SIDE_EFFECT = "pir::SideEffectTrait"
FORWARD_ONLY = "paddle::dialect::ForwardOnlyTrait"
COLLECTIVE = "paddle_ext::CollectiveTrait"
_DEFAULT_DTYPES = ("float32", "float64")
# Paddle's executors give attributes with these names a meaning of their own.
_RESERVED = ("ring_id", "op_name", "stop_gradient", "persistable", "op_role", "op_device")


@dataclass(frozen=True)
class Slot:
    """A tensor input or output."""

    name: str
    legacy_name: str
    is_list: bool
    optional: bool
    no_need_buffer: bool = False
    skip_transform: bool = False
    intermediate: bool = False
    on_host: bool = False
    if_wanted: bool = False  # a gradient that the kernel can leave out
    updates: int | None = None  # the input that this output changes in place
    sized_by: int | None = None  # the input list that is as long as this output list


@dataclass(frozen=True)
class Attribute:
    name: str
    type: AttributeType
    default: Scalar | tuple[Scalar, ...] | None


@dataclass(frozen=True)
class Op:
    spec: model.Op
    name: str  # without the underscore that marks an in-place op
    inputs: tuple[Slot, ...]
    attributes: tuple[Attribute, ...]
    outputs: tuple[Slot, ...]
    kernel: str
    dtype_input: int
    dtypes: tuple[str, ...]
    traits: tuple[str, ...]

    @property
    def in_place(self) -> bool:
        return bool(self.spec.inplace)

    @property
    def on_gpu(self) -> bool:
        return self.spec.kernel is not None and _has(self.spec.kernel.devices, "gpu")

    @property
    def collective(self) -> bool:
        return COLLECTIVE in self.traits

    @property
    def python_name(self) -> str:
        return self.spec.python_name.value if self.spec.python_name else self.spec.name


def resolve_op(spec: model.Op) -> Op:
    problems = Problems()
    _check_support(spec, problems)
    _check_names(spec, problems)
    _check_inplace(spec, problems)
    if spec.kernel:
        _check_kernel(spec, spec.kernel, problems)
    check_rules(spec, problems)
    attributes = []
    for attribute in spec.signature.attributes:
        with problems.collecting():
            attributes.append(_attribute(attribute))
    outputs = []
    for output in spec.signature.outputs:
        with problems.collecting():
            outputs.append(_output(spec, output))
    problems.raise_if_any()

    assert spec.kernel is not None
    names = [tensor.name for tensor in spec.signature.inputs]
    dtype_input = spec.kernel.data_type.value if spec.kernel.data_type else _required(spec)[0]
    return Op(
        spec=spec,
        name=spec.name.removesuffix("_"),
        inputs=tuple(_input(spec, tensor) for tensor in spec.signature.inputs),
        attributes=tuple(attributes),
        outputs=tuple(outputs),
        kernel=spec.kernel.func.value,
        dtype_input=names.index(dtype_input),
        dtypes=tuple(dict.fromkeys(dtype.value for dtype in spec.kernel.dtypes)) or _DEFAULT_DTYPES,
        traits=tuple(dict.fromkeys(trait.value for trait in spec.traits)),
    )


def _unsupported(what: str, fix: str) -> str:
    return f"{what} is valid in Paddle's specs, but not supported here; {fix}"


def _check_support(spec: model.Op, problems: Problems) -> None:
    for setting in spec.unsupported:
        # Every op that we generate works in dygraph.
        if (setting.key, str(setting.value).lower()) != ("support_dygraph_mode", "true"):
            problems.add(setting.where, _unsupported(f"'{setting.key}'", "remove it"))
    if spec.kernel is None:
        problems.add(spec.where, f"'{spec.name}' has no kernel; add `kernel :` with a `func`")
    if not _required(spec):
        problems.add(spec.where, _unsupported("an op without a required tensor input", "add one"))
    if not spec.signature.outputs:
        problems.add(spec.where, _unsupported("an op without an output", "add one"))
    if (function := spec.infer_meta.func) and "::" in function.value:
        what = f"the namespace in '{function.value}'"
        problems.add(function.where, _unsupported(what, "name a function of your own"))
    if spec.forward and (spec.python_name or spec.positional is not None):
        problems.add(spec.where, "a backward op has no Python function; remove 'python'")


def _required(spec: model.Op) -> list[str]:
    return [t.name for t in spec.signature.inputs if not _has(spec.optional, t.name)]


def _has(texts: Iterable[model.Text], name: str) -> bool:
    return any(text.value == name for text in texts)


def _keys(pairs: Iterable[model.Pair]) -> list[model.Text]:
    return [model.Text(pair.where, pair.key) for pair in pairs]


def _require(
    texts: Iterable[model.Text], kind: str, known: Collection[str], problems: Problems
) -> None:
    for text in texts:
        if text.value not in known:
            problems.add(text.where, unknown(kind, text.value, known))


def _require_distinct(names: Iterable[tuple[Location, str]], kind: str, problems: Problems) -> None:
    seen = set()
    for where, name in names:
        if name in seen:
            problems.add(where, f"duplicate {kind} {quote(name)}; rename or remove one of them")
        seen.add(name)


def _check_names(spec: model.Op, problems: Problems) -> None:
    signature = spec.signature
    inputs = [tensor.name for tensor in signature.inputs]
    outputs = [tensor.name for tensor in signature.outputs]
    arguments = [argument.name for argument in signature.arguments]
    _require(spec.optional, "tensor", inputs + outputs, problems)
    _require(_keys(spec.legacy_names), "tensor", inputs + outputs, problems)
    _require(spec.intermediate, "output", outputs, problems)
    _require(spec.no_need_buffer + spec.skip_transform, "input", inputs, problems)
    passed = spec.infer_meta.param or ()
    _require(passed, "argument", arguments, problems)
    _require_distinct(((text.where, text.value) for text in passed), "parameter", problems)
    _require(_keys(spec.arg_docs), "argument", arguments, problems)
    _require(spec.traits, "trait", (SIDE_EFFECT, FORWARD_ONLY, COLLECTIVE), problems)

    # An output may share its name with the input that it updates, and with nothing else.
    own_names = [
        t for t in signature.outputs if model.Pair(t.where, t.name, t.name) not in spec.inplace
    ]
    _require_distinct(
        ((t.where, t.name) for t in (*signature.arguments, *own_names)), "name", problems
    )
    for tensors in (signature.inputs, signature.outputs):
        slots = ((tensor.where, _legacy_name(spec, tensor.name)) for tensor in tensors)
        _require_distinct(slots if spec.legacy_names else (), "legacy name", problems)
    for where, name in (
        (item.where, item.name)
        for items in (signature.arguments, signature.outputs)
        for item in items
    ):
        if name.startswith("_") or name == "inf":
            problems.add(where, f"'{name}' is reserved; a name cannot be `inf` or start with `_`")
    for pair in spec.legacy_names:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_@]*", pair.value):
            problems.add(
                pair.where, f"{quote(pair.value)} cannot name a slot; use letters, digits, _ and @"
            )
    for position, text in enumerate(spec.positional or ()):
        if arguments[position : position + 1] != [text.value]:
            problems.add(
                text.where,
                f"{quote(text.value)} is out of place; list the first arguments, in order",
            )
    if "custom_op" in spec.name or "py_op" in spec.name:
        problems.add(
            spec.where, "Paddle misroutes an op with 'custom_op' or 'py_op' in its name; rename it"
        )
    if spec.name.startswith("_"):
        problems.add(spec.where, f"'{spec.name}' is reserved; start an op's name with a letter")


def _check_inplace(spec: model.Op, problems: Problems) -> None:
    inputs = {tensor.name: tensor for tensor in spec.signature.inputs}
    outputs = {tensor.name: tensor for tensor in spec.signature.outputs}
    if spec.name.endswith("_") and not spec.inplace:
        problems.add(
            spec.where, f"'{spec.name}' ends in an underscore; rename it, or add 'inplace'"
        )
    _require_distinct(((p.where, p.key) for p in spec.inplace), "in-place input", problems)
    _require_distinct(((p.where, p.value) for p in spec.inplace), "in-place output", problems)
    for pair in spec.inplace:
        if pair.key not in inputs:
            problems.add(pair.where, unknown("input", pair.key, inputs))
        if pair.value not in outputs:
            problems.add(pair.where, unknown("output", pair.value, outputs))
        if pair.key not in inputs or pair.value not in outputs:
            continue
        if inputs[pair.key].is_list != outputs[pair.value].is_list:
            problems.add(
                pair.where,
                f"'{pair.key}' and '{pair.value}' differ in type; make both lists, or neither",
            )
        elif not spec.name.endswith("_") or spec.backward:
            problems.add(
                pair.where,
                "'inplace' is supported only for an op whose name ends in an underscore "
                "and that has no backward; make it such an op, or remove 'inplace'",
            )


def _check_kernel(spec: model.Op, kernel: model.Kernel, problems: Problems) -> None:
    if not re.fullmatch(NAME, kernel.func.value):
        what = f"a choice of kernels in 'kernel.func', {quote(kernel.func.value)},"
        problems.add(kernel.func.where, _unsupported(what, "name one, for dense tensors"))
    elif kernel.func.value.startswith("_"):
        problems.add(kernel.func.where, f"'{kernel.func.value}' is reserved; start with a letter")
    inputs = [tensor.name for tensor in spec.signature.inputs]
    if kernel.data_type:
        _check_data_type(spec, kernel.data_type, problems)
    _require(kernel.dtypes, "dtype", DTYPES, problems)
    _require(kernel.devices, "device", ("cpu", "gpu"), problems)
    if kernel.devices and not _has(kernel.devices, "cpu"):
        problems.add(kernel.devices[0].where, "every op needs a kernel for the CPU; add 'cpu'")
    outputs = [tensor.name for tensor in spec.signature.outputs]
    _require(kernel.host, "tensor", inputs + outputs, problems)


def _check_data_type(spec: model.Op, source: model.Text, problems: Problems) -> None:
    arguments = [argument.name for argument in spec.signature.arguments]
    if re.fullmatch(NAME, source.value) and source.value not in arguments:
        problems.add(source.where, unknown("input", source.value, _required(spec)))
    elif source.value not in _required(spec):
        what = f"{quote(source.value)} as 'kernel.data_type'"
        problems.add(source.where, _unsupported(what, "name one required tensor input"))


def _on_host(spec: model.Op, *names: str) -> bool:
    return spec.kernel is not None and any(_has(spec.kernel.host, name) for name in names)


def _legacy_name(spec: model.Op, name: str) -> str:
    slot = next((pair.value for pair in spec.legacy_names if pair.key == name), name)
    # translate_to_pir looks the slots of any op named like a gradient op up in this form.
    return slot.replace("_grad", "@GRAD") if "_grad" in spec.name else slot


def _input(spec: model.Op, tensor: model.Input) -> Slot:
    return Slot(
        tensor.name,
        _legacy_name(spec, tensor.name),
        tensor.is_list,
        optional=_has(spec.optional, tensor.name),
        no_need_buffer=_has(spec.no_need_buffer, tensor.name),
        skip_transform=_has(spec.skip_transform, tensor.name),
        on_host=_on_host(spec, tensor.name),
    )


def _output(spec: model.Op, tensor: model.Output) -> Slot:
    inputs = {source.name: index for index, source in enumerate(spec.signature.inputs)}
    source = next((pair.key for pair in spec.inplace if pair.value == tensor.name), "")
    sizes = {f"{t.name}.size()": inputs[t.name] for t in spec.signature.inputs if t.is_list}
    if tensor.kind:
        raise error(tensor.where, _unsupported(f"'@{tensor.kind}'", "outputs are dense tensors"))
    if tensor.is_list and tensor.size not in sizes:
        found, example = quote(tensor.size or ""), next(iter(sizes), "x.size()")
        raise error(
            tensor.where,
            f"list '{tensor.name}' needs an input's size, found {found}; write {{{example}}}",
        )
    if tensor.size and not tensor.is_list:
        raise error(tensor.where, f"'{tensor.name}' has a size; make it a Tensor[]")
    return Slot(
        tensor.name,
        _legacy_name(spec, tensor.name),
        tensor.is_list,
        optional=_has(spec.optional, tensor.name) or _has(spec.optional, source),
        if_wanted=bool(spec.forward) and _has(spec.optional, tensor.name) and not tensor.is_list,
        intermediate=_has(spec.intermediate, tensor.name),
        on_host=_on_host(spec, tensor.name, source),
        updates=inputs.get(source),
        sized_by=sizes.get(tensor.size or ""),
    )


def _attribute(attribute: model.Attribute) -> Attribute:
    where, name, default = attribute.where, attribute.name, attribute.default
    if attribute.type not in TYPES:  # which the reader has said, in the same words
        raise error(where, unknown("type", attribute.type, TYPES))
    if attribute.type not in ATTRIBUTE_TYPES:
        fix = f"use one of: {', '.join(ATTRIBUTE_TYPES)}"
        raise error(where, _unsupported(f"type '{attribute.type}'", fix))
    if name in _RESERVED:
        raise error(where, f"Paddle reserves the attribute name '{name}'; rename it")
    type_ = ATTRIBUTE_TYPES[attribute.type]
    try:
        return Attribute(name, type_, None if default is None else type_.parse_default(default))
    except ValueError:
        raise error(where, bad_default(name, attribute.type, str(default))) from None
