"""The attribute types and dtypes of a spec, and how each is spelled in generated code."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass

from .errors import quote

Scalar = bool | int | float | str

_NUMBER = r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?f?"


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
        if not re.fullmatch(_NUMBER, text) or abs(value := float(text.rstrip("f"))) > largest:
            raise ValueError
        return value

    return parse


def _string(text: str) -> str:
    if not text.startswith('"'):
        raise ValueError
    value: str = json.loads(text)
    value.encode()  # half of a surrogate pair raises
    return value


@dataclass(frozen=True)
class AttributeType:
    tag: str  # names the type in the runtime's tables
    cpp: str
    python: str
    parse_element: Callable[[str], Scalar]
    example: str
    is_list: bool = False

    def as_list(self) -> AttributeType:
        return AttributeType(
            f"{self.tag}s",
            f"std::vector<{self.cpp}>",
            f"Sequence[{self.python}]",
            self.parse_element,
            f"{{{self.example}}}",
            is_list=True,
        )

    def parse_default(self, text: str) -> Scalar | tuple[Scalar, ...]:
        """Raises ValueError unless `text` is a C++ literal of this type."""
        if not self.is_list:
            return self.parse_element(text)
        if not (text.startswith("{") and text.endswith("}")):
            raise ValueError
        inside = text[1:-1].strip().removesuffix(",")
        elements = re.findall(r'(?:"(?:\\.|[^"\\])*"|[^,])+', inside)
        if ",".join(elements) != inside:
            raise ValueError
        return tuple(self.parse_element(element.strip()) for element in elements)


ATTRIBUTE_TYPES = {
    "bool": AttributeType("Bool", "bool", "bool", _boolean, "true"),
    "int": AttributeType("Int", "int", "int", _integer(32), "3"),
    "int64_t": AttributeType("Long", "int64_t", "int", _integer(64), "3"),
    "float": AttributeType("Float", "float", "float", _real(3.4028235e38), "1.5f"),
    "double": AttributeType("Double", "double", "float", _real(sys.float_info.max), "1.5"),
    "str": AttributeType("String", "std::string", "str", _string, '"text"'),
}
ATTRIBUTE_TYPES |= {
    f"{name}[]": ATTRIBUTE_TYPES[name].as_list() for name in ("int", "int64_t", "float", "str")
}

# Paddle's specs use these too. They parse, and generating an op that has one is an error.
UNSUPPORTED_ATTRIBUTE_TYPES = frozenset(
    ["Scalar", "Scalar[]", "ScalarType", "IntArray", "DataType", "DataLayout", "Place"]
    + ["bool[]", "double[]"]
    + [f"Scalar({element})" for element in ("bool", "int", "int64_t", "float", "double")]
)
TENSOR_TYPES = ("Tensor", "Tensor[]")
TYPES = frozenset({*TENSOR_TYPES, *ATTRIBUTE_TYPES, *UNSUPPORTED_ATTRIBUTE_TYPES})


def cannot_convert(default: str, type_name: str) -> bool:
    """Whether the default is a literal of another kind. Paddle's may be any C++ expression."""
    if type_name not in ATTRIBUTE_TYPES:
        return False
    is_number = re.fullmatch(_NUMBER, default) is not None
    if type_name == "str" or ATTRIBUTE_TYPES[type_name].is_list:
        is_string = default.startswith('"')
        return is_number or default in ("true", "false") or (is_string and type_name != "str")
    if is_number and type_name not in ("float", "double"):
        return not float(default.rstrip("f")).is_integer()
    return default.startswith('"') or (default.startswith("{") and "," in default)


def bad_default(name: str, type_name: str, default: str) -> str:
    return (
        f"the default of '{name}' is not a valid {type_name}: {quote(default)}; "
        f"write a literal in the type's range, such as {ATTRIBUTE_TYPES[type_name].example}"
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
