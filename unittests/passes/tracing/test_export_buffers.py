"""An export sees what the model assigns to its buffers, or is refused."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec

import paddle_ext

pytestmark = pytest.mark.filterwarnings("ignore")


class Inner(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear = function, nn.Linear(2, 2)
        self.register_buffer("kept", paddle.ones([1, 2]))

    def forward(self, x):
        return self.function(self, self.linear(x))


class Outer(nn.Layer):
    def __init__(self, function, reads):
        super().__init__()
        self.inner, self.reads = Inner(function), reads

    def forward(self, x):
        y = self.inner(x)
        return y + self.inner.kept if self.reads else y


def stores_a_loss(layer, y):
    layer.kept = (y * y).sum()
    return y


def stores_twice(layer, y):
    layer.kept = y * 2
    first = layer.kept
    layer.kept = y * 3
    return first * layer.kept


def converts(layer, y):
    layer.kept = layer.kept.astype("float64").astype(y.dtype)
    return y * layer.kept


def counts(layer, y):
    layer.kept = layer.kept + 1
    return y


def remembers(layer, y):
    previous, layer.kept = layer.kept, y
    return y + previous


@pytest.mark.parametrize(
    ("function", "reads"),
    [(stores_a_loss, True), (stores_twice, True), (converts, True), (counts, False)],
)
def test_it_computes_what_the_call_assigns(function, reads, tmp_path):
    model, path = paddle_ext.to_static(Outer(function, reads)), str(tmp_path / "model")
    model(paddle.ones([1, 2]))
    before = model.inner.kept
    paddle.jit.save(model, path, [InputSpec([None, 2])])
    assert model.inner.kept is before
    eager, loaded = Outer(function, reads), paddle.jit.load(path)
    eager.inner.linear.set_state_dict(model.inner.linear.state_dict())
    for rows in (1, 3):
        x = paddle.full([rows, 2], 4.0 + rows)
        np.testing.assert_allclose(loaded(x), eager(x), 1e-5)


@pytest.mark.parametrize(("function", "reads"), [(counts, True), (remembers, False)])
def test_it_refuses_a_result_that_depends_on_the_last_call(function, reads, tmp_path):
    model = paddle_ext.to_static(Outer(function, reads))
    with pytest.raises(NotImplementedError, match="the buffer 'kept' from one call to the next"):
        paddle.jit.save(model, str(tmp_path / "model"), [InputSpec([1, 2])])


def grows_its_cache(layer, y):
    if y.shape[0] > 1:
        stores_a_loss(layer, y)
    return y


def stores_at_times(layer, y):
    if y.sum() > 0:
        stores_a_loss(layer, y)
    return y


@pytest.mark.parametrize("function", [grows_its_cache, stores_at_times])
def test_it_refuses_an_assignment_in_a_branch_and_calls_still_make_it(function, tmp_path):
    model, eager = paddle_ext.to_static(Outer(function, True)), Outer(function, True)
    eager.inner.linear.set_state_dict(model.inner.linear.state_dict())
    with pytest.raises(NotImplementedError, match="the buffer 'kept' in a branch"):
        paddle.jit.save(model, str(tmp_path / "model"), [InputSpec([None, 2])])
    for rows, number in ((1, 1.0), (3, -1.0), (2, 2.0), (1, -2.0)):
        x = paddle.full([rows, 2], number)
        np.testing.assert_allclose(model(x), eager(x), 1e-5)
