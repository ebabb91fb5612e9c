"""Finds names that differ in a spec but would be one name, or a taken one, in generated code."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..spec.errors import Location, Problems
from .generated_names import accessor, camel, in_cpp, in_python, output_name, result_class, stem
from .resolved import Literal, Op

# What the generated module imports or annotates with.
_PYTHON_GLOBALS = ("NamedTuple", "Path", "Sequence", "Tensor", "annotations")

# Where a name is declared, how the spec spells it, and how generated code does.
_Name = tuple[Location, str, str]


def check_clashes(ops: Sequence[Op], problems: Problems) -> None:
    declared = [op for op in ops if not op.out_of_place]
    for op in declared:
        _check_arguments(op, problems)
    _distinct("C++", ((op.spec.where, op.spec.name, stem(op)) for op in ops), problems)
    _distinct("Python", (name for op in ops for name in _python_globals(op)), problems)
    _check_functions(declared, problems)
    claims = ((op.spec.where, op.spec.name, op.spec.stock_name) for op in declared)
    _distinct("the old IR", ((w, name, stock) for w, name, stock in claims if stock), problems)
    for op in ops:
        if op.python_name in _PYTHON_GLOBALS or op.python_name.startswith("_"):
            problems.add(
                op.spec.python_name.where if op.spec.python_name else op.spec.where,
                f"the generated module needs the name '{op.python_name}'; choose another",
            )


def _distinct(language: str, names: Iterable[_Name], problems: Problems) -> None:
    seen: dict[str, _Name] = {}
    for name in names:
        where, spelled, generated = name
        if (first := seen.setdefault(generated, name)) is not name:
            problems.add(
                where,
                f"'{spelled}' clashes with '{first[1]}' at {first[0]}: both are '{generated}' in "
                f"{language}; rename one of them",
            )


def _python_globals(op: Op) -> list[_Name]:
    if op.spec.forward:
        return []
    names = [in_python(op.python_name)]
    if len(op.results) > 1 and not op.out_of_place:
        names.append(result_class(op))
    return [(op.spec.where, op.spec.name, name) for name in names]


def _check_arguments(op: Op, problems: Problems) -> None:
    signature = op.spec.signature
    arguments = [(argument.where, argument.name, argument.name) for argument in signature.arguments]
    results = [(output.where, output.name, output.name) for output in signature.outputs]
    for names in (arguments, results):
        _distinct("Python", ((w, s, in_python(n)) for w, s, n in names), problems)
    parameters = arguments + [
        (output.where, output.name, output_name(slot, op))
        for output, slot in zip(signature.outputs, op.outputs, strict=True)
    ]
    _distinct("C++", ((w, s, accessor(n)) for w, s, n in parameters), problems)
    called = {f"{camel(op.name)}Op"}
    if len(op.results) > 1:
        called.add(result_class(op))
    if function := op.spec.infer_meta.func:
        called.add(function.value)
    if op.kernel:
        called.add(f"{camel(op.kernel)}Kernel")
    for where, spelled, _ in parameters:
        if spelled in called:
            problems.add(where, f"generated code needs the name '{spelled}'; choose another")


def _check_functions(ops: Sequence[Op], problems: Problems) -> None:
    generated = {f"Infer{camel(op.name)}" for op in ops}
    first_users: dict[str, Op] = {}
    for op in ops:
        function = op.spec.infer_meta.func
        if function and (function.value in generated or in_cpp(function.value) != function.value):
            problems.add(
                function.where,
                f"the name '{function.value}' is taken in C++; try '{camel(op.name)}InferMeta'",
            )
        if not op.kernel:
            continue
        first = first_users.setdefault(camel(op.kernel), op)
        if first.kernel != op.kernel or _kernel_types(first) != _kernel_types(op):
            problems.add(
                op.spec.where,
                f"the op at {first.spec.where} declares the kernel '{first.kernel}' differently; "
                "give this op's kernel another name",
            )


def _kernel_types(op: Op) -> list[object]:
    """All that decides the types of the kernel's parameters."""
    types: dict[object, object] = {slot.name: (slot.is_list, slot.optional) for slot in op.inputs}
    types |= {item.name: item.type.cpp for item in op.attributes}
    passed = (p.type.cpp if isinstance(p, Literal) else types[p] for p in op.kernel_arguments)
    return [*passed, *(slot.is_list for slot in op.outputs)]
