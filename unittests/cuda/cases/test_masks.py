import harness
import numpy as np
import pytest
from support import reference
from support.norms import DTYPES

# Around a byte, a pack of 16 and a block's share, which is 16,384 bytes.
SIZES = [0, 1, 8, 9, 16, 17, 1001, 16384, 16384 + 25]


@pytest.mark.parametrize("offset", [0, 1])
def test_masks_are_packed_and_unpacked(device, offset):
    for size in SIZES:
        random = np.random.default_rng(size)
        mask = random.choice(np.uint8([0, 0, 0, 1, 2, 127, 128, 255]), size)
        bits, again = (device.empty(n, "uint8", offset) for n in (-(-size // 8), size))
        harness.pack_mask(bits.address, device.put(mask, offset).address, size, device.stream)
        harness.unpack_mask(again.address, bits.address, size, device.stream)
        np.testing.assert_array_equal(bits.read(), np.packbits(mask, bitorder="little"))
        np.testing.assert_array_equal(again.read(), mask != 0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_dropout_is_replayed(device, dtype):
    keep = np.float32(0.7)
    for size, offset in [(0, 0), (1, 0), (13, 0), (8192 + 11, 0), (8192, 1)]:
        random = np.random.default_rng(size)
        kept = random.random(size) < keep
        # What is dropped must not show, even if it is not finite.
        x = reference.stored(np.where(kept, random.standard_normal(size), np.inf), dtype)
        bits = device.put(np.packbits(kept, bitorder="little"), offset)
        source, out = device.put(x, offset), device.empty(size, dtype)
        real = np.float64 if dtype == "float64" else np.float32
        product = reference.loaded(x).astype(real) * real(np.float32(1) / keep)
        for target in (out, source):
            harness.replay_dropout(target.span, source.span, bits.address, keep, device.stream)
            np.testing.assert_array_equal(
                target.read(), reference.stored(np.where(kept, product, 0), dtype)
            )


def test_integers_are_refused(device):
    values = device.zeros(8, "int32")
    with pytest.raises(TypeError, match="floating-point"):
        harness.replay_dropout(values.span, values.span, values.address, 0.5, device.stream)


@pytest.mark.gpu
@pytest.mark.large
def test_more_than_2_to_the_32_elements(device):
    tail = np.random.default_rng(0).integers(2, size=40_001, dtype="uint8")
    size = 2**32 + tail.size
    mask, bits = device.zeros(size, "uint8"), device.empty(-(-size // 8), "uint8")
    mask.part(2**32, tail.size).write(tail)
    harness.pack_mask(bits.address, mask.address, size, device.stream)
    harness.zero(mask.span, device.stream)
    harness.unpack_mask(mask.address, bits.address, size, device.stream)
    np.testing.assert_array_equal(mask.part(2**32, tail.size).read(), tail)
