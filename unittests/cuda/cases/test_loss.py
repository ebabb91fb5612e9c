import harness
import numpy as np
import pytest
from support.cross_entropy import losses_and_slopes
from support.gpu.device import emulator
from support.norms import DTYPES
from support.reference import loaded, stored

ERRORS = {"float64": 1e-12, "float32": 2e-6, "float16": 1e-3, "bfloat16": 8e-3}

# Rows, classes, whether there is a bias, and the smoothing.
SIZES = [(9, 1, 0, 0), (9, 3, 1, 0), (7, 37, 1, 0.1), (2, 4203, 1, 0), (2, 17003, 0, 0.1)]
SIZES += [] if emulator else [(40, 50257, 1, 0.1), (9, 128256, 0, 0)]


def real(dtype):
    return "float64" if dtype == "float64" else "float32"


def assert_close(array, expected):
    found, error = loaded(array.read()).reshape(expected.shape), ERRORS[array.dtype]
    np.testing.assert_allclose(found, expected, rtol=error, atol=error)


@pytest.mark.parametrize("dtype", DTYPES)
def test_logits_become_losses_and_their_gradients(device, dtype):
    for rows, classes, has_bias, smoothing in SIZES:
        random = np.random.default_rng(classes)
        logits = stored(random.normal(0, 3, (rows, classes)), dtype)
        bias = stored(random.normal(size=classes) * has_bias, dtype)
        labels, places = random.integers(classes, size=rows), random.permutation(rows)
        slopes, losses = device.put(logits.ravel()), device.empty(rows, real(dtype))
        harness.softmax_slopes(
            *(slopes.span, classes, device.put(bias).address * has_bias),
            *(device.put(labels).address, losses.address, device.put(places).address),
            *(smoothing, -np.inf, device.stream),
        )
        whole = loaded(logits).astype("d") + loaded(bias)
        expected = losses_and_slopes(whole, labels, smoothing)
        assert_close(losses, expected[0][np.argsort(places)])
        assert_close(slopes, expected[1])


def test_infinities_and_nan_reach_only_their_rows(device):
    logits = np.float32(
        [[0, -np.inf], [0, -np.inf], [np.inf, 0], [0, np.nan], [0, 0], [-np.inf] * 2]
    )
    slopes, losses = device.put(logits.ravel()), device.empty(6, "float32")
    labels, places = device.put(np.int64([0, 1, 1, 0, 0, 0])), device.put(np.arange(6))
    harness.softmax_slopes(
        slopes.span, 2, 0, labels.address, losses.address, places.address, 0, -64, device.stream
    )
    assert_close(losses, np.array([0, 64, np.nan, np.nan, np.log(2), np.nan]))
    assert_close(slopes, np.array([0, 0, 1, -1, *[np.nan] * 4, -0.5, 0.5, np.nan, np.nan]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_rows_are_moved_and_scaled(device, dtype):
    source = stored(np.random.default_rng(0).normal(size=(5, 19)), dtype)
    to_rows, from_rows, scales = np.int64([3, 0]), np.int64([1, 4]), np.array([2, -0.5])
    target, expected = device.zeros(4 * 19, dtype), np.zeros((4, 19))
    lists = (device.put(each).address for each in (to_rows, from_rows, scales.astype(real(dtype))))
    harness.move_rows(target.span, device.put(source.ravel()).address, 2, 19, *lists, device.stream)
    expected[to_rows] = loaded(source)[from_rows] * scales[:, None]
    assert_close(target, expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_array_is_scaled_into_another(device, dtype):
    for to, source in {(dtype, dtype), (dtype, real(dtype)), (real(dtype), dtype)}:
        values = stored(np.random.default_rng(0).normal(size=1031), source)
        target, given = device.empty(1031, to), device.put(values)
        for adds, factor in [(False, 0.5), (True, 1.0)]:
            harness.scale(target.span, given.span, 0.5, adds, device.stream)
            assert_close(target, loaded(values) * factor)
