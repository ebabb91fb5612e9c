"""Writes the pages of docs/reference that follow from the code."""

from __future__ import annotations

import argparse
import ast
import dataclasses
import enum
import inspect
import itertools
import re
import textwrap
import typing
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from paddle.optimizer import Optimizer

import paddle_ext
from paddle_ext._paddle.patches import PATCHES
from paddle_ext.passes.tracing.report import Reports
from paddle_ext_codegen import cli
from paddle_ext_codegen.check.library import load_library
from paddle_ext_codegen.package.reference import render

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "docs" / "reference"
WIDTH = 90  # of a signature on one line


def ops() -> Iterator[str]:
    yield "# Ops"
    yield (
        "Look up an op here when you meet it in a program, or want to call it yourself. These are\n"
        "all the ops that `import paddle_ext` registers, from `ops.yaml`. Call only those that\n"
        "the [Python API](api.md) lists. [Op specs](op-spec.md) explains the notation."
    )
    yield render(load_library([ROOT / "ops.yaml"]), "ext").rstrip()


def patches() -> Iterator[str]:
    yield "# What we change in Paddle"
    yield (
        "Use this page to find out whether paddle_ext has a hand in something that Paddle does.\n"
        "It wraps or replaces the functions below, in the running process only. A program that\n"
        "uses none of our ops gets the same results as before, apart from the faults that a row\n"
        "names and the random numbers under `LazyGuard`. `paddle-ext doctor` prints the same\n"
        "list. A name starts with its module or class, and a name without a dot is in C++."
    )
    for when, group in itertools.groupby(PATCHES, lambda patch: patch.when):
        yield f"## {when}"
        rows = ([", ".join(f"`{name}`" for name in p.targets.split()), p.why] for p in group)
        yield table(["What is changed", "Why"], rows)


def commands() -> Iterator[str]:
    yield "# Command line"
    yield (
        "The `paddle-ext` command builds paddle_ext, checks a machine, and creates and builds\n"
        "[packages of ops](packages.md). This page shows the help of each of its commands."
    )
    (found,) = (a for a in cli._parser()._actions if isinstance(a, argparse._SubParsersAction))
    for entry in found._choices_actions:
        parser, summary = found.choices[entry.dest], str(entry.help)
        yield f"## {parser.prog}"
        yield f"{summary[0].upper()}{summary[1:]}."
        # The help's own layout depends on the terminal and on the version of Python.
        usage = " ".join(parser.format_usage().split()[1:]).replace(" [-h]", "")
        yield code(usage)
        if arguments := [action for action in parser._actions if action.dest != "help"]:
            yield table(["Argument", "Meaning"], map(argument_row, arguments))


def argument_row(action: argparse.Action) -> list[str]:
    written = f"{', '.join(action.option_strings)} {action.metavar or ''}".strip()
    return [f"`{written}`", action.help or ""]


def api() -> Iterator[str]:
    yield "# Python API"
    yield (
        "Look up a function's arguments here. The page lists everything that is public, from the\n"
        "signatures and docstrings that `help()` shows too. The other reference pages have the\n"
        "details and the limits of each feature."
    )
    inner = [m for name in paddle_ext.__all__ if inspect.ismodule(m := getattr(paddle_ext, name))]
    public = []
    for module in (paddle_ext, *inner):
        yield f"## {module.__name__}"
        yield next(docstring(module))  # the rest may be for maintainers
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                public.append(value)
                yield from describe(name, value)
    yield "## Results"
    yield "The functions above return these classes. You never import or create one yourself."
    for result in dict.fromkeys(r for value in (Reports, *public) for r in records_in(value)):
        if result not in public:
            yield from describe(result.__name__, result)


def is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) or hasattr(value, "_fields")


def records_in(value: Any) -> Iterator[type]:
    """Our dataclasses and named tuples that a function returns, or that a type is made of."""
    parts: Iterable[Any] = typing.get_args(value)
    if inspect.isfunction(value):
        parts = [typing.get_type_hints(value).get("return")]
    elif is_record(value):
        yield value
        parts = typing.get_type_hints(value).values()
    for part in parts:
        yield from records_in(part)


