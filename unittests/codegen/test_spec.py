"""The messages that `paddle-ext check` gives for bad specs."""

import ast
import subprocess
import sys

import pytest
from support.specs import SPEC

from paddle_ext_codegen.check.library import load_library
from paddle_ext_codegen.cli import main
from paddle_ext_codegen.emit.generate import render
from paddle_ext_codegen.spec import errors


@pytest.fixture
def report(tmp_path, capsys):
    def run(text, *options):
        (tmp_path / "ops.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
        status = main(["check", *options, str(tmp_path / "ops.yaml")])
        lines = capsys.readouterr().err.replace(f"{tmp_path}/", "").splitlines()
        assert status == bool(lines)
        return lines

    return run


@pytest.fixture
def check(report):
    """The messages without their excerpts. Each must suggest a fix."""

    def run(text, *options):
        problems = [line for line in report(text, *options) if not line.startswith(" ")]
        assert all("; " in problem for problem in problems)
        return problems

    return run


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("  kernel :", "  kernal :", 10, "unknown key 'kernal'; did you mean 'kernel'?"),
        ("  kernel :", "  traits : paddle_ext::OptimizerTrait\n  kernel :", 10, "only in place"),
        ("  kernel :", "  amp : halv\n  kernel :", 10, "did you mean 'half'?"),
        ("  kernel :", "  amp : half\n  kernel :", 10, "no kernel for float16 or bfloat16"),
        ("  kernel :", "  amp : float32(by)\n  kernel :", 10, "input that can be cast 'by'"),
        ("  kernel :", "  amp : float32()\n  kernel :", 10, "cannot read 'float32()'"),
        ("  kernel :", "  amp : none(x)\n  kernel :", 10, "`none` takes no inputs"),
        ("  kernel :", "  amp : promote\n  view : (x -> out)\n  kernel :", 10, "cast copy"),
        ("  args : (Tensor out_grad)", "  amp : keep\n  args : (Tensor out_grad)", 16, "backward"),
        ("  kernel :", "  tags : puer\n  kernel :", 10, "did you mean 'pure'?"),
        ("  kernel :", "  tags : pure, random\n  kernel :", 10, "cannot be pure"),
        ("float by =", "flaot by =", 3, "unknown type 'flaot'; did you mean 'float'?"),
        ("1.0f", "true", 3, "the default of 'by' is not a valid float: 'true'"),
        ("float by =", "IntArray by =", 3, "not a valid IntArray: '1.0f'"),
        ("1.0f)", "1.0f, DataType t = DataType::FLOAT23)", 3, "not a valid DataType"),
        ("1.0f", "kFar", 3, "not a valid float: 'kFar'; write a constant"),
        ("1.0f)", "1.0f, Tensor z)", 3, "tensor 'z' must come before the attributes"),
        ("1.0f", "1e40", 3, "the default of 'by' is not a valid float: '1e40'"),
        ("Tensor[] ys,\n", "Tensor[] _ys,\n", 2, "'_ys' is reserved"),
        ("by > 0", "by > 99999999999999999999", 7, "is not a number"),
        ("1.0f)", "{1.0f)", 3, "missing '}'"),
        ("Tensor[] ys,\n", "Tensor[] x,\n", 2, "duplicate name 'x'"),
        ("  output : Tensor(out)\n", "", 1, "the entry has no 'output'"),
        ("  output : Tensor(out)\n", "  output : Tensor(out)\n" * 2, 5, "duplicate key 'output'"),
        ("output : Tensor(out)", "output : Tensor[](out)", 4, "needs a size; write {ys.size()}"),
        ("by > 0", "bye > 0", 7, "did you mean 'by'?"),
        ("by > 0", "shape(x) == by", 7, "compares a number with a shape"),
        ("by > 0", "by", 7, "expected a comparison"),
        ("by > 0", "numel(x) / 2 > 0", 7, "divide with `//`"),
        ("by > 0", "by * 2 > 0", 7, "'by' is a number, not an integer"),
        ("by > 0", "x[0] > 0", 7, "write shape(x)"),
        ("by > 0", "min(1) > 0", 7, "min takes two arguments or more, not 1"),
        ("by > 0", "1" + " + 1" * 99 + " > 0", 7, "at most 128 terms"),
        ("out : like(x)", "out : brodcast(x, x)", 9, "write `like(x)`, `broadcast(x, y)`"),
        ("out : like(x)", "out : broadcast(x, ys)", 9, "'ys' is a list of tensors"),
        ("out : like(x)", "out : dtype(x)[shape(x)[:numel(x)]]", 9, "may be unknown"),
        ("out : like(x)", "out : shape(x)[2]", 9, "is a shape, not a dtype"),
        ("out : like(x)", "out : float32[-2]", 9, "'-2' cannot be a dimension"),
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
        ("  backward :", "  view : (ys -> out)\n  backward :", 12, "differ in type"),
        (
            "  backward :",
            "  view : (x -> out)\n  no_need_buffer : x\n  backward :",
            12,
            "needs the",
        ),
        ("Tensor out_grad)", "Tensor out_grad, float bye = 1)", 16, "did you mean 'by'?"),
        ("  backward :", "  invoke : shift(x)\n  backward :", 12, "keep 'invoke' or 'kernel'"),
        ("  backward :", "  sharding : x(i) -> y(i)\n  backward :", 12, "unknown output 'y'"),
        ("output : Tensor(out)", "output : Tensor[](out){by}", 4, "unknown int attribute 'by'"),
        ("output : Tensor(out)", "output : Tensor[](out){f(x)}", 4, "cannot compute the size"),
        ("func : shift\n", "func : shift\n    param : [x, bye]\n", 12, "did you mean 'by'?"),
        ("func : shift\n", "func : shift\n    data_type : by > x\n", 12, "DataType attribute 'by'"),
        ("func : shift\n", "func : shift\n    backend : by\n", 12, "Place attribute 'by'"),
        ("func : shift\n", "func : shift {sparse_coo -> dense}\n", 11, "0 kernels for dense"),
        (
            "Tensor x, Tensor[] ys, float by) ->",
            "Tensor ys, Tensor[] x, float by) ->",
            15,
            "disagrees",
        ),
        ("backward : shift_grad", "backward : shift_grd", 12, "did you mean 'shift_grad'?"),
        ("ys, float by) ->", "ys, int by) ->", 15, "'forward' disagrees with ops.yaml:1"),
        ("Tensor out_grad)", "Tensor out_grad, int by)", 16, "'shift' has no attribute `int by`"),
        ("    func : shift\n", "\tfunc : shift\n", 11, "indent with spaces, not tabs"),
        ("    func : shift\n", "    func : shift\n  dtypes : bool\n", 12, "a key of `kernel`"),
        ("  kernel :", "  kernal :\n\n", 10, "unknown key 'kernal'"),
        ("  backward :", "  backward", 12, "write `key : value`"),
        ("  backward :", "  doc : a: b\n  backward :", 12, "quote a value that holds `: `"),
        ("  backward :", "  doc : !a b\n  backward :", 12, "YAML tag '!a'"),
        ("  backward :", "  doc : 'a\n  backward :", 12, "close the bracket or quote"),
        ("  backward :", "  doc : \x1b[2J\n  backward :", 12, "character 0x1b"),
        ("  backward :", "  view : x\n  backward :", 12, "write `(input -> output)`"),
        ("\n\n", "\n---\n", 14, "a second YAML document"),
        ("output : Tensor(out)", "output : Tensr(out)", 4, "did you mean 'Tensor'?"),
        ("float by = 1.0f", 'str by = "a', 3, "never ends"),
        ("float by = 1.0f", "int[] by = {1,,2}", 3, "not a valid int[]"),
        ("1.0f", "1_0", 3, "not a valid float"),
        ("1.0f)", "1.0f, int in, int in_)", 3, "both are 'in_' in Python"),
        ("1.0f)", "1.0f, int new, int new_)", 3, "both are 'new_' in C++"),
        ("func : shift_grad", "func : shift", 14, "declares the kernel 'shift' differently"),
        ("    checks :", "    func : InferShift\n    checks :", 6, "is taken in C++"),
        ("  backward :", "  python : {name: Path}\n  backward :", 12, "needs the name 'Path'"),
        ("  backward : shift_grad\n", "\n", 15, "give it `backward : shift_grad`"),
        ("Tensor out_grad)", "Tensor[] out_grad)", 16, "make it a Tensor"),
        ("by > 0", "by in []", 7, "expected a comparison"),
        ("by > 0", "dtype(x) in [int32, 3]", 7, "compares a dtype with an integer"),
        ("by > 0", "dtype(x) in [float8_e4m3]", 7, "did you mean 'float8_e4m3fn'?"),
        ("- op : shift", "- op : shift (old shift)", 1, "expected a name"),
        ("  backward :", "  legacy_names : {by : By}\n  backward :", 12, "only a stock op"),
    ],
)
def test_mistake_gets_its_file_and_line(check, old, new, line, message):
    assert old in SPEC
    problems = check(SPEC.replace(old, new, 1))
    assert any(p.startswith(f"ops.yaml:{line}: error: ") and message in p for p in problems), (
        problems
    )


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_message_shows_the_offending_text(report, newline):
    text = "\ufeff# é\n" + SPEC.replace("float by = 1.0f", "int n, flaot by")
    assert report(text.replace("\n", newline), "--syntax-only") == [
        "ops.yaml:4: error: unknown type 'flaot'; did you mean 'float'?",
        "    4 |     int n, flaot by)",
        "      |            ^",
    ]


