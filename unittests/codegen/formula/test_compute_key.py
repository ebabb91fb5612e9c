"""An entry with `compute` becomes an op and its backward op, or gets an error."""

import pytest

from paddle_ext_codegen.check.library import load_library
from paddle_ext_codegen.emit.generate import render
from paddle_ext_codegen.spec.errors import SpecError

ENTRY = """\
- op : scaled
  args : (Tensor x, Tensor y, float by = 2.0f)
  output : Tensor(out)
  compute : |
    product = x * y
    out = exp(product) * by
"""


def load(folder, text):
    (folder / "ops.yaml").write_text(text)
    return load_library([folder / "ops.yaml"])


def test_both_ops_are_pure_and_have_every_dtype_on_both_devices(tmp_path):
    backward, forward = load(tmp_path, ENTRY).ops
    assert (forward.name, backward.name) == ("scaled", "scaled_grad")
    for op in (forward, backward):
        assert (op.tag, op.on_gpu, len(op.dtypes)) == ("pure", True, 4)
    assert [(s.name, s.if_wanted) for s in backward.outputs] == [("x_grad", True), ("y_grad", True)]


def test_an_edit_to_the_arithmetic_changes_no_source_that_includes_paddle(tmp_path):
    before, after = (render(load(tmp_path, ENTRY.replace("exp", f)), "my") for f in ("exp", "sin"))
    assert {name for name in before if before[name] != after[name]} == {"formulas.h", "ops.py"}
    assert "const auto product = x * y;" in after["formulas.h"]


@pytest.mark.parametrize(
    "key",
    [
        "kernel : {func : scaled}",
        "infer_meta : {func : UnchangedInferMeta}",
        "backward : scaled_grad",
        "optional : y",
        "inplace : (x -> out)",
        "invoke : other(x)",
        "sharding : x(*a), y(*a) -> out(*a)",
        "data_transform : {skip_transform : x}",
    ],
)
def test_a_key_that_the_formula_decides_is_refused_at_its_line(tmp_path, key):
    with pytest.raises(SpecError, match=f":7: error: .*'compute' cannot have '{key.split()[0]}'"):
        load(tmp_path, f"{ENTRY}  {key}\n")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Tensor y", "Tensor[] y", "a formula has no lists"),
        ("float by", "float x_grad", "names the gradient of 'x'"),
        ("scaled", "scaled_", "cannot work in place"),
        ("  compute", "  tags : random\n  compute", "always pure"),
        ("Tensor y", ", ".join(f"Tensor y{i}" for i in range(15)), "at most 32 tensors"),
        ("exp(", "exq(", r":6: error: unknown function 'exq'"),
    ],
)
def test_what_a_formula_cannot_be_is_refused(tmp_path, old, new, message):
    with pytest.raises(SpecError, match=message):
        load(tmp_path, ENTRY.replace(old, new))