def describe(name: str, value: Any) -> Iterator[str]:
    yield f"{'####' if '.' in name else '###'} {name}"
    if isinstance(value, tuple):
        yield ", ".join(f"`{item!r}`" for item in value)
        return
    if is_record(value) or isinstance(value, enum.EnumMeta):
        yield code("\n".join(fields(value)))
    elif inspect.isfunction(value) or (inspect.isclass(value) and issubclass(value, Optimizer)):
        yield code(signature(name.rpartition(".")[2], value))  # users create no other class
    yield from docstring(value)
    if inspect.isclass(value) and not is_record(value):
        ours = [base for base in value.__mro__ if base.__module__.startswith("paddle_ext")]
        for member in sorted({key for base in ours for key in vars(base) if key[0] != "_"}):
            found = inspect.getattr_static(value, member)
            if inspect.isfunction(found) or isinstance(found, property):
                yield from describe(f"{name}.{member}", found)


def fields(record: Any) -> Iterator[str]:
    """As the class declares them, with their comments."""
    if issubclass(record, enum.Enum):
        yield from (f"{name} = {member.value}" for name, member in record.__members__.items())
        return
    source = inspect.getsource(record)
    for node in ast.iter_child_nodes(ast.parse(source).body[0]):
        if isinstance(node, ast.AnnAssign):
            comment = "".join(source.splitlines()[node.lineno - 1].partition("  # ")[1:])
            yield f"{ast.unparse(node.target)}: {hint(ast.unparse(node.annotation))}{comment}"


def signature(name: str, function: Callable[..., Any]) -> str:
    found = inspect.signature(function)
    written: list[str] = []
    for p in found.parameters.values():
        if p.name == "self":
            continue
        if p.kind is p.KEYWORD_ONLY and not any(other[0] == "*" for other in written):
            written.append("*")
        text = str(p.replace(annotation=p.empty, default=p.empty))
        if p.annotation not in (p.empty, "Any"):
            text += f": {hint(p.annotation)}"
        equals = " = " if ":" in text else "="
        if isinstance(p.default, enum.Enum):
            text += f"{equals}{type(p.default).__name__}.{p.default.name}"
        elif p.default is not p.empty:
            text += f"{equals}{p.default!r}"
        written.append(text)
    if count := sum(p.kind is p.POSITIONAL_ONLY for p in found.parameters.values()):
        written.insert(count, "/")
    returns = found.return_annotation
    result = "" if returns in (found.empty, "None", "Any") else f" -> {hint(returns)}"
    line = f"{name}({', '.join(written)}){result}"
    lines = [f"{name}(", *(f"    {text}," for text in written), f"){result}"]
    return line if len(line) <= WIDTH else "\n".join(lines)


def hint(annotation: str) -> str:
    """Without the modules that its names come from."""
    return re.sub(r"\b[a-z_]\w*\.", "", annotation)


def docstring(value: Any) -> Iterator[str]:
    """Turns the sections of a docstring in Google's style into tables and sentences."""
    text = inspect.cleandoc(value.__doc__ or "")
    if is_record(value) and text.startswith(f"{value.__name__}("):  # which Python made up
        return
    for paragraph in filter(None, text.split("\n\n")):
        title, _, body = paragraph.partition(":\n")
        body = textwrap.dedent(body)
        if title in ("Args", "Attributes", "Raises"):
            kind = {"Args": "Argument", "Attributes": "Attribute"}.get(title, title)
            entries = (entry.partition(": ") for entry in re.split(r"\n(?=\S)", body))
            yield table([kind, "Meaning"], ([f"`{key}`", meaning] for key, _, meaning in entries))
        else:
            yield f"**Returns:** {body}" if title == "Returns" else paragraph


def code(text: str) -> str:
    return f"```text\n{text}\n```"


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = ([" ".join(cell.split()).replace("|", "\\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


PAGES = {"api.md": api, "commands.md": commands, "ops.md": ops, "patches.md": patches}


def current(name: str) -> str:
    notice = "<!-- Generated by `python tools/reference.py`. Edit the code, not this page. -->"
    return "\n\n".join([notice, *PAGES[name]()]) + "\n"


if __name__ == "__main__":
    for page in PAGES:
        (FOLDER / page).write_text(current(page), encoding="utf-8")
