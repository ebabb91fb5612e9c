"""Reads the text of a formula into a graph. Python parses the text, and nothing ever runs it."""

from __future__ import annotations

import ast
import io
import itertools
import keyword
import math
import operator
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import reduce

from ..spec.errors import Location, SpecError, error, quote, unknown
from .graph import REDUCTIONS, UNARY, Formula, Kind, Node, node, number, ordered, power
from .lengths import MAX_PIECES, input_lengths

MAX_OPERATIONS = 256
MAX_DEPTH = 48
ATTRIBUTE_TYPES = ("float", "double", "int", "int64_t", "bool")

_CONSTANTS = {"pi": math.pi, "inf": math.inf}
_USAGE = {
    **dict.fromkeys((*UNARY, *REDUCTIONS), "x"),
    **dict.fromkeys(("minimum", "maximum", "pow"), "x, y"),
    "where": "condition, x, y",
    "split": "x",
    "concat": "x, y",
}
_SPELLINGS = {
    "max": "write maximum(x, y), or amax(x) for the largest of a row",
    "min": "write minimum(x, y), or -amax(-x) for the smallest of a row",
    "relu": "write where(x > 0, x, 0)",
    "silu": "write x * sigmoid(x)",
    "gelu": "write 0.5 * x * (1 + erf(x / sqrt(2)))",
    "square": "write x * x",
    "chunk": "write `a, b = split(x)`",
    **dict.fromkeys(("clip", "clamp"), "write where(x < low, low, where(x > high, high, x))"),
    "amin": "write -amax(-x)",
    "softplus": "write maximum(x, 0) + log1p(exp(-abs(x)))",
    "sign": "write (x > 0) - (x < 0)",
    "var": "write mean((x - mean(x)) ** 2)",
}
# Functions in their own right, for which one with a similar name would be a wrong guess.
_LACKING = ("expm1", "exp2", "log2", "log10", "erfc", "tan", "sinh", "cosh", "cumsum", "detach")
_ARITHMETIC: dict[type, tuple[str, Callable[[float, float], float]]] = {
    ast.Add: ("add", operator.add),
    ast.Sub: ("subtract", operator.sub),
    ast.Mult: ("multiply", operator.mul),
    ast.Div: ("divide", operator.truediv),
}
_LOGIC = {ast.BitAnd: "and", ast.And: "and", ast.BitOr: "or", ast.Or: "or"}
_COMPARISONS = {  # with whether the operands change places
    ast.Lt: ("less", False),
    ast.Gt: ("less", True),
    ast.LtE: ("less_equal", False),
    ast.GtE: ("less_equal", True),
    ast.Eq: ("equal", False),
    ast.NotEq: ("not_equal", False),
}
_INSTEAD = {
    ast.IfExp: "write where(condition, x, y)",
    ast.Subscript: "take parts of the last axis with `a, b = split(x)`",
    ast.Attribute: "call a function by its bare name, as in exp(x)",
    ast.BinOp: "the operators are + - * / and **",
}
_TOO_DEEP = f"this expression nests over the limit of {MAX_DEPTH} levels; name some of its steps"


def parse(
    text: str,
    inputs: Sequence[str],
    attributes: Mapping[str, str],
    outputs: Sequence[str],
    locate: Callable[[int], Location] | None = None,
) -> Formula:
    """Raises SpecError. `attributes` gives types, and `locate` the place of an offset in `text`."""
    reader = _Reader(text, locate)
    reader.scope.update({name: node("input", value=name) for name in inputs})
    for name, kind in attributes.items():
        if kind not in ATTRIBUTE_TYPES:
            raise error(
                reader.place(1, 0),
                f"a formula cannot take '{kind} {name}'; use one of: {', '.join(ATTRIBUTE_TYPES)}",
            )
        reader.scope[name] = node("flag" if kind == "bool" else "attribute", value=name)
    for name in filter(keyword.iskeyword, reader.scope):
        raise error(reader.place(1, 0), f"'{name}' is a keyword of Python; rename the argument")
    for statement in reader.statements():
        reader.step(statement)
    results = {name: reader.output(name) for name in outputs}
    used = reader.names_behind(outputs)
    for name in (*reader.needed, *inputs, *attributes):
        if name not in used:
            where = reader.steps.get(name, reader.place(1, 0))
            raise error(where, f"no output depends on '{name}'; use it or remove it")
    lengths = input_lengths(ordered(results.values()), inputs, reader.places)
    return Formula(lengths, results, reader.names, reader.places, attributes)


