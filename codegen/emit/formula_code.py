"""A formula as C++: a function of one Row, which kernels/formula/view.h describes."""

from __future__ import annotations

import itertools
import math
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ..check.compute import formula_of
from ..check.generated_names import in_cpp
from ..check.resolved import Op
from ..formula.graph import REDUCTIONS, Kind, Length, Node, node, ordered
from ..formula.passes import Pass, arrange, gradients_of

_SIGNS = {  # with their precedence
    "or": ("||", 1),
    "and": ("&&", 1),
    "less": ("<", 2),
    "less_equal": ("<=", 2),
    "equal": ("==", 2),
    "not_equal": ("!=", 2),
    "add": ("+", 3),
    "subtract": ("-", 3),
    "multiply": ("*", 4),
    "divide": ("/", 4),
}
_PREFIXES = {"negative": "-", "not": "!"}
_UNARY, _TIGHTEST = 5, 6
_LONGEST = 60  # a longer expression gets a name
# The function's own names, and the macros in lower case that the C library's headers define.
_TAKEN = ("row", "at", "math_errhandling", "stdin", "stdout", "stderr", "sched_priority")


def signature(op: Op) -> list[str]:
    """The members of runtime/op/formula.h's Signature."""
    formula = formula_of(op.spec)
    inputs = list(formula.inputs)

    def braced(items: Iterable[object]) -> str:
        return f"{{{', '.join(map(str, items))}}}"

    def tensor(name: str, length: Length, sources: Iterable[str] = ()) -> str:
        return braced([f'"{name}"', braced(length), braced(map(inputs.index, sources))])

    outputs = (
        tensor(name, formula.lengths.get(value, Length(0, 0)), formula.sources[value])
        for name, value in formula.outputs.items()
    )
    groups = (braced(map(inputs.index, group)) for group in formula.unstretched)
    return [
        f"/*inputs=*/{braced(itertools.starmap(tensor, formula.inputs.items()))}",
        f"/*outputs=*/{braced(outputs)}",
        f"/*unstretched=*/{braced(groups)}",
        f"/*reduces=*/{str(any(each.op in REDUCTIONS for each in formula.nodes)).lower()}",
    ]


def comment(op: Op) -> list[str]:
    """The formula, less whatever could end a C++ comment or carry it on to the next line."""
    assert op.spec.compute is not None
    lines = (re.sub(r"[^ -~]|\\|\?\?", " ", line) for line in op.spec.compute.value.splitlines())
    return [f"//   {line}".rstrip() for line in lines]


def function(op: Op, forward: Op) -> tuple[list[str], int]:
    """The kernel of `forward` or of its backward op: its lines, and how many rows it keeps."""
    kernel = _Function(op, forward)
    wrapper = textwrap.TextWrapper(
        96, subsequent_indent=" " * 6, break_long_words=False, break_on_hyphens=False
    )
    lines = [part for line in kernel.lines() for part in wrapper.wrap(line) or [""]]
    return lines, len(kernel.kept)


