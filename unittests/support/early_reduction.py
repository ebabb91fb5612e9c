"""Trains a small model whose gradients are reduced during the backward pass, and a reference."""

import numpy as np
import paddle
import pytest

from paddle_ext._optimizer.reduction import overlap, stream
from support.modes import assert_close
from support.ranks import RANK, SIZE, assert_ranks_agree

OPTIONS = {"learning_rate": 0.05, "epsilon": 1e-2}  # so that the gradients' scale matters


@pytest.fixture
def small_buckets(monkeypatch):
    monkeypatch.setattr(overlap, "LEAST_BYTES", 0)
    monkeypatch.setattr(stream, "BUCKET_BYTES", 1)
    monkeypatch.setattr(stream, "STAGING_BYTES", 1024)
    monkeypatch.setattr(stream, "_PATIENCE_SECONDS", 0.05)


class Model(paddle.nn.Layer):
    """One weight is used twice, one only transposed, and one only if asked for."""

    def __init__(self, width=24, dtype="float32"):
        super().__init__()
        random = np.random.default_rng(0)

        def weight(*shape, dtype=dtype):
            values = paddle.to_tensor(random.standard_normal(shape, "f") / width**0.5)
            return paddle.base.framework.EagerParamBase.from_tensor(values.astype(dtype))

        self.first, self.bias = weight(6, width), weight(width, dtype="float32")
        self.twice, self.optional, self.last = (weight(width, width) for _ in range(3))

    def forward(self, x, uses_all=True):
        x = paddle.tanh(x @ self.first.astype("float32") + self.bias)
        for weight in [self.twice, *[self.optional] * uses_all, self.twice]:
            x = paddle.tanh(x @ weight.astype("float32"))
        return (x @ self.last.astype("float32").T).square().sum()


def data(*seed):
    return paddle.to_tensor(np.random.default_rng(seed).standard_normal((4, 6), "f"))


def values_of(tensors):
    return [tensor.astype("float32").numpy() for tensor in tensors]


# For a rank and a step, whether each of its backward passes uses all weights.
SCHEDULES = {
    "one pass": lambda rank, step: [True],
    "several passes": lambda rank, step: [True] * 3,
    "unused": lambda rank, step: [step in (1, 2)],
    "unused on a rank": lambda rank, step: [rank != step % SIZE],
    "uneven passes": lambda rank, step: [True, False, True][: (rank + step) % 4],
}


def backward(model, schedule, step, rank=RANK, scale=1.0):
    for index, uses_all in enumerate(schedule(rank, step)):
        (model(data(rank, step, index), uses_all) * scale).backward()


def train(model, optimizer, schedule=SCHEDULES["one pass"], steps=range(5)):
    for step in steps:
        backward(model, schedule, step)
        optimizer.step()
        optimizer.clear_grad()


def assert_trained_as_by_paddle(
    model, rule, schedule=SCHEDULES["one pass"], steps=5, cycle=1, **options
):
    """In one process, on the mean of all ranks' losses."""
    stock = Model(model.bias.shape[0])
    optimizer = rule.build_stock(parameters=stock.parameters(), **OPTIONS, **options)
    for step in range(steps):
        for rank in range(SIZE):
            backward(stock, schedule, step, rank, 1 / SIZE)
        if (step + 1) % cycle == 0:
            optimizer.step()
            optimizer.clear_grad()
    assert_close(values_of(model.parameters()), values_of(stock.parameters()), atol=3e-5, rtol=0)
    assert_ranks_agree(values_of(model.parameters()))
