"""When the host gives up, every wait ends, and no output is left looking good."""

import harness
import numpy as np
import pytest
from support.gpu.calls import all_reduce, call_of
from support.gpu.device import emulator
from test_faults import ONES, assert_spoiled, connected

FOR_EVER = 1e9
TIMED_OUT = r"timed out after 0\.5 s waiting for the other ranks"


@pytest.fixture(params=["mailboxes", "no_mailboxes"])
def with_and_without_mailboxes(request, monkeypatch):
    monkeypatch.setenv("NCCL_P2P_DISABLE", str(int(request.param != "mailboxes")))


def queue_all_reduces(rank, group, count):
    arrays = [rank.device.put(ONES) for _ in range(count)]  # first, as allocating may wait
    for array in arrays:
        group.run(call_of("all_reduce", ONES), array.address, array.address)
    return arrays


def interrupted_in_the_vendor(rank):
    group = connected(rank)
    weights = rank.device.put(ONES)
    shard = weights.part(rank.index * 4500, 4500)
    rank.vendor.stuck = True
    group.run(call_of("all_gather", ONES[:4500]), shard.address, weights.address)
    with pytest.raises(RuntimeError, match="interrupted while waiting for the other ranks"):
        rank.settings.interruptibly(group.synchronize, lambda: rank.exchange(True)[0])
    halves = weights.read().reshape(2, -1)
    assert (halves[rank.index] == 1).all()
    assert np.isnan(halves[1 - rank.index]).all()


@pytest.mark.usefixtures("with_and_without_mailboxes")
def test_an_interrupt_spoils_gathered_weights_but_not_the_own_shard(on_ranks):
    on_ranks(2, interrupted_in_the_vendor)


def interrupted_in_a_kernel(rank, route):
    group = connected(rank)
    rank.settings.force(route)
    rank.settings.set_timeout(FOR_EVER)
    rank.vendor.stuck = True
    if rank.index == 0:
        arrays = queue_all_reduces(rank, group, 2)
        with pytest.raises(RuntimeError, match="interrupted while waiting for the other ranks"):
            rank.settings.interruptibly(group.synchronize, lambda: True)
        assert all(np.isnan(array.read()).all() for array in arrays)
    rank.barrier()
    if rank.index == 1:
        with pytest.raises(RuntimeError, match="rank 10 has failed or exited"):  # noqa: PT012
            queue_all_reduces(rank, group, 2)
            group.synchronize()


@pytest.mark.peers
@pytest.mark.parametrize("route", ["one_shot", "two_shot", "paddle"])
def test_an_interrupt_ends_a_kernel_that_waits_for_a_peer(on_ranks, route):
    on_ranks(2, interrupted_in_a_kernel, route)


def slow_to_abort(rank):
    group = connected(rank)
    rank.settings.force("paddle")
    rank.vendor.stuck = True
    array = all_reduce(rank, group, ONES)
    harness.hold_aborts(True)
    try:
        with pytest.raises(RuntimeError, match="interrupted while waiting for the other ranks"):
            rank.settings.interruptibly(group.synchronize, lambda: True)
        group.close()
    finally:
        harness.hold_aborts(False)
    assert np.isnan(array.read()).all()


def test_an_abort_that_waits_for_another_groups_kernel_does_not_hold_the_caller(on_ranks):
    on_ranks(1, slow_to_abort)


def used_during_a_wait(rank):
    group, refusals = connected(rank), []

    def use_it():
        if not refusals:
            with pytest.raises(RuntimeError, match="another collective is in progress"):
                group.run(call_of("all_reduce", ONES[:0]), 0, 0)
            refusals.append(True)
            rank.barrier()
        return False

    rank.settings.set_timeout(FOR_EVER)
    if rank.index == 1:
        rank.barrier()
    array = all_reduce(rank, group, ONES)
    if rank.index == 0:
        rank.settings.interruptibly(group.synchronize, use_it)
        assert refusals
    assert (array.read() == 2).all()


@pytest.mark.peers
def test_concurrent_use_is_refused_and_harms_nothing(on_ranks):
    on_ranks(2, used_during_a_wait)


def refused_by_the_vendor(rank):
    def refuse(*_):
        raise OSError("no route")

    group, array = connected(rank), rank.device.put(ONES)
    rank.settings.force("paddle")
    rank.vendor.sum = refuse
    with pytest.raises(OSError, match="no route"):
        group.run(call_of("all_reduce", ONES), array.address, array.address)
    assert np.isnan(array.read()).all()


def test_a_call_that_the_vendor_refuses_spoils_its_output(on_ranks):
    on_ranks(1, refused_by_the_vendor)