class _Function:
    def __init__(self, op: Op, forward: Op) -> None:
        formula = formula_of(forward.spec)
        self._op = op
        self._formula = formula if op is forward else gradients_of(formula)
        self._program = arrange(self._formula)
        self._taken = set(_TAKEN)
        self._names: dict[Node, str] = {}
        self._known: set[Node] = set()  # what has a variable in the present scope
        self._variables = {item.name: self._new_name(item.name) for item in op.attributes}
        self._variables |= {slot.name: self._new_name(slot.name) for slot in op.inputs}
        for step, name in self._program.names.items():
            self._names[step] = self._new_name(name)
        slots = (*op.inputs, *op.outputs)
        self.kept: dict[Node, str] = {}  # the rows that the passes so far have left
        self._rows = {slot.name: self._new_name(f"{slot.name}_row") for slot in slots}

    def _new_name(self, wish: str) -> str:
        """Macros and the functions that this code calls all have a capital letter."""
        stem = re.sub("_+", "_", wish.lower()).strip("_")
        stem = in_cpp(stem if stem[:1].isalpha() else f"v{stem}")
        choices = (f"{stem}{number if number > 1 else ''}" for number in itertools.count(1))
        name = next(choice for choice in choices if choice not in self._taken)
        self._taken.add(name)
        return name

    def _name(self, value: Node) -> str:
        if value not in self._names:
            if value.op == "input":
                name, piece = value.value
                is_whole = self._formula.inputs[name].pieces == 1
                wanted = self._variables[name] if is_whole else self._new_name(f"{name}{piece}")
            elif value.op in ("attribute", "flag", "per_row"):
                wanted = self._variables[value.value]
            else:
                wanted = self._new_name(value.op if value.op in REDUCTIONS else "t")
            self._names[value] = wanted
        return self._names[value]

    def lines(self) -> Iterator[str]:
        program = self._program
        for index, slot in enumerate(self._op.outputs):
            yield f"auto {self._rows[slot.name]} = row.OutputAt({index});"
        readers: dict[str, set[str]] = defaultdict(set)
        for each, users in program.users.items():
            if each.op in ("input", "per_row"):
                readers[each.value[0] if each.op == "input" else each.value] |= users
        for index, slot in enumerate(self._op.inputs):
            if slot.name in readers:
                arguments = ", ".join(filter(None, [str(index), self._wanted(readers[slot.name])]))
                yield f"const auto {self._rows[slot.name]} = row.InputAt({arguments});"
        for one in program.passes:
            yield ""
            yield from self._pass(one)
        yield from self._define([store.value for store in program.per_row])
        for store in program.per_row:
            yield f"row.Store({self._rows[store.output]}, {self._text(store.value)});"
        for slot in self._op.outputs if self._op.spec.forward else ():
            yield f"row.Finish({self._rows[slot.name]});"

    def _pass(self, one: Pass) -> Iterator[str]:
        in_loop = [each for each in self._needed(one.roots) if each.kind is Kind.ROW]
        operands = [*(arg for each in in_loop for arg in each.args), *one.roots]
        before = [each for each in operands if each.kind is not Kind.ROW and each.op != "number"]
        yield from self._define(before, named=before)
        totals = {each: self._new_name(f"{self._name(each)}_so_far") for each in one.reductions}
        for each, total in totals.items():
            yield f"auto {total} = row.Start{'Largest' if each.op == 'amax' else 'Sum'}();"

        outer = set(self._known)
        statements = list(self._define(one.roots, named=[*one.keeps, *self.kept]))
        for each in one.keeps:
            kept = self._new_name(f"{self._name(each)}_kept")
            yield f"const auto {kept} = row.KeptAt({len(self.kept)});"
            statements.append(f"at.Keep({kept}, {self._name(each)});")
            self.kept[each] = kept
        for each, total in totals.items():
            statements += [f"{total}.Add(at, {self._text(arg)});" for arg in self._terms(each)]
        for output, piece, value in one.stores:
            pieces = self._formula.lengths[self._formula.outputs[output]].pieces
            place = self._rows[output] + (f", {piece}" if pieces > 1 else "")
            statements.append(f"at.Store({place}, {self._text(value)});")
        self._known = outer
        loop = [
            f"row.ForEachColumn({one.size}, [&](const auto& at) {{",
            *_indent(statements),
            "});",
        ]
        served = {store.output for store in one.stores}
        served.update(*(self._program.users[each] for each in (*one.reductions, *one.keeps)))
        wanted = self._wanted(served)
        yield from [f"if ({wanted}) {{", *_indent(loop), "}"] if wanted else loop

        for each, total in totals.items():
            mean = f" / {self._length(each.value, _TIGHTEST)}" if each.op == "mean" else ""
            yield f"const auto {self._name(each)} = {total}.Total(){mean};"
            self._known.add(each)

    def _terms(self, reduction: Node) -> Sequence[Node]:
        """A sum takes one term for each column, so that all vector levels add in one order."""
        if reduction.op == "amax":
            return reduction.args
        return [*itertools.accumulate(reduction.args, lambda a, b: node("add", a, b))][-1:]

    def _wanted(self, outputs: set[str]) -> str:
        """The condition that one of them is, or nothing if that is certain."""
        if not self._op.spec.forward or len(outputs) == len(self._op.outputs):
            return ""
        return " || ".join(f"{self._rows[name]}.wanted()" for name in sorted(outputs))

    def _needed(self, roots: Iterable[Node]) -> list[Node]:
        """What the roots need that has no variable yet, in order."""
        reached, found = set(roots), []
        for each in reversed(ordered(roots)):
            if each in reached and each not in self._known:
                reached.update(each.args)
                found.append(each)
        return found[::-1]

    def _define(self, roots: Sequence[Node], named: Sequence[Node] = ()) -> Iterator[str]:
        """Declares the user's steps, and whatever is read, is used twice or is long."""
        needed = self._needed(roots)
        uses = Counter([*roots, *(arg for each in needed for arg in each.args)])
        for each in (each for each in needed if each.op != "number"):
            text = self._text(each)
            if each in self.kept:
                text = f"at.Kept({self.kept[each]}, [&] {{ return {text}; }})"
            is_step = each in self._program.names or each in named
            if is_step or not each.args or uses[each] > 1 or len(text) > _LONGEST:
                yield f"const auto {self._name(each)} = {text};"
                self._known.add(each)

    def _text(self, value: Node, beside: int = 0) -> str:
        """As it is written next to an operator of that precedence."""
        if value in self._known:
            return self._name(value)
        if value.op == "length":
            return self._length(value.value, beside)
        text, precedence = self._expression(value)
        return f"({text})" if precedence < beside else text

    def _length(self, length: Length, beside: int) -> str:
        size = f"row.Size({length.size})"
        if length.pieces == 1:
            return size
        return f"({length.pieces} * {size})" if beside else f"{length.pieces} * {size}"

    def _expression(self, value: Node) -> tuple[str, int]:
        match value.op:
            case "number":
                text = _literal(value.value)
                return text, _UNARY if text.startswith("-") else _TIGHTEST
            case "input":
                name, piece = value.value
                which = f", {piece}" if self._formula.inputs[name].pieces > 1 else ""
                return f"at.Load({self._rows[name]}{which})", _TIGHTEST
            case "per_row":
                return f"row.Load({self._rows[value.value]})", _TIGHTEST
            case "attribute" | "flag":
                index = [item.name for item in self._op.attributes].index(value.value)
                return f"row.Attribute({index})" + " != 0" * (value.op == "flag"), 0

        def operand(position: int, beside: int) -> str:
            """C++ finds our function by an operand that is not a bare number."""
            if position == 0 and all(arg.op == "number" for arg in value.args):
                return f"Number({self._text(value.args[0])})"
            return self._text(value.args[position], beside)

        if value.op in _PREFIXES:
            return _PREFIXES[value.op] + operand(0, _TIGHTEST), _UNARY
        if value.op in _SIGNS:
            sign, precedence = _SIGNS[value.op]
            left = operand(0, precedence + value.is_condition)
            return f"{left} {sign} {operand(1, precedence + 1)}", precedence
        operands = ", ".join(operand(position, 0) for position in range(len(value.args)))
        return f"{value.op.capitalize()}({operands})", _TIGHTEST


def _literal(number: float) -> str:
    if math.isinf(number):
        return "-" * (number < 0) + "__builtin_inf()"
    return repr(number).removesuffix(".0") if 0 < abs(number) < 2**31 else repr(number)


def _indent(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]
