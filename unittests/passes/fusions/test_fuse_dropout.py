"""A trace's dropouts draw eager mode's masks, in eager mode's order."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from support.stand_in import Twins, tensor

from paddle_ext import _ext_ops

pytestmark = pytest.mark.filterwarnings("ignore:Tensor do not have")


class Model(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.linear, self.function = nn.Linear(7, 7), function

    def forward(self, x):
        return self.function(x, self.linear(x))


def drop(x, **options):
    return F.dropout(x, 0.3, **options)


def with_draw_between(x, y):
    dropped = drop(y)
    noise = paddle.rand(x.shape)
    return dropped + x * noise


def in_a_branch(x, y):
    noise = paddle.rand(x.shape)
    if x.sum() < 1e9:
        y = drop(y)
    return y * noise * paddle.rand(x.shape)


# With why each fused dropout has left its residual out, if it has.
CASES = {
    "alone": (lambda _, y: drop(y), [""]),
    "residual first": (lambda x, y: x + drop(y), [""]),
    "residual last": (lambda _, y: drop(y) + y, [""]),
    "unscaled": (lambda x, y: x + drop(y, mode="downscale_in_infer"), [""]),
    "twice on one tensor": (lambda _, y: drop(y) + drop(y), ["", "another fusion"]),
    "added to itself": (lambda _, y: (z := drop(y)) + z, ["own result"]),
    "read again": (lambda x, y: [x + (z := drop(y)), z], ["needed elsewhere"]),
    "broadcast": (lambda x, y: x[0] + drop(y), ["may broadcast"]),
    "a draw before the sum": (with_draw_between, [""]),
    "in a branch": (in_a_branch, [""]),
    "float64": (lambda x, y: x.astype("float64") + drop(y.astype("float64")), [""]),
    "idle": (lambda x, y: x + drop(y, training=False, mode="downscale_in_infer"), []),
    "drops all": (lambda x, y: x + F.dropout(y, 1.0), []),
    "along an axis": (lambda x, y: x + drop(y, axis=1), []),
}


@pytest.mark.parametrize("name", CASES)
def test_a_dropout_gives_eager_modes_results(name):
    function, notes = CASES[name]
    pair = Twins(lambda: Model(function), recompute=False)
    for _ in range(2):
        pair.step(tensor(3, 5, 7))
    (report,) = pair.reports
    dropouts = [each for each in report.fuse.fused if each.kind != "product"]
    for fused, note in zip(dropouts, notes, strict=True):
        assert fused.kind == "dropout"
        assert note in fused.note if note else not fused.note


def test_an_open_size_may_broadcast():
    class Sum(Model):
        def forward(self, x, y):
            return x + drop(self.linear(y))

    pair = Twins(lambda: Sum(None), recompute=False)
    for first, second in [(2, 2), (3, 3), (1, 4), (4, 1)]:
        pair.step(tensor(first, 7), tensor(second, 7))


@pytest.mark.parametrize("policy", [True, "selective"])
def test_recomputed_layers_keep_their_masks(policy):
    def build():
        layer = nn.TransformerEncoderLayer(8, 2, 16, 0.2, "gelu", normalize_before=True)
        return nn.TransformerEncoder(layer, 3)

    pair = Twins(build, recompute=policy)
    pair.step(tensor(2, 9, 8))
    (report,) = pair.reports
    assert len(report.recompute.layers) == 3
    assert not any("ext_draw_dropout" in layer.kept for layer in report.recompute.layers)
    assert sum(each.kind == "dropout" for each in report.fuse.fused) >= 9


def test_what_is_dropped_brings_no_nan():
    x = paddle.to_tensor([np.nan, np.inf, 3.0], stop_gradient=False)
    bits = paddle.to_tensor([0b100], "uint8")
    result = _ext_ops.dropout_add(x, bits, paddle.ones([3]), 0.5)
    result.backward()
    assert (result.tolist(), x.grad.tolist()) == ([1, 1, 7], [0, 0, 2])
