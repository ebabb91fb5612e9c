"""Says which package a saved program lacks. Paddle reads an op that it does not know as one with no
name, and fails later with "op [] kernel output args"."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import paddle
from paddle.base import core

from paddle_ext import _native
from paddle_ext._paddle import patches

from .graph import Program, walk

# Paddle ignores this key of the file. It stands first, where a person who opens the file sees it.
_KEY = "import_before_loading"
_RECORD = re.compile(rb'\{\s*"%s":\s*(\{[^{}]*\})' % _KEY.encode())
_DIALECTS = {b"1": "pd_op", b"3": "custom_op"}  # as a file numbers them
_OP = re.compile(rb'"#":\s*"([13])\.(\w+)",\s*"A"')


_providers: dict[str, str] = {}  # for an op's name in PIR, the package that registers it


def note_provider(package: str, names: Iterable[str]) -> None:
    _providers.update(dict.fromkeys(names, package))


def install() -> None:
    patches.wrap(core, "serialize_pir_program", _serialize)
    patches.wrap(core, "deserialize_pir_program", _deserialize)
    patches.wrap(paddle.inference, "create_predictor", _create_predictor)


def _serialize(stock: Any, program: Program, file_path: Any, *args: Any, **kwargs: Any) -> None:
    stock(program, file_path, *args, **kwargs)
    names = {op.name() for op in walk(program.global_block())} & _providers.keys()
    if not names:
        return
    record: dict[str, list[str]] = {}
    for name in sorted(names):
        record.setdefault(_providers[name], []).append(name)
    text = Path(file_path).read_bytes()
    Path(file_path).write_bytes(f'{{"{_KEY}":{json.dumps(record)},'.encode() + text[1:])


def _deserialize(stock: Any, file_path: Any, program: Program, *args: Any, **kwargs: Any) -> Any:
    trainable = stock(file_path, program, *args, **kwargs)
    if not all(op.name() for op in walk(program.global_block())):
        raise _missing_ops_error(Path(file_path))
    return trainable


def _create_predictor(stock: Any, config: Any) -> Any:
    if isinstance(config, core.AnalysisConfig) and not config.model_from_memory():
        path = Path(config.prog_file() or Path(config.model_dir(), "__model__.json"))
        if path.suffix == ".json" and path.is_file() and _unregistered(path.read_bytes()):
            # Paddle renames some ops of an older file as it reads them, so this has the last word.
            core.deserialize_pir_program(str(path), paddle.pir.Program())
    return stock(config)


def _unregistered(text: bytes) -> list[str]:
    used = {f"{_DIALECTS[dialect]}.{name.decode()}" for dialect, name in _OP.findall(text)}
    return sorted(name for name in used if not _native.is_pir_op(name))


def _missing_ops_error(path: Path) -> ImportError:
    missing = _unregistered(text := path.read_bytes())
    record = json.loads(found[1]) if (found := _RECORD.match(text)) else {}
    packages = [package for package, names in record.items() if not set(names).isdisjoint(missing)]
    cure = " and ".join(packages) or "the package that defines them"
    return ImportError(
        f"{path} has ops that are not registered: {', '.join(missing)}. "
        f"Import {cure} before you load the model, in a version that has them."
    )
