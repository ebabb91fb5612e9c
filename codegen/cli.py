"""The `paddle-ext` command."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from . import generate
from .builder import BuildError, ensure_built
from .errors import SpecError
from .library import resolve_library
from .reader import read_specs


def _check(args: argparse.Namespace) -> None:
    specs = read_specs(args.specs)
    if not args.syntax_only:
        resolve_library(specs)
    print(f"{len(specs)} ops, no problems")


def _generate(args: argparse.Namespace) -> None:
    library = resolve_library(read_specs(args.specs))
    generate.write(generate.render(library, args.prefix), args.output)


def _build(_: argparse.Namespace) -> None:
    print(ensure_built())


def _prefix(text: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9_]*", text):
        raise argparse.ArgumentTypeError(f"'{text}' is not a lower-case identifier")
    return text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="paddle-ext", description="Generate and build Paddle ops."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    check = commands.add_parser("check", help="report the mistakes in op specs")
    check.add_argument("specs", nargs="+", type=Path, metavar="SPEC")
    check.add_argument(
        "--syntax-only", action="store_true", help="check grammar, keys and types; resolve no name"
    )
    check.set_defaults(run=_check)

    render = commands.add_parser("generate", help="write the C++ and Python for op specs")
    render.add_argument("specs", nargs="+", type=Path, metavar="SPEC")
    render.add_argument("-o", "--output", required=True, type=Path, metavar="DIR")
    render.add_argument(
        "--prefix", default="ext", type=_prefix, help="ops register as PREFIX_NAME (default: ext)"
    )
    render.set_defaults(run=_generate)

    build = commands.add_parser("build", help="compile paddle_ext for the installed Paddle")
    build.set_defaults(run=_build)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        args.run(args)
    except SpecError as failure:
        print(failure, file=sys.stderr)
        return 1
    except (BuildError, OSError) as failure:
        print(f"paddle-ext: {failure}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
