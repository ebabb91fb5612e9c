"""On a GPU, to_static defaults to CINN. All of that but its code generator is imitated here."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.static import InputSpec
from support import cinn
from support.stand_in import Twins, assert_close, tensor
from support.transformers import WIDTH, Stack, batch, slow

import paddle_ext
from paddle_ext import _pir
from paddle_ext.passes.fusions import run
from paddle_ext.passes.tracing.cinn import DECOMPOSABLE

pytestmark = [
    pytest.mark.filterwarnings(
        "ignore:Tensor do not have", "ignore:When training", "error:paddle_ext.to_static runs"
    ),
]


@pytest.fixture(autouse=True)
def compiled():
    with cinn.imitated() as programs:
        yield programs


EDGES = [[0, 0, 0, 0], [1, 1, -1, 0.5], [0, 200, 200, -200], [0.3, -0.7, -30, 30]]


def decomposable(a):
    return [
        a[0] + a[0][1] - a[0].T[2].unsqueeze(1),
        a[1] * a[1].T / (a[1].square() + 1),
        1 / a[2],
        paddle.assign(a[3].astype("float64")).astype("float32").reshape([2, 1, 8]).squeeze(1),
        paddle.stack([a[4].flatten(), paddle.concat([a[4][1], a[4][1]]).tile([2])]),
        paddle.where(a[5] > 0, a[5], a[5].mean(0).expand([4, 4])) + a[5].sum(1),
        a[6].sqrt(),
        a[7].rsqrt(),
        a[8].exp(),
        a[9].log(),
        a[10].sin() + a[10].cos() + a[10].tanh(),
        F.sigmoid(a[11]),
        F.relu(a[12]),
        F.gelu(a[13]) + F.gelu(a[13], approximate=True),
        F.softmax(a[14] + paddle.full([4, 4], -np.inf).triu(1)),
    ]


def different_if_decomposed(a):
    return [
        a[0] ** 0,
        a[1].prod(-1),
        F.silu(a[2]),
        F.leaky_relu(a[3]),
        F.binary_cross_entropy_with_logits(a[4], paddle.ones([4, 4])),
        F.group_norm(a[5].reshape([2, 4, 2]), 2),
        # These gradients overflow on the way. In float16, they do so at everyday values.
        (a[6] * 1e-25) / ((a[7].square() + 1) * 1e-25),
        ((a[8].square() + 1) * 1e-30).rsqrt() * 1e-15,
    ]


def assert_as_eager_at_edges(function, converted):
    outcomes = []
    for each in (converted, function):
        inputs = [paddle.to_tensor(EDGES, "float32", stop_gradient=False) for _ in range(15)]
        results = each(inputs)
        paddle.autograd.backward(results, [tensor(*result.shape) for result in results])
        outcomes.append([*results, *(x.grad for x in inputs if x.grad is not None)])
    for index, (found, expected) in enumerate(zip(*outcomes, strict=True)):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), 1e-4, 1e-5, err_msg=str(index))


def test_what_may_be_decomposed_is_and_keeps_its_values_and_gradients(compiled):
    converted = paddle_ext.to_static(decomposable, recompute=False)
    assert_as_eager_at_edges(decomposable, converted)
    forward, backward = compiled
    assert not {"softmax", "gelu", "mean"} & set(forward)
    assert not {f"{kind}_grad" for kind in DECOMPOSABLE} & set(backward)
    assert set(map(_pir.kind, converted.main_program.global_block().ops)) >= DECOMPOSABLE


def broadcasts(a):
    row = a[1][: a[1].shape[0] - 3]
    return [a[0] + row, a[2] * row, row / (a[3].square() + 1), paddle.where(a[4] > 0, a[4], row)]


@pytest.mark.parametrize("function", [slow(decomposable), broadcasts])
def test_open_sizes_decompose_as_well(function):
    specs = [[InputSpec([None, 4]) for _ in range(15)]]
    assert_as_eager_at_edges(function, paddle_ext.to_static(function, specs, recompute=False))


def reduces_from_the_last_axis(a):
    return [a[0].sum([-1, -2]), a[1].unsqueeze(1).mean([2, 0]), a[2].sum([0, -1])]


def takes_an_element(a):
    return [a[0][1, 2] * 2]


def squeezes_an_open_size(a):
    return [a[0][:1].squeeze() * 2]


@pytest.mark.parametrize(
    ("function", "rows"),
    [(reduces_from_the_last_axis, None), (takes_an_element, 4), (squeezes_an_open_size, None)],
)
def test_a_gradient_whose_formula_would_fail_keeps_its_kernel(function, rows):
    specs = [[InputSpec([rows, 4]) for _ in range(15)]]
    assert_as_eager_at_edges(function, paddle_ext.to_static(function, specs, recompute=False))


def test_other_ops_keep_their_kernels():
    converted = paddle_ext.to_static(different_if_decomposed, recompute=False)
    assert_as_eager_at_edges(different_if_decomposed, converted)


def test_batch_norm_trains():
    pair = Twins(lambda: nn.Sequential(nn.BatchNorm1D(4)), recompute=False)
    pair.step(tensor(3, 4))
    assert_close(*pair.both(lambda model: model[0]._variance))


@pytest.mark.parametrize("given", [False, slow(True)])
def test_a_transformer_is_fused_and_recomputed_and_draws_eager_modes_masks(
    compiled, given, monkeypatch
):
    # A GPU, where CINN runs, keeps its attention as it is.
    monkeypatch.setattr(run, "RULES", [rule for rule in run.RULES if rule.name != "attention"])
    pair = Twins(lambda: Stack(2, dropout=0.2))
    if given:
        paddle_ext.to_static(pair.converted, recompute={"boundaries": pair.converted.blocks})
    for shape in ((2, 5), (3, 7), (4, 6)):
        pair.step(paddle.to_tensor(batch(*shape)))
    assert len(pair.reports) == 2  # with fixed sizes, and with open ones
    for reports in pair.reports:
        assert [layer.recomputed for layer in reports.recompute.layers] == [True, True]
        assert len(reports.fuse_norms.fused) >= 4
    for backward in compiled[1::2]:
        assert {"ext_copy_after", "ext_dropout_add"} <= set(backward)
        assert "softmax" not in backward


class Masked(nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([4, 4])

    def forward(self, mask):
        return self.weight * (mask * 2).sin()


def test_paddles_recompute_does_not_read_an_input_that_has_changed():
    def gradient(convert):
        paddle.seed(0)
        result = (model := convert(Masked()))(mask := tensor(4, 4))
        mask[:] = 5.0
        result.sum().backward()
        return model.weight.grad.numpy()

    expected = gradient(lambda model: model)
    ours = gradient(lambda model: paddle_ext.to_static(model, recompute=False))
    np.testing.assert_allclose(ours, expected, atol=1e-5)
    stock = gradient(lambda model: paddle.jit.to_static(model, full_graph=True))
    assert not np.allclose(stock, expected, atol=1e-2), "the imitation has no recompute"


def checks(x):
    assert x.sum() > 0
    return x * 2


def test_an_assert_stays():
    converted = paddle_ext.to_static(checks)
    assert_close(converted(paddle.ones([2])), paddle.full([2], 2.0))
    with pytest.raises(AssertionError):
        converted(-paddle.ones([2]))


def differentiates(x):
    return paddle.grad(F.silu(x).sum(), x)[0]


def test_a_models_own_gradient_keeps_its_kernel():
    x = paddle.to_tensor(EDGES, "float32", stop_gradient=False)
    assert_close(paddle_ext.to_static(differentiates, recompute=False)(x), differentiates(x))


def test_evaluation_and_export(compiled, tmp_path):
    pair, x = Twins(lambda: Stack(1)), paddle.to_tensor(batch())
    with paddle.no_grad():
        _, expected = pair.call(x)
    assert "ext_layer_norm" in compiled[0]
    paddle.jit.save(pair.converted, path := str(tmp_path / "m"), [InputSpec([2, 5, WIDTH])])
    assert_close(paddle.jit.load(path)(x), expected)
