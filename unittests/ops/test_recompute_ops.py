"""The ops that recompute adds, against NumPy."""

import numpy as np
import paddle
import pytest

from paddle_ext import _ext_ops

SHAPES = [(), (0, 3), (7,), (8,), (3, 3), (5, 1000), (70001,)]


def masked(shape):
    mask = np.asarray(np.random.default_rng(0).random(shape) < 0.6, "uint8")
    return mask, np.packbits(mask.ravel(), bitorder="little")


@pytest.mark.parametrize("shape", SHAPES)
def test_a_mask_is_packed_and_restored(shape):
    mask, bits = masked(shape)
    packed = _ext_ops.pack_mask(paddle.to_tensor(mask))
    np.testing.assert_array_equal(packed.numpy(), bits, strict=True)
    restored = _ext_ops.unpack_mask(packed, paddle.to_tensor(np.zeros(shape, "float32")))
    np.testing.assert_array_equal(restored.numpy(), mask, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", SHAPES)
def test_dropped_elements_become_positive_zeros(shape, dtype):
    mask, bits = masked(shape)
    x = np.resize(np.array([-1.3, np.inf, 0.7, -np.inf, -0.0], dtype), shape)
    out = _ext_ops.replay_dropout(paddle.to_tensor(x), paddle.to_tensor(bits), 0.25)
    assert out.numpy().tobytes() == np.where(mask, x * 4, 0).astype(dtype).tobytes()


@pytest.mark.parametrize("dtype", ["float16", "float64", "int64", "bool"])
def test_a_copy_has_memory_of_its_own(dtype):
    x = paddle.to_tensor(np.arange(6).reshape(2, 3).astype(dtype))
    copy = _ext_ops.copy_after(x, paddle.to_tensor(np.zeros(1, "float32")))
    np.testing.assert_array_equal(copy.numpy(), x.numpy(), strict=True)
    assert copy.data_ptr() != x.data_ptr()


def test_only_the_in_place_release_frees():
    x = paddle.to_tensor(np.ones(6, "float32"))
    view = x.reshape([2, 3])
    _ext_ops.release(x)
    assert x.sum().item() == 6
    _ext_ops.release_(x)
    assert not x._is_initialized()
    assert view.sum().item() == 6


def test_a_mask_of_another_size_is_refused():
    x, bits = paddle.to_tensor(np.zeros(9, "float32")), paddle.to_tensor(masked((8,))[1])
    with pytest.raises(ValueError, match=r"numel\(bits\)"):
        _ext_ops.replay_dropout(x, bits)
    with pytest.raises(ValueError, match=r"numel\(bits\)"):
        _ext_ops.unpack_mask(bits, x)
