"""docs/ops.md, which is generated from ops.yaml."""

import runpy

from support import ROOT
from support.specs import SPEC

from paddle_ext_codegen.check.library import load_library
from paddle_ext_codegen.package.reference import render

reference = runpy.run_path(str(ROOT / "tools" / "op_reference.py"))


def test_reference_is_current():
    page = reference["PAGE"].read_text("utf-8")
    assert page == reference["current"](), "run `python tools/op_reference.py`"


def test_reference_states_what_the_spec_does(tmp_path):
    docs = '  arg_docs :\n    by : "Either | or,\\nin two lines."\n  backward :'
    (tmp_path / "ops.yaml").write_text(SPEC.replace("  backward :", docs))
    lines = render(load_library([tmp_path / "ops.yaml"]), "my").splitlines()
    assert {
        "- **PIR:** `pd_op.my_shift`",
        "- **Gradient:** `pd_op.my_shift_grad`, for `x`",
        "- **Checks:** `by > 0`",
        "| `by` | `float` | `1.0` | Either \\| or, in two lines. |",
        "| `out` | `Tensor` | `like(x)` |",
    } <= set(lines)
