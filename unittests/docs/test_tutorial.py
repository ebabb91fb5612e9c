"""docs/tutorials/writing-an-op.md, followed outside the checkout by a user of our wheel."""

import re
import shutil

import pytest
from support.installing import User
from support.manual import TUTORIAL, blocks

from paddle_ext_codegen.builder import find_paddle
from paddle_ext_codegen.builder.package import find_package, package_key

pytestmark = pytest.mark.installs

UNWRITTEN = """mix(Tensor[] xs, Tensor lambda, int n, str t = "a: b", Scalar by = 1,
    IntArray axes = {}, DataType dtype = DataType::FLOAT32) -> Tensor(out), Tensor(more)"""


@pytest.fixture(scope="module")
def user(tmp_path_factory, wheel):
    user = User(tmp_path_factory.mktemp("user"), wheel)
    user.output = ""
    for block in blocks(TUTORIAL):
        if block.path:
            (user.home / block.path).write_text(block.text)
        elif block.language == "python":
            user.output += user.python(block.text)
        else:
            # One more op in the second package spares the tests below a build.
            more = f"new other_ops; paddle-ext add --package other_ops '{UNWRITTEN}'"
            user.output += user.shell(block.text.replace("new other_ops", more))
    return user


def compiled(output):
    return re.findall(r"paddle_ext: \[\d+/\d+\] (\S+\.c[cx]+)$", output, re.MULTILINE)


def test_tutorial_works_from_the_wheel(user):
    assert "4 passed" in user.output
    assert ": warning: " not in user.output
    assert "compiling for Paddle" not in user.output
    assert "`pd_op.my_swiglu_grad`, for `x`" in (user.home / "my_ops" / "OPS.md").read_text()
    (work,) = user.cache.glob("my_ops-work-*/CMakeCache.txt")
    assert f"={user.site}/paddle_ext_codegen/sources/cmake\n" in work.read_text()


def test_spec_has_at_most_6_lines():
    (spec,) = (block.text for block in blocks(TUTORIAL) if block.language == "yaml")
    assert len(spec.splitlines()) <= 6


CALLS = """
import paddle, pytest, my_ops, other_ops
with pytest.raises(RuntimeError, match="mix: MixKernel in mix.c[cu] is not written yet"):
    other_ops.mix([paddle.ones([2])], paddle.ones([2]), 1)
with pytest.raises(ValueError, match="swiglu: .*last axis"):
    my_ops.swiglu(paddle.ones([3]))
assert my_ops.swiglu(paddle.ones([0, 4])).shape == [0, 2]
assert [name for name in vars(other_ops) if name[0].isupper()] == ["MixResult"]
"""


def test_unwritten_kernel_and_bad_input_raise_and_nothing_is_compiled_again(user):
    assert "paddle_ext: " not in user.python(CALLS)


def test_doctor_lists_the_packages(user):
    rows = re.findall(r"^(\w+) +Package +(.*)", user.shell("paddle-ext doctor"), re.MULTILINE)
    assert [level for level, _ in rows] == ["ok", "ok"]
    assert rows[0][1] == "my_ops: my_scaled_tanh, my_scaled_tanh_grad, my_swiglu, my_swiglu_grad"


TYPED = """
import paddle, paddle_ext, my_ops, other_ops
x = paddle.ones([2])
paddle_ext.distributed_fused_lamb_init([x], None, beta1=0.5).moment1
my_ops.swiglu(other_ops.mix([x], x, n=1).more)
paddle_ext.distributed_fused_lamb_init([x], None, beta1="high")  # arg-type
paddle_ext.distributed_fused_lamb_init([x], None).moment3  # attr-defined
my_ops.swiglu(x, 2)  # call-arg
other_ops.scaled_tanh(x, scale="2")  # arg-type
other_ops.mix([x], x, n=1, by=0.5, axes=[0], dtype="float32")
"""


def test_mypy_sees_the_hints_of_every_package(user):
    (user.home / "typed.py").write_text(TYPED)
    # Reading these would take mypy a minute.
    skipped = "paddle,paddle.*,numpy,numpy.*,paddle_ext_codegen.*"
    settings = f"[mypy-{skipped}]\nfollow_imports = skip\nfollow_imports_for_stubs = True"
    (user.home / "mypy.ini").write_text(f"[mypy]\nstrict = True\n{settings}")
    found = re.findall(r"^(\S+): error: .*\[(.*)\]$", user.shell("mypy typed.py", 1), re.MULTILINE)
    lines = enumerate(TYPED.splitlines(), start=1)
    assert found == [(f"typed.py:{n}", line.split("# ")[1]) for n, line in lines if "#" in line]


def test_second_package_with_the_same_ops_is_refused(user):
    twin = shutil.copytree(user.site / "other_ops", user.home / "twin")
    packages = (find_package(folder) for folder in (user.site / "other_ops", twin))
    # Its build would be the same but for the folder's name.
    shutil.copytree(*(user.cache / package_key(p, p.sources(), find_paddle()) for p in packages))
    output = user.python("import other_ops, twin", 1)
    assert re.search(r"ImportError: cannot load twin: .* already exists.* than 'other'", output)


RELOAD = """
import importlib, subprocess, other_ops
importlib.reload(other_ops)
subprocess.run({!r}, shell=True, check=True)
importlib.reload(other_ops)
"""


def test_edit_and_reinstall_recompiles_what_changed_and_forgets_a_deleted_file(user):
    ops = user.home / "other_ops" / "src" / "other_ops" / "ops"
    install = "pip install --no-build-isolation --no-index ./other_ops"
    (ops / "broken.cc").write_text('#include "missing.h"\n')
    # That leaves the installed package alone, and the file in any folder that setuptools keeps.
    user.shell("pip wheel --no-build-isolation --no-index ./other_ops")
    failure = user.shell("paddle-ext build other_ops", 1)
    assert f"{ops}/broken.cc:1:10: fatal error" in failure
    assert "Traceback" not in failure

    (ops / "broken.cc").unlink()
    with (ops / "mix.cc").open("a") as kernel:
        kernel.write("static void Unused() {}\n")
    spec = ops / "scaled_tanh.yaml"
    spec.write_text(spec.read_text().replace("scale * tanh", "scale + tanh"))
    assert "Start Python again" in (first := user.python(RELOAD.format(install), 1))
    assert {name.split("_")[0] for name in compiled(first)} == {"mix.cc", "formulas"}
    assert re.search(r"site-packages/other_ops/ops/mix.cc:[\d:]+ warning: .*Unused", first)
    user.python(
        "import paddle, other_ops; assert other_ops.scaled_tanh(paddle.zeros([]), 3).item() == 3"
    )
