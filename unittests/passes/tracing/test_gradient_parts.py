"""Embeddings, products and losses add their parts of a large gradient straight into `grad`."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from support.stand_in import Twins, assert_close, loss_of

import paddle_ext
from paddle_ext import _ext_ops

pytestmark = pytest.mark.filterwarnings("ignore:Tensor do not have")

ROWS, WIDTH = 1024, 256


class Model(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.table, self.function = self.create_parameter([ROWS, WIDTH]), function

    def forward(self, ids):
        return self.function(ids, self.table)


def tied(ids, table):
    return paddle.matmul(F.embedding(ids, table).tanh(), table, transpose_y=True)


def losses(ids, table, repeats=1, **options):
    """With more rows than WIDTH, the forward pass prepares the table's gradient."""
    ids = ids.tile([1, repeats])
    x = F.embedding(ids, table).tanh()
    return paddle_ext.linear_cross_entropy(x, table, ids + 1, transpose_weight=True, **options)


def fused_loss(ids, table):
    return F.cross_entropy(tied(ids, table), ids + 1)


USES = {
    "a fused loss": fused_loss,
    "a loss of many rows": lambda ids, table: losses(ids, table, 25, bias=table[:, 0]),
    "a loss for each row": lambda ids, table: (
        losses(ids, table, 25, reduction="none") * ids.tile([1, 25]).astype("float32")
    ),
    "a loss of no row": lambda ids, table: table[0] + losses(ids * 0, table, ignore_index=1),
    "a loss alone": lambda ids, table: paddle_ext.linear_cross_entropy(
        F.one_hot(ids, ROWS), table, ids, label_smoothing=0.1
    ),
    "one lookup": F.embedding,
    "padding": lambda ids, table: F.embedding(ids, table, padding_idx=2),
    "padding from the end": lambda ids, table: F.embedding(ids, table, padding_idx=3 - ROWS),
    "int32": lambda ids, table: F.embedding(ids.astype("int32"), table),
    "two lookups": lambda ids, table: F.embedding(ids, table) * F.embedding(ids + 1, table),
    "tied": tied,
    "tied and used again": lambda ids, table: tied(ids, table) @ table + table[0],
    "another use first": lambda ids, table: table.mean(0) * tied(ids, table)[..., :WIDTH],
    "a bias": lambda ids, table: F.linear(F.one_hot(ids, ROWS), table, table[1]),
    "a product alone": lambda ids, table: F.one_hot(ids, ROWS) @ table,
    "times itself": lambda _, table: paddle.matmul(table, table, transpose_y=True)[:3],
    "two results": lambda ids, table: [F.embedding(ids, table), tied(ids, table)],
}


def some_ids(*shape):
    return paddle.to_tensor(np.random.default_rng(shape).integers(5, size=shape))


@pytest.mark.parametrize("name", USES)
def test_gradients_start_and_accumulate_as_in_eager_mode(name):
    pair = Twins(lambda: Model(USES[name]), recompute=False)
    for to_zero in (None, None, True, False):
        if to_zero is not None:
            for model in pair.models:
                model.table.clear_gradient(to_zero)
        pair.step(some_ids(2, 6))


def test_open_sizes_hooks_and_paddle_grad_get_whole_gradients():
    pair = Twins(lambda: Model(tied), recompute=False)
    for length in (3, 4, 5):
        pair.step(some_ids(2, length))
    results = zip(pair.call(some_ids(2, 5)), pair.models, strict=True)
    assert_close(*(paddle.grad(loss_of(result), model.table) for result, model in results))
    pair.both(lambda model: model.table.register_hook(lambda gradient: gradient * 2))
    pair.step(some_ids(2, 5))


@pytest.mark.parametrize("function", [F.embedding, tied, fused_loss])
def test_no_tensor_of_the_tables_size_is_made(function):
    model, core = paddle_ext.to_static(Model(function), recompute=False), paddle.base.core
    for _ in range(3):
        loss = model(some_ids(2, 6)).sum()
        core.host_memory_stat_reset_peak_value("Allocated", 0)
        before = core.host_memory_stat_current_value("Allocated", 0)
        loss.backward()
    assert core.host_memory_stat_peak_value("Allocated", 0) - before < ROWS * WIDTH * 4 / 2


@pytest.mark.parametrize("wrong", [-1, 4])
def test_an_id_out_of_range_is_refused(wrong):
    arguments = paddle.ones([4, 2]), paddle.to_tensor([wrong]), paddle.ones([1, 2])
    with pytest.raises(ValueError, match=f"the id {wrong} is not among 4 rows"):
        _ext_ops.accumulate_embedding_gradient(None, *arguments, -1, -1)
