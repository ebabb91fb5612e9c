"""Reads spec files into the model. Checks grammar, keys and types, but resolves no name."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from . import document, grammar, rules
from .document import Node
from .errors import Problems, error
from .model import InferMeta, Kernel, Op, Pair, Signature, Text

_T = TypeVar("_T")

# For the entry ("") and each of its sections: the keys that we honour, and Paddle's other ones.
_KEYS = {
    "": (
        "op backward_op forward args output infer_meta kernel backward optional inplace "
        "intermediate no_need_buffer data_transform traits legacy_names python doc arg_docs",
        "composite interfaces invoke view",
    ),
    "infer_meta": ("func param checks outputs", "spmd_rule local_shape global_shape"),
    "kernel": ("func data_type dtypes devices host", "param backend layout"),
    "data_transform": ("skip_transform", "support_trans_dtype"),
    "python": ("name positional", ""),
}


class _Section:
    def __init__(self, name: str, node: Node | None) -> None:
        self._name = name
        self._node = node
        honoured, self._unsupported = (keys.split() for keys in _KEYS[name])
        self._fields = node.fields(honoured + self._unsupported) if node else {}

    def get(self, key: str, parse: Callable[[Node], _T]) -> _T | None:
        return parse(self._fields[key]) if key in self._fields else None

    def node(self, key: str) -> Node | None:
        return self._fields.get(key)

    def required(self, key: str) -> Node:
        assert self._node is not None
        if key not in self._fields:
            raise error(self._node.where, f"{self._name or 'the entry'} has no '{key}'")
        return self._fields[key]

    def words(self, key: str) -> tuple[Text, ...]:
        return self.get(key, grammar.words) or ()

    def unsupported(self) -> Iterator[Pair]:
        for key in self._unsupported:
            if node := self._fields.get(key):
                value = node.text().value if node.is_scalar else ""
                yield Pair(node.where, f"{self._name}.{key}".lstrip("."), value)


def read_specs(paths: Iterable[Path]) -> tuple[Op, ...]:
    ops: list[Op] = []
    problems = Problems()
    for path in paths:
        with problems.collecting():
            for entry in document.load(path).items():
                with problems.collecting():
                    ops.append(_read_op(entry))
    problems.raise_if_any()
    return tuple(ops)


def _read_op(node: Node) -> Op:
    entry = _Section("", node)
    infer_meta, kernel, transform, python = (
        _Section(name, entry.node(name))
        for name in ("infer_meta", "kernel", "data_transform", "python")
    )
    is_backward = entry.node("backward_op") is not None
    if stray := entry.node("op" if is_backward else "forward"):
        raise error(stray.where, "an entry has either 'op', or 'backward_op' and 'forward'")
    signature = grammar.signature(entry.required("args"), entry.required("output"))
    doc = entry.get("doc", Node.text)
    return Op(
        where=node.where,
        name=grammar.name(entry.required("backward_op" if is_backward else "op")).value,
        signature=signature,
        forward=grammar.forward(entry.required("forward")) if is_backward else None,
        backward=entry.get("backward", Node.text),
        infer_meta=_infer_meta(infer_meta),
        kernel=_kernel(kernel) if entry.node("kernel") else None,
        optional=entry.words("optional"),
        intermediate=entry.words("intermediate"),
        no_need_buffer=entry.words("no_need_buffer"),
        skip_transform=transform.words("skip_transform"),
        inplace=entry.get("inplace", grammar.pairs) or (),
        traits=entry.words("traits"),
        legacy_names=entry.get("legacy_names", lambda names: _legacy_names(names, signature)) or (),
        python_name=python.get("name", grammar.name),
        positional=python.get("positional", grammar.words),
        doc=doc.value.strip() if doc else "",
        arg_docs=entry.get("arg_docs", _mapping) or (),
        unsupported=tuple(
            key for part in (entry, infer_meta, kernel, transform) for key in part.unsupported()
        ),
    )


def _infer_meta(section: _Section) -> InferMeta:
    outputs = section.get("outputs", Node.fields) or {}
    return InferMeta(
        func=section.get("func", grammar.name),
        param=section.get("param", grammar.words),
        checks=tuple(rules.check(item.text()) for item in section.get("checks", Node.items) or ()),
        outputs=tuple(rules.output_rule(name, rule.text()) for name, rule in outputs.items()),
    )


def _kernel(section: _Section) -> Kernel:
    return Kernel(
        section.required("func").text(),
        section.get("data_type", Node.text),
        section.words("dtypes"),
        section.words("devices"),
        section.words("host"),
    )


def _mapping(node: Node) -> tuple[Pair, ...]:
    return tuple(Pair(item.where, key, item.text().value) for key, item in node.fields().items())


def _legacy_names(node: Node, signature: Signature) -> tuple[Pair, ...]:
    if not node.is_scalar:
        return _mapping(node)
    if node.text().value != "camel_case":
        raise error(node.where, "legacy_names is `camel_case`, or `name : Slot` lines")
    names = [t.name for t in signature.inputs] + [t.name for t in signature.outputs]
    return tuple(Pair(node.where, name, _slot_case(name)) for name in dict.fromkeys(names))


def _slot_case(name: str) -> str:
    """fp32_fused_param -> FP32FusedParam, as Paddle's old ops spell their slots."""
    return "".join(
        word.upper() if re.fullmatch(r"(fp|bf)\d+", word) else word.capitalize()
        for word in name.split("_")
    )
