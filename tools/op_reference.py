"""Writes docs/ops.md from ops.yaml."""

from __future__ import annotations

from pathlib import Path

from paddle_ext_codegen.check.library import load_library
from paddle_ext_codegen.package.reference import render

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "ops.md"

INTRODUCTION = """\
<!-- Generated from ops.yaml by `python tools/op_reference.py`. Edit the spec, not this page. -->
# Op reference

The ops that `import paddle_ext` registers, as they appear in programs. Only the functions that
`paddle_ext` and its public modules export are supported. [Op specs](op-spec.md) has the notation.
"""


def current() -> str:
    return f"{INTRODUCTION}\n{render(load_library([ROOT / 'ops.yaml']), 'ext')}"


if __name__ == "__main__":
    PAGE.write_text(current(), encoding="utf-8")