def test_long_line_is_cut_around_the_mistake(report):
    many = "".join(f"int n{n}, " for n in range(100))
    _, line, caret = report(SPEC.replace("float by =", f"{many}flaot by ="), "--syntax-only")
    assert line[caret.index("^") :].startswith("flaot")
    assert len(line) < 120


def test_mistakes_of_every_stage_are_reported_together_and_once(check):
    text = SPEC.replace("float by = 1.0f", 'float by = "far"').replace("kernel", "kernal", 1)
    text = text.replace("by > 0", "bye > 0").replace("ys, float by) ->", "ys, int by) ->")
    text = text.replace("Tensor out_grad", "Tensr out_grad") + "  args : ()\n  optional : w\n"
    text += "- op : broken\n  args : (Tensor, int)\n  output : out\n"
    lines = [int(problem.split(":")[1]) for problem in check(text)]
    assert lines == [3, 7, 10, 15, 16, 23, 24, 26, 26, 27]


def test_unknown_type_and_bad_rule_hide_nothing_in_their_op(check):
    text = SPEC.replace("ys,\n    float by", "ys,\n    quaternion q, float by")
    text = text.replace("by > 0", "by >").replace("ys, float by)", "ys, quaternion q, float by)")
    problems = check(text.replace("  backward :", "  inplace : (x -> z)\n  backward :"))
    assert [int(problem.split(":")[1]) for problem in problems] == [3, 7, 12, 16]


