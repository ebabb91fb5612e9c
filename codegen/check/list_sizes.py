"""Checks the length of a list output, such as `{x.dims()[axis]}`.

In the result, whatever reads an argument is a call of Integer, Length, Rank or Dim on its name.
"""

from __future__ import annotations

from collections.abc import Collection

from ..spec import cpp_expression
from ..spec.attribute_types import stored_name
from ..spec.cpp_constants import evaluate
from ..spec.cpp_expression import Expression
from ..spec.errors import error, quote, unknown
from ..spec.model import Output, Signature

_INTEGERS = ("bool", "int", "int64_t", "Scalar", "Scalar(int)", "Scalar(int64_t)")


def read(output: Output, signature: Signature) -> Expression:
    assert output.size is not None
    try:
        return _Size(output, signature).checked(cpp_expression.parse(output.size))
    except ValueError:
        raise error(
            output.where,
            f"cannot compute the size {quote(output.size)} of '{output.name}'; use integers, "
            "int attributes, list.size(), x.dims()[axis], x.dims().size(), arithmetic and ?:",
        ) from None


class _Size:
    def __init__(self, output: Output, signature: Signature) -> None:
        self._where = output.where
        self._inputs = [tensor.name for tensor in signature.inputs]
        self._tensors = [tensor.name for tensor in signature.inputs if not tensor.is_list]
        self._integers = [item.name for item in signature.attributes if item.type in _INTEGERS]
        self._lists = [tensor.name for tensor in signature.inputs if tensor.is_list] + [
            item.name for item in signature.attributes if item.type.endswith(("[]", "IntArray"))
        ]

    def checked(self, size: Expression) -> Expression:
        match size:
            case Expression("number"):
                if not isinstance(value := evaluate(size), int) or value >= 2**63:
                    raise ValueError
                return Expression("number", str(value))
            case Expression("name"):
                return _call("Integer", self._name(size, "int attribute", self._integers))
            case Expression("method", "size", (Expression("method", "dims" | "shape", (tensor,)),)):
                return _call("Rank", self._name(tensor, "tensor", self._tensors))
            case Expression("method", "size", (whole,)):
                return _call("Length", self._name(whole, "list", self._lists))
            case Expression("index", _, (Expression("method", "dims" | "shape", (tensor,)), axis)):
                return _call("Dim", self._name(tensor, "tensor", self._tensors), self.checked(axis))
            case Expression("unary" | "binary" | "choice", sign) if sign not in ("<<", ">>"):
                return Expression(size.form, sign, tuple(map(self.checked, size.operands)))
        raise ValueError

    def _name(self, name: Expression, kind: str, known: Collection[str]) -> Expression:
        if name.form != "name":
            raise ValueError
        if name.text not in known:
            raise error(self._where, unknown(kind, name.text, known))
        return name if name.text in self._inputs else Expression("name", stored_name(name.text))


def _call(function: str, *arguments: Expression) -> Expression:
    return Expression("call", function, arguments)
