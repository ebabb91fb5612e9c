"""Checks the length of a list output, such as `{x.dims()[axis]}`.

In the result, whatever reads an argument is a call of Integer, Length, Rank or Dim on its name.
"""

from __future__ import annotations

from ..spec import cpp_expression
from ..spec.attribute_types import stored_name
from ..spec.cpp_constants import evaluate
from ..spec.cpp_expression import Expression
from ..spec.errors import error, quote, unknown
from ..spec.model import Output, Signature

_INTEGERS = ("bool", "int", "int64_t", "Scalar", "Scalar(int)", "Scalar(int64_t)")


def read(output: Output, signature: Signature) -> Expression:
    inputs, attributes = signature.inputs, signature.attributes
    known = {
        "int attribute": [item.name for item in attributes if item.type in _INTEGERS],
        "tensor": [tensor.name for tensor in inputs if not tensor.is_list],
        "list": [tensor.name for tensor in inputs if tensor.is_list]
        + [item.name for item in attributes if item.type.endswith(("[]", "IntArray"))],
    }

    def call(function: str, kind: str, name: Expression, *others: Expression) -> Expression:
        if name.form != "name":
            raise ValueError
        if name.text not in known[kind]:
            raise error(output.where, unknown(kind, name.text, known[kind]))
        if all(name.text != tensor.name for tensor in inputs):
            name = Expression("name", stored_name(name.text))
        return Expression("call", function, (name, *map(checked, others)))

    def checked(size: Expression) -> Expression:
        match size:
            case Expression("number") if isinstance(value := evaluate(size), int) and value < 2**63:
                return Expression("number", str(value))
            case Expression("name"):
                return call("Integer", "int attribute", size)
            case Expression("method", "size", (Expression("method", "dims" | "shape", (tensor,)),)):
                return call("Rank", "tensor", tensor)
            case Expression("method", "size", (whole,)):
                return call("Length", "list", whole)
            case Expression("index", _, (Expression("method", "dims" | "shape", (tensor,)), axis)):
                return call("Dim", "tensor", tensor, axis)
            case Expression("unary" | "binary" | "choice", sign) if sign not in ("<<", ">>"):
                return Expression(size.form, sign, tuple(map(checked, size.operands)))
        raise ValueError

    assert output.size is not None
    try:
        return checked(cpp_expression.parse(output.size))
    except ValueError:
        raise error(
            output.where,
            f"cannot compute the size {quote(output.size)} of '{output.name}'; use integers, "
            "int attributes, list.size(), x.dims()[axis], x.dims().size(), arithmetic and ?:",
        ) from None
