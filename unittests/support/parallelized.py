"""For tests of `sharding.parallelize`, which compare it with a plain twin in eager mode."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

from paddle_ext import sharding
from support.ranks import RANK, SIZE

VOCABULARY, WIDTH, HEADS = 23, 16, 4


class Block(nn.Layer):
    def __init__(self, inner, dropout):
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias_attr=False) for _ in "qkvo")
        self.up, self.down = nn.Linear(WIDTH, inner), nn.Linear(inner, WIDTH)
        self.dropout = nn.Dropout(dropout)
        for layer in (self.q, self.k, self.v, self.up):
            sharding.constrain(layer.weight, (None, "mp"))
        for layer in (self.o, self.down):
            sharding.constrain(layer.weight, ("mp", None))

    def forward(self, x):
        h = self.first(x)
        q, k, v = (
            part(h).reshape([0, 0, HEADS, WIDTH // HEADS]).transpose([0, 2, 1, 3])
            for part in (self.q, self.k, self.v)
        )
        mixed = F.softmax(paddle.matmul(q, k, transpose_y=True) * 0.5) @ v
        x = x + self.dropout(self.o(mixed.transpose([0, 2, 1, 3]).reshape([0, 0, WIDTH])))
        return x + self.down(self.dropout(F.gelu(self.up(self.second(x)))))


class Transformer(nn.Layer):
    """Its embedding is tied, and two ranks cut that and the MLP unevenly."""

    def __init__(self, layers=1, inner=21, dropout=0.0):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.LayerList(Block(inner, dropout) for _ in range(layers))
        sharding.constrain(self.embedding.weight, ("mp", None))

    def forward(self, ids, labels):
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x)
        logits = paddle.matmul(x, self.embedding.weight, transpose_y=True)
        return F.cross_entropy(logits, labels)


class Mlp(nn.Layer):
    """`between` gets the hidden values, of which two ranks have 4 and 3 columns."""

    def __init__(self, between=paddle.tanh):
        super().__init__()
        self.up, self.down, self.between = nn.Linear(3, 7), nn.Linear(7, 3), between
        sharding.constrain(self.up.weight, (None, "mp"))
        sharding.constrain(self.down.weight, ("mp", None))

    def forward(self, x):
        return self.down(self.between(self.up(x))).square().mean()


def mesh_of(dp):
    return paddle.distributed.ProcessMesh(np.arange(SIZE).reshape(dp, -1), dim_names=["dp", "mp"])


def seeded(build):
    paddle.seed(0)
    return build()


def twins(build, dp=1, **options):
    """A plain model, and one with the same weights on a mesh with `dp` batches."""
    return seeded(build), sharding.parallelize(seeded(build), mesh_of(dp), "dp", **options)


def batches(step, dp, lengths=(5,)):
    """The ids and labels of every place along the data axis."""
    rng = np.random.default_rng(step)
    shapes = [(2, 2, lengths[(step + place) % len(lengths)]) for place in range(dp)]
    return [list(map(paddle.to_tensor, rng.integers(VOCABULARY, size=shape))) for shape in shapes]


def rows(step=0, dp=1, count=4):
    values = np.random.default_rng(step).standard_normal((dp, count, 3), "float32")
    return [[paddle.to_tensor(each)] for each in values]


def own(items):
    """This rank's, of one for each place along the data axis."""
    return items[RANK * len(items) // SIZE]


def backward_both(plain, model, inputs):
    """The plain one gets the gradient of the mean of all losses."""
    losses = [plain(*batch) for batch in inputs]
    (sum(losses) / len(losses)).backward()
    loss = model(*own(inputs))
    loss.backward()
    np.testing.assert_allclose(loss.item(), own(losses).item(), rtol=2e-5)


def piece_like(param, whole):
    return whole.numpy()[tuple(slice(*edges) for edges in param.paddle_ext_layout.box)]


def assert_same_gradients(plain, model):
    for (name, expected), param in zip(plain.named_parameters(), model.parameters(), strict=True):
        if expected.grad is None:
            assert param.grad is None, name
        else:
            wanted = piece_like(param, expected.grad)
            np.testing.assert_allclose(param.grad.numpy(), wanted, 1e-4, 2e-6, err_msg=name)


def assert_same_weights(plain, model, atol=2e-5):
    found, expected = sharding.whole_state_dict(model), plain.state_dict()
    assert list(found) == list(expected)
    for name, wanted in expected.items():
        np.testing.assert_allclose(found[name].numpy(), wanted.numpy(), 0, atol, err_msg=name)
