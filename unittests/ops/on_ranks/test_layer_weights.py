"""The ops that gather a layer's weights and scatter their gradients."""

import numpy as np
import paddle
import pytest
from support.ranks import RANK, SIZE, forced, timeout

from paddle_ext import _ext_ops
from paddle_ext._optimizer.distributed.ranks import connect
from paddle_ext._optimizer.reduction.stream import background_group

pytestmark = pytest.mark.ranks(2, pytest.param(3, marks=pytest.mark.slow))

SHAPES, AXES = [(7, 3), (2, 5, 3), (6,), (3, 4)], [0, 1, 0, -1]
LENGTHS = [shape[axis] for shape, axis in zip(SHAPES, AXES, strict=True)]


def new_attributes():
    return AXES, LENGTHS, background_group(connect(None, None, False)), SIZE


def wholes(seed):
    random = np.random.default_rng(seed)
    return [6.0 * random.integers(-5, 5, shape) for shape in SHAPES]


def pieces(arrays):
    return [np.array_split(x, SIZE, axis)[RANK] for x, axis in zip(arrays, AXES, strict=True)]


def tensors(arrays, dtype="float32"):
    return [paddle.to_tensor(x).astype(dtype) for x in arrays]


@pytest.mark.parametrize("route", [None, "paddle"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_uneven_pieces_travel_while_another_collective_is_under_way(route, dtype):
    with forced(route):
        attributes = new_attributes()
    own = tensors(pieces(wholes(9)), dtype)
    fetched = _ext_ops.fetch_weights(own, *attributes)
    sent = _ext_ops.send_gradients(tensors(wholes(RANK), dtype), *attributes)
    results = _ext_ops.receive_gradients(sent, own, *attributes)
    results += _ext_ops.receive_weights(fetched, own, *attributes)
    means = [sum(each) / SIZE for each in zip(*map(wholes, range(SIZE)), strict=True)]
    for result, expected in zip(results, pieces(means) + wholes(9), strict=True):
        np.testing.assert_array_equal(result.astype("float64").numpy(), expected, strict=True)


def test_a_fetch_does_not_wait_for_the_peers_but_receiving_it_does():
    attributes, own = new_attributes(), tensors(pieces(wholes(0)))
    _ext_ops.receive_weights(_ext_ops.fetch_weights(own, *attributes), own, *attributes)
    if RANK == 0:
        with timeout(0.2):
            fetched = _ext_ops.fetch_weights(own, *attributes)
            with pytest.raises(Exception, match=r"timed out .* waiting for rank 1"):
                _ext_ops.receive_weights(fetched, own, *attributes)


def test_a_tensor_that_is_not_the_ranks_piece_is_refused():
    with pytest.raises(ValueError, match=r"pieces\[0\] has 21 elements"):
        _ext_ops.fetch_weights(tensors(wholes(0)), *new_attributes())
