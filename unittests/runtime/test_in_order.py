"""How the executor runs a program that we have marked, and one that we have not."""

import gc
import re
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle.nn.functional import rrelu
from support.modes import cpu_only
from support.transformers import WIDTH, Stack, Training, batch

import paddle_ext
from paddle_ext.passes import _host_memory, recompute_layers

THREADS = Path("/proc/self/task")

pytestmark = cpu_only("only there does the mark change how memory is freed")


@pytest.fixture(autouse=True)
def _pir_mode():
    with paddle.pir_utils.IrGuard():
        yield


def mebibytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) >> 10 for line in lines if line.startswith(field))


def freeing_threads_of(program, feed, scope):
    """How many the executor starts for it. With this flag, it starts no other threads."""
    flag = "FLAGS_enable_pir_in_executor_trace_run"
    gc.collect()  # or large tensors might be freed meanwhile, and start the arena's thread
    executor, before = paddle.static.Executor(), set(THREADS.iterdir())
    paddle.set_flags({flag: True})
    try:
        executor.run(program, feed, scope=scope)
    finally:
        paddle.set_flags({flag: False})
    return len(set(THREADS.iterdir()) - before)


def test_a_long_program_is_analysed_in_little_memory():
    with paddle.static.program_guard(program := paddle.static.Program()):
        y = paddle.static.data("x", [1], "float64")
        for _ in range(2500):
            y = y.sin()
        _host_memory.run_in_order([y.get_defining_op()])
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, expected = mebibytes("VmRSS"), np.ones(1)
    (found,) = paddle.static.Executor().run(program, {"x": expected}, [y])
    assert mebibytes("VmHWM") - before < 60  # 280 without the mark
    for _ in range(2500):
        expected = np.sin(expected)
    np.testing.assert_allclose(found, expected)


def test_independent_ops_run_as_they_are_written():
    with paddle.static.program_guard(program := paddle.static.Program()):
        slow = x = paddle.static.data("x", [300, 300])
        for _ in range(20):
            slow = slow.sin()
        _host_memory.run_in_order([slow.get_defining_op()])
        # The results are the slopes that were drawn, and the second op could start at once.
        draws = [rrelu(-each.abs() - 1) / (each.abs() + 1) for each in (slow, x)]
    paddle.seed(0)
    with paddle.base.dygraph.guard():
        expected = [rrelu(-paddle.ones([300, 300])).numpy() for _ in draws]
    paddle.seed(0)
    found = paddle.static.Executor().run(program, {"x": np.ones((300, 300), "f")}, draws)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_only_the_marked_program_and_its_copies_do_without_a_thread_that_frees():
    training, feed = Training.of(lambda x: Stack(1)(x)).start(), {"x": batch()}
    other = training.main.clone()
    recompute_layers(training.main)
    programs = training.main, training.main.clone(), other
    assert [freeing_threads_of(each, feed, training.scope) for each in programs] == [0, 0, 1]


class Embedded(paddle.nn.Layer):
    """Its last gradient is large, so the ops that end its backward pass are replaced late."""

    def __init__(self):
        super().__init__()
        self.embedding, self.stack = paddle.nn.Embedding(1 << 15, WIDTH), Stack(1)

    def forward(self, ids):
        return self.stack(self.embedding(ids)).square().mean()


def times_asleep(threads):
    statuses = "".join((thread / "status").read_text() for thread in threads)
    return sum(map(int, re.findall(r"^voluntary_ctxt_switches:\s*(\d+)", statuses, re.MULTILINE)))


@pytest.mark.parametrize("recompute", [False, True])
def test_a_converted_model_wakes_no_thread_to_free_its_tensors(recompute):
    with paddle.base.dygraph.guard():
        ids = paddle.zeros([2, 5], "int64")
        first, model = (paddle_ext.to_static(Embedded(), recompute=recompute) for _ in range(2))
        first(ids).backward()  # starts the threads that all models share
        shared = set(THREADS.iterdir())
        model(ids).backward()
        own = set(THREADS.iterdir()) - shared
        before, steps = times_asleep(own), 30
        for _ in range(steps):
            model(ids).backward()
        assert own
        assert times_asleep(own) - before < steps
