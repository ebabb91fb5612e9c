"""Renders a library's sources from the templates."""

from __future__ import annotations

from pathlib import Path

import jinja2

from . import cpp_code, python_code
from .library import Library

_TEMPLATES = Path(__file__).with_name("templates")
# CMake lists the same names as the generator's outputs.
_FILES = (
    "ops.h",
    "infer_meta.h",
    "infer_meta.cc",
    "op_defs.cc",
    "pir_ops.h",
    "pir_ops.cc",
    "ops.py",
)


def render(library: Library, prefix: str) -> dict[str, str]:
    """The text of each generated file. Ops register as `<prefix>_<name>`."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(cpp=cpp_code, py=python_code, prefix=prefix)
    environment.globals.update(ops=library.ops, backwards=library.backwards)
    return {name: environment.get_template(f"{name}.j2").render() for name in _FILES}


def write(files: dict[str, str], folder: Path) -> None:
    """Leaves unchanged files alone, so that the build does not recompile them."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        path, data = folder / name, text.encode()
        if not path.exists() or path.read_bytes() != data:
            path.write_bytes(data)
