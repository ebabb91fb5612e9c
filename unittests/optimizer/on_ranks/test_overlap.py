"""The all-reduce that starts during the backward pass. A forced route stands in for a network."""

import gc
import signal
import threading
import time
from contextlib import nullcontext

import paddle
import pytest
from support.early_reduction import (
    OPTIONS,
    SCHEDULES,
    Model,
    assert_trained_as_by_paddle,
    backward,
    data,
    small_buckets,  # noqa: F401
    train,
    values_of,
)
from support.modes import assert_same
from support.ranks import ON_HOST, RANK, forced, fresh_group, meet, timeout

import paddle_ext
from paddle_ext import collectives
from paddle_ext._optimizer.reduction.overlap import Overlap
from paddle_ext._optimizer.reduction.stream import Stream

pytestmark = [
    pytest.mark.ranks(2, pytest.param(3, marks=pytest.mark.slow)),
    ON_HOST,
    pytest.mark.usefixtures("small_buckets"),
]


@pytest.fixture(autouse=True)
def over_tcp():
    with forced("paddle"):
        yield


@pytest.fixture
def reduced(monkeypatch):
    """The index of each parameter whose reduction has ended."""
    gc.collect()  # which ends the threads of earlier tests
    indices, stock = [], Stream._reduce

    def reduce(stream, these):
        stock(stream, these)
        indices.extend(these)

    monkeypatch.setattr(Stream, "_reduce", reduce)
    return indices


def build(model, **options):
    return paddle_ext.DistributedFusedAdamW(parameters=model.parameters(), **OPTIONS, **options)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
