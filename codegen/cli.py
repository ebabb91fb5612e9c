"""The `paddle-ext` command."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .package import UsageError
from .spec.errors import SpecError

# Each command imports what it needs, so that it starts at once.


def _check(args: argparse.Namespace) -> int:
    from .builder.package import find_package
    from .check.library import load_library
    from .spec.reader import read_specs

    specs: list[Path] = []
    for path in args.specs:
        specs += find_package(path).specs() if path.is_dir() else [path]
    library = None if args.syntax_only else load_library(specs)
    count = len(library.ops if library else read_specs(specs))
    verdict = "no problems"
    if library and (warnings := library.warnings):
        print(*warnings, sep="\n", file=sys.stderr)
        verdict = f"{len(warnings)} warning{'s' * (len(warnings) != 1)}"
    print(f"{count} op{'s' * (count != 1)}, {verdict}")
    return 0


def _generate(args: argparse.Namespace) -> int:
    from .check.library import load_library, prefix_warnings
    from .emit import generate

    library = load_library(args.specs)
    for warning in (*library.warnings, *prefix_warnings(library, args.prefix)):
        print(warning, file=sys.stderr)
    generate.write(generate.render(library, args.prefix), args.output)
    return 0


def _new(args: argparse.Namespace) -> int:
    from .package.new import create

    print(*create(args.folder), sep="\n")
    return 0


def _add(args: argparse.Namespace) -> int:
    from .builder.package import find_package
    from .package.add import add, add_for_translation

    package = find_package(args.package)
    if args.translation_only:
        print(*add_for_translation(package, args.signature), sep="\n")
    else:
        print(*add(package, args.signature, not args.no_backward), sep="\n")
    return 0


def _build(args: argparse.Namespace) -> int:
    from .builder import ensure_built
    from .builder.package import ensure_package_built, find_package

    print(ensure_package_built(find_package(args.folder)).parent if args.folder else ensure_built())
    return 0


def _reference(args: argparse.Namespace) -> int:
    from .builder.package import find_package
    from .check.library import load_library
    from .package.reference import render

    package = find_package(args.folder)
    page = render(load_library(package.specs()), package.prefix)
    print(f"# The ops of {package.name}\n\n{page}", end="")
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
    package: dict[str, Any] = {"type": Path, "metavar": "FOLDER"}
    here = {**package, "default": ".", "help": "the package (default: .)"}

    def command(run: Callable[[argparse.Namespace], int], summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(run.__name__.lstrip("_"), help=summary)
        added.set_defaults(run=run)
        return added

    new = command(_new, "create a package with one working op")
    new.add_argument("folder", type=Path, metavar="PACKAGE", help="a new folder, such as my_ops")

    add = command(_add, "start another op in a package")
    add.add_argument(
        "signature", metavar="SIGNATURE", help='such as "shift(Tensor x, float by) -> Tensor(out)"'
    )
    add.add_argument("--package", **here)
    add.add_argument("--no-backward", action="store_true", help="the op has no gradient")
    add.add_argument(
        "--translation-only",
        action="store_true",
        help="declare an op of Paddle's old IR with no kernel, and test its translation",
    )

    check = command(_check, "report the mistakes in op specs")
    check.add_argument(
        "specs", nargs="+", type=Path, metavar="SPEC", help="a YAML file of ops, or a package"
    )
    check.add_argument(
        "--syntax-only", action="store_true", help="check grammar, keys and types; resolve no name"
    )

    render = command(_generate, "write the C++ and Python for op specs")
    render.add_argument("specs", nargs="+", type=Path, metavar="SPEC", help="a YAML file of ops")
    render.add_argument(
        "-o", "--output", required=True, type=Path, metavar="DIR", help="the folder to write"
    )
    render.add_argument(
        "--prefix",
        default="ext",
        type=_prefix,
        metavar="PREFIX",
        help="ops register as PREFIX_NAME (default: ext)",
    )

    build = command(_build, "compile paddle_ext for the installed Paddle")
    build.add_argument("folder", nargs="?", **package, help="a package to compile too")

    reference = command(_reference, "print a package's op reference")
    reference.add_argument("folder", nargs="?", **here)

    command(_doctor, "check this machine, and say how to mend it")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        status: int = args.run(args)
    except SpecError as failure:
        print(failure, file=sys.stderr)
        return 1
    except (ImportError, OSError, UsageError) as failure:  # a BuildError is an ImportError
        print(f"paddle-ext: {failure}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
