"""ZeRO stage 3: each rank stores a piece of each norm's weights, and gathers them for the step."""

import numpy as np
import paddle
import pytest
from support.norm_graphs import kinds, layer, new_program, rms
from support.ranks import RANK, SIZE

import paddle_ext
from paddle_ext import collectives, passes

pytestmark = pytest.mark.ranks(2, 3)

WIDTH, STEPS, RATE = 7, 4, 0.05  # the width needs padding
PIECE = -(-WIDTH // SIZE)
WEIGHTS = np.random.default_rng(0).normal(1, 0.3, (3, SIZE, PIECE)).astype("float32")
BATCHES = np.random.default_rng(1).normal(size=(SIZE, 3, WIDTH)).astype("float32")


def loss_of(x, scale, bias, gain):
    hidden = (layer(x) * scale + bias).tanh()
    return (gain * rms(hidden) - 0.5).square().mean()


def gathered(piece, width):
    return collectives.all_gather(piece)[:WIDTH].astype("float32").reshape([1, width])


@pytest.fixture(scope="module")
def expected():
    """This rank's losses and final pieces, from whole weights in dygraph with no collectives."""
    weights = paddle.to_tensor(WEIGHTS.reshape(3, -1), "float64")
    history = []
    for _ in range(STEPS):
        weights.stop_gradient = False
        losses = [loss_of(paddle.to_tensor(x, "float64"), *weights[:, :WIDTH]) for x in BATCHES]
        history.append(losses[RANK].item())
        weights = (weights - RATE * paddle.grad(sum(losses), weights)[0]).detach()
    pieces = weights.numpy().reshape(WEIGHTS.shape)[:, RANK]
    assert np.abs(pieces - WEIGHTS[:, RANK]).max(axis=1).min() > 1e-3
    return history, pieces


def assert_trained(losses, pieces, expected):
    np.testing.assert_allclose(losses, expected[0], rtol=1e-5)
    np.testing.assert_allclose(pieces, expected[1], atol=1e-5)


def own_pieces():
    return [
        paddle.create_parameter([PIECE], "float32", default_initializer=initializer)
        for initializer in map(paddle.nn.initializer.Assign, WEIGHTS[:, RANK])
    ]


@pytest.mark.parametrize("fuse", [False, True])
def test_static_program_with_a_size_known_at_run_time(fuse, expected):
    with new_program() as program:
        x, pieces = paddle.static.data("x", [-1, WIDTH]), own_pieces()
        width = paddle.static.data("width", [], "int64")
        weights = [gathered(piece, width) for piece in pieces]
        assert weights[0].shape == [1, -1]
        loss = loss_of(x, *weights)
        if fuse:
            fused = passes.fuse_norms(program).fused
            assert [(e.has_scale, e.has_bias) for e in fused] == [(True, True), (True, False)]
            assert "multiply" not in kinds(program)
        paddle.optimizer.SGD(RATE).minimize(loss)
        executor, feed = paddle.static.Executor(), {"x": BATCHES[RANK], "width": np.array(WIDTH)}
        executor.run(paddle.static.default_startup_program())
        losses = [executor.run(program, feed, [loss])[0] for _ in range(STEPS)]
        scope = paddle.static.global_scope()
        trained = [np.array(scope.find_var(piece.name).get_tensor()) for piece in pieces]
    assert_trained(losses, trained, expected)


class Model(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.scale, self.bias, self.gain = own_pieces()

    def forward(self, x):
        return loss_of(x, *[gathered(piece, WIDTH) for piece in (self.scale, self.bias, self.gain)])


def test_to_static(expected):
    model = paddle_ext.to_static(Model(), recompute=False)
    optimizer, losses = paddle.optimizer.SGD(RATE, model.parameters()), []
    for _ in range(STEPS):
        loss = model(paddle.to_tensor(BATCHES[RANK]))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(loss.item())
    assert [entry.has_scale for entry in model.forward.reports[0].fuse_norms.fused] == [True, True]
    assert_trained(losses, [piece.numpy() for piece in model.parameters()], expected)