@pytest.mark.parametrize("cycle", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_matches_paddle(rule, schedule, cycle):
    model, clip = Model(), {"grad_clip": paddle.nn.ClipGradByGlobalNorm(5.0)}
    options = {"gradient_accumulation_steps": cycle, **clip, **OPTIONS}
    train(model, rule.build(parameters=model.parameters(), **options), schedule, range(6))
    assert_trained_as_by_paddle(model, rule, schedule, 6, cycle, **clip)


@pytest.mark.parametrize(
    ("passes", "cycle", "dtype"), [(1, 1, "float32"), (3, 1, "float32"), (1, 2, "bfloat16")]
)
def test_means_arrive_during_backward_and_are_not_sent_again(reduced, passes, cycle, dtype):
    model, schedule = Model(dtype=dtype), lambda rank, step: [True] * passes
    optimizer = build(model, gradient_accumulation_steps=cycle)
    train(model, optimizer, schedule, range(4 * cycle - 1))
    reduced.clear()
    backward(model, lambda rank, step: [True] * (passes - 1), 0)
    model.first.register_hook(lambda _: wait_until(lambda: len(reduced) >= 3))
    model(data(RANK)).backward()
    optimizer.step()
    assert sorted(reduced) == [0, 1, 2, 3, 4]


def test_a_trace_sends_its_large_gradients_before_it_ends(reduced, monkeypatch):
    model = Model(width=512)
    optimizer, traced = build(model), paddle_ext.to_static(model)
    train(traced, optimizer, steps=range(3))
    reduced.clear()
    inside, stock = set(), Overlap.notice_from_trace

    def notice(overlap, index, gradient):
        stock(overlap, index, gradient)
        wait_until(lambda: index in reduced)
        inside.add(index)

    monkeypatch.setattr(Overlap, "notice_from_trace", notice)
    train(traced, optimizer, steps=[3])
    assert inside == {2, 3, 4}
    assert sorted(reduced) == [0, 1, 2, 3, 4]


def halve_one(model, step):
    if step % 2 == RANK and step != 3:
        model.twice.grad.scale_(0.5)


def change_an_element_unseen(model, step):
    if RANK == 1 and step % 2:
        paddle_ext._host.view(model.last.grad)[-1, -1] += 1


def drop_the_pass(model, step):
    if RANK == 0 and step == 2:
        model.clear_gradients(set_to_zero=False)


def overflow(model, step):
    if RANK == 1 and step == 2:
        model.bias.grad[3] = float("inf")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("edit", [halve_one, change_an_element_unseen, drop_the_pass, overflow])
def test_gradients_are_read_and_edited_as_without_overlap(edit, dtype):
    def history(**options):
        model, seen = Model(dtype=dtype), []
        optimizer = build(model, **options)
        for step in range(6):
            model(data(RANK, step)).backward()
            meet()  # the background has had its chance
            seen += values_of(p.grad for p in model.parameters())
            if dtype == "float32" or edit is not halve_one:  # which the CPU cannot scale
                with paddle.no_grad():
                    edit(model, step)
            optimizer.step()
            seen += values_of(p.grad for p in model.parameters() if p.grad is not None)
            optimizer.clear_grad()
        return [*seen, *values_of(model.parameters())]

    assert_same(history(), history(overlap_allreduce=False))


def test_gradients_that_are_always_edited_are_sent_once(reduced):
    model = Model()
    optimizer = build(model)
    for step in range(4):
        reduced.clear()
        model(data(RANK, step)).backward()
        paddle.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.clear_grad()
    assert sorted(reduced) == [0, 1, 2, 3, 4]


def test_data_parallel_with_no_sync(rule):
    model = Model()
    wrapped = paddle.DataParallel(model)
    optimizer = rule.build(parameters=model.parameters(), **OPTIONS)
    for step in range(5):
        for index in range(3):
            with wrapped.no_sync() if index < 2 else nullcontext():
                wrapped(data(RANK, step, index)).backward()
        optimizer.step()
        optimizer.clear_grad()
    assert_trained_as_by_paddle(model, rule, SCHEDULES["several passes"])


def test_other_collectives_run_during_backward(rule):
    model, schedule = Model(), SCHEDULES["unused on a rank"]
    optimizer = rule.build(parameters=model.parameters(), **OPTIONS)
    model.twice.register_hook(lambda _: meet())
    train(model, optimizer, schedule)
    assert_trained_as_by_paddle(model, rule, schedule)


def test_a_backward_pass_on_one_rank_waits_for_nobody_and_never_times_out(rule):
    model = Model()
    optimizer = rule.build(parameters=model.parameters(), **OPTIONS)
    train(model, optimizer, steps=range(2))
    if RANK == 0:
        with timeout(0.01):
            model(data(9)).backward()
            optimizer.clear_grad()
            time.sleep(0.15)
    meet()
    train(model, optimizer, steps=range(2, 5))
    assert_trained_as_by_paddle(model, rule)


def test_ctrl_c_in_our_hook_ends_the_backward_pass_and_training_can_go_on(rule, monkeypatch):
    model = Model()
    optimizer = rule.build(parameters=model.parameters(), **OPTIONS)
    train(model, optimizer, steps=range(2))
    if RANK == 0:
        with monkeypatch.context() as patch:
            patch.setattr(Overlap, "_copy", lambda *_: signal.default_int_handler(2, None))
            with pytest.raises(KeyboardInterrupt):
                model(data(9)).backward()
        optimizer.clear_grad()
    train(model, optimizer, steps=range(2, 5))
    assert_trained_as_by_paddle(model, rule)


def test_a_new_layout_while_copies_are_on_their_way():
    def run(**options):
        model = Model()
        model.first.stop_gradient = True
        optimizer = build(model, **options)
        train(model, optimizer, steps=range(2))
        model.first.stop_gradient = False
        train(model, optimizer, SCHEDULES["unused on a rank"], range(2, 5))
        return values_of(model.parameters())

    assert_same(run(), run(overlap_allreduce=False))


def test_the_thread_ends_with_the_optimizer():
    model = Model()
    optimizer = build(model)
    train(model, optimizer, steps=range(2))
    if RANK == 0:
        model(data(9)).backward()
        assert "gradients" in [thread.name for thread in threading.enumerate()]
    del optimizer
    gc.collect()
    assert "gradients" not in [thread.name for thread in threading.enumerate()]


def test_a_rank_that_misses_the_step_is_named():
    model, group = Model(), fresh_group()
    optimizer = build(model, group=group)
    train(model, optimizer, steps=range(2))
    model(data(RANK)).backward()
    call = optimizer.step if RANK else lambda: collectives.all_reduce(paddle.ones([1]), group=group)
    with pytest.raises(RuntimeError, match=r"rank 0 called all_reduce.*"):
        call()


def test_ranks_that_share_memory_do_not_overlap(reduced):
    model = Model()
    with forced(None):
        train(model, build(model))
    assert not reduced
