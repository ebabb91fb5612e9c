"""A YAML file as nodes that keep their lines. Every scalar stays a string, so `on` is a name."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import yaml

from .errors import Location, SpecError, error, unknown
from .model import Text


@dataclass(frozen=True)
class Node:
    raw: yaml.Node
    file: str

    @property
    def where(self) -> Location:
        return Location(self.file, self.raw.start_mark.line + 1)

    @property
    def is_scalar(self) -> bool:
        return isinstance(self.raw, yaml.ScalarNode)

    def text(self) -> Text:
        if not self.is_scalar:
            raise self._expected("text")
        return Text(self.where, self.raw.value)

    def locate(self, offset: int) -> Location:
        """The place of a character of the scalar, which may have been folded from several lines."""
        start, end = self.raw.start_mark, self.raw.end_mark
        before = len("".join(self.raw.value[:offset].split()))
        lines = (start.buffer or "")[start.pointer : end.pointer].splitlines()
        for number, line in enumerate(lines, start.line + 1):
            before -= len("".join(line.split()))
            if before < 0:
                return Location(self.file, number)
        return Location(self.file, end.line + 1)

    def items(self) -> list[Node]:
        if not isinstance(self.raw, yaml.SequenceNode):
            raise self._expected("a list")
        return [Node(item, self.file) for item in self.raw.value]

    def fields(self, known: Collection[str] | None = None) -> dict[str, Node]:
        if not isinstance(self.raw, yaml.MappingNode):
            raise self._expected("`key : value` lines")
        fields: dict[str, Node] = {}
        for raw_key, value in self.raw.value:
            key = Node(raw_key, self.file).text()
            if key.value in fields:
                raise error(key.where, f"duplicate key '{key.value}'")
            if known is not None and key.value not in known:
                raise error(key.where, unknown("key", key.value, known))
            fields[key.value] = Node(value, self.file)
        return fields

    def _expected(self, kind: str) -> SpecError:
        if self.is_scalar:
            found = f"'{self.raw.value}'" if self.raw.value else "nothing"
        else:
            found = "a list" if isinstance(self.raw, yaml.SequenceNode) else "a mapping"
        return error(self.where, f"expected {kind}, found {found}")


def load(path: Path) -> Node:
    file = str(path)
    text = _read(path)
    try:
        root = yaml.compose(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as failure:
        mark = failure.problem_mark or failure.context_mark
        message = " ".join(filter(None, [failure.context, failure.problem]))
        raise error(Location(file, mark.line + 1 if mark else 1), message) from None
    except yaml.reader.ReaderError as failure:
        line = text.count("\n", 0, failure.position) + 1
        raise error(
            Location(file, line), f"character {failure.character:#x} is not allowed"
        ) from None
    except RecursionError:
        raise error(Location(file, 1), "the file is nested too deeply") from None
    if root is None:
        raise error(Location(file, 1), "the file declares no op")
    return Node(root, file)


def _read(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as failure:
        raise error(Location(str(path), 1), f"cannot read the file: {failure.strerror}") from None
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as failure:
        line = data.count(b"\n", 0, failure.start) + 1
        raise error(Location(str(path), line), "the file is not UTF-8; save it as UTF-8") from None
