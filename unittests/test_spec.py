"""Reading, checking and generating from specs, through the `paddle-ext` command."""

import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT

from paddle_ext_codegen.cli import main
from paddle_ext_codegen.errors import SpecError
from paddle_ext_codegen.generate import render
from paddle_ext_codegen.library import resolve_library
from paddle_ext_codegen.reader import read_specs

SPEC = """\
- op : shift
  args : (Tensor x, Tensor[] ys,
    float by = 1.0f)
  output : Tensor(out)
  infer_meta :
    checks :
      - by > 0
    outputs :
      out : like(x)
  kernel :
    func : shift
  backward : shift_grad

- backward_op : shift_grad
  forward : shift (Tensor x, Tensor[] ys, float by) -> Tensor(out)
  args : (Tensor out_grad)
  output : Tensor(x_grad)
  infer_meta :
    outputs :
      x_grad : like(out_grad)
  kernel :
    func : shift_grad
"""
PLUGIN_SPEC = ROOT / "unittests" / "plugin" / "ops.yaml"


@pytest.fixture
def check(tmp_path, capsys):
    def run(text):
        (tmp_path / "ops.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
        status = main(["check", str(tmp_path / "ops.yaml")])
        lines = capsys.readouterr().err.replace(f"{tmp_path}/", "").splitlines()
        assert status == bool(lines)
        return lines

    return run


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("  kernel :", "  kernal :", 10, "unknown key 'kernal'; did you mean 'kernel'?"),
        ("float by =", "flaot by =", 3, "unknown type 'flaot'; did you mean 'float'?"),
        ("1.0f", "true", 3, "the default of 'by' is not a valid float: true"),
        (
            "float by =",
            "IntArray by =",
            3,
            "'IntArray' is valid in Paddle's specs, but not supported",
        ),
        ("1.0f)", "1.0f, Tensor z)", 3, "tensor 'z' must come before the attributes"),
        ("1.0f", "1e40", 3, "the default of 'by' is not a valid float: 1e40"),
        ("Tensor[] ys,\n", "Tensor[] _ys,\n", 2, "'_ys' is reserved"),
        ("by > 0", "by > 99999999999999999999", 7, "is not a number"),
        ("1.0f)", "{1.0f)", 3, "missing '}'"),
        ("Tensor[] ys,\n", "Tensor[] x,\n", 2, "duplicate name 'x'"),
        ("  output : Tensor(out)\n", "", 1, "the entry has no 'output'"),
        ("  output : Tensor(out)\n", "  output : Tensor(out)\n" * 2, 5, "duplicate key 'output'"),
        ("output : Tensor(out)", "output : Tensor[](out)", 4, "needs an input's size"),
        ("by > 0", "bye > 0", 7, "did you mean 'by'?"),
        ("by > 0", "shape(x) == by", 7, "compares a number with a shape"),
        ("by > 0", "by", 7, "expected a comparison"),
        ("out : like(x)", "out : like(z)", 9, "unknown input 'z'"),
        ("    outputs :\n      out : like(x)\n", "", 4, "nothing gives 'out' a shape"),
        (
            "    func : shift\n",
            "    func : shift\n    dtypes : float23\n",
            12,
            "did you mean 'float32'?",
        ),
        ("  backward :", "  inplace : (z -> out)\n  backward :", 12, "unknown input 'z'"),
        ("  backward :", "  optional : w\n  backward :", 12, "unknown tensor 'w'"),
        (
            "  backward :",
            "  view : (x -> out)\n  backward :",
            12,
            "'view' is valid in Paddle's specs",
        ),
        ("backward : shift_grad", "backward : shift_grd", 12, "did you mean 'shift_grad'?"),
        ("ys, float by) ->", "ys, int by) ->", 15, "'forward' disagrees with ops.yaml:1"),
        ("Tensor out_grad)", "Tensor out_grad, int by)", 16, "'shift' has no attribute `int by`"),
        ("    func : shift\n", "\tfunc : shift\n", 11, "cannot start any token"),
    ],
)
def test_mistake_gets_its_file_and_line(check, old, new, line, message):
    assert old in SPEC
    problems = check(SPEC.replace(old, new, 1))
    assert any(p.startswith(f"ops.yaml:{line}: error: ") and message in p for p in problems), (
        problems
    )


def test_all_mistakes_are_reported_together(check):
    problems = check(SPEC.replace("by > 0", "bye > 0").replace("like(out_grad)", "like(y)"))
    assert [problem.split(":")[1] for problem in problems] == ["7", "20"]


def test_op_declared_twice(check):
    assert check(SPEC * 2)[0] == "ops.yaml:23: error: 'shift' clashes with the op at ops.yaml:1"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "declares no op"),
        (b"op: x", "expected a list"),
        (b"#\n\xe9", "2: error: the file is not UTF-8"),
    ],
)
def test_file_that_is_no_spec(check, data, message):
    assert message in check(data)[0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_files_mean_the_same(tmp_path, encoding):
    path = tmp_path / "with space.yaml"
    path.write_bytes(PLUGIN_SPEC.read_text("utf-8").replace("\n", "\r\n").encode(encoding))
    assert read_specs([path]) == read_specs([PLUGIN_SPEC])


@settings(max_examples=300)
@given(st.integers(0, 10**6), st.integers(0, 12), st.text("(){}[],:-=>\"' \n_x1", max_size=3))
def test_any_edit_either_generates_valid_python_or_is_reported(tmp_path, at, removed, inserted):
    text = PLUGIN_SPEC.read_text("utf-8")
    at %= len(text)
    (tmp_path / "ops.yaml").write_text(text[:at] + inserted + text[at + removed :], "utf-8")
    try:
        files = render(resolve_library(read_specs([tmp_path / "ops.yaml"])), "probe")
    except SpecError as error:
        lines = [problem.where.line for problem in error.problems]
        assert 1 <= min(lines) <= max(lines) <= text.count("\n") + 4
    else:
        compile(files["ops.py"], "ops.py", "exec")


def test_generating_again_rewrites_only_what_changed(tmp_path):
    spec, out = tmp_path / "ops.yaml", tmp_path / "out"

    def generate(text):
        spec.write_text(text)
        assert main(["generate", str(spec), "-o", str(out)]) == 0
        return {file.name: file.stat().st_mtime_ns for file in out.iterdir()}

    before, after = generate(SPEC), generate(SPEC.replace("by > 0", "by > 1"))
    assert {name for name in before if before[name] != after[name]} == {"infer_meta.cc"}


def test_paddles_own_specs_parse():
    specs = sorted((ROOT.parent / "shared" / "paddle-yaml").glob("*.yaml"))
    if not specs:
        pytest.skip("Paddle's specs are not beside the checkout")
    assert len(read_specs(specs)) == 815


def test_command_imports_neither_paddle_nor_the_ops():
    script = "import sys, paddle_ext_codegen.cli\n"
    script += "assert not {'paddle', 'paddle_ext'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)
