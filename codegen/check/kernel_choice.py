"""Reads the keys that pick an op's kernel: its name, its dtype and its device."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ..spec.attribute_types import ATTRIBUTE_TYPES
from ..spec.errors import error, quote, unknown
from ..spec.grammar import NAME, each
from ..spec.model import Kernel, Op, Signature, Text
from .resolved import Choice


def candidates(kernel: Kernel) -> Iterator[tuple[str, bool]]:
    """The name of each kernel in `func`, and whether it is for dense tensors."""
    for name, kinds in re.findall(rf"({NAME})\s*(?:\{{([^{{}}]*)\}})?", kernel.func.value):
        yield name, set(re.findall(r"\w+", kinds)) <= {"dense"}


def dense_kernel(kernel: Kernel) -> str:
    names = [name for name, is_dense in candidates(kernel) if is_dense]
    if len(names) != 1:
        raise error(
            kernel.func.where,
            f"'kernel.func' has {len(names)} kernels for dense tensors, which is not supported; "
            "name one",
        )
    if names[0].startswith("_"):
        raise error(kernel.func.where, f"'{names[0]}' is reserved; start with a letter")
    return names[0]


def key_function(spec: Op, kernel: Kernel) -> Text | None:
    """`data_type`, if it names one of the C++ functions by which Paddle picks some kernels."""
    text = kernel.data_type
    if text is None or any(text.value == item.name for item in spec.signature.arguments):
        return None
    return text if re.fullmatch(rf"{NAME}KernelKey", text.value) else None


def dtype_choices(spec: Op, kernel: Kernel) -> tuple[Choice, ...]:
    if kernel.data_type and not key_function(spec, kernel):
        return each(lambda text: _dtype_choice(text, spec.signature), _split(kernel.data_type))
    optional = {text.value for text in spec.optional}
    inputs = [tensor.name for tensor in spec.signature.inputs]
    return (
        *(Choice("Input", name) for name in inputs if name not in optional),
        *(Choice("Attribute", a.name) for a in spec.signature.attributes if a.type == "DataType"),
        *(Choice("Input", name) for name in inputs if name in optional),
        Choice("Constant", kernel.dtypes[0].value if kernel.dtypes else "float32"),
    )


def device_choices(spec: Op, kernel: Kernel) -> tuple[Choice, ...]:
    texts = _split(kernel.backend) if kernel.backend else []
    return each(lambda text: _argument(text, spec.signature, "Place"), texts)


def _split(text: Text) -> list[Text]:
    """Paddle writes both `a > b` and `a, b`."""
    parts = [part.strip() for part in re.split("[>,]", text.value) if part.strip()]
    return [Text(text.where, part) for part in parts or [""]]


def _dtype_choice(text: Text, signature: Signature) -> Choice:
    if match := re.fullmatch(rf"complex\s*\(\s*({NAME})\s*\)", text.value):
        return Choice("ComplexOf", _argument(Text(text.where, match[1]), signature, None).name)
    if "::" not in text.value:
        return _argument(text, signature, "DataType")
    try:
        dtype = ATTRIBUTE_TYPES["DataType"].parse_default(text.value)
    except ValueError:
        dtype = ""
    if not dtype:
        raise error(text.where, f"{quote(text.value)} is no dtype; write DataType::FLOAT32")
    return Choice("Constant", str(dtype))


def _argument(text: Text, signature: Signature, type_name: str | None) -> Choice:
    known = {tensor.name: Choice("Input", tensor.name) for tensor in signature.inputs}
    known |= {
        a.name: Choice("Attribute", a.name) for a in signature.attributes if a.type == type_name
    }
    if text.value not in known:
        kind = f"input or {type_name} attribute" if type_name else "input"
        raise error(text.where, unknown(kind, text.value, known))
    return known[text.value]
