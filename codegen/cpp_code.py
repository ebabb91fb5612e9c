"""Pieces of C++ for the templates."""

from __future__ import annotations

from .resolve import COLLECTIVE, Attribute, Op, Slot
from .spelling import DTYPES

# C++'s keywords and common macros, and the names that generated functions use themselves.
_TAKEN = frozenset(
    """alignas alignof and asm auto bitand bitor bool break case catch char class compl
    const constexpr continue decltype default delete do double else enum explicit export
    extern false float for friend goto if inline int long mutable namespace new noexcept
    not nullptr operator or private protected public register return short signed sizeof
    static struct switch template this throw true try typedef typeid typename union
    unsigned using virtual void volatile while xor and_eq not_eq or_eq xor_eq char16_t char32_t
    wchar_t const_cast dynamic_cast reinterpret_cast static_cast static_assert thread_local
    typeof errno linux unix NULL EOF NAN INFINITY int64_t uint32_t
    T Context dev_ctx meta phi paddle paddle_ext pir rules std""".split()  # noqa: SIM905
)
_PIR_OP_MEMBERS = frozenset(
    {"name", "operation", "attribute", "result", "operand_source", "attributes"}
    | {"attributes_name", "attributes_num", "Attr", "PirOp"}
)


def camel(name: str) -> str:
    return "".join(word[:1].upper() + word[1:] for word in name.split("_"))


def identifier(name: str) -> str:
    return f"{name}_" if name in _TAKEN else name


def output_name(slot: Slot, op: Op) -> str:
    shared = any(slot.name == other.name for other in op.inputs)
    return f"{slot.name}_out" if shared else identifier(slot.name)


def accessor(name: str) -> str:
    return f"{name}_" if name in _PIR_OP_MEMBERS else identifier(name)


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
    }
    return " | ".join(flag for flag, is_set in chosen.items() if is_set) or "kPlain"


def pir_traits(op: Op, has_backward: bool) -> list[str]:
    traits = [trait for trait in op.traits if trait != COLLECTIVE]
    if op.in_place:
        traits.append("paddle::dialect::InplaceTrait")
    if has_backward:
        traits.append("paddle::dialect::VjpInterface")
    return traits


def data_type(dtype: str) -> str:
    return f"phi::DataType::{dtype.upper()}"


def element_type(dtype: str) -> str:
    return DTYPES[dtype]


def parameters(op: Op, tensor: str) -> list[tuple[str, str]]:
    """The types and names of a kernel's or an InferMeta function's parameters, as phi has them."""
    return [*_arguments(op, tensor).values(), *(_output(slot, op, tensor) for slot in op.outputs)]


def rule_parameters(op: Op) -> list[tuple[str, str]]:
    """A hand-written InferMeta function gets `param`, and the outputs that still lack a shape."""
    rule = op.spec.infer_meta
    arguments = _arguments(op, "MetaTensor")
    names = arguments if rule.param is None else [text.value for text in rule.param]
    stated = {output.output for output in rule.outputs}
    outputs = [slot for slot in op.outputs if slot.updates is None and slot.name not in stated]
    return [*(arguments[name] for name in names), *(_output(s, op, "MetaTensor") for s in outputs)]


def _arguments(op: Op, tensor: str) -> dict[str, tuple[str, str]]:
    types = {slot.name: _input_type(slot, tensor) for slot in op.inputs}
    types |= {attribute.name: _attribute_type(attribute) for attribute in op.attributes}
    return {name: (type_, identifier(name)) for name, type_ in types.items()}


def _output(slot: Slot, op: Op, tensor: str) -> tuple[str, str]:
    type_ = f"std::vector<phi::{tensor}*>" if slot.is_list else f"phi::{tensor}*"
    return type_, output_name(slot, op)


def _input_type(slot: Slot, tensor: str) -> str:
    type_ = f"std::vector<const phi::{tensor}*>" if slot.is_list else f"phi::{tensor}"
    # An absent MetaTensor tests false by itself.
    if slot.optional and (slot.is_list or tensor != "MetaTensor"):
        type_ = f"paddle::optional<{type_}>"
    return f"const {type_}&"


def _attribute_type(attribute: Attribute) -> str:
    by_reference = attribute.type.cpp.startswith("std::")
    return f"const {attribute.type.cpp}&" if by_reference else attribute.type.cpp
