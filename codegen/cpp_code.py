"""Pieces of C++ for the templates."""

from __future__ import annotations

from .model import Check, Term
from .resolve import COLLECTIVE, Attribute, Op, Slot
from .rule_checks import is_number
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
    T Context dev_ctx meta phi paddle paddle_ext pir std""".split()  # noqa: SIM905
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


def term(value: Term, op: Op) -> str:
    if value.function:
        return f"meta::{camel(value.function)}({identifier(value.text)})"
    if is_number(value):
        return value.text.replace("inf", "meta::kInfinity")
    return identifier(value.text) if _is_variable(value, op) else data_type(value.text)


def _is_variable(value: Term, op: Op) -> bool:
    return bool(value.function) or any(value.text == item.name for item in op.attributes)


def violations(check: Check, op: Op) -> list[str]:
    """For each link of the chain, the condition under which it is broken."""
    links = zip(check.terms, check.operators, check.terms[1:], strict=False)
    return [_violation(left, operator, right, op) for left, operator, right in links]


def _violation(left: Term, operator: str, right: Term, op: Op) -> str:
    """An absent input or an unknown size breaks nothing."""
    optional = {slot.name for slot in op.inputs if slot.optional}
    guards = [identifier(t.text) for t in (left, right) if t.function and t.text in optional]
    guards += [f"{term(t, op)} >= 0" for t in (left, right) if t.function == "numel"]
    a, b = _operand(left, right, op), _operand(right, left, op)
    if left.function == "shape":
        broken = f"!meta::MayEqual({a}, {b})"
    elif operator == "==":
        broken = f"{a} != {b}"
    else:  # negated, not inverted, so that NaN fails
        broken = f"!({a} {operator} {b})"
    return f"({' && '.join([*guards, broken])})" if guards else broken


def _operand(value: Term, other: Term, op: Op) -> str:
    """Beside a float attribute, 0.1 must mean the float 0.1, which is not the double."""
    beside_float = any(
        item.name == str(other) and item.type.cpp == "float" for item in op.attributes
    )
    is_fraction = is_number(value) and any(mark in value.text for mark in ".e")
    return f"static_cast<float>({value.text})" if beside_float and is_fraction else term(value, op)


def message(check: Check, op: Op) -> list[str]:
    """The arguments that report a broken check, with the value of each of its variables."""
    parts: list[str] = []
    for value in check.terms:
        if _is_variable(value, op):
            lead = ", " if parts else f"expected {check}, got "
            parts.append(f'"{lead}{value} = ", meta::Show({term(value, op)})')
    return parts or [f'"expected {check}"']
