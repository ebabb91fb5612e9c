"""Pieces of C++ for the templates."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from ..check.generated_names import camel, in_cpp, output_name, stem
from ..check.resolved import Choice, DtypeOf, Literal, Op, Passed, Slot
from ..check.traits import OUR_TRAITS, PURE, SIDE_EFFECT
from ..spec.attribute_types import AttributeType, Scalar, Value
from .paddle_functions import INFER_META

# Paddle's InferMeta functions that only copy shapes. Any other may overrule the spec's own rules.
COPYING_FUNCTIONS = frozenset(
    [f"{name}InferMeta" for name in ("Unchanged", "UnchangedMulti", "Cast", "CreateLike")]
    + [f"General{n}GradInferMeta" for n in ("Unary", "Binary", "Ternary", "Quaternary", "Quinary")]
)


def flags(slot: Slot) -> str:
    chosen = {
        "kList": slot.is_list,
        "kOptional": slot.optional,
        "kNoNeedBuffer": slot.no_need_buffer,
        "kSkipTransform": slot.skip_transform,
        "kIntermediate": slot.intermediate,
        "kInPlace": slot.updates is not None,
        "kOnHost": slot.on_host,
        "kIfWanted": slot.if_wanted,
        "kView": slot.views is not None,
    }
    return " | ".join(flag for flag, is_set in chosen.items() if is_set) or "kPlain"


def pir_traits(op: Op, has_backward: bool) -> list[str]:
    traits = [trait for trait in op.traits if trait not in OUR_TRAITS]
    # Paddle's passes merge, fold and remove any op without it, and they fold on the CPU.
    if (op.in_place or op.tag != PURE or not op.on_cpu) and SIDE_EFFECT not in traits:
        traits.append(SIDE_EFFECT)
    if op.in_place:
        traits.append("paddle::dialect::InplaceTrait")
    if has_backward and not op.out_of_place:  # which a graph refuses where it needs a gradient
        traits.append("paddle::dialect::VjpInterface")
    return traits


def data_type(dtype: str) -> str:
    return f"phi::DataType::{dtype.upper()}"


def dtype_sources(op: Op) -> list[str]:
    """None where the input that picks the device picks the dtype."""
    inputs = [slot.name for slot in op.inputs]
    if op.dtype_input is not None and op.dtype_sources == (
        Choice("Input", inputs[op.dtype_input]),
    ):
        return []
    sources = []
    for choice in op.dtype_sources:
        if choice.kind == "Constant":
            sources.append(f"DtypeSource::kConstant, 0, {data_type(choice.name)}")
        elif choice.kind != "Attribute":
            sources.append(f"DtypeSource::k{choice.kind}, {inputs.index(choice.name)}")
        elif (index := _attribute_index(op, choice.name)) is not None:
            sources.append(f"DtypeSource::kAttribute, {index}")
        elif dtype := next(item.default for item in op.constants if item.name == choice.name):
            sources.append(f"DtypeSource::kConstant, 0, {data_type(str(dtype))}")
    return sources or [f"DtypeSource::kConstant, 0, {data_type(op.dtypes[0])}"]


def place_attribute(op: Op) -> int | None:
    """Unless an input comes before it in `kernel.backend`."""
    first = op.device_choices[:1]
    return _attribute_index(op, first[0].name) if first else None


def _attribute_index(op: Op, name: str) -> int | None:
    return next((i for i, item in enumerate(op.attributes) if item.name == name), None)


def parameters(op: Op, tensor: str) -> list[tuple[str, str]]:
    """The types and names of all that an op takes and gives, as phi has them."""
    names = [slot.name for slot in op.inputs]
    names += [a.name for a in op.attributes if tensor == "DenseTensor" or a.type.form != "Place"]
    return _declared(op, names, op.outputs, tensor)


def kernel_parameters(op: Op) -> list[tuple[str, str]]:
    return _declared(op, op.kernel_arguments, op.outputs, "DenseTensor")


def kernel_function(op: Op) -> str:
    """The function with the op's own parameters: its kernel, or a generated one that calls that."""
    return f"Run{stem(op)}" if is_adapted(op) else f"{camel(op.kernel)}Kernel"


def is_adapted(op: Op) -> bool:
    names = (*(slot.name for slot in op.inputs), *(item.name for item in op.attributes))
    sizes_outputs = any(slot.sized_by_data for slot in op.outputs)
    return op.runs and (op.invokes is not None or op.kernel_arguments != names or sizes_outputs)


def refusal(op: Op) -> str:
    """Why it does not run on the CPU."""
    if op.on_gpu:
        return "the op has a kernel only for the GPU, but was run on the CPU"
    return "the op is declared for translation alone, and has no kernel to run"


def kernel_call(op: Op) -> tuple[str, list[str]]:
    """The function that an adapted op calls, and its arguments."""
    if op.invokes:
        passed = op.invokes.arguments.values()
        return kernel_function(op.invokes.op), _values(op, passed, op.outputs)
    return f"{camel(op.kernel)}Kernel", _values(op, op.kernel_arguments, op.outputs)


