"""paddle_ext.linear_cross_entropy, against float64 NumPy and Paddle's own ops."""

import numpy as np
import paddle
import pytest
from paddle.nn import functional
from support.cross_entropy import losses_and_slopes
from support.reference import loaded, stored

from paddle_ext import _devices, _ext_ops, linear_cross_entropy
from paddle_ext.testing import check_op

WIDTH, CLASSES = 6, 37


def problem(rows, ignored=0.3):
    random = np.random.default_rng(rows)
    x, weight, bias = (random.normal(size=s) for s in ((rows, WIDTH), (WIDTH, CLASSES), CLASSES))
    label = np.where(random.random(rows) < ignored, -100, random.integers(CLASSES, size=rows))
    return x, weight, bias, label


def trained(*arrays, dtype="float64"):
    return [paddle.to_tensor(stored(a.copy(), dtype), stop_gradient=False) for a in arrays]


def assert_gradients(tensors, arrays, slopes, error):
    x, weight, _ = arrays
    for tensor, expected in zip(
        tensors, (slopes @ weight.T, x.T @ slopes, slopes.sum(0)), strict=True
    ):
        if not tensor.stop_gradient:
            atol = error * np.abs(expected).max(initial=0)
            np.testing.assert_allclose(loaded(tensor.grad.numpy()), expected, 0, atol)


@pytest.mark.parametrize("prepares", [False, True])
def test_it_works_in_every_mode(prepares):
    def op(x, weight, label, bias):
        return _ext_ops.linear_cross_entropy(
            x, weight, label, bias, prepare_x=prepares, prepare_weight=prepares
        )

    def reference(x, weight, label, bias):
        return losses_and_slopes(x @ weight + bias, label)[0]

    x, weight, bias, label = problem(12)
    arguments = x.astype("f"), weight.astype("f"), label, bias.astype("f")
    assert "gradients" in check_op(op, reference, *arguments, batched=["x", "label"])


SEEDS = {
    "even": lambda rows: np.full(rows, 0.25),
    "masked": lambda rows: 0.25 * (np.arange(rows) % 5 > 0),
    "mostly masked": lambda rows: 0.25 * (np.arange(rows) % 5 == 0),
    "uneven": lambda rows: np.sin(np.arange(rows)),
}


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize("rows", [1, 7, 40, 800])  # fewer than the width, one chunk, and several
@pytest.mark.parametrize(
    ("dtype", "error"),
    [("float64", 1e-12), ("float32", 1e-5), ("float16", 1e-2), ("bfloat16", 6e-2)],
)
def test_gradients_are_right_however_the_rows_are_weighted(seeds, rows, dtype, error, monkeypatch):
    if "16" in dtype and paddle.get_device() == "cpu" and _devices.current_gpu() is not None:
        pytest.skip("behind the emulated GPU is Paddle's CPU matmul, which has no half types")
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    *arrays, label = problem(rows)
    arrays = [loaded(stored(each, dtype)).astype("d") for each in arrays]
    seed = SEEDS[seeds](rows)
    for transposed, smoothing in [(False, 0.0), (True, 0.2)]:
        x, weight, bias = tensors = trained(*arrays, dtype=dtype)
        found = linear_cross_entropy(
            *(x, weight.T if transposed else weight, paddle.to_tensor(label), bias, transposed),
            reduction="none",
            label_smoothing=smoothing,
        )
        found.backward(paddle.to_tensor(seed, found.dtype))
        losses, slopes = losses_and_slopes(arrays[0] @ arrays[1] + arrays[2], label, smoothing)
        np.testing.assert_allclose(found.numpy(), losses, error, error * 3)
        assert_gradients(tensors, arrays, slopes * seed[:, None], error)


@pytest.mark.parametrize("rows", [4, 40])
@pytest.mark.parametrize("trains", range(3))
def test_one_tensor_may_be_trained_alone_and_twice(trains, rows):
    *arrays, label = problem(rows)
    x, weight, bias = tensors = trained(*arrays)
    for index, tensor in enumerate(tensors):
        tensor.stop_gradient = index != trains
    loss = linear_cross_entropy(x, weight, paddle.to_tensor(label), bias, reduction="sum")
    for _ in range(2):
        loss.backward(retain_graph=True)
    _, slopes = losses_and_slopes(arrays[0] @ arrays[1] + arrays[2], label)
    assert_gradients(tensors, arrays, 2 * slopes, 1e-12)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_it_reduces_as_paddle_does_with_an_index_that_is_a_class(reduction):
    x, weight, _, label = problem(12)
    x, weight = trained(x.reshape(3, 4, -1), weight)
    label = paddle.to_tensor(label.clip(0).reshape(3, 4), "int32")
    options = {"ignore_index": 0, "reduction": reduction}
    expected = functional.cross_entropy(x @ weight, label.astype("int64"), **options)

    @paddle.jit.to_static(full_graph=True)
    def traced(x, weight, label):
        return linear_cross_entropy(x, weight, label, **options)

    for found in (linear_cross_entropy(x, weight, label, **options), traced(x, weight, label)):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), 1e-12, strict=True)