def stalled(rank):
    group = connected(rank)
    rank.settings.force("paddle")
    rank.settings.set_timeout(0.5)
    rank.vendor.stuck = True
    assert_spoiled(group, queue_all_reduces(rank, group, 1), TIMED_OUT)


@pytest.mark.usefixtures("with_and_without_mailboxes")
def test_the_vendors_work_has_a_deadline_though_only_cuda_waits(on_ranks):
    on_ranks(2, stalled)


def broken_network(rank):
    group = connected(rank)
    rank.settings.force("paddle")
    rank.vendor.fault = "late_error"
    assert_spoiled(group, queue_all_reduces(rank, group, 1), "the network is down")


@pytest.mark.emulator  # on a GPU, the call itself may raise
def test_a_late_error_of_the_vendor_ends_its_work(on_ranks):
    on_ranks(1, broken_network)


def unanswered_call(rank, connects_first):
    group, array = connected(rank) if connects_first else rank.group(), rank.device.put(ONES)
    rank.settings.force("paddle")
    rank.settings.set_timeout(0.5)
    rank.vendor.fault = "unanswered"
    with pytest.raises(RuntimeError, match=TIMED_OUT):
        group.run(call_of("all_reduce", ONES), array.address, array.address)
    assert np.isnan(array.read()).all() if connects_first else (array.read() == 1).all()


@pytest.mark.parametrize("connects_first", [False, True])
def test_a_call_that_is_never_queued_is_aborted_at_the_deadline(on_ranks, connects_first):
    on_ranks(1, unanswered_call, connects_first)


def interrupted_before_it_is_queued(rank) -> None:
    group, array = connected(rank), rank.device.put(ONES)
    rank.settings.force("paddle")
    rank.settings.set_timeout(FOR_EVER)
    rank.vendor.fault = "unanswered"
    with pytest.raises(RuntimeError, match="interrupted while waiting for the other ranks"):
        rank.settings.interruptibly(
            lambda: group.run(call_of("all_reduce", ONES), array.address, array.address),
            lambda: True,
        )
    assert np.isnan(array.read()).all()


def test_an_interrupt_ends_a_call_that_is_never_queued(on_ranks) -> None:
    on_ranks(1, interrupted_before_it_is_queued)


def blocked_past_the_deadline(rank) -> None:
    group, array = connected(rank), rank.device.put(ONES)
    rank.settings.force("paddle")
    rank.settings.set_timeout(0.01)
    rank.vendor.fault = "blocking"
    with pytest.raises(RuntimeError, match=r"timed out after 0\.01 s"):
        group.run(call_of("all_reduce", ONES), array.address, array.address)
    assert np.isnan(array.read()).all()


def test_the_vendor_is_neither_polled_nor_aborted_while_a_call_is_inside_it(on_ranks) -> None:
    on_ranks(1, blocked_past_the_deadline)


def unanswered_after_a_departure(rank):
    group = connected(rank)
    rank.settings.force("paddle")
    rank.vendor.fault = "unanswered"
    if rank.index == 1:
        group.close()
    rank.barrier()
    if rank.index == 0:  # float16 takes several calls, of which none may follow the abort
        output = all_reduce(rank, group, np.ones(90000, "f2"))
        assert_spoiled(group, [output], "rank 11 has failed or exited")


@pytest.mark.peers
def test_a_call_that_is_never_queued_is_aborted_after_a_failure(on_ranks):
    on_ranks(2, unanswered_after_a_departure)


def closing(rank):
    group = connected(rank)
    array = all_reduce(rank, group, ONES)
    if rank.index == 1:
        group.close()
        with pytest.raises(RuntimeError, match="cannot be used after it has been closed"):
            group.run(call_of("all_reduce", ONES[:0]), 0, 0)
    else:
        unanswered = all_reduce(rank, group, ONES)
        with pytest.raises(RuntimeError, match="rank 11 has failed or exited"):
            group.close()
        assert np.isnan(unanswered.read()).all()
    group.close()
    assert (array.read() == 2).all()


@pytest.mark.peers
def test_closing_finishes_the_work_tells_the_peers_and_raises_once(on_ranks):
    on_ranks(2, closing)


def closing_alone(rank):
    rank.group().close()  # never connected
    group = connected(rank)
    rank.settings.set_timeout(600 if emulator else 1)
    if rank.index == 0:
        all_reduce(rank, group, ONES)
        with pytest.raises(RuntimeError, match="timed out waiting for rank 11"):
            group.close()


@pytest.mark.peers
def test_closing_has_a_deadline(on_ranks):
    on_ranks(2, closing_alone)
