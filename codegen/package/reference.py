"""A library's op reference, in Markdown."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from ..check.resolved import Attribute, Library, Op, Slot


def render(library: Library, prefix: str) -> str:
    ops = [op for op in library.ops if not op.spec.forward]
    index = _table(
        ["Op", "Summary"],
        ([f"[`{op.spec.name}`](#{op.spec.name})", op.spec.doc.split("\n\n")[0]] for op in ops),
    )
    sections = [block for op in ops for block in _section(op, library, prefix)]
    return "\n\n".join([index, *sections]) + "\n"


def _section(op: Op, library: Library, prefix: str) -> Iterator[str]:
    yield f"## {op.spec.name}"
    if op.spec.doc:
        yield op.spec.doc
    if op.spec.compute:
        yield f"```text\n{op.spec.compute.value.strip()}\n```"
    facts = {
        "PIR": _code([f"pd_op.{prefix}_{op.spec.name}"]),
        "Old IR": _code(filter(None, [f"{prefix}_{op.name}", op.spec.stock_name])),
        "Devices": ", ".join(["CPU"] * op.on_cpu + ["GPU"] * op.on_gpu) or "none",
        "Dtypes": op.runs
        and f"{', '.join(op.dtypes)}, by {_code(c.name for c in op.dtype_sources)}",
        "Gradient": _gradient(op, library, prefix),
        "Tag": _code([op.tag] if op.tag else []),
        "Under `auto_cast`": _code([op.spec.amp.value] if op.spec.amp else []),
        "Traits": _code(op.traits),
        "Checks": _code(map(str, op.spec.infer_meta.checks)),
    }
    yield "\n".join(f"- **{name}:** {fact}" for name, fact in facts.items() if fact)
    docs = {pair.key: pair.value for pair in op.spec.arg_docs}
    arguments = [*([s.name, _type(s), ""] for s in op.inputs), *map(_attribute, op.attributes)]
    yield _table(
        ["Argument", "Type", "Default", "Meaning"],
        ([f"`{name}`", *cells, docs.get(name, "")] for name, *cells in arguments),
    )
    if op.outputs:
        yield _table(["Output", "Type", "Shape and dtype"], (_output(op, s) for s in op.outputs))


def _gradient(op: Op, library: Library, prefix: str) -> str:
    if (backward := library.backwards.get(op.name)) is None:
        return "none"
    inputs = _code(op.inputs[index].name for index in backward.gradient_of)
    return f"`pd_op.{prefix}_{backward.op.spec.name}`, for {inputs}"


def _type(slot: Slot) -> str:
    notes = {
        "optional": slot.optional,
        "on the CPU": slot.on_host,
        "not returned": slot.intermediate,
    }
    return ", ".join(
        [f"`Tensor{'[]' * slot.is_list}`", *(n for n, holds in notes.items() if holds)]
    )


def _attribute(attribute: Attribute) -> list[str]:
    default = "" if attribute.default is None else f"`{attribute.default!r}`"
    return [attribute.name, f"`{attribute.type.python.removeprefix('_stored.')}`", default]


def _output(op: Op, slot: Slot) -> list[str]:
    rules = {rule.output: f"`{rule}`" for rule in op.spec.infer_meta.outputs}
    if slot.updates is not None:
        shape = f"`{op.inputs[slot.updates].name}`, in place"
    elif slot.name in rules:
        shape = rules[slot.name]
    elif op.spec.compute:
        shape = "As the formula broadcasts"
    elif not op.has_shapes:
        shape = "As the program declares"
    elif op.invokes:
        shape = f"From `{op.invokes.op.name}`"
    else:
        assert op.spec.infer_meta.func is not None
        shape = f"From `{op.spec.infer_meta.func.value}`"
    return [f"`{slot.name}`", _type(slot), shape]


def _code(items: Iterable[str]) -> str:
    return ", ".join(f"`{item}`" for item in items)


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    """Without the columns that are empty."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    cells = ([column[0], "---", *map(_cell, column[1:])] for column in columns)
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*cells, strict=True))


def _cell(text: str) -> str:
    return re.sub(r"\s+", " ", text).replace("|", "\\|")
