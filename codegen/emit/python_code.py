"""Pieces of Python for the templates."""

from __future__ import annotations

import math
import re
import textwrap

from ..check.generated_names import in_python, result_class
from ..check.resolved import Attribute, Op, Slot
from ..spec.attribute_types import Value
from ..spec.errors import printable


def annotation(slot: Slot, *, is_input: bool = False) -> str:
    type_ = "Tensor"
    if slot.is_list and is_input:
        # Only a kernel that takes its inputs as they are can be given unallocated ones.
        type_ = "Sequence[Tensor | None]" if slot.skip_transform else "Sequence[Tensor]"
    elif slot.is_list:
        type_ = "list[Tensor]"
    return f"{type_} | None" if slot.optional else type_


def return_type(op: Op) -> str:
    match op.results:
        case []:
            return "None"
        case [only]:
            return annotation(only)
    return result_class(op)


def parameters(op: Op) -> list[str]:
    declared = [
        (
            f"{in_python(slot.name)}: {annotation(slot, is_input=True)}",
            "None" if slot.optional else "",
        )
        for slot in op.inputs
    ]
    declared += map(_attribute, op.attributes)
    count = len(declared) if op.spec.positional is None else len(op.spec.positional)
    # Python allows no positional default before a required parameter.
    last_required = max((i for i in range(count) if not declared[i][1]), default=-1)
    spelled = [
        f"{head} = {default}" if default and index > last_required else head
        for index, (head, default) in enumerate(declared)
    ]
    return spelled if count == len(spelled) else [*spelled[:count], "*", *spelled[count:]]


def _attribute(attribute: Attribute) -> tuple[str, str]:
    head = f"{in_python(attribute.name)}: {attribute.type.python}"
    if attribute.default is None:
        return head, ""
    if attribute.default == () or (attribute.type.is_enumeration and not attribute.default):
        return f"{head} | None", "None"
    return head, literal(attribute.default)


def literal(value: Value) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(literal, value))}{',' * (len(value) == 1)})"
    is_named = isinstance(value, float) and not math.isfinite(value)
    return f'float("{value}")' if is_named else repr(value)


def attribute_value(attribute: Attribute, op: Op) -> str:
    """The argument as the runtime takes it."""
    name = in_python(attribute.name)
    value = f"() if {name} is None else {name}" if attribute.default == () else name
    if not (form := attribute.type.form):
        return value
    is_typed = form == "Scalar" and attribute.type.tag != "String"
    function = "number" if is_typed else re.sub("(?<=.)(?=[A-Z])", "_", form).lower()
    return f'_stored.{function}({value}, "{op.name}: {attribute.name}")'


def docstring(op: Op) -> str:
    sections = [op.spec.doc or f"Call the op `{op.spec.name}`."]
    if op.spec.compute:
        sections.append(f"Formula:\n{textwrap.indent(op.spec.compute.value.strip(), ' ' * 4)}")
    if op.spec.arg_docs:
        lines = [_item(f"{in_python(pair.key)}: {pair.value}") for pair in op.spec.arg_docs]
        sections.append("\n".join(["Args:", *lines]))
    if names := ", ".join(in_python(slot.name) for slot in op.results):
        sections.append(f"Returns:\n{_item(names)}")
    text = "\n\n".join(sections).replace("\\", "\\\\").replace('"', '\\"')
    text = "\n".join(map(printable, text.split("\n")))
    return f'"""{text}\n"""'


def _item(text: str) -> str:
    return textwrap.fill(text, 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
