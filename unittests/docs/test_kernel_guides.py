"""The guides on hand-written kernels and on PD_BUILD_OP, and what they promise, in one package."""

import importlib
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute
from support.installing import finish, python
from support.kernel_guides import create_package, philox
from support.manual import KERNEL_GUIDES, name_of
from support.manual_examples import run_page
from support.modes import Session, cpu_only, needs_paddle3

import paddle_ext
from paddle_ext.testing import CHECKS, check_op

pytestmark = [pytest.mark.installs, needs_paddle3("they use PIR"), cpu_only("some have no other")]
IN_DYGRAPH = ["pir", "old_ir", "translated", "to_static", "save"]


@pytest.fixture(scope="module")
def my_ops(tmp_path_factory):
    sources = create_package(tmp_path_factory.mktemp("guides")) / "src"
    sys.path.insert(0, str(sources))  # for good: from now on, check_op's processes import it
    return importlib.import_module("my_ops")


@pytest.mark.parametrize("page", KERNEL_GUIDES, ids=name_of)
def test_examples(my_ops, page, tmp_path):
    run_page(page, tmp_path)


@pytest.mark.parametrize("shape", [(70, 1030), (0, 4), (3, 0)])
def test_half_precision_rows_of_any_size(my_ops, shape):
    def swiglu(x):
        gate, value = np.split(x, 2, axis=-1)
        return gate / (1 + np.exp(-gate)) * value

    x = np.random.default_rng(0).standard_normal(shape).astype("float16")
    check_op(my_ops.gated, swiglu, x, skip=[*IN_DYGRAPH, "gradients"])


