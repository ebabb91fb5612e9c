"""Prints the model as a spec that reads back to an equal model. Comments and layout are lost."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

import yaml

from paddle_ext_codegen.spec.model import (
    Op,
    Pair,
    Text,
)

_DUMPER = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
_UNFOLDED = 1 << 30

# The model keeps no value for a key that is not honoured.
_ANY_VALUE = {"composite": "f()", "python_api": {"name": "f"}, "support_dygraph_mode": "false"}


def format_specs(ops: Iterable[Op]) -> str:
    entries = [_entry(op) for op in ops]
    return yaml.dump(entries, Dumper=_DUMPER, sort_keys=False, allow_unicode=True, width=_UNFOLDED)


def _entry(op: Op) -> dict[str, Any]:
    meta, kernel, forward = op.infer_meta, op.kernel, op.forward
    values = {
        "backward_op" if forward else "op": op.name + f" ({op.stock_name})" * bool(op.stock_name),
        "doc": op.doc or None,
        "forward": forward and f"{forward.name} {forward.signature}",
        "args": f"({', '.join(map(str, op.signature.arguments))})",
        "arg_docs": _mapping(op.arg_docs),
        "output": ", ".join(map(str, op.signature.outputs)),
        "infer_meta.func": _text(meta.func),
        "infer_meta.param": _list(meta.param),
        "infer_meta.checks": [str(check) for check in meta.checks] or None,
        "infer_meta.outputs": {rule.output: str(rule) for rule in meta.outputs} or None,
        "kernel": "none" if op.no_kernel else None,
        "kernel.func": kernel and kernel.func.value,
        "kernel.data_type": kernel and _text(kernel.data_type),
        "kernel.param": kernel and _list(kernel.param),
        "kernel.backend": kernel and _text(kernel.backend),
        "kernel.dtypes": kernel and _words(kernel.dtypes),
        "kernel.devices": kernel and _words(kernel.devices),
        "kernel.host": kernel and _words(kernel.host),
        "data_transform.skip_transform": _words(op.skip_transform),
        "optional": _words(op.optional),
        "intermediate": _words(op.intermediate),
        "no_need_buffer": _words(op.no_need_buffer),
        "inplace": _pairs(op.inplace),
        "view": _pairs(op.view),
        "invoke": _text(op.invoke),
        "compute": _text(op.compute),
        "sharding": _text(op.sharding),
        "amp": _text(op.amp),
        "backward": _text(op.backward),
        "traits": _words(op.traits),
        "tags": _words(op.tags),
        "legacy_names": _mapping(op.legacy_names),
        "python.name": _text(op.python_name),
        "python.positional": _list(op.positional),
        **{key.value: _ANY_VALUE.get(key.value, "name") for key in op.unsupported},
    }
    entry: dict[str, Any] = {}
    for path, value in values.items():
        if value is not None:
            section, _, key = path.rpartition(".")
            (entry.setdefault(section, {}) if section else entry)[key] = value
    return entry


def _text(text: Text | None) -> str | None:
    return None if text is None else text.value


def _list(texts: Sequence[Text] | None) -> list[str] | None:
    return None if texts is None else [text.value for text in texts]


def _words(texts: Sequence[Text]) -> str | list[str] | None:
    """One line, as Paddle expects, unless it would be split differently."""
    if all(re.fullmatch(r"[\w:]+", text.value) for text in texts):
        return ", ".join(text.value for text in texts) or None
    return _list(texts)


def _pairs(pairs: Sequence[Pair]) -> str | None:
    return ", ".join(f"({pair.key} -> {pair.value})" for pair in pairs) or None


def _mapping(pairs: Sequence[Pair]) -> dict[str, str] | None:
    return {pair.key: pair.value for pair in pairs} or None