def test_backward_may_leave_out_a_scalars_element_type(check):
    text = SPEC.replace("float by =", "Scalar(float) by =").replace("float by)", "Scalar by)")
    assert [problem for problem in check(text) if "disagrees" in problem] == []
    assert any("disagrees" in problem for problem in check(text.replace("Scalar by", "int by")))


def test_unreadable_op_is_not_also_missing(check):
    (problem,) = check(SPEC.replace("(Tensor out_grad)", "Tensor out_grad"))
    assert "expected arguments in parentheses" in problem


@pytest.mark.parametrize(
    "argument", ['float by = "1"', "int by = 1.5", "str by = 1", "int[] by = 1"]
)
def test_syntax_only_refuses_a_literal_of_another_type(check, argument):
    (problem,) = check(SPEC.replace("float by = 1.0f", argument), "--syntax-only")
    assert problem.startswith("ops.yaml:3: error: the default of 'by' is not a valid")


def test_all_mistakes_are_reported_together(check):
    problems = check(SPEC.replace("by > 0", "bye > 0").replace("like(out_grad)", "like(y)"))
    assert [problem.split(":")[1] for problem in problems] == ["7", "20"]


def test_op_declared_twice(check):
    for options in ([], ["--syntax-only"]):
        first, _ = check(SPEC * 2, *options)
        assert "ops.yaml:23: error: duplicate op 'shift', first declared at ops.yaml:1" in first


def test_op_declared_in_two_files(check, tmp_path):
    (tmp_path / "more.yaml").write_text(SPEC)
    first, _ = check(SPEC, str(tmp_path / "more.yaml"))
    assert "ops.yaml:1: error: duplicate op 'shift', first declared at more.yaml:1" in first


def test_ops_that_would_share_a_class(check):
    problems = check(SPEC + SPEC.replace("shift", "Shift"))
    assert "'Shift' clashes with 'shift' at ops.yaml:1: both are 'Shift' in C++" in problems[0]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "declares no op"),
        (b"```yaml\n- op : x\n```", "remove this Markdown fence"),
        (b"op: x", "expected a list"),
        (b"#\n\xe9", "2: error: the file is not UTF-8"),
        ("#\n\n#".encode("utf-16")[:-1], "3: error: the file is not UTF-8"),
        ("# é\r\n\r\n# \x1b".encode("utf-16"), "3: error: character 0x1b is not allowed"),
        ("- op : f".encode("utf-16-le"), "1: error: character 0x0 is not allowed"),
    ],
)
def test_file_that_is_no_spec(check, data, message):
    assert message in check(data)[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param(SPEC + "#" * 2**20, "limit of 1 MiB", id="size"),
        pytest.param("[" * 100_000, "limit of 16 levels", id="nesting"),
        pytest.param(
            "- &a0 x\n" + "".join(f"- &a{n + 1} [*a{n}]\n" for n in range(20)),
            "limit of 16 levels",
            id="nesting by aliases",
        ),
        pytest.param(
            "- &a0 x\n" + "".join(f"- &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)),
            "aliases expand the file past the limit of 2 MiB",
            id="alias bomb",
        ),
        pytest.param("- &a [*a]", "no finished value above is marked '&a'", id="cycle"),
        pytest.param(SPEC + "  doc : " + "x" * 16385, "limit of 16384 characters", id="value"),
        pytest.param(SPEC + "  optional : " + "x," * 257, "limit of 256 items", id="line"),
        pytest.param(SPEC + f"  optional : [{'x,' * 257}]", "limit of 256 items", id="list"),
        pytest.param(SPEC.replace("> 0", "> 0" + "+0" * 8000), "error: ", id="deep rule"),
    ],
)
def test_oversized_input_is_refused(check, text, message):
    (problem,) = check(text)
    assert message in problem


