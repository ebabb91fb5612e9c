"""Reading specs as Paddle's developers write them."""

from pathlib import Path

import pytest
import yaml
from support import ROOT
from support.paddle_specs import FOLDER, needs_paddle_specs
from support.specs import DIALECT, SPEC, assert_prints_back

from paddle_ext_codegen.check.library import load_library
from paddle_ext_codegen.cli import main
from paddle_ext_codegen.spec import yaml_file
from paddle_ext_codegen.spec.attribute_types import ATTRIBUTE_TYPES
from paddle_ext_codegen.spec.errors import SpecError
from paddle_ext_codegen.spec.reader import read_specs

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
    assert {"interfaces", "support_tensor"} <= {key.value for key in braid.unsupported}
    assert label.signature.outputs[0].kind == "StringTensor"
    assert discard.signature.outputs == ()


def test_what_cannot_be_honoured_is_named(dialect, capsys):
    assert main(["check", str(dialect)]) == 1
    lines = capsys.readouterr().err.split("\n")
    expected = {
        "error": """kernel.force_backend data_transform.support_trans_dtype @StringTensor
            textile::BraidInferMeta textile::Soft""",
        "warning": """composite interfaces support_dygraph_mode support_tensor python_api
            infer_meta.spmd_rule infer_meta.local_shape infer_meta.global_shape kernel.layout
            braid_rows""",
    }
    for severity, keys in expected.items():
        messages = "".join(line for line in lines if f": {severity}: " in line)
        assert [key for key in keys.split() if f"'{key}'" not in messages] == []


@pytest.mark.parametrize("command", [["check"], ["generate", "-o", "out"]])
def test_ignored_hint_is_a_warning_that_stops_nothing(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    hints = "  traits : pir::BinaryElementWiseTrait\n  inplace : (out_grad -> x_grad)\n"
    Path("ops.yaml").write_text(SPEC + hints)
    assert main([*command, "ops.yaml"]) == 0
    report = capsys.readouterr().err
    assert "ops.yaml:23: warning: 'pir::BinaryElementWiseTrait' in 'traits' is ignored" in report
    assert "ops.yaml:24: warning: 'inplace' is ignored in a backward op" in report


def test_higher_derivative_that_is_only_composite_is_left_out(tmp_path):
    second = SECOND_DERIVATIVE[: SECOND_DERIVATIVE.index("  infer_meta")]
    (tmp_path / "ops.yaml").write_text(SPEC + second + "  composite : f(grad_x_grad)\n")
    library = load_library([tmp_path / "ops.yaml"])
    assert list(library.backwards) == ["shift"]
    assert "'shift_double_grad' is left out, as 'composite'" in library.warnings[0].message


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("shif(out_grad)", "did you mean 'shift'"),
        ("shift(out_grad)", "'shift' needs 'ys'"),
        ("shift(out_grad, out_grad)", "argument 2 does not fit 'ys'"),
        ('shift(out_grad, ys, "far")', "argument 3 does not fit 'by'"),
        ("shift(out_grad, ys, 1, 2)", "'shift' takes 3 arguments"),
    ],
)
def test_invoke_is_checked_against_the_op(tmp_path, call, message):
    text = SPEC[: SPEC.rindex("  infer_meta")].replace("out_grad)", "out_grad, Tensor[] ys)")
    (tmp_path / "ops.yaml").write_text(f"{text}  invoke : {call}\n")
    with pytest.raises(SpecError, match=f"ops.yaml:18: error: .*{message}"):
        load_library([tmp_path / "ops.yaml"])


@pytest.mark.parametrize(
    ("type_name", "text", "value"),
    [
        ("int", "-7 / 2 + -7 % 2 * 10", -13),
        ("int", "1 << 2 + 1", 8),
        ("int", "std::numeric_limits<int>::min()", -(2**31)),
        ("int", "0x10", 16),
        ("int", "{}", 0),
        ("int64_t", "static_cast<int64_t>(1e10) + 1LL", 10**10 + 1),
        ("float", "-FLT_MAX", -3.4028234663852886e38),
        ("double", "1 / 2", 0.0),
        ("double", "-std::numeric_limits<float>::infinity()", float("-inf")),
        ("int[]", "std::vector<int>{1, -1,}", (1, -1)),
        ("Scalar", "0", 0),
        ("Scalar", "0.", 0.0),
        ("DataType", "phi::DataType::BFLOAT16", "bfloat16"),
        ("Place", "phi::CPUPlace()", "cpu"),
    ],
)
def test_default_has_its_value_in_cpp(type_name, text, value):
    parsed = ATTRIBUTE_TYPES[type_name].parse_default(text)
    assert (parsed, type(parsed)) == (value, type(value))


@pytest.mark.parametrize(
    "text",
    [
        "010",
        "1 / 0",
        "INT_MAX + 1",
        "1 << 64",
        "1 2",
        "(1",
        "1 +",
        "1.5",
        "-" * 999 + "1",
        "(" * 999,
    ],
)
def test_default_that_is_no_int_in_cpp(text):
    with pytest.raises(ValueError, match=r"^$"):
        ATTRIBUTE_TYPES["int"].parse_default(text)


def test_asking_for_dygraph_is_honoured(tmp_path):
    (tmp_path / "ops.yaml").write_text(SPEC + "  support_dygraph_mode : true\n")
    assert main(["check", str(tmp_path / "ops.yaml")]) == 0


def test_specs_print_back(dialect, tmp_path):
    for path in (dialect, *PLUGIN_SPEC.parent.glob("*.yaml"), ROOT / "ops.yaml"):
        assert_prints_back(path, tmp_path / "printed.yaml")


def test_yaml_without_libyaml_reads_the_same(dialect, monkeypatch):
    expected = read_specs([dialect, PLUGIN_SPEC])
    monkeypatch.setattr(yaml_file, "_LOADER", yaml.BaseLoader)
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


@needs_paddle_specs
def test_paddles_own_specs_parse_and_print_back(tmp_path):
    folder = Path(FOLDER)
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
