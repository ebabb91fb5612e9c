"""`paddle-ext new`: a working package with one op, which is only a formula."""

from __future__ import annotations

import importlib.util
import keyword
import os
import re
import sys
from pathlib import Path

from ..builder import hints
from ..builder.package import Package, package_in
from ..check.names import MISROUTED, is_misrouted
from ..spec.errors import quote
from . import UsageError
from .files import writing

# Each file's template, and its place.
_FILES = {
    "pyproject.toml": "pyproject.toml",
    "setup.py": "setup.py",
    "README.md": "README.md",
    "gitignore": ".gitignore",
    "init.py": "src/{name}/__init__.py",
    "CMakeLists.txt": "src/{name}/CMakeLists.txt",
    "op.yaml": "src/{name}/ops/scaled_tanh.yaml",
    "test.py": "tests/test_scaled_tanh.py",
}


def create(folder: Path) -> list[Path]:
    """The folder's last part names the package. Returns the files."""
    if os.path.lexists(folder):
        raise UsageError(f"{folder} exists already. Name a new folder, or use `paddle-ext add`.")
    name = folder.name
    package = Package(folder / "src" / name, prefix=name.removesuffix("_ops"))
    if fault := _fault(name, package.prefix):
        raise UsageError(f"{quote(name)} cannot name a package: {fault}.")
    with writing() as writer:
        for template, place in _FILES.items():
            path = folder / place.format(name=name)
            writer.render(path, f"new/{template}", name=name, prefix=package.prefix)
        writer.write(package.folder / "py.typed", "")
        writer.write(package.stub, hints.from_specs(package.specs(), package.prefix))
    return writer.written


def _fault(name: str, prefix: str) -> str | None:
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name):
        return "use lower-case letters, digits and single underscores, as in my_ops"
    if keyword.iskeyword(name):
        return "it is a keyword of Python"
    if name in sys.stdlib_module_names or name == "paddle" or _is_other_module(name):
        return "Python has a module of that name"
    if prefix == "ext":
        return "its ops would have the prefix 'ext', which is paddle_ext's"
    if is_misrouted(prefix):
        return MISROUTED
    return None


def _is_other_module(name: str) -> bool:
    """An earlier package of ops may be started afresh."""
    spec = importlib.util.find_spec(name)
    return bool(spec and spec.origin and package_in(Path(spec.origin).parent) is None)
