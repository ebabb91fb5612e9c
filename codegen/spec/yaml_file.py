"""Loads a YAML file as nodes, within limits that keep a hostile one harmless."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from yaml.reader import Reader, ReaderError

from .errors import Location, SpecError, error, quote
from .yaml_nodes import Mapping, Node, Scalar, Sequence

MAX_FILE_BYTES = 1 << 20
MAX_EXPANDED_SIZE = 2 << 20  # characters of values, and one for each node
MAX_VALUE_LENGTH = 16384
MAX_ITEMS = 256  # in any list but that of the ops
MAX_DEPTH = 16

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)  # libyaml is ten times as fast
_LINE_BREAK = re.compile("\r\n|[\n\r\x85\u2028\u2029]")  # as YAML counts lines
_TOO_DEEP = f"nesting is over the limit of {MAX_DEPTH} levels; remove some brackets"
_QUOTING = "quote a value that holds `: ` or ` #`, or starts with a symbol"


def load(path: Path) -> Node:
    text = _read(path)
    composer = _Composer(path, text)
    try:
        return composer.compose(yaml.parse(text, _LOADER))
    except ReaderError as failure:
        where = composer.after(text.partition(chr(failure.character))[0])
        message = f"character {failure.character:#x} is not allowed; remove it, and save as UTF-8"
        raise error(where, message) from None
    except yaml.MarkedYAMLError as failure:
        raise composer.explain(failure) from None
    except (ValueError, OverflowError):  # an escape beyond Unicode, without libyaml
        raise error(composer.at(0, 0), "the file has an invalid escape; remove it") from None


def _read(path: Path) -> str:
    start = Location(str(path), 1)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as failure:
        raise error(start, f"cannot read the file: {failure.strerror}; check the path") from None
    if len(data) > MAX_FILE_BYTES:
        raise error(
            start, f"the file is over the limit of {MAX_FILE_BYTES >> 20} MiB; split it in several"
        )
    try:
        text: str = _Decoder(data).buffer[:-1]  # it adds a zero
    except ReaderError as failure:
        before = data[: failure.position].decode(failure.encoding)
        where = _Composer(path, data.decode(failure.encoding, "replace")).after(before)
        raise error(where, "the file is not UTF-8; save it as UTF-8") from None
    return text.lstrip("\ufeff")


class _Decoder(Reader):
    """PyYAML's own decoding, for the lines that messages show."""

    def check_printable(self, data: str) -> None:
        """Left to the parser, by when there are lines to point at."""


class _Composer:
    """Builds nodes from the parser's events. PyYAML's own composers recurse without a limit."""

    def __init__(self, path: Path, text: str) -> None:
        self._file = str(path)
        self._lines = _LINE_BREAK.split(text)
        self._size = 0
        self._anchors: dict[str, tuple[Node, int, int]] = {}  # with its size and height

    def at(self, line: int, column: int) -> Location:
        line = min(line, len(self._lines) - 1)
        return Location(self._file, line + 1, column, self._lines[line])

    def after(self, text: str) -> Location:
        lines = _LINE_BREAK.split(text)
        return self.at(len(lines) - 1, len(lines[-1]))

    def compose(self, stream: Iterable[Any]) -> Node:
        events = iter(stream)
        starts = (event for event in events if isinstance(event, yaml.NodeEvent))
        documents = (self._node(start, events, 0)[0] for start in starts)
        filled = (node for node in documents if not isinstance(node, Scalar) or node.value)
        root = next(filled, None)
        if root is None:
            raise error(self.at(0, 0), "the file declares no op; start one with `- op : name`")
        if second := next(filled, None):
            raise error(second.where, "a second YAML document starts here; remove the `---` above")
        return root

    def _node(self, event: Any, events: Iterable[Any], depth: int) -> tuple[Node, int]:
        """The node that starts with `event`, and the levels of nesting in it."""
        where = self.at(event.start_mark.line, event.start_mark.column)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(str(event.anchor), where, depth)
        if event.tag is not None:
            raise error(where, f"YAML tag {quote(event.tag)} has no meaning here; {_QUOTING}")
        size_before, height = self._size, 0
        node: Node
        if isinstance(event, yaml.ScalarEvent):
            node = self._scalar(event, where)
        else:
            _limit_depth(depth + 1, where)
            is_list = isinstance(event, yaml.SequenceStartEvent)
            children: list[Node] = []
            for inner in events:
                if isinstance(inner, yaml.CollectionEndEvent):
                    break
                child, below = self._node(inner, events, depth + 1)
                children.append(child)
                height = max(height, below)
            if depth:
                limit_items(len(children) if is_list else len(children) // 2, where)
            node = Sequence(where, children) if is_list else Mapping(where, children)
            height += 1
        self._size += 1
        if event.anchor is not None:
            self._anchors[event.anchor] = (node, self._size - size_before, height)
        return node, height

    def _scalar(self, event: Any, where: Location) -> Scalar:
        if len(event.value) > MAX_VALUE_LENGTH:
            raise error(
                where, f"this value is over the limit of {MAX_VALUE_LENGTH} characters; shorten it"
            )
        if not event.value.isascii() and re.search("[\ud800-\udfff]", event.value):
            raise error(where, "this value escapes half a character; write the character itself")
        self._size += len(event.value)
        spans = None
        if (last := event.end_mark.line) != event.start_mark.line:
            spans = [self.at(line, 0) for line in range(where.line, last + 1)]
            if event.style not in ("|", ">"):
                spans.insert(0, where)
        return Scalar(where, event.value, spans)

    def _alias(self, name: str, where: Location, depth: int) -> tuple[Node, int]:
        if name not in self._anchors:
            raise error(where, f"no finished value above is marked {quote('&' + name)}; {_QUOTING}")
        node, size, height = self._anchors[name]
        self._size += size
        if self._size > MAX_EXPANDED_SIZE:
            raise error(
                where,
                f"aliases expand the file past the limit of {MAX_EXPANDED_SIZE >> 20} MiB; "
                "use fewer of them",
            )
        _limit_depth(depth + height, where)
        return node, height

    def explain(self, failure: yaml.MarkedYAMLError) -> SpecError:
        context = failure.context or ""
        # What was left open is a better place than the point where the parser gave up.
        opened = any(word in context for word in ("flow", "quoted", "simple key"))
        mark = (failure.context_mark if opened else None) or failure.problem_mark
        where = self.at(mark.line, mark.column) if mark else self.at(0, 0)
        if "nesting depth" in str(failure.problem):  # libyaml looks ahead, and has a limit too
            return error(where, _TOO_DEEP)
        if "\t" in where.source[: where.column + 1]:
            fix = "indent with spaces, not tabs"
        elif where.source.startswith("```"):
            fix = "remove this Markdown fence"
        elif "simple key" in context:
            fix = "write `key : value`, or indent a line that continues a value"
        elif opened:
            fix = "close the bracket or quote, or put the whole value in quotes"
        else:
            fix = f"check the indentation and the line above, and {_QUOTING}"
        return error(where, f"invalid YAML: {f'{failure.problem} {context}'.strip()}; {fix}")


def limit_items(count: int, where: Location) -> None:
    if count > MAX_ITEMS:
        raise error(where, f"this list is over the limit of {MAX_ITEMS} items; shorten it")


def _limit_depth(depth: int, where: Location) -> None:
    if depth > MAX_DEPTH:
        raise error(where, _TOO_DEEP)
