"""The InferMeta rules that a spec can state itself. They borrow Python's expression syntax."""

from __future__ import annotations

import ast

from .errors import error, unknown
from .model import Check, Like, Shaped, Term, Text

FUNCTIONS = ("len", "numel", "ndim", "shape", "dtype")
_OPERATORS = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="}


def check(source: Text) -> Check:
    match _expression(source):
        case ast.Compare(left, operators, others) if all(type(o) in _OPERATORS for o in operators):
            terms = tuple(_term(node, source) for node in (left, *others))
            return Check(source.where, terms, tuple(_OPERATORS[type(o)] for o in operators))
    raise error(source.where, f"expected a comparison such as `0 <= x < 1`, found '{source.value}'")


def output_rule(output: str, source: Text) -> Like | Shaped:
    match _expression(source):
        case ast.Call(ast.Name("like"), [ast.Name(name)], []):
            return Like(source.where, output, name)
        case ast.Subscript(ast.Name(dtype), index):
            dims = index.elts if isinstance(index, ast.Tuple) else [index]
            return Shaped(source.where, output, dtype, tuple(_term(dim, source) for dim in dims))
    raise error(source.where, f"expected `like(x)` or `float32[2, n]`, found '{source.value}'")


def _expression(source: Text) -> ast.expr | None:
    try:
        return ast.parse(source.value.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _term(node: ast.expr, source: Text) -> Term:
    match node:
        case ast.Name(name):
            return Term(source.where, name)
        case ast.Constant(int() | float() as value) if type(value) is not bool and value < 2**63:
            return Term(source.where, repr(value))
        case ast.UnaryOp(ast.USub(), ast.Constant() | ast.Name("inf") as operand):
            return Term(source.where, f"-{_term(operand, source)}")
        case ast.Call(ast.Name(function), [ast.Name(name)], []):
            if function not in FUNCTIONS:
                raise error(source.where, unknown("function", function, FUNCTIONS))
            return Term(source.where, name, function)
    raise error(
        source.where,
        f"'{ast.unparse(node)}' is not a number, a dtype, an attribute or a call such as numel(x)",
    )
