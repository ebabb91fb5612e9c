"""The op with which a trace multiplies matrices on the CPU."""

import numpy as np
import paddle
import pytest
from support.modes import randoms

from paddle_ext._ext_ops import product
from paddle_ext.testing import check_op


def reference(x, y, bias=None, transpose_x=False, transpose_y=False):
    out = (x.swapaxes(-1, -2) if transpose_x else x) @ (y.swapaxes(-1, -2) if transpose_y else y)
    return out if bias is None else out + bias


def summed_to(shape, array):
    array = array.sum(tuple(range(array.ndim - len(shape))))
    return array.sum(tuple(i for i, size in enumerate(shape) if size == 1), keepdims=True)


def test_it_works_in_every_mode():
    x, y, bias = (each.astype("f") for each in randoms(0, shapes=[(2, 3, 4), (5, 4), (5,)]))
    assert "gradients" in check_op(product, reference, x, y, bias, False, True)


@pytest.mark.parametrize(("dtype", "threads"), [("float32", 1), ("float32", 2), ("float64", 2)])
@pytest.mark.parametrize(
    ("x_stack", "y_stack", "rows", "depth", "columns"),
    [
        ((), (), 1, 1, 1),
        ((2, 3), (), 70, 9, 530),
        ((), (), 1030, 260, 270),  # these two can be copied in blocks, with a rest on every side
        ((), (), 70, 300, 530),
        ((), (3,), 4, 5, 6),
        ((2, 3), (2, 3), 40, 50, 30),
        ((3,), (3,), 60, 50, 70),
        ((2, 1), (3,), 40, 50, 30),
        ((1, 3, 1), (2, 1, 2), 3, 1, 2),
        ((0,), (), 3, 4, 5),
        ((2,), (2,), 3, 0, 5),
        ((2,), (), 0, 4, 5),
        ((), (), 3, 4, 0),
    ],
)
def test_values_and_gradients_match_numpy(
    x_stack, y_stack, rows, depth, columns, dtype, threads, monkeypatch
):
    monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
    shapes = [(*x_stack, rows, depth), (*y_stack, depth, columns), (columns,)]
    random = np.random.default_rng(0)
    x, y, bias = (random.normal(size=shape) for shape in shapes)
    seed = random.normal(size=(x @ y).shape)
    gradients = seed @ y.swapaxes(-1, -2), x.swapaxes(-1, -2) @ seed, seed
    expected = [x @ y + bias, *map(summed_to, shapes, gradients)]
    for flags in np.ndindex(2, 2):

        def stored(arrays, flags=(*flags, 0)):
            return [a.swapaxes(-1, -2) if f else a for a, f in zip(arrays, flags, strict=True)]

        given = [
            paddle.to_tensor(a.copy(), dtype, stop_gradient=False) for a in stored([x, y, bias])
        ]
        out = product(*given, *map(bool, flags))
        out.backward(paddle.to_tensor(seed, dtype))
        found = [out.numpy(), *stored([each.grad.numpy() for each in given])]
        for pair in zip(found, expected, strict=True):
            np.testing.assert_allclose(*pair, rtol=0, atol=2e-4 if dtype == "float32" else 1e-11)


@pytest.mark.parametrize(
    "shapes", [([2, 3], [4, 5], [5]), ([2, 3], [3, 5], [4]), ([2, 2, 3], [3, 3, 5], [5])]
)
def test_shapes_that_do_not_fit_are_refused(shapes):
    with pytest.raises(ValueError, match="product"):
        product(*map(paddle.ones, shapes))
