"""The pages of docs/reference that tools/reference.py generates."""

import re
import runpy

import pytest
from support import ROOT, public_api
from support.modes import needs_paddle3
from support.specs import SPEC

from paddle_ext_codegen.check.library import load_library
from paddle_ext_codegen.package.reference import render

FOLDER = ROOT / "docs" / "reference"


@needs_paddle3("the passes are among what it describes")
@pytest.mark.parametrize("name", ["api.md", "commands.md", "ops.md", "patches.md"])
def test_page_is_current(name):
    current = runpy.run_path(str(ROOT / "tools" / "reference.py"))["current"](name)
    assert (FOLDER / name).read_text("utf-8") == current, "run `python tools/reference.py`"


@needs_paddle3("the passes are among them")
def test_no_public_name_or_flag_is_missing():
    documented, module = set(), ""
    api = (FOLDER / "api.md").read_text("utf-8")
    for level, name in re.findall(r"^(##+) (\S+)$", api, re.MULTILINE):
        if level == "##":
            module = name
        documented.add(name if module in (name, "Results") else f"{module}.{name}")
    for section in (FOLDER / "commands.md").read_text("utf-8").split("\n## ")[1:]:
        command = section.partition("\n")[0]
        flags = re.findall(r"(?<![\w-])--?[a-z][\w-]*", section)
        documented |= {command, *(f"{command} {flag}" for flag in flags)}
    public = {name for name in public_api.describe() if not name.startswith("pd_op.")}
    assert public - documented == set()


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
