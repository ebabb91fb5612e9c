"""The spellings of a projection and its loss that are fused, and the look-alikes that are not."""

import itertools

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn.functional import cross_entropy, linear
from support import amp
from support.cross_entropy import losses_and_slopes
from support.norm_graphs import kinds, new_program
from support.stand_in import Twins, tensor

import paddle_ext
from paddle_ext import passes
from paddle_ext._dispatch import static

pytestmark = pytest.mark.filterwarnings(
    "ignore:Tensor do not have", "error:paddle_ext.to_static runs"
)
CLASSES = 9


class Model(nn.Layer):
    def __init__(self, loss):
        super().__init__()
        self.loss, self.embed, self.head = loss, nn.Embedding(CLASSES, 4), nn.Linear(4, CLASSES)
        self.norm = nn.LayerNorm(4)
        self.head.bias.set_value(tensor(CLASSES).numpy())

    def forward(self, tokens, label):
        return self.loss(self, self.norm(self.embed(tokens)), label)


def batch(rows=2, length=5):
    tokens, label = np.random.default_rng(length).integers(CLASSES, size=(2, rows, length))
    label[0, 1] = -100
    return paddle.to_tensor(tokens), paddle.to_tensor(label)


def shifted(m, x, y):
    logits = m.head(x)[..., :-1, :].contiguous()
    return cross_entropy(logits.reshape([-1, logits.shape[-1]]), y[..., 1:].reshape([-1]))


def measured(m, x, y):
    rows, length, classes = (logits := m.head(x)).shape
    return cross_entropy(logits.reshape([rows * length, classes]), y.reshape([rows * length]))


def as_paddlenlp(m, x, y):
    losses = cross_entropy(m.head(x).astype("float32"), y.unsqueeze(2), reduction="none")
    counts = paddle.where(losses > 0, paddle.ones_like(losses), paddle.zeros_like(losses))
    return (losses * counts).sum() / counts.sum()


def selected(m, x, y):
    losses = cross_entropy(m.head(x), y, reduction="none")
    return losses[losses > 0].mean()


def in_a_branch(m, x, y):
    """Without a bias, the op leaves out an output."""
    weight = m.head.weight * 1
    return cross_entropy(x @ weight, y) if x.sum() < 1e9 else x.mean() * weight.mean()


FUSED = {
    "plain": lambda m, x, y: cross_entropy(m.head(x), y),
    "counted": lambda m, x, y: cross_entropy(m.head(x), y.clip(0), ignore_index=0),
    "tied": lambda m, x, y: cross_entropy(paddle.matmul(x, m.embed.weight, transpose_y=True), y),
    "tied by .T": lambda m, x, y: cross_entropy(m.head.bias + x @ m.embed.weight.T, y),
    "flat": lambda m, x, y: cross_entropy(m.head(x).flatten(0, 1), y.flatten(), reduction="sum"),
    "last": lambda m, x, y: cross_entropy(m.head(x)[:, -1], y[:, -1]),
    "frozen rows": lambda m, x, y: cross_entropy(x @ m.head.weight.detach(), y, reduction="none"),
    "shifted": shifted,
    "measured": measured,
    "PaddleNLP": as_paddlenlp,
    "selected": selected,
    "in a branch": in_a_branch,
}
if hasattr(paddle._C_ops, "linear_v2"):
    FUSED["linear_v2"] = lambda m, x, y: cross_entropy(
        paddle._C_ops.linear_v2(x, m.head.weight, m.head.bias, False), y
    )


def returned(m, x, y):
    return cross_entropy(logits := m.head(x), y), logits


def penalised(m, x, y):
    return cross_entropy(logits := m.head(x), y) + logits.logsumexp(-1).mean()


def weighted(m, x, y):
    return (cross_entropy(m.head(x), y, reduction="none") * x[..., 0]).sum()


def with_softmax(m, x, y):
    loss, softmax = nn.functional.softmax_with_cross_entropy(
        m.head(x), y.unsqueeze(-1), return_softmax=True
    )
    return loss.mean(), softmax.detach()


