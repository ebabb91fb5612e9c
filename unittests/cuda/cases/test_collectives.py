"""Every route gives the bits that the CPU's collectives do."""

import itertools
import os

import harness
import numpy as np
import pytest
from support import collectives as expected
from support import reference
from support.gpu.calls import all_reduce, call_of, launch
from support.gpu.device import Counting, emulator

COMBINATIONS = list(itertools.product(expected.DTYPES, expected.REDUCTIONS))


def ranks_from(*counts):
    return [pytest.param(n, marks=[pytest.mark.large] * (n > 4)) for n in counts]


def queued_all_reduces(rank, routes, outbox):
    """No rank waits between its calls, so a fast one gets as far ahead as the protocol lets it."""
    group, random, pending = rank.group(outbox=outbox), np.random.default_rng(rank.count), []
    for seed, (dtype, reduction) in enumerate(COMBINATIONS):
        rank.settings.force(routes[random.integers(len(routes))])
        size = int(random.choice([0, 1, random.integers(2, 70), *random.integers(70, 6000, 3)]))
        inputs = expected.inputs(seed, rank.count, size, dtype)
        # Ranks need not agree on alignment, or on working in place.
        source = rank.device.put(inputs[rank.index], offset=(seed + rank.index) % 3 // 2)
        target = (
            source if (seed + rank.index) % 2 else rank.device.empty(size, dtype, seed % 5 // 4)
        )
        group.run(call_of("all_reduce", inputs[0], reduction), source.address, target.address)
        pending.append((target, expected.all_reduce(inputs, reduction)))
    group.synchronize()
    for target, result in pending:
        expected.assert_identical(target.read(), result)


@pytest.mark.peers
@pytest.mark.parametrize("ranks", ranks_from(2, 3, 4, 5, 6, 7, 8))
def test_all_reduce_by_our_kernels(on_ranks, ranks):
    on_ranks(ranks, queued_all_reduces, ["one_shot", "two_shot"], 1 << 15)


@pytest.mark.parametrize("ranks", ranks_from(2, 3, 9))
def test_all_reduce_through_the_vendor(on_ranks, ranks):
    on_ranks(ranks, queued_all_reduces, ["paddle"], 16)


def reduces_to_each_owner(rank):
    group = rank.group(staging=1 << 12)
    for seed, (dtype, size) in enumerate(itertools.product(expected.FLOATS, [0, 1, 3001])):
        inputs, owner = expected.inputs(seed, rank.count, size, dtype), seed % rank.count
        values = rank.device.put(inputs[rank.index])
        group.reduce(values.span, "mean", owner)
        group.synchronize()
        if rank.index == owner:
            expected.assert_identical(values.read(), expected.all_reduce(inputs, "mean"))
    assert {"sum_to", "gather"} <= set(rank.vendor.calls)


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_reduce_gives_its_owner_the_mean(on_ranks, ranks):
    on_ranks(ranks, reduces_to_each_owner)


def around_whole_batches(rank):
    """A thread loads 4 words at a time, a grid apart. The emulator's grids have 2 or 3 blocks."""
    group = rank.group(outbox=1 << 17)
    for seed, words in enumerate([769, 1537, 2047, 2048, 2049, 3071, 3072, 3073, 6145]):
        inputs = expected.inputs(seed, 2, 4 * words - seed % 2, "float32")
        got = all_reduce(rank, group, inputs[rank.index]).read()
        expected.assert_identical(got, expected.all_reduce(inputs, "sum"))


@pytest.mark.peers
def test_one_shot_covers_every_word_of_its_batches(on_ranks):
    on_ranks(2, around_whole_batches)


def special_values(rank):
    group = rank.group()
    rows = [[np.nan, 1, np.inf, -0.0, 60000, 1e-7], [1, np.nan, -np.inf, -0.0, 60000, 1e-7]]
    for route, dtype in itertools.product(["one_shot", "two_shot", "paddle"], expected.FLOATS):
        rank.settings.force(route)
        inputs = [reference.stored(row, dtype) for row in rows]
        for reduction in expected.REDUCTIONS:
            got = reference.loaded(all_reduce(rank, group, inputs[rank.index], reduction).read())
            result = reference.loaded(expected.all_reduce(inputs, reduction))
            np.testing.assert_array_equal(got, result)
            assert np.signbit(got[3])
        rank.device.free_all()


@pytest.mark.peers
def test_nan_wins_and_a_half_mean_does_not_overflow(on_ranks):
    on_ranks(2, special_values)


def other_collectives(rank):
    group, count, own = rank.group(staging=512 * rank.count), rank.count, rank.index
    shapes = [(count, 2 * count, 3 * count), (8 * count, 16 * count), (count, 0)]
    cases = [(s, a) for s in shapes for a in itertools.product(range(len(s)), repeat=2)]
    for seed, (shape, (split, concat)) in enumerate(cases):
        dtype, reduction = COMBINATIONS[7 * seed % len(COMBINATIONS)]
        inputs = expected.inputs(seed, count, shape, dtype)
        results = {
            "reduce_scatter": expected.reduce_scatter(inputs, own, split, reduction),
            "all_gather": expected.all_gather(inputs, concat),
            "all_to_all": expected.all_to_all(inputs, own, split, concat),
        }
        for kind, result in results.items():
            call = call_of(kind, inputs[own], reduction, split, concat)
            got = launch(rank, group, call, inputs[own], result.size, offset=seed % 2).read()
            expected.assert_identical(got.reshape(result.shape), result)
        rank.device.free_all()


@pytest.mark.parametrize("ranks", [2, 3])
def test_other_collectives_along_every_axis(on_ranks, ranks):
    on_ranks(ranks, other_collectives)


def in_place(rank):
    group, size = rank.group(staging=1024), 333
    for dtype in ("float32", "bfloat16"):
        inputs = expected.inputs(0, rank.count, size * rank.count, dtype)
        whole = rank.device.put(inputs[rank.index])
        own = whole.part(rank.index * size, size)
        group.run(call_of("reduce_scatter", inputs[0], "mean"), whole.address, own.address)
        group.run(call_of("all_gather", inputs[0][:size]), own.address, whole.address)
        expected.assert_identical(whole.read(), expected.all_reduce(inputs, "mean"))
    text = rank.device.put(np.full(7, rank.index + 1, "uint8"))
    group.run(call_of("broadcast", text.read()), text.address, text.address)
    assert text.read().tolist() == [1] * 7


def test_in_place_forms(on_ranks):
    on_ranks(3, in_place)


@pytest.mark.parametrize("dtype", expected.FLOATS)
def test_divide(device, dtype):
    (values,) = expected.inputs(0, 1, 1001, dtype)
    array = device.put(values)
    harness.divide(array.span, 3, device.stream)
    zeros = np.zeros_like(values)
    expected.assert_identical(array.read(), expected.all_reduce([values, zeros, zeros], "mean"))


def routes(rank, limits):
    group = rank.group()
    for size, route in limits.items():
        assert (
            group.explain(harness.Collective("all_reduce", "float16", [size // 2], "sum", 0, 0))[0]
            == route
        )
    route, reason = group.explain(call_of("all_gather", np.zeros(1)))
    assert (route, reason) == ("paddle", "on GPUs, only all_reduce has kernels of its own")
    reason = group.explain(call_of("all_reduce", np.zeros(1)))[1]
    assert ("only for 2, 4, 6 or 8 GPUs" in reason) == (rank.count % 2 == 1)


BEYOND_ONE_SHOT = {8_000_000: "two_shot", 8_000_002: "paddle"}


@pytest.mark.peers
@pytest.mark.parametrize(
    ("ranks", "limits"),
    [
        (2, {2: "one_shot", 16_000_000: "one_shot", 16_000_002: "paddle"}),
        (3, {2: "paddle"}),
        (4, {999_998: "one_shot", 1_000_000: "two_shot", **BEYOND_ONE_SHOT}),
        (6, {499_998: "one_shot", 500_000: "two_shot", **BEYOND_ONE_SHOT}),
        (8, {499_998: "one_shot", 500_000: "two_shot", **BEYOND_ONE_SHOT}),
    ],
)
def test_thresholds(on_ranks, ranks, limits):
    on_ranks(ranks, routes, limits)


def at_the_threshold(rank):
    group = rank.group(outbox=0, staging=1 << 20)
    inputs = expected.inputs(0, rank.count, 1_000_000, "float64")
    got = all_reduce(rank, group, inputs[rank.index]).read()
    expected.assert_identical(got, expected.all_reduce(inputs, "sum"))
    assert rank.vendor.calls == ["all_gather"] * 3  # to connect


@pytest.mark.large
@pytest.mark.peers
def test_the_largest_two_shot_with_the_default_buffers(on_ranks):
    on_ranks(4, at_the_threshold)


def one_launch(rank):
    group, values = rank.group(), np.ones(3000, "f")
    array = all_reduce(rank, group, values)
    for route in ("one_shot", "two_shot"):
        rank.settings.force(route)
        with Counting() as used:
            group.run(call_of("all_reduce", values), array.address, array.address)
        assert (used.launches, used.copies, used.synchronizations, used.allocations) == (1, 0, 0, 0)
        assert used.on_default_stream == 0
    assert (array.read() == 8).all()


@pytest.mark.emulator
@pytest.mark.peers
def test_an_all_reduce_is_one_launch_and_never_waits(on_ranks):
    on_ranks(2, one_launch)


def without_peer_access(rank):
    if rank.index == 1:
        emulator.deny_peer_access()
    group, values = rank.group(names=[10, 11]), np.ones(5, "f")
    route, reason = group.explain(call_of("all_reduce", values))
    assert route == "paddle"
    assert reason.startswith(
        "rank 11 has no access to a peer's GPU "
        "(CUDA failed to import shared memory: peer access is not supported"
    )
    rank.settings.force("one_shot")
    with pytest.raises(ValueError, match="one_shot was forced, but rank 11 has no access"):
        all_reduce(rank, group, values)
    rank.settings.force(None)
    assert (all_reduce(rank, group, values).read() == 2).all()


@pytest.mark.emulator
@pytest.mark.peers
def test_one_rank_without_peer_access_sends_all_to_the_vendor(on_ranks):
    on_ranks(2, without_peer_access)


def p2p_disabled_on_one_rank(rank):
    group, values, exchange = rank.group(names=[10, 11]), np.ones(5, "f"), rank.vendor.exchange

    def exchange_after_barrier(value):
        rank.vendor.exchange = exchange
        rank.barrier()
        return exchange(value)

    if rank.index == 0:
        rank.vendor.exchange = exchange_after_barrier
    else:
        rank.barrier()  # emulated ranks share an environment, and rank 0 has read it by now
        os.environ["NCCL_P2P_DISABLE"] = "1"
    call = call_of("all_reduce", values)
    assert group.explain(call) == ("paddle", "rank 11 has set NCCL_P2P_DISABLE")
    rank.vendor.calls.clear()
    assert (all_reduce(rank, group, values).read() == 2).all()
    assert rank.vendor.calls == ["all_gather", "sum"]  # no mailbox compares the calls


def test_nccl_p2p_disable_on_any_rank_sends_all_to_the_vendor(on_ranks, monkeypatch):
    monkeypatch.setenv("NCCL_P2P_DISABLE", "0")
    on_ranks(2, p2p_disabled_on_one_rank)


def linked(rank, native_atomics, route):
    emulator.show_devices(rank.count, native_atomics or rank.index != 1)
    harness.use_device_of_rank(rank.index)
    group, values = rank.group(), np.ones(5, "f")
    chosen, reason = group.explain(call_of("all_reduce", values))
    assert chosen == route
    assert reason.startswith("rank 1 sees no link with native atomics") == (route == "paddle")
    assert (all_reduce(rank, group, values).read() == rank.count).all()


@pytest.mark.emulator
@pytest.mark.peers
@pytest.mark.parametrize(
    ("ranks", "native_atomics", "route"),
    [(2, False, "one_shot"), (4, False, "paddle"), (4, True, "one_shot")],
)
def test_more_than_two_ranks_need_native_atomics(on_ranks, ranks, native_atomics, route):
    on_ranks(ranks, linked, native_atomics, route)


def changing_streams(rank):
    group, values, other = rank.group(), np.ones(5000, "f"), harness.create_stream()
    array = all_reduce(rank, group, values)
    for stream in (other, rank.device.stream):
        group.set_stream(stream)
        group.run(call_of("all_reduce", values), array.address, array.address)
    assert (array.read() == 8).all()
    harness.destroy_stream(other)


def test_calls_stay_in_order_across_streams(on_ranks):
    on_ranks(2, changing_streams)


def leaving_a_stream(rank):
    group, values, other = rank.group(), np.ones(5000, "f"), harness.create_stream()
    array = all_reduce(rank, group, values)
    with Counting() as used:
        group.set_stream(other)
        group.run(call_of("all_reduce", values), array.address, array.address)
    assert used.synchronizations == 0
    harness.destroy_stream(other)
    group.synchronize()
    group.close()
    assert (array.read() == 4).all()


@pytest.mark.emulator
@pytest.mark.peers
def test_a_change_of_stream_does_not_wait_and_the_stream_may_be_destroyed(on_ranks):
    on_ranks(2, leaving_a_stream)


def changing_devices(rank):
    emulator.show_devices(2)
    group, values = rank.group(), np.ones(5, "f")
    call = call_of("all_reduce", values[:0])
    harness.use_device_of_rank(1)
    for use in (
        lambda: group.run(call, 0, 0),
        lambda: group.explain(call),
        lambda: group.set_stream(0),
    ):
        with pytest.raises(ValueError, match="run on GPU 0, but it was called on GPU 1"):
            use()
    harness.use_device_of_rank(0)
    assert (all_reduce(rank, group, values).read() == 1).all()


@pytest.mark.emulator
def test_a_call_on_another_gpu_is_refused(on_ranks):
    on_ranks(1, changing_devices)
