"""Reads spec files into the model. Checks grammar, keys and types, but resolves no name."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from . import grammar, shape_rule, yaml_file
from .errors import Location, Problems, SpecError, closest, error, quote, unknown
from .model import InferMeta, Kernel, Like, Op, Pair, Shaped, Signature, Text
from .yaml_nodes import Node, Scalar

_T = TypeVar("_T")

# For the entry ("") and each of its sections, the keys that we honour.
_KEYS = {
    "": "op backward_op forward args output infer_meta kernel backward optional inplace "
    "intermediate no_need_buffer data_transform traits legacy_names python doc arg_docs "
    "view invoke compute sharding tags amp",
    "infer_meta": "func param checks outputs",
    "kernel": "func param data_type backend dtypes devices host",
    "data_transform": "skip_transform",
    "python": "name positional",
}
# Paddle's other keys, each with its grammar.
_PADDLE_KEYS: dict[str, dict[str, Callable[[Node], object]]] = {
    "": {
        "composite": grammar.call,
        "interfaces": grammar.words,
        "python_api": lambda node: node.pairs(),
        "support_dygraph_mode": grammar.flag,
        "support_tensor": grammar.words,
    },
    "infer_meta": {
        "spmd_rule": grammar.function,
        "local_shape": grammar.words,
        "global_shape": grammar.words,
    },
    "kernel": dict.fromkeys(("force_backend", "layout"), grammar.words),
    "data_transform": {"support_trans_dtype": grammar.words},
    "python": {},
}
_KNOWN = {name: {*keys.split(), *_PADDLE_KEYS[name]} for name, keys in _KEYS.items()}


@dataclass
class Reading:
    """What could be read, so that later checks can add their problems to these."""

    ops: list[Op] = field(default_factory=list)
    problems: Problems = field(default_factory=Problems)
    is_whole: bool = True  # otherwise, an op that seems to be missing may be one that we skipped

    @contextmanager
    def skipping_on_error(self) -> Iterator[None]:
        try:
            yield
        except SpecError as failure:
            self.problems.found += failure.problems
            self.is_whole = False


def read(paths: Iterable[Path]) -> Reading:
    reading = Reading()
    for path in paths:
        entries: list[Node] = []
        with reading.skipping_on_error():
            entries = yaml_file.load(path).items()
        seen: dict[str, Location] = {}
        for entry in entries:
            reading.problems.stop_if_too_many(entry.where)
            with reading.skipping_on_error():
                op = _read_op(entry, reading.problems)
                if op.name in seen:
                    reading.problems.add(op.where, duplicate_op(op.name, seen[op.name]))
                seen.setdefault(op.name, op.where)
                reading.ops.append(op)
    return reading


def read_specs(paths: Iterable[Path]) -> tuple[Op, ...]:
    reading = read(paths)
    reading.problems.raise_if_any()
    return tuple(reading.ops)


def duplicate_op(name: str, first: Location) -> str:
    return f"duplicate op '{name}', first declared at {first}; rename or remove one of them"


def _fields(node: Node, known: Collection[str] | None, mended: Problems) -> dict[str, Node]:
    """A misspelt key counts as the key that it is close to, which avoids follow-on errors."""
    pairs = node.pairs()
    written = {key.value for key, _ in pairs}
    fields: dict[str, Node] = {}
    for key, value in pairs:
        if known is not None and key.value not in known:
            mended.add(key.where, _unknown_key(key.value, known))
            if (guess := closest(key.value, known)) and guess not in written:
                fields.setdefault(guess, value)
        elif key.value not in fields:
            fields[key.value] = value
        elif key.value == "interfaces" and known is not None:  # Paddle's static ops repeat it
            first = fields[key.value]
            fields[key.value] = Scalar(first.where, f"{first.text().value}, {value.text().value}")
        else:
            line = next(other.where.line for other, _ in pairs if other.value == key.value)
            mended.add(
                key.where, f"duplicate key {quote(key.value)}; merge it with that on line {line}"
            )
    return fields


def _unknown_key(key: str, known: Collection[str]) -> str:
    if homes := [f"`{name}`" if name else "the entry" for name in _KNOWN if key in _KNOWN[name]]:
        return f"unknown key '{key}' here; indent it as a key of {' or '.join(homes)}"
    return unknown("key", key, known)


class _Section:
    """Problems go to `mended` if the op can be checked in spite of them, or else to `fatal`."""

    def __init__(self, name: str, node: Node | None, mended: Problems, fatal: Problems) -> None:
        self.mended = mended
        self._name = name
        self._fatal = fatal
        self._where: Location | None = None
        self._fields: dict[str, Node] = {}
        if node is not None:
            with fatal.collecting():
                self._fields = _fields(node, _KNOWN[name], mended)
                self._where = node.where

    def section(self, name: str) -> _Section:
        return _Section(name, self.node(name), self.mended, self._fatal)

    def node(self, key: str) -> Node | None:
        return self._fields.get(key)

    def get(self, key: str, parse: Callable[[Node], _T]) -> _T | None:
        if key in self._fields:
            with self._fatal.collecting():
                return parse(self._fields[key])
        return None

    def required(self, key: str, parse: Callable[[Node], _T], example: str) -> _T | None:
        if self._where is not None and key not in self._fields:
            owner = self._name or "the entry"
            self._fatal.add(self._where, f"{owner} has no '{key}'; add `{key} : {example}`")
        return self.get(key, parse)

    def words(self, key: str) -> tuple[Text, ...]:
        return self.get(key, grammar.words) or ()

    def unsupported(self) -> Iterator[Text]:
        for key, parse in _PADDLE_KEYS[self._name].items():
            if node := self._fields.get(key):
                with self.mended.collecting():
                    if key == "python_api":
                        _fields(node, None, self.mended)
                    parse(node)
                    if key != "support_dygraph_mode" or node.text().value.lower() != "true":
                        yield Text(node.where, f"{self._name}.{key}".lstrip("."))


def _read_op(node: Node, mended: Problems) -> Op:
    fatal = Problems()
    entry = _Section("", node, mended, fatal)
    infer_meta, transform, python = map(entry.section, ("infer_meta", "data_transform", "python"))
    no_kernel = isinstance(written := entry.node("kernel"), Scalar) and written.value == "none"
    kernel = _Section("kernel", None if no_kernel else written, mended, fatal)
    is_backward = entry.node("backward_op") is not None
    if stray := entry.node("op" if is_backward else "forward"):
        fatal.add(
            stray.where, "the entry is of two kinds; keep 'op', or 'backward_op' and 'forward'"
        )
    names = entry.required("backward_op" if is_backward else "op", grammar.op_names, "name")
    name, stock_name = names or ("", None)
    arguments = entry.required("args", lambda args: grammar.arguments(args, mended), "(Tensor x)")
    outputs = entry.required("output", lambda line: grammar.outputs(line, mended), "Tensor(out)")
    signature = Signature(*(arguments or ((), ())), outputs or ())
    forward = None
    if is_backward:
        example = "name (Tensor x) -> Tensor(out)"
        forward = entry.required("forward", lambda line: grammar.forward(line, mended), example)
    doc = entry.get("doc", Node.text)
    op = Op(
        where=node.where,
        name=name,
        stock_name=stock_name,
        signature=signature,
        forward=forward,
        backward=entry.get("backward", Node.text),
        infer_meta=_infer_meta(infer_meta),
        kernel=_kernel(kernel),
        no_kernel=no_kernel,
        optional=entry.words("optional"),
        intermediate=entry.words("intermediate"),
        no_need_buffer=entry.words("no_need_buffer"),
        skip_transform=transform.words("skip_transform"),
        inplace=entry.get("inplace", grammar.pairs) or (),
        view=entry.get("view", grammar.pairs) or (),
        invoke=entry.get("invoke", grammar.call),
        compute=entry.get("compute", Node.code),
        sharding=entry.get("sharding", Node.text),
        amp=entry.get("amp", Node.text),
        traits=entry.words("traits"),
        tags=entry.words("tags"),
        legacy_names=entry.get("legacy_names", lambda n: _legacy_names(n, signature, mended)) or (),
        python_name=python.get("name", grammar.name),
        positional=python.get("positional", grammar.words),
        doc=doc.value.strip() if doc else "",
        arg_docs=entry.get("arg_docs", lambda docs: _mapping(docs, mended)) or (),
        unsupported=tuple(
            key for part in (entry, infer_meta, kernel, transform) for key in part.unsupported()
        ),
    )
    fatal.raise_if_any()
    return op


def _infer_meta(section: _Section) -> InferMeta:
    def outputs(node: Node) -> tuple[Like | Shaped, ...]:
        stated = _fields(node, None, section.mended)
        return grammar.each(lambda name: shape_rule.output_rule(name, stated[name].text()), stated)

    checks = []
    for item in section.get("checks", lambda node: node.items()) or ():
        with section.mended.collecting():  # nothing depends on a check
            checks.append(shape_rule.check(item.text()))
    return InferMeta(
        func=section.get("func", grammar.function),
        param=section.get("param", grammar.words),
        checks=tuple(checks),
        outputs=section.get("outputs", outputs) or (),
    )


def _kernel(section: _Section) -> Kernel | None:
    func = section.required("func", grammar.kernels, "name")
    data_type = section.get("data_type", Node.text)
    dtypes, devices, host = map(section.words, ("dtypes", "devices", "host"))
    param, backend = section.get("param", grammar.words), section.get("backend", Node.text)
    return Kernel(func, data_type, dtypes, devices, host, param, backend) if func else None


def _mapping(node: Node, mended: Problems) -> tuple[Pair, ...]:
    fields = _fields(node, None, mended)
    return grammar.each(lambda key: Pair(fields[key].where, key, fields[key].text().value), fields)


def _legacy_names(node: Node, signature: Signature, mended: Problems) -> tuple[Pair, ...]:
    if not isinstance(node, Scalar):
        return _mapping(node, mended)
    if node.value != "camel_case":
        raise error(
            node.where,
            f"unknown naming {quote(node.value)}; write `camel_case`, or `name : Slot` lines",
        )
    names = [t.name for t in signature.inputs] + [t.name for t in signature.outputs]
    return tuple(Pair(node.where, name, _slot_case(name)) for name in dict.fromkeys(names))


def _slot_case(name: str) -> str:
    """fp32_fused_param -> FP32FusedParam, as Paddle's old ops spell their slots."""
    return "".join(
        word.upper() if re.fullmatch(r"(fp|bf)\d+", word) else word.capitalize()
        for word in name.split("_")
    )