def infer_parameters(op: Op) -> list[tuple[str, str]]:
    return parameters(op, "MetaTensor") + [("phi::MetaConfig", "meta_config")] * _needs_config(op)


def _needs_config(op: Op) -> bool:
    return bool(paddle_function(op)) or (op.invokes is not None and _needs_config(op.invokes.op))


def invoked_infer_arguments(op: Op) -> list[str]:
    assert op.invokes is not None
    target = op.invokes.op
    places = [item.name for item in target.attributes if item.type.form == "Place"]
    passed = [value for name, value in op.invokes.arguments.items() if name not in places]
    return _values(op, passed, op.outputs) + ["meta_config"] * _needs_config(target)


def own_function(op: Op) -> str | None:
    """The InferMeta function that the library may define."""
    function = op.spec.infer_meta.func
    return function.value if function and "::" not in function.value else None


def paddle_function(op: Op) -> str | None:
    """The InferMeta function of Paddle's that serves unless the library defines its own."""
    function = op.spec.infer_meta.func
    if function and (function.value in INFER_META or function.value.startswith("phi::")):
        return function.value.removeprefix("phi::")
    return None


def paddle_functions(ops: Iterable[Op]) -> list[str]:
    return sorted(set(filter(None, map(paddle_function, ops))))


def rule_parameters(op: Op) -> list[tuple[str, str]]:
    """A hand-written InferMeta function gets `param`, and the outputs that still lack a shape."""
    return _declared(op, op.infer_meta_arguments, _unshaped(op), "MetaTensor")


def rule_arguments(op: Op) -> list[str]:
    return _values(op, op.infer_meta_arguments, _unshaped(op))


def paddle_arguments(op: Op) -> list[str]:
    return _values(op, op.infer_meta_arguments, op.outputs)


def _unshaped(op: Op) -> list[Slot]:
    stated = {output.output for output in op.spec.infer_meta.outputs}
    return [slot for slot in op.outputs if slot.updates is None and slot.name not in stated]


def _declared(
    op: Op, passed: Sequence[Passed], outputs: Iterable[Slot], tensor: str
) -> list[tuple[str, str]]:
    """A literal has no name, and nor has an argument that is passed again."""
    types = {slot.name: _input_type(slot, tensor) for slot in op.inputs}
    types |= {item.name: _attribute_type(item.type) for item in (*op.attributes, *op.constants)}
    declared = []
    for position, value in enumerate(passed):
        if isinstance(value, Literal):
            declared.append((_attribute_type(value.type), ""))
        else:
            assert isinstance(value, str)
            declared.append((types[value], "" if value in passed[:position] else in_cpp(value)))
    return [*declared, *(_output(slot, op, tensor) for slot in outputs)]


def _values(op: Op, passed: Iterable[Passed], outputs: Iterable[Slot]) -> list[str]:
    def spell(value: Passed) -> str:
        if isinstance(value, DtypeOf):
            return f"{in_cpp(value.input)}.dtype()"
        return literal(value.type, value.value) if isinstance(value, Literal) else in_cpp(value)

    return [*map(spell, passed), *(output_name(slot, op) for slot in outputs)]


def literal(type_: AttributeType, value: Value) -> str:
    if isinstance(value, tuple):
        vector = "std::vector<int64_t>" if type_.form == "IntArray" else type_.cpp
        return f"{vector}{{{', '.join(_element(type_, item) for item in value)}}}"
    return _element(type_, value)


def _element(type_: AttributeType, value: Scalar) -> str:
    if type_.form == "Place":
        return "phi::CPUPlace()" if value else "phi::Place()"
    if type_.is_enumeration:
        return f"{type_.cpp}::{str(value).upper() or 'UNDEFINED'}"
    if isinstance(value, str):
        escaped = (chr(b) if chr(b).isalnum() and b < 128 else f"\\{b:03o}" for b in value.encode())
        return f'std::string("{"".join(escaped)}", {len(value.encode())})'
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int):
        digits = "INT64_MIN" if value == -(2**63) else str(value)
        return f"int64_t{{{digits}}}" if "Scalar" in type_.form and type_.tag != "Int" else digits
    real = "float" if type_.tag.startswith("Float") else "double"
    if math.isfinite(value):
        return repr(value) + "f" * (real == "float")
    member = "quiet_NaN" if math.isnan(value) else "infinity"
    return f"{'-' * (value < 0)}std::numeric_limits<{real}>::{member}()"


def _output(slot: Slot, op: Op, tensor: str) -> tuple[str, str]:
    type_ = f"std::vector<phi::{tensor}*>" if slot.is_list else f"phi::{tensor}*"
    return type_, output_name(slot, op)


def _input_type(slot: Slot, tensor: str) -> str:
    type_ = f"std::vector<const phi::{tensor}*>" if slot.is_list else f"phi::{tensor}"
    # An absent MetaTensor tests false by itself.
    if slot.optional and (slot.is_list or tensor != "MetaTensor"):
        type_ = f"paddle::optional<{type_}>"
    return f"const {type_}&"


def _attribute_type(type_: AttributeType) -> str:
    by_reference = "::" in type_.cpp and not type_.is_enumeration
    return f"const {type_.cpp}&" if by_reference else type_.cpp
