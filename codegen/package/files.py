"""Writes new files from templates: all of them or none, and never over an existing one."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ..check.generated_names import in_python
from ..emit.generate import make_folder, templates_in
from . import UsageError


class Writer:
    def __init__(self, undo: ExitStack) -> None:
        self.written: list[Path] = []
        self._undo = undo
        self._templates = templates_in(Path(__file__).with_name("templates"))
        self._templates.filters.update(python=in_python, yaml=_yaml_scalar)

    def render(self, path: Path, template: str, **context: object) -> None:
        self.write(path, self._templates.get_template(f"{template}.j2").render(context))

    def write(self, path: Path, text: str) -> None:
        make_folder(path.parent, self._undo)
        try:
            file = path.open("x", encoding="utf-8")
        except FileExistsError:
            raise UsageError(f"{path} exists already, so nothing was written") from None
        self._undo.callback(path.unlink)
        with file:
            file.write(text)
        self.written.append(path)


def _yaml_scalar(text: str) -> str:
    """In quotes, if a default's text would end a plain value."""
    return json.dumps(text, ensure_ascii=False) if ": " in text or " #" in text else text


@contextmanager
def writing() -> Iterator[Writer]:
    with ExitStack() as undo:
        yield Writer(undo)
        undo.pop_all()
