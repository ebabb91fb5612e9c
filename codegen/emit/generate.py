"""Renders a library's sources from the templates."""

from __future__ import annotations

import shutil
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import jinja2

from ..check import generated_names
from ..check.resolved import Library
from ..spec.attribute_types import DTYPES
from . import cpp_code, formula_code, python_code, shape_code

_TEMPLATES = Path(__file__).with_name("templates")
# CMake lists the same names as the generator's outputs.
_FILES = sorted(template.stem for template in _TEMPLATES.glob("*.*.j2"))


@cache
def templates_in(folder: Path) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(
        names=generated_names, cpp=cpp_code, py=python_code, rules=shape_code, element_types=DTYPES
    )
    environment.globals.update(formulas=formula_code)
    environment.filters.update(in_cpp=generated_names.in_cpp)
    return environment


def render(library: Library, prefix: str) -> dict[str, str]:
    """The text of each generated file. Ops register as `<prefix>_<name>`."""
    context = {
        "prefix": prefix,
        "ops": library.ops,
        "in_place_forms": library.in_place_forms,
        "backwards": library.backwards,
    }
    templates = templates_in(_TEMPLATES)
    return {name: templates.get_template(f"{name}.j2").render(context) for name in _FILES}


def write(files: dict[str, str], folder: Path) -> None:
    """Writes every file or none. Unchanged ones are left alone, so that nothing recompiles."""
    changed = {
        name: text.encode()
        for name, text in files.items()
        if not (folder / name).exists() or (folder / name).read_bytes() != text.encode()
    }
    if not changed:
        return
    with ExitStack() as undo_folders:
        make_folder(folder, undo_folders)
        # Inside the folder, because only a rename within one file system is atomic.
        with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as scratch:
            _replace_all(changed, folder, Path(scratch))
        undo_folders.pop_all()


def make_folder(folder: Path, undo: ExitStack) -> None:
    for parent in reversed([folder, *folder.parents]):
        if not parent.is_dir():
            parent.mkdir(exist_ok=True)
            undo.callback(parent.rmdir)


def _replace_all(files: dict[str, bytes], folder: Path, scratch: Path) -> None:
    for name, data in files.items():
        (scratch / name).write_bytes(data)
    with ExitStack() as undo:
        for name in files:
            target = folder / name
            if target.exists():
                backup = scratch / f"{name}.old"
                shutil.copy2(target, backup, follow_symlinks=False)
                undo.callback(backup.replace, target)
            else:
                undo.callback(target.unlink, missing_ok=True)
            (scratch / name).replace(target)
        undo.pop_all()
