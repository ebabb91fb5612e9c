"""Checks that each name in an op's entry is declared, is declared once, and is allowed."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

from ..spec import model
from ..spec.attribute_types import stored_name
from ..spec.errors import Location, Problems, quote, unknown
from ..spec.model import has
from .traits import OPTIMIZER, TAGS, TRAITS
from .unsupported import unsupported

MISROUTED = "Paddle misroutes an op with 'custom_op' or 'py_op' in its name"


def legacy_attribute(spec: model.Op, name: str) -> str:
    return next((pair.value for pair in spec.legacy_names if pair.key == name), name)


def legacy_name(spec: model.Op, name: str) -> str:
    slot = legacy_attribute(spec, name)
    # translate_to_pir looks the slots of any op named like a gradient op up in this form.
    return slot.replace("_grad", "@GRAD") if "_grad" in spec.name else slot


def is_misrouted(name: str) -> bool:
    return "custom_op" in name or "py_op" in name


def _keys(pairs: Iterable[model.Pair]) -> list[model.Text]:
    return [model.Text(pair.where, pair.key) for pair in pairs]


def require(
    texts: Iterable[model.Text], kind: str, known: Collection[str], problems: Problems
) -> None:
    for text in texts:
        if text.value not in known:
            problems.add(text.where, unknown(kind, text.value, known))


def require_distinct(names: Iterable[tuple[Location, str]], kind: str, problems: Problems) -> None:
    seen = set()
    for where, name in names:
        if name in seen:
            problems.add(where, f"duplicate {kind} {quote(name)}; rename or remove one of them")
        seen.add(name)


def check_names(spec: model.Op, problems: Problems) -> None:
    signature = spec.signature
    inputs = [tensor.name for tensor in signature.inputs]
    outputs = [tensor.name for tensor in signature.outputs]
    arguments = [argument.name for argument in signature.arguments]
    require(spec.optional, "tensor", inputs + outputs, problems)
    _check_legacy_names(spec, problems)
    require(spec.intermediate, "output", outputs, problems)
    require(spec.no_need_buffer + spec.skip_transform, "input", inputs, problems)
    require(_keys(spec.arg_docs), "argument", arguments, problems)
    require(spec.traits, "trait", TRAITS, problems)
    require(spec.tags, "tag", TAGS, problems)

    # An output may share its name with the input that it updates, and with nothing else.
    own_names = [
        t for t in signature.outputs if model.Pair(t.where, t.name, t.name) not in spec.inplace
    ]
    require_distinct(
        ((t.where, t.name) for t in (*signature.arguments, *own_names)), "name", problems
    )
    for tensors in (signature.inputs, signature.outputs):
        slots = ((tensor.where, legacy_name(spec, tensor.name)) for tensor in tensors)
        require_distinct(slots if spec.legacy_names else (), "legacy name", problems)
    for where, name in (
        (item.where, item.name)
        for items in (signature.arguments, signature.outputs)
        for item in items
    ):
        if name.startswith("_") or name == "inf":
            problems.add(where, f"'{name}' is reserved; a name cannot be `inf` or start with `_`")
    if "ring_id" in arguments:
        stored = ((item.where, stored_name(item.name)) for item in signature.attributes)
        require_distinct(stored, "stored name", problems)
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
    if is_misrouted(spec.name):
        problems.add(spec.where, f"{MISROUTED}; rename it")
    if spec.name.startswith("_"):
        problems.add(spec.where, f"'{spec.name}' is reserved; start an op's name with a letter")


def _check_legacy_names(spec: model.Op, problems: Problems) -> None:
    signature = spec.signature
    tensors = [t.name for t in signature.inputs] + [t.name for t in signature.outputs]
    attributes = [attribute.name for attribute in signature.attributes]
    for key in _keys(spec.legacy_names):
        if key.value not in attributes:
            kind = "tensor or attribute" if spec.stock_name else "tensor"
            require([key], kind, tensors + attributes * bool(spec.stock_name), problems)
        elif not spec.stock_name:
            fix = f"write `{spec.name} (stock_name)` as the op's name, or remove this"
            problems.add(key.where, f"only a stock op has other names for attributes; {fix}")
    if spec.stock_name:
        names = ((item.where, legacy_attribute(spec, item.name)) for item in signature.attributes)
        require_distinct(names if spec.legacy_names else (), "legacy name", problems)


def check_aliases(spec: model.Op, problems: Problems) -> None:
    """The outputs that share an input's memory."""
    if spec.name.endswith("_") and not spec.inplace:
        problems.add(
            spec.where, f"'{spec.name}' ends in an underscore; rename it, or add 'inplace'"
        )
    for trait in spec.traits:
        if trait.value == OPTIMIZER and not spec.name.endswith("_"):
            problems.add(trait.where, f"{OPTIMIZER} is for an op that is only in place; remove it")
    require_distinct(((p.where, p.key) for p in spec.inplace), "in-place input", problems)
    require_distinct(((p.where, p.value) for p in spec.inplace), "in-place output", problems)
    require_distinct(((p.where, p.value) for p in spec.view), "view", problems)
    inputs = {tensor.name: tensor for tensor in spec.signature.inputs}
    outputs = {tensor.name: tensor for tensor in spec.signature.outputs}
    for pair in (*spec.inplace, *spec.view):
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
        elif pair in spec.view and has(spec.no_need_buffer + spec.skip_transform, pair.key):
            problems.add(
                pair.where,
                f"a view needs the contiguous data of '{pair.key}'; "
                "take it out of no_need_buffer and skip_transform",
            )
        elif inputs[pair.key].is_list and pair in spec.view:
            problems.add(pair.where, unsupported("a list in 'view'", "remove it"))
        elif inputs[pair.key].is_list and not (spec.name.endswith("_") or spec.forward):
            _check_list_form(spec, pair, outputs[pair.value], problems)
    if spec.inplace and spec.name.endswith("_") and (spec.backward or spec.forward or spec.invoke):
        problems.add(
            spec.inplace[0].where,
            "an op that is only in place can have no gradient and no 'invoke'; "
            "remove the underscore from its name, which gives it both forms",
        )


def _check_list_form(
    spec: model.Op, pair: model.Pair, output: model.Output, problems: Problems
) -> None:
    """For an op whose in-place form updates a list."""
    if spec.backward:
        what = "a gradient for an in-place form that updates a list"
        problems.add(pair.where, unsupported(what, "remove 'inplace' or 'backward'"))
    if output.size and output.size != (size := f"{pair.key}.size()"):
        problems.add(output.where, f"'{output.name}' may overwrite '{pair.key}'; write {{{size}}}")
