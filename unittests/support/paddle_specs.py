"""Paddle's own op specs: beside the checkout, or where PADDLE_EXT_PADDLE_SPECS says."""

import functools
import os
from pathlib import Path

import pytest

from paddle_ext_codegen.check.library import resolve_library
from paddle_ext_codegen.spec.errors import SpecError
from paddle_ext_codegen.spec.reader import Reading, read_specs
from support import ROOT

_NAMED = os.environ.get("PADDLE_EXT_PADDLE_SPECS")
FOLDER = Path(_NAMED or ROOT.parent / "shared" / "paddle-yaml")
needs_paddle_specs = pytest.mark.skipif(
    not (_NAMED or FOLDER.is_dir()), reason=f"needs Paddle's own specs in {FOLDER}"
)


DYGRAPH_AND_STATIC = ("ops.yaml", "backward.yaml")


@functools.cache
def entries(files=DYGRAPH_AND_STATIC):
    paths = [FOLDER / name for name in files if (FOLDER / name).exists()]
    return {spec.name: spec for spec in read_specs(paths)}


def with_dependencies(names, files=DYGRAPH_AND_STATIC):
    """The entries of these ops, of their derivatives, and of the ops that any of them invokes."""
    found, wanted = {}, list(names)
    while wanted:
        name = wanted.pop()
        if name in found or name not in entries(files):
            continue
        spec = found[name] = entries(files)[name]
        wanted += [spec.backward.value] if spec.backward else []
        wanted += [spec.invoke.value.partition("(")[0].strip()] if spec.invoke else []
    return list(found.values())


def survey():
    """The library of each forward op that generates, and the errors of each that does not."""
    libraries, errors = {}, {}
    for name in (name for name, spec in entries().items() if not spec.forward):
        try:
            libraries[name] = resolve_library(Reading(list(with_dependencies([name]))))
        except SpecError as failure:
            errors[name] = [p.message for p in failure.problems if p.severity == "error"]
    return libraries, errors
