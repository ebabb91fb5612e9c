"""What an op passes on to its kernel, its InferMeta function or the op that it invokes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..spec import expression
from ..spec.constants import Enumerator, evaluate
from ..spec.errors import error, quote, unknown
from ..spec.grammar import each
from ..spec.model import Signature, Text
from ..spec.spelling import ATTRIBUTE_TYPES, AttributeType, Value


@dataclass(frozen=True)
class Literal:
    type: AttributeType
    value: Value


@dataclass(frozen=True)
class DtypeOf:
    input: str


Passed = str | Literal | DtypeOf  # a str names one of the op's arguments


def parameters(texts: Sequence[Text], signature: Signature) -> tuple[Passed, ...]:
    """The items of a `param` list."""
    return each(lambda text: _parameter(text, signature), texts)


def _parameter(text: Text, signature: Signature) -> Passed:
    names = [argument.name for argument in signature.arguments]
    if text.value in names:
        return text.value
    try:
        value = evaluate(expression.parse(text.value))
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
