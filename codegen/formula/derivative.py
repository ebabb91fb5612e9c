"""Turns a formula into that of its gradients, in reverse mode.

A gradient that flows into a branch carries the condition under which the branch is taken. The
condition is applied only where gradients are added up, after every factor has been multiplied in.
So an infinite or undefined factor in a branch that is not taken never meets a zero.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from .graph import Formula, Kind, Length, Node, node, number, power

_ZERO, _ONE = number(0), number(1)


class _Flow(NamedTuple):
    """A gradient: `value` where `taken` holds, and none at all elsewhere."""

    value: Node
    taken: Node | None = None  # None is everywhere

    def only_if(self, condition: Node) -> _Flow:
        return _Flow(self.value, node("and", self.taken, condition) if self.taken else condition)

    def or_zero(self) -> Node:
        return node("where", self.taken, self.value, _ZERO) if self.taken else self.value

    def indicator(self) -> Node:
        return _Flow(_ONE, self.taken).or_zero()


def derivative(formula: Formula) -> Formula:
    """It takes the inputs and each `<output>_grad`, and gives each `<input>_grad`.

    A gradient has all the rows and its input's full length. Whoever computes it must still sum it
    over the axes along which that input was broadcast. The gradient of an output that has one
    number for each row is read by a "per_row" node, and is not among `inputs`.
    """
    inputs, names = dict(formula.inputs), dict(formula.names)
    flows: dict[Node, list[_Flow]] = defaultdict(list)
    parts: dict[tuple[Node, int], dict[int, _Flow]] = defaultdict(dict)
    for name, output in formula.outputs.items():
        if output.kind is Kind.ROW:
            inputs[f"{name}_grad"] = formula.lengths[output]
        reader = "input" if output.kind is Kind.ROW else "per_row"
        flows[output].append(_Flow(node(reader, value=f"{name}_grad")))

    results = {name: _stretch(_ZERO, length) for name, length in formula.inputs.items()}
    for each in reversed(formula.nodes):
        for (whole, count), given in parts.items():
            if whole is each:
                size, pieces = formula.lengths[each]
                in_order = [given.get(index) for index in range(count)]
                flows[each].append(_join(in_order, Length(size, pieces // count)))
        if not flows[each]:
            continue
        flow = _total(flows[each])
        if each in formula.names and flow.value.args:
            name = f"{formula.names[each]}_grad"
            if name not in (*inputs, *names.values()):
                names.setdefault(flow.value, name)
        if each.op == "input":
            results[each.value] = flow.or_zero()
        elif each.op == "part":
            parts[each.args[0], each.value[1]][each.value[0]] = flow
        else:
            for arg, passed in _backward(each, flow, formula):
                if arg.kind is Kind.PER_ROW and each.kind is Kind.ROW:
                    flows[arg].append(_sum_of_row(passed))
                elif arg.kind is not Kind.SCALAR:
                    flows[arg].append(passed)
    outputs = {f"{name}_grad": value for name, value in results.items()}
    return Formula(inputs, outputs, names, formula.places, formula.attributes)


def _backward(out: Node, flow: _Flow, formula: Formula) -> Iterator[tuple[Node, _Flow]]:
    """What flows from a node to each of its arguments."""
    grad, taken = flow
    match out.op, out.args:
        case "where", (condition, yes, no):
            yield yes, flow.only_if(condition)
            yield no, flow.only_if(node("not", condition))
        case (("maximum" | "minimum"), (x, y)):  # a tie is shared equally
            half = node("where", node("equal", x, y), _times(number(0.5), grad), grad)
            low, high = (y, x) if out.op == "maximum" else (x, y)
            yield x, _Flow(half, taken).only_if(node("less_equal", low, high))
            yield y, _Flow(half, taken).only_if(node("less_equal", high, low))
        case "sum", (x,):
            yield x, _Flow(_stretch(grad, formula.lengths[x]), taken)
        case "mean", (x,):
            share = _over(grad, node("length", value=formula.lengths[x]))
            yield x, _Flow(_stretch(share, formula.lengths[x]), taken)
        case "amax", (x,):  # so is this tie, and a row with a NaN gets NaN
            is_largest = _Flow(_ONE, node("equal", x, out)).or_zero()
            share = _times(is_largest, _over(grad, node("sum", is_largest)))
            yield x, _Flow(share, taken).only_if(node("not", node("less", x, out)))
        case "concat", rows:
            for index, row in enumerate(rows):
                place, its_taken = (index, len(rows)), taken
                if taken and taken.kind is Kind.ROW:
                    its_taken = _positive(node("part", flow.indicator(), value=place))
                yield row, _Flow(node("part", grad, value=place), its_taken)
        case "multiply", (x, y) if x is y:
            yield x, _Flow(_times(_times(number(2), grad), x), taken)
        case "power", (x, y):  # x ** 0 does not depend on x, nor 0 ** y on y
            if y.op != "number":
                slope = _times(y, power(x, node("subtract", y, _ONE)))
                yield x, _Flow(_times(grad, slope), taken).only_if(node("not_equal", y, _ZERO))
            elif y.value != 0:
                yield x, _Flow(_times(grad, _times(y, power(x, number(y.value - 1)))), taken)
            varies = node("or", node("not_equal", x, _ZERO), node("less", y, _ZERO))
            yield y, _Flow(_times(grad, _times(out, node("log", x))), taken).only_if(varies)
        case _:
            for arg, value in zip(out.args, _chain_rule(out, grad), strict=True):
                yield arg, _Flow(value, taken)


def _chain_rule(out: Node, grad: Node) -> list[Node]:
    x, y = out.args[0], out.args[-1]
    match out.op:
        case "add":
            return [grad, grad]
        case "subtract":
            return [grad, _negative(grad)]
        case "multiply":
            return [_times(grad, y), _times(grad, x)]
        case "divide":
            return [_over(grad, y), _negative(_times(_over(grad, y), out))]
        case "negative":
            return [_negative(grad)]
        case "sqrt":
            return [_over(_times(number(0.5), grad), out)]
        case "rsqrt":  # the cube alone would overflow long before the gradient does
            return [reduce(_times, (number(-0.5), out, out, out), grad)]
        case "log":
            return [_over(grad, x)]
        case "log1p":
            return [_over(grad, node("add", _ONE, x))]
        case "abs":  # the sign of 0 is 0, and that of NaN is NaN
            not_positive = node("where", node("less", x, _ZERO), number(-1), x)
            slope = node("where", _positive(x), _ONE, not_positive)
        case "exp":
            slope = out
        case "tanh":
            slope = node("subtract", _ONE, _times(out, out))
        case "sigmoid":
            slope = _times(out, node("subtract", _ONE, out))
        case "erf":
            slope = _times(number(2 / math.sqrt(math.pi)), node("exp", _negative(_times(x, x))))
        case "sin":
            slope = node("cos", x)
        case "cos":
            slope = _negative(node("sin", x))
    return [_times(grad, slope)]


def _total(flows: Sequence[_Flow]) -> _Flow:
    alike: dict[Node | None, list[Node]] = defaultdict(list)
    for value, taken in flows:
        alike[taken].append(value)
    sums = [_Flow(reduce(_plus, values), taken) for taken, values in alike.items()]
    if len(sums) == 1:
        return sums[0]
    conditions = [taken for taken in alike if taken]
    value = reduce(_plus, (flow.or_zero() for flow in sums))
    if None in alike or any(node("not", taken) in alike for taken in conditions):
        return _Flow(value)
    return _Flow(value, reduce(lambda a, b: node("or", a, b), conditions))


def _sum_of_row(flow: _Flow) -> _Flow:
    if flow.taken and flow.taken.kind is Kind.ROW:
        return _Flow(node("sum", flow.or_zero()), _positive(node("sum", flow.indicator())))
    if flow.value.op == "negative":
        return _Flow(_negative(node("sum", *flow.value.args)), flow.taken)
    return _Flow(node("sum", flow.value), flow.taken)


def _join(parts: Sequence[_Flow | None], length: Length) -> _Flow:
    value = node("concat", *(part.value if part else _stretch(_ZERO, length) for part in parts))
    if all(part and not part.taken for part in parts):
        return _Flow(value)
    indicators = (_stretch(part.indicator() if part else _ZERO, length) for part in parts)
    return _Flow(value, _positive(node("concat", *indicators)))


def _stretch(x: Node, length: Length) -> Node:
    return x if x.kind is Kind.ROW else node("stretch", x, value=length)


def _positive(x: Node) -> Node:
    return node("less", _ZERO, x)


def _negative(x: Node) -> Node:
    return x.args[0] if x.op == "negative" else node("negative", x)


def _plus(x: Node, y: Node) -> Node:
    return node("subtract", x, *y.args) if y.op == "negative" else node("add", x, y)


def _times(x: Node, y: Node) -> Node:
    for row, factor in ((x, y), (y, x)):
        if row.op == "stretch" and factor.kind is not Kind.ROW:  # once for the row is enough
            return _stretch(_times(row.args[0], factor), row.value)
    return node("multiply", x, y)


def _over(x: Node, y: Node) -> Node:
    return node("divide", x, y)
