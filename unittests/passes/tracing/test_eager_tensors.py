"""Tensors from outside the call, in code that Paddle does not translate."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec

import paddle_ext

pytestmark = pytest.mark.filterwarnings("ignore")

NUMBER, SINGLE, COUNT = paddle.ones([]), paddle.ones([1]), paddle.ones([], "int64")
FIVE = paddle.full([1], 5.0)
TABLE = {"scale": SINGLE}


def looks_up(x):
    return x * TABLE.get("scale")


AS_ARRAY = NUMBER.numpy


def calls_a_bound_method(x):
    return x * AS_ARRAY().tolist()


def has_a_default(x):
    try:
        scale = TABLE.get("scale").item()
    except Exception:
        scale = 2.0
    return x * scale


READS = {
    "item": lambda x: x * NUMBER.item(),
    "float": lambda x: x * float(NUMBER),
    "bool": lambda x: x if NUMBER else -x,
    "index": lambda x: x * [1, 2, 3, 4][COUNT],
    "numpy": lambda x: x * float(np.asarray(NUMBER)),
    "text": lambda x: x * float(f"{NUMBER:.1f}"),
    "as an operand": lambda x: x * NUMBER,
    "as an operand with an axis": lambda x: x * SINGLE,
    "as an attribute": lambda x: x.clip(max=SINGLE),
    "from a call": looks_up,
    "through a bound method": calls_a_bound_method,
    "with a default": has_a_default,
}
WRITES = {
    "a new one": lambda x: x * paddle.Tensor(np.full(1, 2, "f")),
    "a copy": lambda x: x * SINGLE._copy_to(paddle.CPUPlace(), True),
    "a copy into it": lambda x: SINGLE.copy_(FIVE, True) is None or x + 1,
    "an assignment": lambda x: SINGLE.__setitem__(0, 5.0) or x + 1,
}


class Applies(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear = function, nn.Linear(3, 3)

    def forward(self, x):
        return self.function(self.linear(x))


def fill(number):
    for each in (NUMBER, SINGLE, COUNT):
        each.set_value(paddle.full_like(each, number))


@pytest.mark.parametrize("use", READS | WRITES)
def test_each_call_sees_the_values_of_its_time(use):
    function, x = (READS | WRITES)[use], paddle.full([3], 2.5)
    converted = paddle_ext.to_static(function)
    for number in (2, 3, 0):
        fill(number)
        expected = function(x).tolist(), SINGLE.tolist()
        fill(number)
        assert (converted(x).tolist(), SINGLE.tolist()) == expected
    assert "an eager tensor's elements" in converted.reports[0].not_traced


@pytest.mark.parametrize("use", READS)
def test_an_export_keeps_the_values_of_its_time(use, tmp_path):
    fill(2)
    model, x, path = Applies(READS[use]), paddle.full([2, 3], 9.0), str(tmp_path / "model")
    expected = model(x).numpy()
    paddle.jit.save(paddle_ext.to_static(model), path, [InputSpec([2, 3])])
    np.testing.assert_allclose(paddle.jit.load(path)(x).numpy(), expected, 1e-5)


@pytest.mark.parametrize("use", WRITES)
def test_an_export_refuses_to_write_one(use, tmp_path):
    model = paddle_ext.to_static(Applies(WRITES[use]))
    with pytest.raises(NotImplementedError, match="an eager tensor's elements"):
        paddle.jit.save(model, str(tmp_path / "model"), [InputSpec([2, 3])])


def test_an_export_refuses_to_return_one(tmp_path):
    model = paddle_ext.to_static(Applies(lambda x: (x, SINGLE)))
    with pytest.raises(NotImplementedError, match="returning a tensor from outside"):
        paddle.jit.save(model, str(tmp_path / "model"), [InputSpec([2, 3])])


def test_a_lambda_may_compute_with_a_tensor_from_outside():
    w = paddle.to_tensor([1.0, -2.0], stop_gradient=False)
    converted = paddle_ext.to_static(
        lambda x: (w[:] * w.clone() + 2 / w - w * x * (w.detach() > 0).astype("float32")).sum()
    )
    for first in (1.0, 4.0):
        w.set_value(paddle.to_tensor([first, -2.0]))
        w.clear_gradient()
        result = converted(paddle.full([2], 3.0))
        result.backward()
        assert float(result) == first**2 + 2 / first - 3 * first + 3
        assert w.grad.tolist() == [2 * first - 2 / first**2 - 3, -4.5]
    assert [report.not_traced for report in converted.reports] == [None]