def test_report_ends_at_its_limit(check, monkeypatch):
    monkeypatch.setattr(errors, "MAX_PROBLEMS", 5)
    problems = check("- stray\n" * 20)
    assert len(problems) == 6
    assert problems[-1].startswith("ops.yaml:6: error: stopped at the limit of 5 mistakes")


def test_endless_and_missing_files_are_both_reported(tmp_path, capsys):
    assert main(["check", "/dev/zero", str(tmp_path / "absent.yaml")]) == 1
    report = capsys.readouterr().err
    assert "/dev/zero:1: error: the file is over the limit" in report
    assert "absent.yaml:1: error: cannot read the file" in report


@pytest.mark.parametrize(
    ("name", "python", "cpp"),
    [
        ("on", "on", "on"),
        ("no", "no", "no"),
        ("lambda", "lambda_", "lambda"),
        ("class", "class_", "class_"),
        ("T", "T", "T_"),
    ],
)
def test_keyword_is_a_name_everywhere(tmp_path, name, python, cpp):
    keys = f"  arg_docs :\n    {name} : How far.\n  backward :"
    (tmp_path / "ops.yaml").write_text(SPEC.replace("by", name).replace("  backward :", keys))
    files = render(load_library([tmp_path / "ops.yaml"]), "probe")
    function = ast.parse(files["ops.py"]).body[-1]
    assert [argument.arg for argument in function.args.args] == ["x", "ys", python]
    assert f"{python}: How far." in ast.get_docstring(function)
    assert f"float {cpp}," in files["ops.h"]
    assert f"May({cpp}, std::greater<>(), 0)" in files["infer_meta.cc"]


def test_command_imports_neither_paddle_nor_the_ops():
    script = "import sys\nfrom paddle_ext_codegen import builder, cli, doctor\n"
    script += "from paddle_ext_codegen.emit import generate\n"
    script += "assert not {'paddle', 'paddle_ext'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("args", "output", "keys", "message"),
    [
        ("Tensor x", "Tensor(out)", "inplace : (x -> out)", "cannot share an input's memory"),
        ("Tensor x", "Tensor(out)", "sharding : x(i) -> out(i)", "ranks would disagree"),
        ("int n", "Tensor(out)", "kernel : {func : a, devices : gpu}", "nothing would choose"),
        ("Tensor x", "Tensor(out), Tensor(more)", "", "nothing gives 'more' a shape"),
        ("Tensor x", "Tensor(out)", "amp : float32", "the op has no kernel"),
        ("Tensor x", "", "tags : pure", "has no output, so it cannot be pure"),
        ("Tensor[] x", "Tensor[](ys){2}", "inplace : (x -> ys)", "write {x.size()}"),
    ],
)
def test_keys_that_do_not_go_together(check, args, output, keys, message):
    lines = ["- op : a", f"args : ({args})", f"output : {output}", keys]
    lines += ["infer_meta : {outputs : {out : 'int64[-1]'}}"] * ("(out)" in output)
    lines += ["kernel : none"] * ("kernel" not in keys)
    (problem,) = check("\n  ".join(lines))
    assert message in problem


def test_stock_name_is_claimed_once(check):
    entry = "- op : {} (old)\n  args : (Tensor x)\n  output :\n  kernel : none\n"
    (problem,) = check(entry.format("a") + entry.format("b"))
    assert "both are 'old' in the old IR" in problem


def test_function_that_picks_the_kernel_is_ignored_with_a_warning(tmp_path):
    changed = SPEC.replace("func : shift\n", "func : shift\n    data_type : ShiftKernelKey\n")
    (tmp_path / "ops.yaml").write_text(changed)
    library = load_library([tmp_path / "ops.yaml"])
    assert [choice.name for choice in library.ops[-1].dtype_sources] == ["x"]
    assert "'ShiftKernelKey' is ignored" in library.warnings[0].message
