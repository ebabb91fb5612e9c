"""Reading specs as Paddle's developers write them."""

import os
from pathlib import Path

import pytest
import yaml
from support import ROOT
from support.specs import DIALECT, SPEC, assert_prints_back

from paddle_ext_codegen import document
from paddle_ext_codegen.cli import main
from paddle_ext_codegen.library import load_library
from paddle_ext_codegen.reader import read_specs

PLUGIN_SPEC = ROOT / "unittests" / "plugin" / "ops.yaml"


@pytest.fixture
def dialect(tmp_path):
    (tmp_path / "dialect.yaml").write_text(DIALECT)
    return tmp_path / "dialect.yaml"


def test_syntax_only_resolves_no_name(dialect, capsys):
    assert main(["check", "--syntax-only", str(dialect)]) == 0
    assert capsys.readouterr().out == "4 ops, no problems\n"


def test_unusual_spellings_keep_their_meaning(dialect):
    braid, _, label, discard = read_specs([dialect])
    assert [(p.key, p.value) for p in braid.inplace] == [("warp", "cloth"), ("wefts", "ends")]
    assert [(t.name, t.size) for t in braid.signature.outputs] == [
        ("cloth", None),
        ("ends", "most - knots + 1"),
        ("scraps", None),
        ("out", None),
    ]
    settings = {setting.key: setting.value for setting in braid.unsupported}
    assert settings["interfaces"] == "textile::First, textile::Second"
    assert settings["support_tensor"] == ("turns", "picks")
    assert label.signature.outputs[0].kind == "StringTensor"
    assert discard.signature.outputs == ()


def test_what_cannot_be_honoured_is_named(dialect, capsys):
    assert main(["check", str(dialect)]) == 1
    refusals = [line for line in capsys.readouterr().err.split("\n") if "not supported" in line]
    expected = """composite interfaces invoke view support_dygraph_mode support_tensor python_api
        infer_meta.spmd_rule infer_meta.local_shape infer_meta.global_shape kernel.func kernel.param
        kernel.backend kernel.force_backend kernel.layout kernel.data_type @StringTensor IntArray
        data_transform.support_trans_dtype textile::BraidInferMeta"""
    assert [key for key in expected.split() if f"'{key}'" not in "".join(refusals)] == []


def test_asking_for_dygraph_is_honoured(tmp_path):
    (tmp_path / "ops.yaml").write_text(SPEC + "  support_dygraph_mode : true\n")
    assert main(["check", str(tmp_path / "ops.yaml")]) == 0


def test_specs_print_back(dialect, tmp_path):
    for path in (dialect, PLUGIN_SPEC, ROOT / "ops.yaml"):
        assert_prints_back(path, tmp_path / "printed.yaml")


def test_yaml_without_libyaml_reads_the_same(dialect, monkeypatch):
    expected = read_specs([dialect, PLUGIN_SPEC])
    monkeypatch.setattr(document, "_LOADER", yaml.BaseLoader)
    assert read_specs([dialect, PLUGIN_SPEC]) == expected


def test_alias_means_its_anchor(tmp_path):
    (tmp_path / "plain.yaml").write_text(SPEC)
    aliased = SPEC.replace("op : shift\n", "op : &s shift\n").replace("c : shift\n", "c : *s\n")
    (tmp_path / "aliased.yaml").write_text(aliased)
    assert "*s" in aliased
    assert read_specs([tmp_path / "aliased.yaml"]) == read_specs([tmp_path / "plain.yaml"])


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_files_mean_the_same(tmp_path, encoding, newline):
    path = tmp_path / "with space é.yaml"
    text = "# 算子 🙂\n" + PLUGIN_SPEC.read_text("utf-8")
    path.write_bytes(text.replace("\n", newline).encode(encoding))
    assert read_specs([path]) == read_specs([PLUGIN_SPEC])


@pytest.mark.skipif(
    not os.environ.get("PADDLE_EXT_PADDLE_SPECS"),
    reason="PADDLE_EXT_PADDLE_SPECS names no folder with Paddle's own specs",
)
def test_paddles_own_specs_parse_and_print_back(tmp_path):
    folder = Path(os.environ["PADDLE_EXT_PADDLE_SPECS"])
    paths = [*folder.rglob("*ops.yaml"), *folder.rglob("*backward.yaml")]
    assert paths
    for path in paths:
        assert_prints_back(path, tmp_path / "printed.yaml")
        # PyYAML alone must see the same keys before and after, so none was dropped.
        before, after = (yaml.safe_load(p.read_bytes()) for p in (path, tmp_path / "printed.yaml"))
        assert [keys(entry) for entry in before] == [keys(entry) for entry in after]


def keys(entry):
    return {(k, inner) for k, v in entry.items() if v for inner in (v if type(v) is dict else [""])}


SECOND_DERIVATIVE = """  backward : shift_double_grad

- backward_op : shift_double_grad
  forward : shift_grad (Tensor grad_out) -> Tensor(grad_x)
  args : (Tensor grad_x_grad)
  output : Tensor(grad_out_grad)
  infer_meta :
    outputs :
      grad_out_grad : like(grad_x_grad)
  kernel :
    func : shift_double_grad
"""


def test_second_derivative_renames_the_tensors_of_the_first(tmp_path):
    (tmp_path / "ops.yaml").write_text(SPEC + SECOND_DERIVATIVE)
    library = load_library([tmp_path / "ops.yaml"])
    assert [op.name for op in library.ops] == ["shift_double_grad", "shift_grad", "shift"]
    second = library.backwards["shift_grad"]
    assert [(source.kind, source.index) for source in second.sources] == [("OutputGrad", 0)]
    assert second.gradient_of == (0,)
