"""A late, missing or mistaken peer is an error that names it, never a hang or a wrong result."""

import harness
import numpy as np
import pytest
from support.gpu.calls import all_reduce, call_of
from support.gpu.device import Counting, emulator

ONES = np.ones(9000, "f")


def connected(rank, **options):
    group = rank.group(names=[10 + i for i in range(rank.count)], **options)
    assert (all_reduce(rank, group, ONES).read() == rank.count).all()
    rank.barrier()
    return group


def assert_spoiled(group, outputs, message):
    """CUDA's own wait returns too, and finds no result that looks good."""
    for output in outputs:
        assert np.isnan(output.read()).all()
    with pytest.raises(RuntimeError, match=message):
        group.synchronize()
    with pytest.raises(RuntimeError, match=f"cannot be used after an earlier error: {message}"):
        group.run(call_of("all_reduce", ONES[:0]), 0, 0)


def late_peer(rank, route):
    group = connected(rank)
    rank.settings.force(route)
    rank.settings.set_timeout(600 if emulator else 1)
    rank.vendor.stuck = True
    if rank.index != 1:
        arrays = [rank.device.put(ONES) for _ in range(2)]  # first, as allocating may wait
        for array in arrays:
            group.run(call_of("all_reduce", ONES), array.address, array.address)
        assert_spoiled(group, arrays, r"(rank 1[02] gave up: )?timed out waiting for rank 11 \(")
    rank.barrier()
    if rank.index == 1:
        arrays = [all_reduce(rank, group, ONES) for _ in range(2 if route == "one_shot" else 1)]
        with pytest.raises(
            RuntimeError, match=r"rank 1[02] gave up: timed out waiting for rank 11"
        ):
            group.synchronize()
        if route == "one_shot":  # what the others posted before they gave up is still good
            assert (arrays[0].read() == 3).all()
            assert np.isnan(arrays[1].read()).all()


@pytest.mark.peers
@pytest.mark.parametrize("route", ["one_shot", "two_shot", "paddle"])
def test_a_late_peer(on_ranks, route):
    on_ranks(3, late_peer, route)


MISTAKES = [
    ("two_shot", ONES[:8], "sum", r"all_reduce\(float32\[8\], sum\)"),
    ("two_shot", np.ones(16000, "f"), "sum", r"all_reduce\(float32\[16000\], sum\)"),
    ("two_shot", ONES.reshape(2, -1), "sum", r"all_reduce\(float32\[2, 4500\], sum\)"),
    ("two_shot", ONES.astype("f2"), "sum", r"all_reduce\(float16\[9000\], sum\)"),
    ("two_shot", ONES, "max", r"all_reduce\(float32\[9000\], max\)"),
    ("one_shot", ONES, "sum", r"all_reduce\(float32\[9000\], sum\) by the route one_shot"),
    ("paddle", ONES, "sum", r"all_reduce\(float32\[9000\], sum\) by the route paddle"),
]
OTHERS = r"but rank 10 and rank 11 called all_reduce\(float32\[9000\], sum\)"


def mistaken_peer(rank):
    for route, values, reduction, mistake in MISTAKES:
        rank.settings.force(None)
        group = connected(rank)
        if rank.index != 2:
            route, values, reduction = "two_shot", ONES, "sum"
        rank.settings.force(route)
        rank.vendor.stuck = True
        output = all_reduce(rank, group, values, reduction)
        assert_spoiled(group, [output], f"rank 12 called {mistake}, {OTHERS}")


@pytest.mark.peers
def test_a_peer_that_makes_another_call(on_ranks):
    on_ranks(3, mistaken_peer)


def mistaken_peer_elsewhere(rank):
    emulator.deny_peer_access()
    group = connected(rank)
    output = rank.device.put(ONES)
    values = ONES.reshape(2, -1) if rank.index == 2 else ONES
    group.run(call_of("all_reduce", values), output.address, output.address)
    assert_spoiled(
        group, [output], rf"rank 12 called all_reduce\(float32\[2, 4500\], sum\), {OTHERS}"
    )


@pytest.mark.emulator
def test_calls_are_compared_without_peer_access_too(on_ranks):
    on_ranks(3, mistaken_peer_elsewhere)


def other_caller(rank, route):
    if route is None:
        emulator.deny_peer_access()
    for caller, sign in [((7, False), "from another thread"), ((1, True), "for the optimizer")]:
        rank.settings.force(None)
        rank.settings.call_as(1, False)
        group = connected(rank)
        rank.settings.force(route)
        rank.vendor.stuck = route is not None
        if rank.index == 2:
            rank.settings.call_as(*caller)
        output = all_reduce(rank, group, ONES)
        assert_spoiled(group, [output], rf"rank 12 called all_reduce\(.*\) {sign}, {OTHERS}")


@pytest.mark.emulator
@pytest.mark.parametrize("route", ["one_shot", "two_shot", "paddle", None])
def test_an_equal_call_from_another_thread_or_the_optimizer(on_ranks, route):
    on_ranks(3, other_caller, route)


def departed_peer(rank):
    group = connected(rank)
    if rank.index == 0:
        assert_spoiled(group, [all_reduce(rank, group, ONES)], "rank 11 has failed or exited")
    else:
        del group
        rank.groups.clear()


@pytest.mark.peers
def test_a_peer_that_has_left(on_ranks):
    on_ranks(2, departed_peer)


def never_connecting(rank):
    group = rank.group()
    rank.vendor.stuck = True
    rank.settings.set_timeout(0.01)
    with pytest.raises(RuntimeError, match=r"timed out after 0\.01 s waiting for the other ranks"):
        all_reduce(rank, group, ONES)


def test_a_vendor_that_hangs_is_aborted(on_ranks):
    on_ranks(1, never_connecting)


def refused_calls(rank):
    group = connected(rank)
    with pytest.raises(TypeError, match="bytes cannot be reduced"):
        all_reduce(rank, group, np.ones(3, "uint8"))
    with pytest.raises(ValueError, match="all_to_all cannot split axis 0 among 2 ranks"):
        group.run(call_of("all_to_all", ONES[:3]), 0, 0)
    harness.begin_capture(rank.device.stream)
    with pytest.raises(RuntimeError, match="a collective cannot be captured in a CUDA graph"):
        group.run(call_of("all_reduce", ONES[:0]), 0, 0)
    harness.end_capture(rank.device.stream)
    assert (all_reduce(rank, group, ONES).read() == 2).all()


def test_a_refused_call_leaves_the_group_usable(on_ranks):
    on_ranks(2, refused_calls)


def failing_runtime(rank):
    array, call = rank.device.put(np.ones(5, "f2")), call_of("all_reduce", np.ones(5, "f2"), "max")
    group = rank.group()
    with Counting() as used:
        group.run(call, array.address, array.address)
    assert used.calls > 15
    for index in range(used.calls):
        emulator.fail_after(-1)
        group = rank.group()
        emulator.fail_after(index)
        with pytest.raises(RuntimeError, match="CUDA failed to"):
            group.run(call, array.address, array.address)


@pytest.mark.emulator
def test_every_call_of_cuda_is_checked(on_ranks):
    on_ranks(1, failing_runtime)


@pytest.mark.emulator
def test_a_driver_that_is_too_old_comes_with_advice():
    insufficient_driver = 35
    emulator.fail_after(0, insufficient_driver)
    with pytest.raises(RuntimeError, match=r"is insufficient .* an older nvcc in CUDACXX"):
        harness.device_count()
