"""Every collective against NumPy, bit for bit."""

import numpy as np
import paddle
import pytest
from support import collectives as expected
from support.collectives import DTYPES, FLOATS, REDUCTIONS, assert_identical, inputs
from support.modes import ON_GPU, Session, cpu_only
from support.ranks import ON_HOST, OPS, RANK, SIZE, all_but_the_first, every_collective, forced
from support.reference import loaded, stored

from paddle_ext import collectives

pytestmark = pytest.mark.ranks(2, pytest.param(3, marks=ON_HOST))


@pytest.fixture(params=[None, "paddle"] if ON_GPU else ["one_shot", "two_shot", "paddle"])
def route(request):
    with forced(request.param):
        yield request.param


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_mode_with_sizes_unknown_until_it_runs(mode, dtype):
    arrays = inputs(0, SIZE, (SIZE, 3 * SIZE, 5 * SIZE), dtype)
    session = Session(mode)
    with session.build():
        x = session.input("x", arrays[RANK], [-1, 3 * SIZE, -1])
        results, wanted = zip(*every_collective(x, arrays), strict=True)
    for result, array in zip(session.fetch(results, {"x": arrays[RANK]}), wanted, strict=True):
        assert_identical(result, array)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64"])
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 0, 1), (7, 11, 5)])
def test_every_route_with_tiny_empty_and_chunked_messages(route, dtype, shape):
    scale = SIZE if shape[0] == 1 else SIZE * (12 // SIZE)
    arrays = inputs(1, SIZE, [scale * length for length in shape], dtype)
    for result, array in every_collective(paddle.to_tensor(arrays[RANK]), arrays):
        assert_identical(result.numpy(), array)


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_length_at_any_address_leaves_its_neighbours_alone(route, dtype):
    for size in [*range(1, 70), 1023, 65537, 300001]:
        arrays = inputs(size, SIZE, size + 2, dtype)
        whole = paddle.to_tensor(arrays[RANK])
        collectives.all_reduce(whole._slice(1, size + 1))
        wanted = arrays[RANK].copy()
        wanted[1:-1] = expected.all_reduce(arrays, "sum")[1:-1]
        assert_identical(whole.numpy(), wanted)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_special_values(route, dtype, reduction):
    tiny = {"float16": 2.0**-24, "float64": 5e-324}.get(dtype, 2.0**-130)
    first = [np.nan, 1, np.inf, np.inf, tiny, 60000]
    others = [1, np.nan, 1, -np.inf, tiny, 60000]
    arrays = [stored(np.array(others if rank else first), dtype) for rank in range(SIZE)]
    result = collectives.all_reduce(paddle.to_tensor(arrays[RANK]), OPS[reduction]).numpy()
    assert_identical(loaded(result), loaded(expected.all_reduce(arrays, reduction)))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_result_too_large_for_the_caches(axis):
    arrays = inputs(5, SIZE, (SIZE, 2_100_001), "int32")
    result = collectives.all_gather(paddle.to_tensor(arrays[RANK]).tile([2, 1]), axis)
    for part, array in zip(np.split(result.numpy(), SIZE, axis), arrays, strict=True):
        for copy in np.split(part, 2):
            assert_identical(copy, array)


def test_zero_dimensions():
    arrays = inputs(2, SIZE, (), "float32")
    x = paddle.to_tensor(arrays[RANK])
    assert_identical(collectives.all_gather(x).numpy(), np.stack(arrays))
    assert collectives.all_reduce(x) is x
    assert_identical(x.numpy(), expected.all_reduce(arrays, "sum"))


def test_strided_input():
    arrays = inputs(3, SIZE, (SIZE, 2 * SIZE, 3 * SIZE), "float32")
    base = paddle.to_tensor(arrays[RANK])
    view = base.transpose([2, 0, 1])
    assert not view.is_contiguous()
    for result, array in every_collective(view, [a.transpose(2, 0, 1) for a in arrays]):
        assert_identical(result.numpy(), array)
    collectives.all_reduce(view)
    assert_identical(base.numpy(), expected.all_reduce(arrays, "sum"))


def test_a_group_of_some_ranks():
    group = all_but_the_first()
    arrays = inputs(4, SIZE - 1, (SIZE - 1,) * 3, "float16")
    x = paddle.to_tensor(arrays[RANK - 1])
    if RANK == 0:
        with pytest.raises(ValueError, match="but this is rank 0"):
            collectives.all_reduce(x, group=group)
        return
    for result, array in every_collective(x, arrays, RANK - 1, group):
        assert_identical(result.numpy(), array)


@cpu_only("a GPU has thresholds of its own")
def test_the_router_goes_by_size_and_says_why():
    small, large = paddle.zeros([4]), paddle.zeros([1 << 22])
    assert collectives.route(small).name == "one_shot"
    name, reason = collectives.route(large)
    assert name == "two_shot"
    assert f"the {SIZE} ranks share memory, and {1 << 24} bytes is more than" in reason
    assert collectives.route(large, collective="all_gather").name == "one_shot"
    with forced("paddle"):
        assert collectives.route(small) == ("paddle", "it was forced")
    with forced("hierarchical"), pytest.raises(ValueError, match="needs several hosts"):
        collectives.all_reduce(small)
    assert collectives.all_reduced(small + 1).tolist() == [SIZE] * 4
