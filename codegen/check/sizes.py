"""The length of a list output, such as `{x.dims()[axis]}`, as C++ over runtime/op/sizes.h."""

from __future__ import annotations

from collections.abc import Collection

from ..spec import expression
from ..spec.constants import evaluate
from ..spec.errors import error, quote, unknown
from ..spec.expression import Expression
from ..spec.model import Output, Signature
from ..spec.spelling import stored_name

_INTEGERS = ("bool", "int", "int64_t", "Scalar", "Scalar(int)", "Scalar(int64_t)")
_CHECKED = {"+": "Sum", "-": "Difference", "*": "Product", "/": "Quotient", "%": "Remainder"}


def size_code(output: Output, signature: Signature) -> str:
    assert output.size is not None
    try:
        return _Size(output, signature).code(expression.parse(output.size))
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

    def code(self, size: Expression) -> str:
        match size:
            case Expression("number"):
                if not isinstance(value := evaluate(size), int) or value >= 2**63:
                    raise ValueError
                return str(value)
            case Expression("name"):
                return f"of.Integer({self._name(size, 'int attribute', self._integers)})"
            case Expression("method", "size", (Expression("method", "dims" | "shape", (tensor,)),)):
                return f"of.Rank({self._name(tensor, 'tensor', self._tensors)})"
            case Expression("method", "size", (whole,)):
                return f"of.Length({self._name(whole, 'list', self._lists)})"
            case Expression("index", _, (Expression("method", "dims" | "shape", (tensor,)), axis)):
                return f"of.Dim({self._name(tensor, 'tensor', self._tensors)}, {self.code(axis)})"
            case Expression("unary", "-", (operand,)):
                return f"Sizes::Difference(0, {self.code(operand)})"
            case Expression("unary", sign, (operand,)):
                return f"({sign}{self.code(operand)})"
            case Expression("binary", sign, (left, right)) if sign in _CHECKED:
                return f"Sizes::{_CHECKED[sign]}({self.code(left)}, {self.code(right)})"
            case Expression("binary", sign, (left, right)) if sign not in ("<<", ">>"):
                return f"({self.code(left)} {sign} {self.code(right)})"
            case Expression("choice", _, (condition, yes, no)):
                return f"({self.code(condition)} ? {self.code(yes)} : {self.code(no)})"
        raise ValueError

    def _name(self, name: Expression, kind: str, known: Collection[str]) -> str:
        if name.form != "name":
            raise ValueError
        if name.text not in known:
            raise error(self._where, unknown(kind, name.text, known))
        return f'"{name.text if name.text in self._inputs else stored_name(name.text)}"'
