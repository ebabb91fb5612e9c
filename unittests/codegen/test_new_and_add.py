"""`paddle-ext new` and `add`, as far as they go without a compiler."""

import ast
import inspect
import re
from pathlib import Path

import pytest
from support import ROOT

import paddle_ext
from paddle_ext_codegen.builder import hints
from paddle_ext_codegen.builder.package import find_package
from paddle_ext_codegen.check.library import load_library
from paddle_ext_codegen.cli import main


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def project(tmp_path, monkeypatch):
    assert main(["new", str(tmp_path / "my work" / "my_ops")]) == 0
    monkeypatch.chdir(tmp_path / "my work" / "my_ops")
    return Path.cwd()


@pytest.fixture
def refused(tmp_path, capsys):
    """Runs a command that must fail and change nothing, and returns what it said."""

    def run(*arguments):
        before = contents(tmp_path)
        assert main(arguments) == 1
        assert contents(tmp_path) == before
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        *((name, "lower-case letters") for name in ("my-ops", "MyOps", "2x", "a b", "ops_", "é")),
        ("class", "keyword"),
        *((name, "has a module") for name in ("json", "numpy", "paddle", "paddle_ext")),
        ("ext_ops", "which is paddle_ext's"),
        ("numpy_operators", "misroutes"),
    ],
)
def test_bad_package_name(tmp_path, refused, name, reason):
    assert reason in refused("new", str(tmp_path / "parent" / name))


def test_existing_folder_is_left_alone(project, refused):
    assert "exists already" in refused("new", str(project))
    assert "exists already" in refused("new", ".")
    assert "README.md" in refused("new", "README.md/inner_ops")


def test_interrupted_new_leaves_nothing(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(hints, "from_specs", interrupt)
    assert main(["new", str(tmp_path / "parent" / "my_ops")]) == 130
    assert not contents(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "ops"),
    [
        (["shift(Tensor x, float by = 1.0f) -> Tensor"], {"shift", "shift_grad"}),
        (["--no-backward", "shift (Tensor x) ->\n Tensor(a), Tensor(b)"], {"shift"}),
        (["each(Tensor[] xs) -> Tensor[](ys){xs.size()}, Tensor(sum)"], {"each", "each_grad"}),
        (['lambda(Tensor in, str on = "a #b -> c") -> Tensor(out)'], {"lambda", "lambda_grad"}),
        (
            ["cut(Tensor x, int n) -> Tensor[](parts){n > 0 ? n : 1}, Tensor(y)"],
            {"cut", "cut_grad"},
        ),
        (["bump_(Tensor x, Tensor by) -> Tensor(x)"], {"bump"}),
    ],
)
def test_add_changes_no_file_but_the_hints(project, arguments, ops):
    before, package = contents(project), find_package(project)
    assert main(["add", *arguments]) == 0
    after = contents(project)
    assert [path for path in before if before[path] != after[path]] == [package.stub]
    added = sorted(after.keys() - before.keys())
    assert [path.suffix for path in added] == [".cc", ".yaml", ".py"]
    library = load_library([added[1]])
    assert {op.name for op in library.ops} == ops
    (function,) = set(re.findall(r"def (\w+)", package.stub.read_text())) - {"scaled_tanh"}
    assert f"my_ops.{function}," in added[2].read_text()
    compile(added[2].read_text(), "test", "exec")


def test_add_for_translation_writes_a_spec_and_a_test(project, refused):
    before = contents(project)
    assert main(["add", "--translation-only", "send(Tensor[] ids, int peer) ->"]) == 0
    spec, test = sorted(contents(project).keys() - before.keys())
    (op,) = load_library([spec]).ops
    assert (op.spec.stock_name, op.runs, op.inputs[0].legacy_name) == ("send", False, "Ids")
    assert test.name == "test_send.py"
    assert "no output and no required" in refused("add", "--translation-only", "wait(int on) ->")


@pytest.mark.parametrize(
    ("signature", "message"),
    [
        ("shift", "signature:1: error: expected"),
        ("shift(Tensor x, flaot by) -> Tensor", "did you mean 'float'?"),
        ("../up(Tensor x) -> Tensor", "signature:1: error"),
        ("ones(int size) -> Tensor", "needs a Tensor"),
        ("shift(Tensor x, Tensor x) -> Tensor", "duplicate"),
        ("split(Tensor x) -> Tensor[](outs)", "needs a size"),
        ("_(Tensor x) -> Tensor(x)", "cannot name an op"),
        ("bump(Tensor x) -> Tensor(x)", "name it bump_"),
        ("bump_(Tensor x) -> Tensor(y)", "drop the underscore"),
        ("scaled_tanh(Tensor x) -> Tensor", "scaled_tanh.yaml exists already"),
        ("scaled_tanh_grad(Tensor x) -> Tensor", "duplicate op"),
    ],
)
def test_bad_signature(project, refused, signature, message):
    assert message in refused("add", signature)


@pytest.mark.parametrize("file", ["src/my_ops/ops/shift.cc", "tests/test_shift.py"])
def test_add_never_overwrites(project, refused, file):
    (project / file).write_text("mine")
    assert f"{file} exists already" in refused("add", "shift(Tensor x) -> Tensor")


@pytest.mark.parametrize(
    "command", [["build"], ["check"], ["reference"], ["add", "f(Tensor x)", "--package"]]
)
def test_folder_that_is_no_package(tmp_path, refused, command):
    assert "is not a package of ops" in refused(*command, str(tmp_path))


def test_build_reports_mistakes_in_the_users_own_spec(project, refused):
    spec = project / "src" / "my_ops" / "ops" / "scaled_tanh.yaml"
    spec.write_text(spec.read_text().replace("tanh(x)", "tanh(y)"))
    assert f"{spec}:6: error: unknown name 'y'" in refused("build", ".")


def test_check_takes_a_package(project, refused):
    assert main(["check", "."]) == 0
    spec = project / "src" / "my_ops" / "ops" / "scaled_tanh.yaml"
    spec.write_text(spec.read_text().replace("tanh(x)", "tanh(y)"))
    assert f"{spec}:6: error: unknown name 'y'" in refused("check", ".")


def test_new_op_is_only_a_formula_which_its_docs_show(project, capsys):
    package = find_package(project)
    assert [path.name for path in package.ops.iterdir()] == ["scaled_tanh.yaml"]
    assert "Formula:\n        out = scale * tanh(x)\n" in package.stub.read_text()
    assert main(["reference"]) == 0
    assert "```text\nout = scale * tanh(x)\n```" in capsys.readouterr().out


def test_checkout_has_the_hints_that_a_wheel_gets():
    stub = (ROOT / "python" / "paddle_ext" / "_ext_ops.pyi").read_text()
    assert stub == hints.from_specs([ROOT / "ops.yaml"], "ext")
    (hinted,) = (n for n in ast.parse(stub).body if getattr(n, "name", "").endswith("lamb_init"))
    real = inspect.signature(paddle_ext.distributed_fused_lamb_init).parameters
    assert [argument.arg for argument in hinted.args.args] == list(real)
