"""Contractions of several dimensions, and the ops that the fusions build between the products."""

import numpy as np
import paddle
import pytest
from support.partitioned import (
    Feeds,
    assert_same_as_unsharded,
    assert_same_when_ranks_differentiate,
    mesh_of,
    new_program,
    simulate,
)

from paddle_ext import _ext_ops
from paddle_ext.sharding import partition

MESH = mesh_of(x=2, y=3)


def with_gradients(out, inputs, feeds):
    return [out, *paddle.static.gradients([out], inputs, [feeds.add(out.shape)])]


@pytest.mark.parametrize("trained", [[0, 1], [1]])
@pytest.mark.parametrize(
    "contract",
    [
        lambda a, b: paddle.einsum("ijk,kjl->il", a, b),
        lambda a, b: paddle.einsum("...jk,kjl", a, b),
        lambda a, b: paddle.tensordot(a, b, [[1, 2], [1, 0]]),
    ],
)
def test_two_contracted_dimensions_take_one_all_reduce(contract, trained):
    with new_program() as (program, _):
        feeds = Feeds()
        inputs = [feeds.add([2, 5, 7], (None, "x", "y")), feeds.add([7, 5, 4], ("y", "x", None))]
        inputs[0].stop_gradient = 0 not in trained
        out = contract(*inputs)
        assert_same_when_ranks_differentiate(program, MESH, out.sin().sum(), feeds)
        fetches = with_gradients(out, [inputs[i] for i in trained], feeds)
        plan = assert_same_as_unsharded(program, MESH, fetches, feeds)
    assert [(c.kind, c.axes, c.bytes) for c in plan.collectives] == [("all_reduce", ("x", "y"), 64)]


def test_a_diagonal_is_whole_and_a_product_of_other_reshapes_is_left_alone():
    with new_program() as (program, _):
        feeds = Feeds()
        a, b = feeds.add([4, 4, 6], ("x", None, "y")), feeds.add([6, 4, 2], ("y", "x", None))
        out = (a.reshape([4, 24]) @ b.reshape([24, 2])).reshape([4, 2])
        fetches = [paddle.einsum("ii->i", a.sum(2)), *with_gradients(out, [a, b], feeds)]
        assert_same_as_unsharded(program, MESH, fetches, feeds)


@pytest.mark.parametrize("has_bias", [False, True])
def test_our_product_adds_its_bias_once(has_bias):
    with new_program() as (program, _):
        feeds = Feeds()
        inputs = [feeds.add([4, 3, 7], ("x", None, "y")), feeds.add([5, 7], (None, "y"))]
        inputs += [feeds.add([5])] * has_bias
        out = _ext_ops.product(*inputs[:2], inputs[2] if has_bias else None, transpose_y=True)
        plan = assert_same_as_unsharded(program, MESH, with_gradients(out, inputs, feeds), feeds)
    assert [c.axes for c in plan.collectives] == [("y",), ("x",), *[("x",)] * has_bias]


def test_interleaved_rotary_needs_no_collective():
    with new_program() as (program, _):
        feeds = Feeds()
        x = feeds.add([2, 5, 3, 4], (None, "x", "y", None))
        out = _ext_ops.rotary_interleaved(x, feeds.add([5, 1, 2]), feeds.add([5, 1, 2]))
        plan = assert_same_as_unsharded(program, MESH, with_gradients(out, [x], feeds), feeds)
    assert not plan.collectives


@pytest.mark.parametrize("batch", [4, -1])
def test_our_dropout_takes_its_piece_of_the_whole_mask(batch):
    with new_program() as (program, _):
        feeds = Feeds()
        x, residual = (feeds.add([4, 3, 7], ("x", None, "y"), declared=[batch, 3, 7]) for _ in "xr")
        bits = _ext_ops.draw_dropout(x, 0.5)
        out = _ext_ops.dropout_add(x, bits, residual, 0.5)
        plan = partition(program, MESH, [bits, out, *paddle.static.gradients([out], [x, residual])])
        bits, out, x_grad, residual_grad = simulate(plan, feeds)
    mask = np.unpackbits(bits, bitorder="little")[:84].reshape(4, 3, 7)
    assert 20 < mask.sum() < 64
    np.testing.assert_allclose(out, feeds["x0"] * mask * 2 + feeds["x1"])
    np.testing.assert_array_equal([x_grad, residual_grad], [mask * 2, np.ones_like(mask)])
    assert [call.cause.split()[0] for call in plan.collectives] == ["ext_draw_dropout"]
