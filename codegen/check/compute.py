"""Expands an entry with `compute` into the ordinary entries of an op and its backward op."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import fields, replace

from ..formula.graph import Formula
from ..formula.parser import parse
from ..spec import model
from ..spec.errors import Problems, error
from ..spec.model import Text, has
from ..spec.reader import Reading
from .generated_names import camel
from .traits import PURE, RANDOM

_DTYPES = ("float32", "float64", "float16", "bfloat16")
# As in kernels/formula/plan.h.
_MOST_OPERANDS = _MOST_ATTRIBUTES = 32
# The fields that a formula leaves to its author.
_FREE = {"where", "name", "signature", "compute", "doc", "arg_docs", "python_name", "positional"}
_FREE |= {"legacy_names", "amp", "tags", "intermediate", "stock_name", "unsupported"}
_KEYS = {"skip_transform": "data_transform", "no_kernel": "kernel"}


def with_formulas_expanded(reading: Reading) -> list[model.Op]:
    specs: list[model.Op] = []
    for spec in reading.ops:
        with reading.skipping_on_error():
            specs += _expanded(spec) if spec.compute else [spec]
    return specs


def formula_of(spec: model.Op) -> Formula:
    assert spec.compute is not None
    signature = spec.signature
    return parse(
        spec.compute.value,
        [tensor.name for tensor in signature.inputs],
        {attribute.name: attribute.type for attribute in signature.attributes},
        [tensor.name for tensor in signature.outputs],
        spec.compute.locate,
    )


def _expanded(spec: model.Op) -> Iterator[model.Op]:
    _check(spec)
    formula_of(spec)
    where, signature = spec.where, spec.signature

    def texts(*values: str) -> tuple[Text, ...]:
        return tuple(Text(where, value) for value in values)

    def entry(op: model.Op) -> model.Op:
        kernel = model.Kernel(Text(where, op.name), None, texts(*_DTYPES), texts("cpu", "gpu"))
        rule = model.InferMeta(func=Text(where, f"{camel(op.name)}Shapes"))
        return replace(op, kernel=kernel, infer_meta=rule, tags=op.tags or texts(PURE))

    name = f"{spec.name}_grad"
    given = [model.Input(t.where, f"{t.name}_grad", False) for t in signature.outputs]
    results = [model.Output(t.where, f"{t.name}_grad", False, None) for t in signature.inputs]
    optional = [t.name for t in results] + [t.name for t in given if len(given) > 1]
    backward = model.Op(
        where,
        name,
        model.Signature((*signature.inputs, *given), signature.attributes, tuple(results)),
        forward=model.Forward(where, spec.name, signature),
        optional=texts(*optional),
        compute=spec.compute,
    )
    yield entry(replace(spec, backward=Text(where, name)))
    yield entry(backward)


def _check(spec: model.Op) -> None:
    assert spec.compute is not None
    signature, problems = spec.signature, Problems()
    if spec.forward:
        raise error(spec.where, "'compute' gives its own backward op; write it in the `op` instead")
    blank = model.Op(spec.where, spec.name, signature)
    for key in (each.name for each in fields(spec) if each.name not in _FREE):
        if (value := getattr(spec, key)) != getattr(blank, key):
            first = value[0] if isinstance(value, tuple) else getattr(value, "func", value)
            problems.add(
                getattr(first, "where", spec.where),
                f"an op with 'compute' cannot have '{_KEYS.get(key, key)}'; remove one of them",
            )
    if has(spec.tags, RANDOM):
        problems.add(spec.tags[0].where, f"a formula is always {PURE}; remove 'tags'")
    if spec.name.endswith("_"):
        problems.add(spec.where, "a formula cannot work in place; remove the name's underscore")
    tensors: list[model.Input | model.Output] = [*signature.inputs, *signature.outputs]
    gradients = {f"{tensor.name}_grad": tensor.name for tensor in tensors}
    for tensor in tensors:
        if tensor.is_list:
            problems.add(tensor.where, f"a formula has no lists; make '{tensor.name}' a Tensor")
    for item in (*tensors, *signature.attributes):
        if owner := gradients.get(item.name):
            problems.add(item.where, f"'{item.name}' names the gradient of '{owner}'; rename it")
    if not (signature.inputs and signature.outputs):
        problems.add(spec.where, "a formula needs an input and an output; add a Tensor")
    if len(tensors) + len(signature.inputs) > _MOST_OPERANDS:
        limit = f"{_MOST_OPERANDS} tensors, with each input counted twice"
        problems.add(spec.where, f"a formula has at most {limit}; make it two ops")
    if len(signature.attributes) > _MOST_ATTRIBUTES:
        limit = f"{_MOST_ATTRIBUTES} attributes"
        problems.add(spec.where, f"a formula has at most {limit}; make it two ops")
    problems.raise_if_any()
