"""Works out the values of constant C++ expressions, so that Python can show them as defaults."""

from __future__ import annotations

import json
import math
import operator
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass

from .cpp_expression import Expression

FLOAT_MAX = 3.4028234663852886e38


@dataclass(frozen=True)
class Enumerator:
    """A DataType, a DataLayout or a Place, by the name that graphs store. None has no name."""

    type: str
    name: str


Constant = bool | int | float | str | Enumerator | tuple["Constant", ...]

_INTEGER = re.compile(r"(0|[1-9][0-9]{0,29}|0[xX][0-9a-fA-F]{1,16})[uU]?(?:l|L|ll|LL)?")
_REAL = re.compile(r"((?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)[fF]?")
_NAMESPACE = re.compile(r"\b(?:std|phi|common|paddle|experimental)::")
_INTEGER_BITS = {"int": 32, "int64_t": 64, "int32_t": 32, "int16_t": 16, "int8_t": 8}
_REAL_LIMITS = {
    "float": ("FLT", FLOAT_MAX, 2.0**-126, 2.0**-23),
    "double": ("DBL", sys.float_info.max, sys.float_info.min, sys.float_info.epsilon),
}
_ARITHMETIC: dict[str, Callable[[float, float], float]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
}


def _named_constants() -> dict[str, Constant]:
    named: dict[str, Constant] = {
        "true": True,
        "false": False,
        "CPUPlace": Enumerator("Place", "cpu"),
    }
    named |= {"INFINITY": math.inf, "NAN": math.nan, "M_PI": math.pi, "M_E": math.e}
    for name, bits in _INTEGER_BITS.items():
        macro, limits = "INT" if name == "int" else f"INT{bits}", f"numeric_limits<{name}>::"
        named |= dict.fromkeys((f"{macro}_MAX", f"{limits}max"), 2 ** (bits - 1) - 1)
        named |= dict.fromkeys((f"{macro}_MIN", f"{limits}min", f"{limits}lowest"), -(2**bits // 2))
    for name, (macro, largest, smallest, epsilon) in _REAL_LIMITS.items():
        limits = f"numeric_limits<{name}>::"
        for member, value in (("max", largest), ("min", smallest), ("epsilon", epsilon)):
            named |= dict.fromkeys((f"{macro}_{member.upper()}", limits + member), value)
        named |= {f"{limits}lowest": -largest, f"{limits}infinity": math.inf}
        named[f"{limits}quiet_NaN"] = math.nan
    return named


_NAMED = _named_constants()


def evaluate(expression: Expression) -> Constant:
    """Raises ValueError unless the value is known here. A fraction is computed as a double."""
    operands = tuple(map(evaluate, expression.operands))
    text = _NAMESPACE.sub("", expression.text)
    match expression.form, operands:
        case "number", _:
            return _number(text)
        case "string", _:
            value: str = json.loads(expression.text)
            value.encode()  # half of a surrogate pair raises
            return value
        case "name" | "call", () if text in _NAMED:
            return _NAMED[text]
        case "name", _:
            return _enumerator(text)
        case "braces", _ if not text or text.startswith("vector<"):
            return operands
        case "call" | "braces", ():
            if text in ("Place", "IntArray") or text.startswith("vector<"):
                return ()
        case "call", (int() | float() as number,):
            return _converted(text.removeprefix("static_cast<").removesuffix(">"), number)
        case "unary", (int() | float() as number,):
            return {"+": number, "-": -number, "!": not number}[text]
        case "binary", (int() as left, int() as right):
            return _integer_arithmetic(left, text, right)
        case "binary", (int() | float() as left, int() | float() as right) if text in _ARITHMETIC:
            if text != "/" or right != 0:
                return _ARITHMETIC[text](left, right)
    raise ValueError


def _number(text: str) -> int | float:
    if match := _INTEGER.fullmatch(text):
        return int(match[1], 0)
    # Digits after a leading zero would mean octal.
    if text.isdigit() or not (match := _REAL.fullmatch(text)) or math.isinf(float(match[1])):
        raise ValueError
    return float(match[1])


def _enumerator(text: str) -> Enumerator:
    type_name, _, name = text.partition("::")
    if type_name not in ("DataType", "DataLayout") or not name:
        raise ValueError
    name = name.lower() if type_name == "DataType" else name.removeprefix("k")
    is_none = name.upper() in ("UNDEFINED", "ANY", "ANYLAYOUT", "ALL_LAYOUT", "ALL_DTYPE")
    return Enumerator(type_name, "" if is_none else name)


def _converted(type_name: str, number: float) -> Constant:
    if type_name in _REAL_LIMITS:
        return float(number)
    if type_name in _INTEGER_BITS and abs(number) < 2 ** (_INTEGER_BITS[type_name] - 1):
        return int(number)
    if type_name == "Scalar":
        return number
    raise ValueError


def _integer_arithmetic(left: int, sign: str, right: int) -> int:
    if sign in ("<<", ">>") and 0 <= right < 64:
        result = left << right if sign == "<<" else left >> right
    elif sign in ("/", "%") and right != 0:
        quotient = abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)
        result = quotient if sign == "/" else left - quotient * right
    elif sign in ("+", "-", "*"):
        result = int(_ARITHMETIC[sign](left, right))
    else:
        raise ValueError
    if not -(2**63) <= result < 2**63:
        raise ValueError
    return result
