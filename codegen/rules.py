"""The InferMeta rules that a spec can state itself. They borrow Python's expression syntax."""

from __future__ import annotations

import ast
import re

from .errors import error, quote, unknown
from .model import Check, Like, Shaped, Term, Text

FUNCTIONS = ("len", "numel", "ndim", "shape", "dtype")
_OPERATORS = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="}
# Goes before every name while Python parses, so that `lambda` is a name too.
_MARK = "_"
# Strings, comments, other alphabets, and a number that runs into a word, of which Python warns.
_FOREIGN = re.compile(
    r"""[^ -~]|["'#\\]|(?<![\w.])\.?\d[\d_.]*(?:[eE][-+]?\d+)?(?![eE][-+]?\d)[A-Za-z]"""
)


def check(source: Text) -> Check:
    match _expression(source):
        case ast.Compare(left, operators, others) if all(type(o) in _OPERATORS for o in operators):
            terms = tuple(_term(node, source) for node in (left, *others))
            return Check(source.where, terms, tuple(_OPERATORS[type(o)] for o in operators))
    raise error(
        source.where,
        f"expected a comparison, found {quote(source.value)}; write one such as `0 <= x < 0.5`",
    )


def output_rule(output: str, source: Text) -> Like | Shaped:
    match _expression(source):
        case ast.Call(ast.Name() as function, [ast.Name() as like], []) if _id(function) == "like":
            return Like(source.where, output, _id(like))
        case ast.Subscript(ast.Name() as dtype, index):
            dims = index.elts if isinstance(index, ast.Tuple) else [index]
            return Shaped(source.where, output, _id(dtype), tuple(_term(d, source) for d in dims))
    raise error(
        source.where,
        f"expected a shape, found {quote(source.value)}; write `like(x)` or `float32[2, n]`",
    )


def _expression(source: Text) -> ast.expr | None:
    text = " ".join(source.value.split())
    if _FOREIGN.search(text):
        return None
    try:
        return ast.parse(re.sub(r"(?<![\w.])(?=[A-Za-z_])", _MARK, text), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _id(node: ast.Name) -> str:
    return node.id.removeprefix(_MARK)


def _term(node: ast.expr, source: Text) -> Term:
    match node:
        case ast.Name():
            return Term(source.where, _id(node))
        case ast.Constant(int() | float() as value) if value < 2**63:
            return Term(source.where, repr(value))
        case ast.UnaryOp(ast.USub(), ast.Constant() as number):
            return Term(source.where, f"-{_term(number, source)}")
        case ast.UnaryOp(ast.USub(), ast.Name() as name) if _id(name) == "inf":
            return Term(source.where, "-inf")
        case ast.Call(ast.Name() as function, [ast.Name() as argument], []):
            if _id(function) not in FUNCTIONS:
                raise error(source.where, unknown("function", _id(function), FUNCTIONS))
            return Term(source.where, _id(argument), _id(function))
    raise error(
        source.where,
        f"a term of {quote(source.value)} is not a number below 2**63, a dtype, an attribute or a "
        "call such as numel(x); compute anything else in infer_meta.func",
    )
