"""The InferMeta rules that a spec can state itself. They borrow Python's expression syntax."""

from __future__ import annotations

import ast
import re

from .errors import error, quote, unknown
from .model import Check, Like, Shaped, Term, Text

_MOST_TERMS = 128
# The least and the most arguments of each.
_FUNCTIONS = {
    **dict.fromkeys(("len", "numel", "ndim", "shape", "dtype"), (1, 1)),
    **dict.fromkeys(("broadcast", "min", "max"), (2, _MOST_TERMS)),
}
_SIGNS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "//", ast.Mod: "%"}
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
        case ast.Compare(left, [ast.In()], [ast.List(choices) | ast.Tuple(choices)]) if choices:
            terms = (_term(left, source), _term(ast.List(choices), source))
            return Check(source.where, terms, ("in",))
    raise error(
        source.where,
        f"expected a comparison, found {quote(source.value)}; "
        "write one such as `0 <= x < 0.5` or `dtype(x) in [int32, int64]`",
    )


def output_rule(output: str, source: Text) -> Like | Shaped:
    match _expression(source):
        case ast.Call(ast.Name() as function, [ast.Name() as like], []) if _id(function) == "like":
            return Like(source.where, output, _id(like))
        case ast.Call(ast.Name() as function, [ast.Name() as first, *_]) as call if (
            _id(function) == "broadcast"
        ):
            dtype = Term(source.where, "call", "dtype", (_term(first, source),))
            return Shaped(source.where, output, dtype, _term(ast.List([call]), source))
        case ast.Subscript(element, index):
            items = index.elts if isinstance(index, ast.Tuple) else [index]
            shape = Term(source.where, "list", "", tuple(_dimension(i, source) for i in items))
            return Shaped(source.where, output, _term(element, source), shape)
    raise error(
        source.where,
        f"expected a shape, found {quote(source.value)}; write `like(x)`, `broadcast(x, y)` "
        "or a dtype with dimensions, such as `dtype(x)[shape(x)[:-1], n]`",
    )


def _dimension(node: ast.expr, source: Text) -> Term:
    """-1 is unknown, as in Paddle's InferMeta functions."""
    term = _term(node, source)
    return Term(source.where, "unknown", "-1") if str(term) == "-1" else term


def _expression(source: Text) -> ast.expr | None:
    text = " ".join(source.value.split())
    if _FOREIGN.search(text):
        return None
    try:
        tree = ast.parse(_marked(text), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    if sum(isinstance(node, ast.expr) for node in ast.walk(tree)) > _MOST_TERMS:
        raise error(source.where, f"a rule has at most {_MOST_TERMS} terms; use infer_meta.func")
    return tree


def _marked(text: str) -> str:
    """After an operand, `if`, `else` and `in` can only be Python's."""
    pieces: list[str] = []
    after_operand = False
    for piece in re.findall(r"[\w.]+|.", text):
        is_keyword = after_operand and piece in ("if", "else", "in")
        is_name = re.match(r"[A-Za-z_]", piece) and not is_keyword
        pieces.append(_MARK + piece if is_name else piece)
        if piece != " ":
            after_operand = not is_keyword and re.match(r"[\w.)\]]", piece) is not None
    return "".join(pieces)


def _id(node: ast.Name) -> str:
    return node.id.removeprefix(_MARK)


def _term(node: ast.expr | None, source: Text) -> Term:
    def made(form: str, *operands: ast.expr | None, text: str = "") -> Term:
        return Term(source.where, form, text, tuple(_term(item, source) for item in operands))

    match node:
        case None:
            return made("omitted")
        case ast.Name():
            return made("number" if _id(node) == "inf" else "name", text=_id(node))
        case ast.Constant(int() | float() as value) if value < 2**63:
            return made("number", text=repr(value))
        case ast.UnaryOp(ast.USub(), operand):
            return made("negative", operand)
        case ast.BinOp(left, sign, right) if type(sign) in _SIGNS:
            return made(_SIGNS[type(sign)], left, right)
        case ast.BinOp(_, ast.Div(), _):
            raise error(source.where, "sizes are whole numbers; divide with `//`")
        case ast.IfExp(condition, yes, no):
            return made("if", condition, yes, no)
        case ast.List(items):
            return made("list", *items)
        case ast.Subscript(whole, ast.Slice(begin, end, None)):
            return made("slice", whole, begin, end)
        case ast.Subscript(whole, index):
            return made("index", whole, index)
        case ast.Call(ast.Name() as function, arguments, []):
            _require_function(_id(function), len(arguments), source)
            return made("call", *arguments, text=_id(function))
    raise error(
        source.where,
        f"a term of {quote(source.value)} is not a number below 2**63, a name, arithmetic, a list, "
        "an index, a slice or a call such as numel(x); compute anything else in infer_meta.func",
    )


def _require_function(name: str, count: int, source: Text) -> None:
    if name not in _FUNCTIONS:
        raise error(source.where, unknown("function", name, _FUNCTIONS))
    least, most = _FUNCTIONS[name]
    if not least <= count <= most:
        wanted = "one argument" if most == 1 else "two arguments or more"
        raise error(source.where, f"{name} takes {wanted}, not {count}; correct the call")