LEFT = {
    "kept or returned": returned,
    "by logsumexp": penalised,
    "weighted unevenly": weighted,
    "needed elsewhere": with_softmax,
    "soft_label": lambda m, x, y: cross_entropy(m.head(x), y.clip(0), label_smoothing=0.1),
    "axis of": lambda m, x, y: cross_entropy(
        m.head(x), paddle.zeros([2, CLASSES], "int64"), axis=1
    ),
    "slice changes": lambda m, x, y: cross_entropy(m.head(x)[..., 1:], y.clip(max=3)),
    "reshape changes": lambda m, x, y: cross_entropy(m.head(x).reshape([2, -1]), y[:, 0]),
    "its bias has shape": lambda m, x, y: cross_entropy(x @ m.head.weight + m.head(x[0]).exp(), y),
    "smaller": lambda m, x, y: cross_entropy(linear(x, m.head.weight[:, :2]), y.clip(max=1)),
    "mixes float32 and float64": lambda m, x, y: cross_entropy(m.head(x).astype("float64"), y),
    "scale, where only a bias": lambda m, x, y: cross_entropy(m.head(x) / 2, y),
}


def entries(pair, name):
    found = getattr(pair.reports[-1].fuse, name)
    return [each for each in found if each.kind == "linear_cross_entropy"]


@pytest.mark.parametrize("name", FUSED)
def test_a_spelling_is_fused_and_trains_as_in_eager_mode(name):
    pair = Twins(lambda: Model(FUSED[name]), recompute=False)
    sizes = [(2, 5), (3, 2), (1, 3)]  # which opens both
    for size in sizes if name in ("shifted", "measured", "PaddleNLP") else sizes[:1]:
        pair.step(*batch(*size))
        assert len(entries(pair, "fused")) == 1, pair.reports[-1]
    assert len(pair.reports) <= 2


@pytest.mark.parametrize("reason", LEFT)
def test_a_look_alike_is_left_with_a_reason(reason):
    pair = Twins(lambda: Model(LEFT[reason]), recompute=False)
    pair.step(*batch())
    assert not entries(pair, "fused")
    assert reason in "".join(each.reason for each in entries(pair, "skipped"))


def test_the_bias_may_change_before_a_backward_pass_that_computes_rows_again():
    def masked(m, x, y):
        return (cross_entropy(m.head(x), y, reduction="none") * (y != 8).astype("float32")).sum()

    pair, (tokens, _) = Twins(lambda: Model(masked), recompute=False), batch()
    results = pair.call(tokens, paddle.arange(10).reshape([2, 5]).clip(max=8))
    pair.both(lambda model: model.head.bias.set_value(tensor(CLASSES, seed=1).numpy()))
    pair.backward(results)
    assert entries(pair, "fused")


def test_a_loss_that_paddle_caps_is_capped():
    pair = Twins(lambda: Model(FUSED["plain"]), recompute=False)
    pair.both(lambda model: model.head.bias.set_value(np.float32(np.arange(CLASSES) * 50)))
    pair.step(*batch())
    with paddle.no_grad():
        pair.call(*batch())
    assert entries(pair, "fused")


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_infinities_and_nan_come_out_as_in_eager_mode(dtype, is_tied):
    def loss(x, weight, bias, label):
        logits = paddle.matmul(x, weight, transpose_y=is_tied) + bias
        losses = cross_entropy(logits, label, reduction="none")
        return losses.detach(), losses.sum()

    converted = paddle_ext.to_static(loss, recompute=False)
    # In a counted row, in an ignored one, in the weight, and at several classes of the bias.
    places = [(0, (0, 1)), (0, (1, 2)), (1, (2, 3)), (2, 0), (2, 2), (2, CLASSES - 1), (2, ...)]
    labels = [[2, -100, 0, 8, 2, 5], [-100] * 6]
    for (which, place), number, label in itertools.product(
        places, (np.inf, -np.inf, np.nan), labels
    ):
        shapes = (6, 4), (CLASSES, 4) if is_tied else (4, CLASSES), (CLASSES,)
        arrays, outcomes = [tensor(*shape).numpy() for shape in shapes], []
        arrays[which][place] = number
        for function in (converted, loss):
            given = [paddle.to_tensor(each, dtype, stop_gradient=False) for each in arrays]
            losses, total = function(*given, paddle.to_tensor(label))
            total.backward()
            outcomes.append([losses, *(each.grad for each in given)])
        for found, expected in zip(*outcomes, strict=True):
            np.testing.assert_allclose(found, expected, 1e-4, 1e-5, err_msg=str(arrays))
    assert [each.kind for each in converted.reports[-1].fuse.fused] == ["linear_cross_entropy"]