def test_draws_are_those_of_philox(my_ops):
    published = (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    assert philox((0, 0, 0, 0), 0) == published
    seed = 0x123456789ABCDEF
    integers = my_ops.draws(paddle.zeros([5000]), seed).integers.numpy().view("uint64")
    for element in (0, 1, 4999):
        a, b, _, _ = philox((element, 0, 0, 0), seed)
        assert integers[element] == b << 32 | a


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_draws_have_their_distributions_and_are_uncorrelated(my_ops, dtype):
    paddle.seed(0)
    _, uniform, normal = (each.numpy() for each in my_ops.draws(paddle.zeros([200_000], dtype)))
    levels = np.linspace(0.05, 0.95, 19)
    assert 0 <= uniform.min() <= uniform.max() < 1
    np.testing.assert_allclose(np.quantile(uniform, levels), levels, atol=0.005)
    moments = [np.mean(normal.astype("d") ** power) for power in (1, 2, 3, 4)]
    np.testing.assert_allclose(moments, [0, 1, 0, 3], atol=0.06)
    correlations = np.corrcoef([uniform[1:], uniform[:-1], normal[1:], normal[:-1]])
    np.testing.assert_allclose(correlations, np.eye(4), atol=0.01)


def test_random_op_is_the_same_on_any_number_of_threads(my_ops):
    def dropout(x, drawn):
        return 2.0 * (drawn != 0)

    skip = [name for name in CHECKS if name not in ("dygraph", "random")]
    assert "random" in check_op(my_ops.thin, dropout, np.ones(100_001, "f"), skip=skip)


def test_kernel_that_draws_needs_the_tag(my_ops):
    with pytest.raises(RuntimeError, match=r"draws_untagged: .* needs `tags : random`"):
        my_ops.draws_untagged(paddle.zeros([2]))


def test_threads_report_the_first_failure(my_ops, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    x = np.random.default_rng(0).standard_normal((10, 5))
    np.testing.assert_array_equal(my_ops.row_median(paddle.to_tensor(x)), np.median(x, axis=1))
    x[[4, 9], 0] = np.nan
    with pytest.raises(ValueError, match="row_median: row 4 has a NaN"):
        my_ops.row_median(paddle.to_tensor(x))


def test_optional_output_may_stay_unallocated(my_ops, mode):
    session, x = Session(mode), np.float32([1, 2])
    with session.build():
        out = my_ops.spare_double(session.input("x", x)).out
    assert session.fetch([out], {"x": x})[0].tolist() == [2, 4]


def derivative(y, x):
    if paddle.in_dynamic_mode():
        return paddle.grad([y], [x], create_graph=True)[0]
    return paddle.static.gradients([y], [x])[0]


def test_second_derivative_that_a_custom_op_lacks_raises(my_ops, mode):
    session = Session(mode)
    with session.build():
        x = session.input("x", np.float32([-1, 2]), stop_gradient=False)
        slope = derivative(my_ops.custom_leaky(x.square(), 0.5), x)
        with pytest.raises(Exception, match=r"custom_leaky(_grad| has no second derivative)"):
            derivative(slope.square(), x)


def test_gradient_penalty_through_a_custom_op_raises(my_ops):
    x, weight = (paddle.to_tensor([-1.0, 2.0], stop_gradient=False) for _ in range(2))
    hidden = my_ops.custom_leaky(x, 0.5)
    loss = (hidden * weight).sum()
    (after_it,) = paddle.grad(loss, hidden, create_graph=True)
    assert paddle.grad(after_it.square(), weight, retain_graph=True)[0].tolist() == [-2, 4]
    (through_it,) = paddle.grad(loss, x, create_graph=True)
    with pytest.raises(Exception, match="custom_leaky has no second derivative"):
        paddle.grad(loss + through_it.square().sum(), weight, retain_graph=True)
    with pytest.raises(Exception, match="custom_leaky has no second derivative"):
        (loss + through_it.square().sum()).backward()


@pytest.mark.parametrize("mode", ["dygraph", "old_ir"])
def test_custom_op_with_a_double_gradient_has_a_second_derivative_and_no_third(my_ops, mode):
    session, value = Session(mode), np.float32([2])
    with session.build():
        x = session.input("x", value, stop_gradient=False)
        first = derivative(my_ops.custom_square(my_ops.custom_square(x)), x)
        second = derivative(first, x)
    assert [each.item() for each in session.fetch([first, second], {"x": value})] == [32, 48]
    with session.build(), pytest.raises(Exception, match=r"no third derivative|GradOpMaker"):
        derivative(second, x)


def test_double_gradient_of_a_custom_op_is_refused_in_pir(my_ops):
    with (session := Session("pir")).build():
        x = session.input("x", np.float32([2]), stop_gradient=False)
        first = derivative(my_ops.custom_square(x.square()), x)
        with pytest.raises(NotImplementedError, match=r"custom_square has no second .* in PIR"):
            derivative(first, x)


def test_saved_program_names_the_package_of_an_in_place_custom_op(my_ops, tmp_path):
    with (session := Session("pir")).build():
        my_ops.custom_clear(session.input("x", np.float32([1])))
        paddle.save(session.main, str(path := tmp_path / "m.json"))
    record = json.loads(path.read_text())["import_before_loading"]
    assert record == {"my_ops": ["custom_op.custom_clear_"]}


class Block(paddle.nn.Layer):
    def __init__(self, ops):
        super().__init__()
        self.linear, self.thin, self.leaky = paddle.nn.Linear(8, 8), ops.thin, ops.custom_leaky

    def forward(self, x):
        scores = paddle.nn.functional.softmax(paddle.matmul(self.linear(x), x, transpose_y=True))
        return x + self.leaky(paddle.matmul(self.thin(scores), paddle.tanh(x)), 0.1)


@pytest.mark.parametrize("how", ["ours", "fleet", "bytecode"])
def test_recomputed_or_traced_model_has_the_gradients_of_eager_mode(my_ops, how):
    model = paddle.nn.Sequential(*(Block(my_ops) for _ in range(3)))

    def gradient(run):
        paddle.seed(1)
        x = paddle.randn([16, 8])
        x.stop_gradient = False
        run(x).square().sum().backward()
        return x.grad.numpy()

    expected = gradient(model)
    if how == "ours":
        run = paddle_ext.to_static(model, recompute=True)
    elif how == "bytecode":
        run = paddle.jit.to_static(model, full_graph=False)
    else:

        def run(x):
            return recompute(model, x)

    for _ in range(2):
        np.testing.assert_allclose(gradient(run), expected, atol=1e-5 * np.abs(expected).max())
    if how == "ours":
        assert any(layer.recomputed for layer in run.forward.reports[-1].recompute.layers)


def test_custom_op_has_a_hint_and_is_exported_by_name(my_ops, tmp_path):
    assert "def custom_leaky(" in Path(my_ops.__path__[0], "_ops.pyi").read_text()
    spec = [paddle.static.InputSpec([-1, 8])]
    paddle.jit.save(paddle.jit.to_static(Block(my_ops), spec, full_graph=True), f"{tmp_path}/m")
    record = json.loads((tmp_path / "m.json").read_text())["import_before_loading"]
    assert record == {"my_ops": ["custom_op.custom_leaky", "pd_op.my_thin"]}
    script = f"import paddle, paddle_ext; paddle.jit.load('{tmp_path}/m')"
    assert "custom_op.custom_leaky, pd_op.my_thin. Import my_ops" in finish(python(script, "."), 1)


@pytest.mark.slow
def test_package_of_only_a_custom_op_loads_unless_its_name_is_taken(my_ops, tmp_path):
    ops = shutil.copytree(my_ops.__path__[0], tmp_path / "plain_ops") / "ops"
    for file in ops.iterdir():
        if file.name != "custom.cc":
            file.unlink()
    call = "import paddle, plain_ops; print(plain_ops.custom_leaky(-paddle.ones([]), 0.5).item())"
    assert finish(python(call, tmp_path)).endswith("-0.5\n")
    sys.path.insert(0, str(tmp_path))
    try:
        with pytest.raises(ImportError, match=r"PD_BUILD_OP\(custom_clear\), but Paddle already"):
            importlib.import_module("plain_ops")
    finally:
        sys.path.remove(str(tmp_path))
