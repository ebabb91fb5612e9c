"""The attribute types and dtypes of a spec, and how each is spelled in generated code."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass

Scalar = bool | int | float | str


def _boolean(text: str) -> bool:
    if text not in ("true", "false"):
        raise ValueError
    return text == "true"


def _integer(bits: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        # A leading zero would mean octal in C++.
        value = int(text) if re.fullmatch(r"[-+]?(0|[1-9][0-9]*)", text) else None
        if value is None or not -(2 ** (bits - 1)) <= value < 2 ** (bits - 1):
            raise ValueError
        return value

    return parse


def _real(largest: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        value = float(text.removesuffix("f"))
        if not abs(value) <= largest:
            raise ValueError
        return value

    return parse


def _string(text: str) -> str:
    value = json.loads(text)
    if not isinstance(value, str):
        raise ValueError
    return value


@dataclass(frozen=True)
class AttributeType:
    tag: str  # names the type in the runtime's tables
    cpp: str
    python: str
    parse_element: Callable[[str], Scalar]
    is_list: bool = False

    def as_list(self) -> AttributeType:
        return AttributeType(
            f"{self.tag}s",
            f"std::vector<{self.cpp}>",
            f"Sequence[{self.python}]",
            self.parse_element,
            is_list=True,
        )

    def parse_default(self, text: str) -> Scalar | tuple[Scalar, ...]:
        """Raises ValueError unless `text` is a C++ literal of this type."""
        if not self.is_list:
            return self.parse_element(text)
        if not (text.startswith("{") and text.endswith("}")):
            raise ValueError
        elements = re.findall(r'(?:"(?:\\.|[^"\\])*"|[^,])+', text[1:-1].strip())
        return tuple(self.parse_element(element.strip()) for element in elements)


ATTRIBUTE_TYPES = {
    "bool": AttributeType("Bool", "bool", "bool", _boolean),
    "int": AttributeType("Int", "int", "int", _integer(32)),
    "int64_t": AttributeType("Long", "int64_t", "int", _integer(64)),
    "float": AttributeType("Float", "float", "float", _real(3.4028235e38)),
    "double": AttributeType("Double", "double", "float", _real(sys.float_info.max)),
    "str": AttributeType("String", "std::string", "str", _string),
}
ATTRIBUTE_TYPES |= {
    f"{name}[]": ATTRIBUTE_TYPES[name].as_list() for name in ("int", "int64_t", "float", "str")
}

# Paddle's specs use these too. They parse, and generating an op that has one is an error.
UNSUPPORTED_ATTRIBUTE_TYPES = frozenset(
    ["Scalar", "Scalar[]", "IntArray", "DataType", "DataLayout", "Place", "bool[]", "double[]"]
    + [f"Scalar({element})" for element in ("int", "int64_t", "float", "double")]
)

# The C++ element type of each dtype. Its phi::DataType is its name in capitals.
DTYPES = {
    "bool": "bool",
    "uint8": "uint8_t",
    "int8": "int8_t",
    "int16": "int16_t",
    "int32": "int32_t",
    "int64": "int64_t",
    "float16": "phi::dtype::float16",
    "bfloat16": "phi::dtype::bfloat16",
    "float32": "float",
    "float64": "double",
}