@pytest.mark.parametrize("rows", [0, 20])
def test_the_mean_of_no_labels_is_zero(rows):
    *arrays, label = problem(rows, ignored=1)
    x, weight, bias = tensors = trained(*arrays)
    (loss := linear_cross_entropy(x, weight, paddle.to_tensor(label), bias)).backward()
    assert loss.item() == 0
    assert_gradients(tensors, arrays, np.zeros((rows, CLASSES)), 0)


@pytest.mark.parametrize("odd", [-100, -np.inf, np.inf, np.nan])
def test_with_its_floor_extreme_logits_give_what_paddles_cpu_kernel_does(odd):
    x, weight, bias = np.zeros((3, 1)), np.zeros((1, 3)), np.array([0, odd, 1])
    label, results = np.array([0, 1, -100]), []
    for place in (None, "cpu"):
        given = [
            paddle.to_tensor(a, "float32", place, stop_gradient=False) for a in (x, weight, bias)
        ]
        labels = paddle.to_tensor(label, place=place)
        if place is None:
            losses = _ext_ops.linear_cross_entropy(*given[:2], labels, given[2], floor=-64)
        else:
            losses = functional.cross_entropy(functional.linear(*given), labels, reduction="none")
        losses.backward()
        results.append([losses.numpy(), given[2].grad.numpy()])
    np.testing.assert_allclose(*results, 1e-6, 1e-6)


def test_a_sum_over_the_rows_does_not_overflow_float16_before_it_is_scaled():
    if paddle.get_device() == "cpu" and _devices.current_gpu() is not None:
        pytest.skip("behind the emulated GPU is Paddle's CPU matmul, which has no half types")
    x, weight = trained(np.full((256, 2), 600.0), np.zeros((2, 4)), dtype="float16")
    linear_cross_entropy(x, weight, paddle.zeros([256], "int64")).backward()
    np.testing.assert_allclose(weight.grad.numpy(), [[-450, 150, 150, 150]] * 2, 1e-3)


def test_it_never_holds_the_logits():
    rows, classes, core = 4096, 512, paddle.base.core
    x, weight = trained(np.ones((rows, 4)), np.ones((4, classes)), dtype="float32")
    label = paddle.zeros([rows], "int64")
    if not (x.place.is_cpu_place() and hasattr(core, "host_memory_stat_reset_peak_value")):
        pytest.skip("it reads the host's peak")
    core.host_memory_stat_reset_peak_value("Allocated", 0)
    before = core.host_memory_stat_current_value("Allocated", 0)
    linear_cross_entropy(x, weight, label).backward()
    assert 0 < core.host_memory_stat_peak_value("Allocated", 0) - before < rows * classes * 4 / 4


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"label": np.array([0, CLASSES])}, ValueError, "a label is 37, but there are 37 classes"),
        ({"label": np.array([0, -1])}, ValueError, "a label is -1"),
        ({"label": np.zeros(2)}, TypeError, "int32 or int64"),
        ({"label": np.array([[0, 1]])}, ValueError, r"label has shape \[1, 2\]"),
        ({"label": np.array([0])}, ValueError, r"numel\(label\)"),
        ({"bias": np.zeros(3)}, ValueError, r"shape\(bias\)"),
        ({"transpose_weight": True}, ValueError, r"shape\(weight\)"),
        ({"label_smoothing": 2.0}, ValueError, "label_smoothing"),
        ({"reduction": "max"}, ValueError, "reduction must be"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    given = dict(zip(("x", "weight", "bias", "label"), problem(2), strict=True)) | change
    given = {k: paddle.to_tensor(v) if isinstance(v, np.ndarray) else v for k, v in given.items()}
    with pytest.raises(error, match=message):
        linear_cross_entropy(**given)


@pytest.mark.parametrize(
    ("dtype", "error"),
    [("float64", 1e-12), ("float32", 1e-5), ("float16", 1e-2), ("bfloat16", 6e-2)],
)
def test_some_of_the_classes_are_summarized(dtype, error):
    if "16" in dtype and paddle.get_device() == "cpu" and _devices.current_gpu() is not None:
        pytest.skip("behind the emulated GPU is Paddle's CPU matmul, which has no half types")
    *arrays, label = problem(500)
    arrays = [loaded(stored(each, dtype)).astype("d") for each in arrays]
    label[label >= 0] *= 2  # so that some come before these, and some after
    x, weight, bias = tensors = trained(*arrays, dtype=dtype)
    found = _ext_ops.logits_summary(x, weight, paddle.to_tensor(label), bias, False, -100, 10, 30)
    seeds = np.random.default_rng(0).normal(size=found.shape)
    found.backward(paddle.to_tensor(seeds).astype(found.dtype))

    logits, counts = arrays[0] @ arrays[1] + arrays[2], label[:, None] >= 0
    level, hot = np.log(np.exp(logits).sum(1)), np.arange(CLASSES) == label[:, None] - 10
    expected = np.stack([level, (logits * hot).sum(1), logits.sum(1), logits.max(1)], 1) * counts
    np.testing.assert_allclose(found.numpy(), expected, error, 10 * error)
    slopes = np.exp(logits - level[:, None]) * seeds[:, :1] + hot * seeds[:, 1:2] + seeds[:, 2:3]
    assert_gradients(tensors, arrays, slopes * counts, error)
