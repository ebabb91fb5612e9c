"""Reads a `param` list: what an op passes to its kernel or its InferMeta function."""

from __future__ import annotations

from collections.abc import Sequence

from ..spec import cpp_expression
from ..spec.attribute_types import ATTRIBUTE_TYPES
from ..spec.cpp_constants import Enumerator, evaluate
from ..spec.errors import error, quote, unknown
from ..spec.grammar import each
from ..spec.model import Signature, Text
from .resolved import Literal, Passed


def read(texts: Sequence[Text], signature: Signature) -> tuple[Passed, ...]:
    return each(lambda text: _parameter(text, signature), texts)


def _parameter(text: Text, signature: Signature) -> Passed:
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
