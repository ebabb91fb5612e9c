"""Calls of equal shape that come from different threads, or from the optimizer and the program."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import paddle
import pytest
from support.modes import Run, Session, randoms
from support.ranks import ON_HOST, RANK, SIZE, forced, fresh_group, meet
from support.threads import in_turn, start

from paddle_ext import collectives

pytestmark = [pytest.mark.ranks(3), ON_HOST]

CROSSED = [1, 0] if RANK == 1 else [0, 1]


@pytest.fixture(params=[None, "paddle"])
def group(request):
    group = fresh_group()
    with forced(request.param):
        meet(group)
        yield group
    meet()


def total(group, value, size=1):
    return collectives.all_reduce(paddle.full([size], value), group=group)[-1].item()


def assert_told(outcomes):
    for outcome in outcomes:
        with pytest.raises(
            RuntimeError, match=r"from another thread.* a group of its own.*thread_name_prefix"
        ):
            outcome.result()


@pytest.mark.parametrize("size", [1, 100_000])
def test_two_threads_in_different_orders(group, size):
    assert_told(in_turn([partial(total, group, value, size) for value in (1.0, 100.0)], CROSSED))


def test_two_threads_in_the_same_order(group):
    outcomes = in_turn([partial(total, group, value) for value in (1.0, 100.0)], [1, 0])
    assert [outcome.result() for outcome in outcomes] == [SIZE, 100 * SIZE]


def test_the_main_thread_and_another(group):
    with pytest.raises(RuntimeError, match=r"rank 1 called .* from another thread"):
        start(partial(meet, group), "only on rank 1").result() if RANK == 1 else meet(group)


def test_two_tasks_of_a_pool(group):
    both_started, first_done = threading.Barrier(2), threading.Event()

    def task():
        both_started.wait(60)
        if not threading.current_thread().name.endswith(str(CROSSED[0])):
            first_done.wait(60)
        try:
            return [total(group, 1.0) for _ in range(2)]
        finally:
            first_done.set()

    with ThreadPoolExecutor(2) as pool:
        outcomes = [pool.submit(task) for _ in range(2)]
    assert_told([outcomes[0] if outcomes[0].exception() else outcomes[1]])


def test_racing_threads_are_right_or_all_raise(group):
    def repeat(value):
        return {total(group, value) for _ in range(50)}

    outcomes = {value: start(partial(repeat, value)) for value in (1.0, 100.0)}
    for value, outcome in outcomes.items():
        if outcome.exception(60):
            assert_told([outcome])
        else:
            assert outcome.result() == {value * SIZE}
    failed = paddle.to_tensor([float(any(each.exception() for each in outcomes.values()))])
    assert collectives.all_reduce(failed).item() in (0, SIZE)


def test_a_thread_waits_while_the_group_is_busy(group):
    """Only on rank 0 do the two calls overlap."""
    time.sleep(0.4 * (RANK != 0))
    first = start(partial(total, group, 1.0))
    time.sleep(0.2) if RANK == 0 else first.result()
    assert (total(group, 100.0), first.result()) == (100 * SIZE, SIZE)


@pytest.mark.parametrize("mode", ["pir", "old_ir"])
@pytest.mark.parametrize("crossed", [False, True])
def test_graphs_that_two_threads_run(group, mode, crossed):
    def graph(value):
        session, feed = Session(mode), {"x": np.full(2, value, "f")}
        with session.build():
            y = collectives.all_reduced(session.input("x", feed["x"]), group=group)
        # From its second run on, the old IR uses the executor's threads.
        session.fetch([y], feed)
        return lambda: session.executor.run(session.main, feed, [y], scope=session.scope)[0][0]

    graphs = [graph(1), graph(100)]
    with Session(mode).running():  # a new thread takes over the mode
        outcomes = in_turn(graphs, CROSSED if crossed else [0, 1])
    if crossed:
        assert_told(outcomes)
    else:
        assert [outcome.result() for outcome in outcomes] == [SIZE, 100 * SIZE]


def test_a_group_is_handed_on_though_one_rank_has_more_threads(group):
    if RANK == 0:
        threading.Timer(0, lambda: None).start()
    for _ in range(2):
        start(partial(meet, group)).result()
        meet(group)


def test_threads_with_a_group_each_may_differ_between_ranks():
    groups = [fresh_group() for _ in range(3)]
    for _ in range(2):
        with ThreadPoolExecutor(len(groups)) as pool:
            rotated = groups[RANK:] + groups[:RANK]
            list(pool.map(lambda group: [meet(group) for _ in range(100)], rotated))


def test_no_all_reduce_pairs_with_the_optimizers_step(group):
    """Rank 1 makes the very call with which the step begins."""
    run = Run("dygraph", randoms(0, shapes=[(32 * SIZE,)]), group=group)
    flat = paddle.ones([32 * SIZE])
    mine = partial(collectives.all_reduce, flat, collectives.ReduceOp.AVG, group)
    with pytest.raises(RuntimeError, match=r"rank 1 called all_reduce.* for the optimizer"):
        mine() if RANK == 1 else run.train([1])
    assert flat.sum().item() == 32 * SIZE


def test_no_all_gather_pairs_with_the_optimizers_questions(group):
    mine = partial(collectives.all_gather, paddle.ones([1, 1], "int64"), group=group)
    with pytest.raises(RuntimeError, match=r"rank 1 called all_gather.* for the optimizer"):
        mine() if RANK == 1 else Run("dygraph", randoms(0), group=group)