class _Reader:
    def __init__(self, text: str, locate: Callable[[int], Location] | None) -> None:
        self._text = text
        self._lines = io.StringIO(text, newline="").readlines() or [""]
        self._locate = locate
        self.scope: dict[str, Node] = {}
        self.steps: dict[str, Location] = {}
        self.needed: list[str] = []  # the steps, but for parts of a split
        self._behind: dict[str, set[str]] = {}  # the names that each step depends on
        self._mentioned: set[str] = set()  # those of the present step
        self.names: dict[Node, str] = {}
        self.places: dict[Node, Location] = {}

    def place(self, line: int, column: int) -> Location:
        line = max(1, min(line, len(self._lines)))
        if self._locate:
            return self._locate(sum(map(len, self._lines[: line - 1])) + column)
        return Location("<formula>", line, column, self._lines[line - 1].rstrip())

    def _at(self, tree: ast.expr | ast.stmt) -> Location:
        before = self._lines[tree.lineno - 1].encode()[: tree.col_offset]
        return self.place(tree.lineno, len(before.decode()))

    def _error(self, tree: ast.expr | ast.stmt, message: str) -> SpecError:
        return error(self._at(tree), message)

    def _quoted(self, tree: ast.expr) -> str:
        return quote(ast.get_source_segment(self._text, tree) or "")

    def statements(self) -> list[ast.stmt]:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return ast.parse(self._text).body
        except SyntaxError as failure:
            fix = "under `compute : |`, write one `name = expression` on each line"
            if "decimal literal" in failure.msg:
                fix = "write a number without a suffix, and a product with *"
            raise error(
                self.place(failure.lineno or 1, max((failure.offset or 1) - 1, 0)),
                f"{failure.msg}; {fix}",
            ) from None
        except (RecursionError, MemoryError):
            raise error(self.place(1, 0), _TOO_DEEP) from None
        except ValueError:
            raise error(self.place(1, 0), "the formula has a null character; remove it") from None

    def step(self, statement: ast.stmt) -> None:
        self._mentioned = set()
        match statement:
            case ast.Assign([ast.Name() as target], value):
                self._define(target, self._read(value, 0))
                self.needed.append(target.id)
            case ast.Assign([ast.Tuple(targets)], ast.Call(ast.Name("split"), [row], []) as call):
                if not 2 <= len(targets) <= MAX_PIECES:
                    raise self._error(call, f"split makes 2 to {MAX_PIECES} parts; name each one")
                whole = self._row(row, "split", 0)
                for index, name in enumerate(targets):
                    part = node("part", whole, value=(index, len(targets)))
                    self._define(name, self._placed(part, call))
            case ast.Assign([ast.Tuple()], ast.Call(ast.Name("split" | "chunk")) as call):
                raise self._error(
                    call, "write `a, b = split(x)`, which cuts the last axis into a part per name"
                )
            case _:
                raise self._error(
                    statement, "expected a step; write `name = expression` or `a, b = split(x)`"
                )

    def names_behind(self, names: Collection[str]) -> set[str]:
        """By the text, since a constant leaves the graph when it is folded into another."""
        return set(names).union(*(self._behind.get(name, ()) for name in names))

    def _define(self, target: ast.expr, value: Node) -> None:
        if not isinstance(target, ast.Name) or not target.id.isascii():
            raise self._error(target, "expected a name; use ASCII letters, digits and _")
        if target.id in self.steps and target.id != "_":
            line = self.steps[target.id].line
            raise self._error(target, f"line {line} defines '{target.id}' too; use a new name")
        if target.id in self.scope and target.id not in self.steps:
            raise self._error(target, f"'{target.id}' is an argument of the op; use a new name")
        self.scope[target.id] = value
        self._behind[target.id] = self.names_behind(self._mentioned)
        self.steps[target.id] = self._at(target)
        if value.args and target.id != "_":
            self.names.setdefault(value, target.id)

    def output(self, name: str) -> Node:
        if name not in self.steps:
            last = self.place(len(self._lines), 0)
            raise error(last, f"no step gives the output '{name}'; add `{name} = ...`")
        if self.scope[name].kind is Kind.SCALAR:
            raise error(self.steps[name], f"the output '{name}' depends on no tensor; use one")
        value = _as_number(self.scope[name])
        self.places.setdefault(value, self.steps[name])
        return value

    def _placed(self, value: Node, tree: ast.expr) -> Node:
        if value not in self.places:
            for each in ordered([value]):
                self.places.setdefault(each, self._at(tree))
        if len(self.places) > MAX_OPERATIONS:
            raise self._error(
                tree, f"the formula is over the limit of {MAX_OPERATIONS} values; make it two ops"
            )
        return value

    def _read(self, tree: ast.expr, depth: int) -> Node:
        if depth > MAX_DEPTH:
            raise self._error(tree, _TOO_DEEP)
        return self._placed(self._expression(tree, depth + 1), tree)

    def _number(self, tree: ast.expr, depth: int) -> Node:
        return self._placed(_as_number(self._read(tree, depth)), tree)

    def _condition(self, tree: ast.expr, depth: int) -> Node:
        if not (value := self._read(tree, depth)).is_condition:
            raise self._error(
                tree, f"{self._quoted(tree)} is not a condition; compare it, as in (x != 0)"
            )
        return value

    def _row(self, tree: ast.expr, function: str, depth: int) -> Node:
        if (value := self._number(tree, depth)).kind is not Kind.ROW:
            what = "a scalar" if value.kind is Kind.SCALAR else "already one number for each row"
            raise self._error(
                tree, f"{self._quoted(tree)} is {what}; give {function} a value with a last axis"
            )
        return value

    def _expression(self, tree: ast.expr, depth: int) -> Node:
        match tree:
            case ast.Name(name) if name in self.scope:
                self._mentioned.add(name)
                return self.scope[name]
            case ast.Name(name) if name in _CONSTANTS:
                return number(_CONSTANTS[name])
            case ast.Name(name):
                raise self._error(tree, unknown("name", name, [*self.scope, *_CONSTANTS]))
            case ast.Constant(int() | float() as value) if not isinstance(value, bool):
                if abs(value) > 1e308:
                    raise self._error(tree, "this number is too large; write inf")
                return number(value)
            case ast.UnaryOp(ast.UAdd(), operand):
                return self._number(operand, depth)
            case ast.UnaryOp(ast.USub(), operand):
                x = self._number(operand, depth)
                return number(-x.value) if x.op == "number" else node("negative", x)
            case ast.UnaryOp(_, operand):
                return node("not", self._condition(operand, depth))
            case ast.BinOp(left, ast.Pow(), right):
                return power(self._number(left, depth), self._number(right, depth))
            case ast.BinOp(left, sign, right) if type(sign) in _ARITHMETIC:
                op, fold = _ARITHMETIC[type(sign)]
                x, y = self._number(left, depth), self._number(right, depth)
                if op == "divide" and y.op == "number" and y.value == 0:
                    raise self._error(right, "this divides by zero; multiply by inf instead")
                if x.op == y.op == "number" and math.isfinite(folded := fold(x.value, y.value)):
                    return number(folded)
                return node(op, x, y)
            case ast.BinOp(left, sign, right) if type(sign) in _LOGIC:
                both = self._condition(left, depth), self._condition(right, depth)
                return node(_LOGIC[type(sign)], *both)
            case ast.BoolOp(word, operands):
                return _joined(_LOGIC[type(word)], [self._condition(o, depth) for o in operands])
            case ast.Compare(_, _, [ast.BinOp(_, ast.BitAnd() | ast.BitOr()) as middle, _, *_]):
                raise self._error(
                    middle, "& and | bind before comparisons; write (a < b) & (c < d)"
                )
            case ast.Compare(left, signs, rest) if all(type(s) in _COMPARISONS for s in signs):
                pairs = itertools.pairwise(self._number(o, depth) for o in (left, *rest))
                links = zip((_COMPARISONS[type(s)] for s in signs), pairs, strict=True)
                tests = [node(op, *(pair[::-1] if swap else pair)) for (op, swap), pair in links]
                return _joined("and", tests)
            case ast.Call(ast.Name(name)):
                return self._call(name, tree, depth)
            case ast.Subscript(ast.Attribute(_, "shape")):
                raise self._error(tree, "a formula cannot read a size; use mean, or an attribute")
            case ast.Call(function):
                tree = function
        fix = _INSTEAD.get(type(tree), "use numbers, names, arithmetic, comparisons and functions")
        raise self._error(tree, f"a formula cannot have {self._quoted(tree)}; {fix}")

    def _call(self, name: str, call: ast.Call, depth: int) -> Node:
        if name in _SPELLINGS:
            raise self._error(call, f"unknown function '{name}'; {_SPELLINGS[name]}")
        if name in _LACKING:
            raise self._error(call, f"a formula has no '{name}'; use others, or write a kernel")
        if name not in _USAGE:
            raise self._error(call, unknown("function", name, _USAGE))
        if name == "split":
            raise self._error(call, "split is a step of its own; write `a, b = split(x)`")
        args = call.args
        fits = len(args) >= 2 if name == "concat" else len(args) == len(_USAGE[name].split())
        if call.keywords or not fits:
            axis = ", which always takes the last axis" * (name in (*REDUCTIONS, "concat"))
            raise self._error(call, f"wrong arguments; write {name}({_USAGE[name]}){axis}")
        if name in (*REDUCTIONS, "concat"):
            return node(name, *(self._row(arg, name, depth) for arg in args))
        if name == "where":
            condition = self._condition(args[0], depth)
            return node(name, condition, *(self._number(arg, depth) for arg in args[1:]))
        values = [self._number(arg, depth) for arg in args]
        if name == "sqrt" and values[0].op == "number" and values[0].value >= 0:
            return number(math.sqrt(values[0].value))
        return power(*values) if name == "pow" else node(name, *values)


def _as_number(value: Node) -> Node:
    return node("where", value, number(1), number(0)) if value.is_condition else value


def _joined(op: str, conditions: Sequence[Node]) -> Node:
    return reduce(lambda left, right: node(op, left, right), conditions)
