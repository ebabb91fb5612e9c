import harness
import numpy as np
import pytest
from support import reference
from support.gpu.device import Counting, emulator

DTYPES = ["float32", "float16", "bfloat16"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_fill_and_zero_touch_only_their_span(device, dtype):
    for begin, size in [(0, 0), (0, 1), (1, 7), (8, 8192), (3, 8193), (0, 20001)]:
        expected = np.ones(begin + size + 9)
        array = device.put(reference.stored(expected, dtype))
        harness.fill(array.part(begin, size).span, 0.3, device.stream)
        harness.zero(array.part(begin, size // 3).span, device.stream)
        expected[begin : begin + size] = 0.3
        expected[begin : begin + size // 3] = 0
        np.testing.assert_array_equal(array.read(), reference.stored(expected, dtype))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_conversions_of_every_half_value_and_every_tie(device, dtype):
    halves = np.arange(2**16).astype(np.uint16).view("f2" if dtype == "float16" else "u2")
    with np.errstate(invalid="ignore"):
        exact = reference.loaded(halves)
    wide = device.empty(halves.size, "float32")
    harness.convert(wide.span, device.put(halves).span, device.stream)
    np.testing.assert_array_equal(wide.read(), exact)

    finite = np.unique(exact[np.isfinite(exact)])
    ties = ((finite[1:] + finite[:-1]) / 2).astype("f")
    ties = ties[np.abs(ties) > np.finfo("f").tiny]  # the reference has no bfloat16 denormals
    edges = np.float32([65519.99, 65520, 1e30, np.inf, -np.inf, np.nan, 1e-10])
    nans = np.uint32([0x7FFFFFFF, 0xFFFFFFFF]).view("f")
    neighbours = [np.nextafter(ties, side, dtype="f") for side in (np.inf, -np.inf)]
    values = np.concatenate([ties, *neighbours, edges, nans])
    narrow = device.empty(values.size, dtype)
    harness.convert(narrow.span, device.put(values).span, device.stream)
    np.testing.assert_array_equal(reference.loaded(narrow.read()), reference.rounded(values, dtype))


@pytest.mark.parametrize("total", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("term", ["float32", "bfloat16"])
def test_add_rounds_once(device, total, term):
    random = np.random.default_rng(0)
    sums, terms = (reference.stored(random.standard_normal(5001), each) for each in (total, term))
    target = device.put(sums)
    harness.add(target.span, device.put(terms, offset=1).span, device.stream)
    exact = reference.loaded(sums).astype("f") + reference.loaded(terms).astype("f")
    np.testing.assert_array_equal(reference.loaded(target.read()), reference.rounded(exact, total))


def test_pack_converts_tensors_of_any_type_size_and_alignment(device):
    random = np.random.default_rng(0)
    pairs, expected = [], []
    for size in [0, 1, 8192, 0, 8193, 20000, *random.integers(1, 50, 30), 0]:
        source_dtype, dtype = (str(name) for name in random.choice(DTYPES, 2))
        values = reference.stored(random.standard_normal(size), source_dtype)
        source_offset, offset = random.choice([0, 0, 1, 3], 2).tolist()
        pairs.append((device.empty(size, dtype, offset), device.put(values, source_offset)))
        expected.append(reference.stored(reference.loaded(values), dtype))
    spans = [(to.span, source.span) for to, source in pairs]
    workspace = device.empty(harness.pack_workspace_bytes(spans), "uint8")
    harness.pack(spans, workspace.span, device.stream)
    for (to, _), values in zip(pairs, expected, strict=True):
        np.testing.assert_array_equal(to.read(), values)


@pytest.mark.emulator
def test_pack_is_one_launch(device):
    to, source = device.zeros(50, "float16"), device.zeros(50, "float32")
    spans = [(to.part(i, 1).span, source.part(i, 1).span) for i in range(50)]
    workspace = device.empty(harness.pack_workspace_bytes(spans), "uint8")
    with Counting() as used:
        harness.pack(spans, workspace.span, device.stream)
    assert (used.launches, used.synchronizations, used.allocations) == (1, 0, 0)


def test_bad_arguments_are_refused(device):
    floats, integers = device.zeros(8, "float32"), device.zeros(8, "int32")
    with pytest.raises(TypeError, match="only float32, float16 and bfloat16"):
        harness.fill(integers.span, 1, device.stream)
    with pytest.raises(ValueError, match="cannot convert 8 elements into 7"):
        harness.convert(floats.part(0, 7).span, floats.span, device.stream)
    pairs = [(floats.span, floats.span)]
    with pytest.raises(ValueError, match=r"the workspace has 8 bytes, but \d+ are needed"):
        harness.pack(pairs, device.empty(8, "uint8").span, device.stream)
    with pytest.raises(ValueError, match="must be aligned to 16 bytes"):
        harness.pack(pairs, device.empty(999, "uint8", offset=4).span, device.stream)


@pytest.mark.emulator
def test_a_failed_launch_raises(device):
    array = device.zeros(8, "float32")
    emulator.fail_after(0)
    with pytest.raises(RuntimeError, match="CUDA failed to launch a kernel: unknown error"):
        harness.fill(array.span, 1, device.stream)


@pytest.mark.gpu
@pytest.mark.large
def test_more_than_2_to_the_31_elements(device):
    array = device.zeros(2**31 + 9000, "float16")
    harness.fill(array.part(0, array.size - 1).span, 2, device.stream)
    assert array.part(2**31 - 1, 9001).read().tolist() == [2] * 9000 + [0]