@pytest.mark.parametrize("is_tied", [False, True])
def test_under_auto_cast_it_computes_in_the_half_dtype(is_tied):
    """The CPU wheel builds no product in float16, and no `linear_v2` in a half dtype."""
    feed = {"x": tensor(6, 4).numpy(), "w": tensor(4, CLASSES).numpy(), "b": tensor(9).numpy()}
    label = np.array([0, 3, -100, 8, 8, 1])
    with new_program() as program:
        x, w, b = given = [paddle.static.data(name, each.shape) for name, each in feed.items()]
        for each in given:
            each.stop_gradient = False
        with amp.auto_cast(dtype="bfloat16"):
            logits = x @ (w.T.clone().T if is_tied else w) + b
            loss = cross_entropy(logits, paddle.assign(label), reduction="sum")
        assert "bf16" in str(program)
        assert [each.kind for each in passes.fuse(program).fused] == ["linear_cross_entropy"]
        found = paddle.static.Executor().run(
            program, feed, [loss, *paddle.static.gradients(loss, given)]
        )
    losses, slopes = losses_and_slopes(feed["x"] @ feed["w"] + feed["b"], label)
    expected = losses.sum(), slopes @ feed["w"].T, feed["x"].T @ slopes, slopes.sum(0)
    for got, want in zip(found, expected, strict=True):
        assert got.dtype == np.float32
        np.testing.assert_allclose(got, want, 0, 0.05 * np.abs(want).max())


@pytest.mark.parametrize(
    ("rows", "classes", "casts", "reason"),
    [
        (-1, 32768, True, None),
        (512, 32768, True, None),
        (512, 32768, False, "does not widen"),
        (8, 32768, True, "this small"),
        (512, 1024, True, "this small"),
    ],
)
def test_on_a_gpu_it_is_fused_where_it_saves_passes(rows, classes, casts, reason, monkeypatch):
    with new_program() as program:
        x, weight = paddle.static.data("x", [rows, 512]), paddle.static.data("w", [512, classes])
        with amp.auto_cast(enable=casts, dtype="bfloat16"):
            cross_entropy(x @ weight, paddle.static.data("y", [rows], "int64"))
    monkeypatch.setattr(paddle, "get_device", lambda: "gpu:0")
    monkeypatch.setattr(static, "has_kernel", lambda schema: not schema.formula)
    report = passes.fuse(program)
    if reason:
        assert reason in report.skipped[0].reason
    else:  # Paddle's GPU kernel does not cap the loss
        ours = program.global_block().ops[kinds(program).index("ext_linear_cross_entropy")]
        assert ours.attrs()["floor"] == -np.inf


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_on_a_gpu_no_weights_gradient_is_prepared_in_float16(dtype, is_frozen, monkeypatch):
    with new_program() as program:
        x, weight = paddle.static.data("x", [-1, 512]), paddle.static.data("w", [512, 32768])
        x.stop_gradient, weight.stop_gradient = False, is_frozen
        logits = x @ weight
        for each in (x, weight, logits):  # the CPU wheel builds no product in float16
            each.set_type(paddle.static.data(f"like{id(each)}", each.shape, dtype).type())
        cross_entropy(logits.astype("float32"), paddle.static.data("y", [-1], "int64"))
    monkeypatch.setattr(paddle, "get_device", lambda: "gpu:0")
    monkeypatch.setattr(static, "has_kernel", lambda schema: not schema.formula)
    assert bool(passes.fuse(program).fused) == (is_frozen or dtype == "bfloat16")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_under_auto_cast_the_function_prepares_it_only_in_bfloat16(dtype):
    with new_program() as program, amp.auto_cast(dtype=dtype):
        x, weight = paddle.static.data("x", [8, 2]), paddle.static.data("weight", [2, 4])
        weight.stop_gradient = False
        paddle_ext.linear_cross_entropy(x, weight, paddle.static.data("label", [8], "int64"))
    op = program.global_block().ops[kinds(program).index("ext_linear_cross_entropy")]
    assert op.attrs()["prepare_weight"] == (dtype == "bfloat16")
