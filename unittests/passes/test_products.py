"""Which of a trace's products become our op, and that the model still equals eager mode."""

import paddle
import pytest
from paddle import nn
from paddle.nn import functional
from support import cuda_wheel
from support.norm_graphs import new_program
from support.stand_in import Twins, assert_close, tensor

import paddle_ext
from paddle_ext import _pir
from paddle_ext.passes import products

pytestmark = pytest.mark.filterwarnings("error:paddle_ext.to_static runs")


class Model(nn.Layer):
    def __init__(self, formula):
        super().__init__()
        self.formula = formula
        self.w, self.b = self.create_parameter([4, 4]), self.create_parameter([4])

    def forward(self, x):
        return self.formula(x, self.w, self.b)


def read_twice(x, w, b):
    out = x @ w
    return (out + b) * out


def both_returned(x, w, b):
    out = x @ w
    return out + b, out


def stopped(x, w, b):
    out = x @ w
    out.stop_gradient = True
    return out + b


def as_cuda_wheel(x, w, b):
    return paddle._C_ops.linear_v2(x, w, b, False)


def penalised(x, w, b):
    x = x * b
    (slope,) = paddle.grad(functional.linear(x, w, b).tanh().sum(), x, create_graph=True)
    return slope.square()


@pytest.fixture
def replaced(monkeypatch):
    """For each of our products, whether it has a bias."""
    found, stock = [], products.replace_products

    def watch(program, keep):
        outcomes = stock(program, keep)
        ours = (op for op in _pir.walk(program.global_block()) if _pir.kind(op) == "ext_product")
        found[:] = [len(_pir.inputs(op)) == 3 for op in ours]
        return outcomes

    monkeypatch.setattr(products, "replace_products", watch)
    return found


CASES = {
    "linear": (lambda x, w, b: functional.linear(x, w, b), [True]),
    "bias first": (lambda x, w, b: b + paddle.matmul(x, w, transpose_y=True), [True]),
    "batched": (lambda x, w, b: paddle.bmm(paddle.matmul(x, x, True), (x @ w).mT), [False] * 3),
    "many tiny matrices": (lambda x, w, b: (y := x.tile([128, 1, 1]) @ w) @ y.mT, [False]),
    "a broadcast bias": (lambda x, w, b: b[:1] + x @ w, [False]),
    "a residual": (lambda x, w, b: x + x @ w, [False]),
    "a vector": (lambda x, w, b: x @ b, []),
    "read twice": (read_twice, [False]),
    "both returned": (both_returned, [False]),
    "stopped": (stopped, [False]),
    "a second derivative": (penalised, [False]),
}
if hasattr(paddle._C_ops, "linear_v2"):
    CASES["linear_v2"] = as_cuda_wheel, [True]


@pytest.mark.parametrize(("formula", "expected"), CASES.values(), ids=CASES)
def test_a_product_is_replaced_with_its_bias_where_that_is_sound(formula, expected, replaced):
    with cuda_wheel.imitated(with_cuda=False):
        pair = Twins(lambda: Model(formula), recompute=False)
        pair.step(tensor(2, 3, 4))
    assert replaced == expected


def test_it_serves_open_sizes_and_evaluation(replaced):
    pair = Twins(lambda: nn.Linear(4, 5), recompute=False)
    for length in (3, 2, 1, 5):
        pair.step(tensor(2, length, 4))
    replaced.clear()
    with paddle.no_grad():
        pair.call(tensor(2, 3, 4))
    assert replaced == [True]


def test_the_report_lists_each_product():
    pair = Twins(lambda: Model(lambda x, w, b: (y := x @ w + b) @ y.mT), recompute=False)
    for rows in (2, 3):
        pair.step(tensor(rows, 3, 4))
    fixed, any_batch = (each.fuse for each in pair.reports)
    assert [(each.kind, each.has_bias) for each in fixed.fused] == [
        ("product", True),
        ("product", False),
    ]
    assert (len(any_batch.fused), "slower" in any_batch.skipped[0].reason) == (1, True)


def test_a_program_is_told_why_its_products_and_dropout_stay():
    with new_program() as program:
        x = paddle.static.data("x", [4, 4])
        functional.dropout(x @ x @ x)
    skipped = paddle_ext.passes.fuse(program).skipped
    assert [each.kind for each in skipped if "only to_static" in each.reason] == [
        "dropout",
        "product",
    ]


def test_an_export_keeps_paddles_products(tmp_path):
    model, x = paddle_ext.to_static(nn.Linear(4, 5), recompute=False), tensor(2, 4)
    expected = model(x)
    paddle.jit.save(model, str(tmp_path / "model"), [paddle.static.InputSpec([None, 4])])
    assert "ext_" not in (tmp_path / "model.json").read_text()
    assert_close(paddle.jit.load(str(tmp_path / "model"))(x).detach(), expected.detach())


@pytest.mark.parametrize(
    ("device", "dtype", "count"),
    [("cpu", "float64", 1), ("cpu", "bfloat16", 0), ("cpu", "int32", 0), ("gpu:0", "float32", 0)],
)
def test_other_devices_and_dtypes_stay_with_paddle(device, dtype, count, monkeypatch):
    with (
        paddle.pir_utils.IrGuard(),
        paddle.static.program_guard(program := paddle.static.Program()),
    ):
        x = paddle.static.data("x", [4, 4], dtype)
        paddle.matmul(x, x)
    monkeypatch.setattr(paddle, "get_device", lambda: device)
    products.replace_products(program, [])
    assert str(program).count("ext_product") == count
