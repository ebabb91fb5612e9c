"""A parallelized Layer's losses over a sharded vocabulary, against eager mode on one device."""

import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from support.parallelized import VOCABULARY, assert_same_gradients, backward_both, batches, twins

import paddle_ext
from paddle_ext import sharding


class Head(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embedding, self.mixer = nn.Embedding(VOCABULARY, 6), self.create_parameter([2, 3, 6])
        sharding.constrain(self.embedding.weight, ("mp", None))
        sharding.constrain(self.mixer, (None, "mp", None))

    def forward(self, ids, labels):
        table, labels = self.embedding.weight, labels.flatten()
        x = paddle.tensordot(self.embedding(ids).reshape([-1, 2, 3]), self.mixer, 2)
        logits = paddle.einsum("ij,vj->iv", x, table) * 300  # some are below the CPU kernel's floor
        return (
            F.cross_entropy(logits, labels, ignore_index=1)
            + F.cross_entropy(logits, labels, label_smoothing=0.1)
            + F.nll_loss(F.log_softmax(logits), labels)
            + paddle_ext.linear_cross_entropy(x, table, labels, None, True, 1, label_smoothing=0.1)
        ) / 300


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_every_spelling_has_one_devices_gradients():
    plain, model = twins(Head)
    for step in range(2):
        backward_both(plain, model, batches(step, 1, lengths=(5, 3)))
    assert_same_gradients(plain, model)
    for report in model.forward.reports:
        gathers = [call for call in report.partition.collectives if call.kind == "all_gather"]
        assert all(
            "cross_entropy" in c.cause or c.cause.startswith(("log_", "nll_")) for c in gathers
        )
        assert "replicated" not in str(report.partition)
