"""The attribute types and dtypes of a spec, and how each is spelled in generated code."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from . import cpp_expression
from .cpp_constants import FLOAT_MAX, Constant, Enumerator, evaluate
from .errors import quote

Scalar = bool | int | float | str
Value = Scalar | tuple[Scalar, ...]

_NUMBER = r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?f?"

# The C++ element type of each dtype. Its phi::DataType is its name in capitals.
DTYPES = {
    "bool": "bool",
    "uint8": "uint8_t",
    "int8": "int8_t",
    "int16": "int16_t",
    "int32": "int32_t",
    "int64": "int64_t",
    "float8_e4m3fn": "phi::dtype::float8_e4m3fn",
    "float8_e5m2": "phi::dtype::float8_e5m2",
    "float16": "phi::dtype::float16",
    "bfloat16": "phi::dtype::bfloat16",
    "float32": "float",
    "float64": "double",
    "complex64": "phi::dtype::complex<float>",
    "complex128": "phi::dtype::complex<double>",
}
_LAYOUTS = ("NCHW", "NHWC", "NCDHW", "NDHWC")


def _boolean(value: Constant) -> bool:
    if not isinstance(value, int) or value not in (0, 1):
        raise ValueError
    return bool(value)


def _integer(bits: int) -> Callable[[Constant], int]:
    def convert(value: Constant) -> int:
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if not isinstance(value, int) or not -(2 ** (bits - 1)) <= value < 2 ** (bits - 1):
            raise ValueError
        return int(value)

    return convert


def _real(largest: float) -> Callable[[Constant], float]:
    def convert(value: Constant) -> float:
        if isinstance(value, bool) or not isinstance(value, (int, float)):
            raise ValueError
        if largest < abs(value) < math.inf:
            raise ValueError
        return float(value)

    return convert


def _number(value: Constant) -> Scalar:
    return value if isinstance(value, (bool, float)) else _integer(64)(value)


def _string(value: Constant) -> str:
    if not isinstance(value, str):
        raise ValueError
    return value


def _enumerator(type_name: str, names: Collection[str]) -> Callable[[Constant], str]:
    def convert(value: Constant) -> str:
        if not isinstance(value, Enumerator) or value.type != type_name:
            raise ValueError
        if value.name and value.name not in names:
            raise ValueError
        return value.name

    return convert


@dataclass(frozen=True)
class AttributeType:
    tag: str  # the plain type that graphs store it as, in the runtime's tables
    cpp: str
    python: str
    convert_element: Callable[[Constant], Scalar]
    zero: Scalar  # what `{}` means
    example: str
    form: str = ""  # unless it is plain: what the runtime makes of the stored value
    is_list: bool = False

    def as_list(self, form: str = "") -> AttributeType:
        return replace(
            self,
            tag=f"{self.tag}s",
            cpp=f"std::vector<{self.cpp}>",
            python=f"Sequence[{self.python}]",
            example=f"{{{self.example}}}",
            form=form,
            is_list=True,
        )

    @property
    def is_enumeration(self) -> bool:
        return self.form in ("DataType", "DataLayout", "Place")

    def convert(self, value: Constant) -> Value:
        """Raises ValueError unless `value` is of this type."""
        if not self.is_list:
            return self.zero if value == () else self.convert_element(value)
        if not isinstance(value, tuple):
            raise ValueError
        return tuple(map(self.convert_element, value))

    def parse_default(self, text: str) -> Value:
        return self.convert(evaluate(cpp_expression.parse(text)))

    def stored(self, value: Value) -> Value:
        """As paddle_ext._dispatch.stored would give it."""

        def element(item: Scalar) -> Scalar:
            if self.tag.startswith("String"):
                return str(item)
            return int(item) if self.form == "Bools" else item

        return tuple(map(element, value)) if isinstance(value, tuple) else element(value)


def _attribute_types() -> dict[str, AttributeType]:
    largest_float = FLOAT_MAX * (1 + 2**-26)  # what still rounds to it
    types = {
        "bool": AttributeType("Bool", "bool", "bool", _boolean, False, "true"),
        "int": AttributeType("Int", "int", "int", _integer(32), 0, "3"),
        "int64_t": AttributeType("Long", "int64_t", "int", _integer(64), 0, "3"),
        "float": AttributeType("Float", "float", "float", _real(largest_float), 0.0, "1.5f"),
        "double": AttributeType("Double", "double", "float", _real(math.inf), 0.0, "1.5"),
        "str": AttributeType("String", "std::string", "str", _string, "", '"text"'),
    }
    types |= {f"{name}[]": types[name].as_list() for name in ("int", "int64_t", "float", "str")}
    types["bool[]"] = replace(types["bool"], tag="Int").as_list("Bools")
    types["double[]"] = replace(types["double"], tag="String").as_list("Doubles")
    types["IntArray"] = replace(
        types["int64_t"].as_list("IntArray"), cpp="phi::IntArray", python="_stored.IntArray"
    )

    scalar = AttributeType("String", "phi::Scalar", "_stored.Scalar", _number, 0, "1.5", "Scalar")
    types |= {"Scalar": scalar, "ScalarType": scalar, "Scalar[]": scalar.as_list("Scalars")}
    for name in ("bool", "int", "int64_t", "float", "double"):
        # Paddle's dygraph gives a Scalar(float) every digit too.
        plain = types["double" if name == "float" else name]
        types[f"Scalar({name})"] = replace(
            plain, cpp=scalar.cpp, python=f"{plain.python} | Tensor", form=scalar.form
        )

    for name, names, example in (
        ("DataType", DTYPES, "DataType::FLOAT32"),
        ("DataLayout", _LAYOUTS, "DataLayout::NCHW"),
        ("Place", ("cpu",), "CPUPlace()"),
    ):
        convert = _enumerator(name, names)
        types[name] = AttributeType(
            "String", f"phi::{name}", f"_stored.{name}", convert, "", example, name
        )
    return types


ATTRIBUTE_TYPES = _attribute_types()
TENSOR_TYPES = ("Tensor", "Tensor[]")
TYPES = frozenset({*TENSOR_TYPES, *ATTRIBUTE_TYPES})


def stored_name(attribute: str) -> str:
    """Paddle's executors would set up the communicator that an attribute `ring_id` names."""
    return "ring_id_" if attribute == "ring_id" else attribute


def cannot_convert(default: str, type_name: str) -> bool:
    """Whether the default is a literal of another kind. Paddle's may be any C++ expression."""
    if type_name not in ATTRIBUTE_TYPES or ATTRIBUTE_TYPES[type_name].form:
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
        f"write a constant in the type's range, such as {ATTRIBUTE_TYPES[type_name].example}"
    )
