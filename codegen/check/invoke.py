"""Binds an op such as `invoke : flip(out_grad, axis)` to the op that does its work."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ..spec import cpp_expression
from ..spec.cpp_constants import evaluate
from ..spec.cpp_expression import Expression
from ..spec.errors import Location, error, quote, unknown
from .resolved import Attribute, Choice, DtypeOf, Invocation, Literal, Op, Passed, Slot
from .traits import RANDOM

# The C++ types that a parameter's type is made from without loss.
_WIDENS = {
    "int64_t": ("int",),
    "double": ("float", "int"),
    "phi::Scalar": ("bool", "int", "int64_t", "float", "double"),
    "phi::IntArray": ("std::vector<int>", "std::vector<int64_t>"),
}


def bind(op: Op, ops: Mapping[str, Op]) -> Op:
    """The op with the kernel of the one that it invokes."""
    if (text := op.spec.invoke) is None:
        return op
    where = text.where
    try:
        call = cpp_expression.parse(text.value)
    except ValueError:
        call = Expression("name")
    if call.form != "call":
        raise error(where, f"cannot read {quote(text.value)}; write `op(arguments)`")
    callable_ops = [
        name for name, o in ops.items() if not (o.spec.invoke or o.in_place or o.spec.forward)
    ]
    if call.text not in callable_ops:
        raise error(where, unknown("out-of-place op with a kernel", call.text, callable_ops))
    target = ops[call.text]
    if [slot.is_list for slot in target.outputs] != [slot.is_list for slot in op.outputs]:
        raise error(where, f"'{call.text}' has other outputs than '{op.name}'; make them agree")

    passed = _arguments(call, op, target, where)
    inputs = [slot.name for slot in op.inputs]
    on_host = {passed[slot.name] for slot in target.inputs if slot.on_host}

    def output(own: Slot, theirs: Slot) -> Slot:
        viewed = None if theirs.views is None else passed[target.inputs[theirs.views].name]
        views = inputs.index(viewed) if isinstance(viewed, str) else None
        own = replace(own, sized_by_data=theirs.sized_by_data)
        return replace(own, on_host=theirs.on_host, views=views, if_wanted=False)

    return replace(
        op,
        invokes=Invocation(target, passed),
        inputs=tuple(replace(slot, on_host=slot.name in on_host) for slot in op.inputs),
        outputs=tuple(map(output, op.outputs, target.outputs)),
        dtype_choices=_choices(target.dtype_choices, passed),
        device_choices=_choices(target.device_choices, passed),
        dtypes=target.dtypes,
        on_cpu=target.on_cpu,
        on_gpu=target.on_gpu,
        has_shapes=target.has_shapes,
        collective=op.collective or target.collective,
        tag=target.tag if target.tag == RANDOM or target.effects else op.tag or target.tag,
        traits=tuple(dict.fromkeys((*op.traits, *target.effects))),
    )


def _arguments(call: Expression, op: Op, target: Op, where: Location) -> dict[str, Passed]:
    wanted: list[Slot | Attribute] = [*target.inputs, *target.attributes]
    if len(call.operands) > len(wanted):
        raise error(where, f"'{target.name}' takes {len(wanted)} arguments; pass no more")
    passed: dict[str, Passed] = {}
    for parameter, given in zip(wanted, call.operands, strict=False):
        try:
            passed[parameter.name] = _argument(given, parameter, op)
        except ValueError:
            raise error(
                where,
                f"argument {len(passed) + 1} does not fit '{parameter.name}' of '{target.name}'; "
                "pass an argument of that type, a constant, or x.dtype()",
            ) from None
    for parameter in wanted[len(passed) :]:
        if isinstance(parameter, Slot) or parameter.default is None:
            raise error(where, f"'{target.name}' needs '{parameter.name}'; pass it")
        passed[parameter.name] = Literal(parameter.type, parameter.default)
    return passed


def _argument(given: Expression, parameter: Slot | Attribute, op: Op) -> Passed:
    inputs = {slot.name: slot for slot in op.inputs}
    types = {item.name: item.type.cpp for item in (*op.attributes, *op.constants)}
    if isinstance(parameter, Slot):
        slot = inputs.get(given.text) if given.form == "name" else None
        if not slot or slot.is_list != parameter.is_list or slot.optional > parameter.optional:
            raise ValueError
        return slot.name
    match given:
        case Expression("name", name) if name in types:
            if types[name] not in (parameter.type.cpp, *_WIDENS.get(parameter.type.cpp, ())):
                raise ValueError
            return name
        case Expression("method", "dtype", (Expression("name", name),)) if name in inputs:
            if parameter.type.form != "DataType" or inputs[name].is_list or inputs[name].optional:
                raise ValueError
            return DtypeOf(name)
    return Literal(parameter.type, parameter.type.convert(evaluate(given)))


def _choices(theirs: tuple[Choice, ...], passed: Mapping[str, Passed]) -> tuple[Choice, ...]:
    ours = []
    for choice in theirs:
        match None if choice.kind == "Constant" else passed[choice.name]:
            case None:
                ours.append(choice)
            case str(name):
                ours.append(replace(choice, name=name))
            case DtypeOf(name):
                ours.append(Choice("Input", name))
            case Literal(type_, str(dtype)) if type_.form == "DataType" and dtype:
                ours.append(Choice("Constant", dtype))
    return tuple(ours)
