"""The `paddle-ext` command."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from .errors import SpecError

# Each command imports what it needs, so that it starts at once.


def _check(args: argparse.Namespace) -> int:
    if args.syntax_only:
        from .reader import read_specs

        count = len(read_specs(args.specs))
    else:
        from .library import load_library

        count = len(load_library(args.specs).ops)
    print(f"{count} op{'s' * (count != 1)}, no problems")
    return 0


def _generate(args: argparse.Namespace) -> int:
    from . import generate
    from .library import load_library

    generate.write(generate.render(load_library(args.specs), args.prefix), args.output)
    return 0


def _build(_: argparse.Namespace) -> int:
    from .builder import ensure_built

    print(ensure_built())
    return 0


def _doctor(_: argparse.Namespace) -> int:
    from .doctor import report

    return 0 if report() else 1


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

    doctor = commands.add_parser("doctor", help="check this machine, and say how to mend it")
    doctor.set_defaults(run=_doctor)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        status: int = args.run(args)
    except SpecError as failure:
        print(failure, file=sys.stderr)
        return 1
    except (ImportError, OSError) as failure:  # a BuildError is an ImportError
        print(f"paddle-ext: {failure}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
