"""The collectives on one rank. on_ranks/ tests them on several."""

import math

import numpy as np
import paddle
import pytest
from support.jobs import Job
from support.modes import ON_GPU, Session

from paddle_ext import collectives
from paddle_ext.collectives import ReduceOp


@pytest.mark.skipif(not ON_GPU, reason="on the CPU, the call itself raises")
def test_a_fault_that_nobody_has_seen_fails_the_job(tmp_path):
    status, logs = Job(2).run(tmp_path, "unittests/ops/on_ranks/unseen_fault.py")
    assert status != 0
    assert any("paddle_ext: a collective failed" in log and "[2, 3]" in log for log in logs), logs


def test_one_rank_needs_no_process_group(mode):
    session, value = Session(mode), np.arange(6.0).reshape(2, 3)
    with session.build():
        x = session.input("x", value)
        results = [
            collectives.all_reduced(x, ReduceOp.AVG),
            collectives.reduce_scatter(x, 1),
            collectives.all_gather(x),
            collectives.all_to_all(x, 0, 1),
            collectives.all_reduce(paddle.assign(x), paddle.distributed.ReduceOp.MAX),
        ]
        assert collectives.route(x).name == "none"
    for result in session.fetch(results, {"x": value}):
        np.testing.assert_array_equal(result, value)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: collectives.all_reduce([1.0]), TypeError, "x must be"),
        (lambda x: collectives.all_reduce(x, "sum"), ValueError, "op must be ReduceOp"),
        (lambda x: collectives.all_reduce(x, paddle.distributed.ReduceOp.PROD), ValueError, "op"),
        (lambda x: collectives.all_reduce(x, group=0), TypeError, "new_group"),
        (lambda x: collectives.all_reduced(x.astype("int8")), TypeError, "int8"),
        (lambda x: collectives.all_gather(x, 2), ValueError, "axis 2 is out of range"),
        (lambda x: collectives.reduce_scatter(x, -3), ValueError, "axis -3 is out of range"),
        (lambda x: collectives.all_to_all(x, 0, 5), ValueError, "concat_axis 5"),
        (lambda x: collectives.all_gather(x, 0.5), TypeError, "axis"),
        (lambda x: collectives.route([1.0]), TypeError, "x must be"),
        (lambda x: collectives.force_route("ring"), ValueError, "one of 'one_shot'"),
        (lambda x: collectives.set_timeout("1"), TypeError, "seconds"),
        (lambda x: collectives.set_timeout(0), ValueError, "positive"),
        (lambda x: collectives.set_timeout(math.nan), ValueError, "finite"),
    ],
)
def test_bad_input(native_mode, call, error, message):
    session = Session(native_mode)
    with session.build(), pytest.raises(error, match=message):
        call(session.input("x", np.ones((2, 3), "f")))


@pytest.mark.parametrize("shape", [[2], [1 << 20], [2, 2]])
def test_a_gradient_of_another_shape_is_refused(shape):
    x = paddle.to_tensor(np.ones(4, "f"), stop_gradient=False)
    with pytest.raises(ValueError, match=r"has shape \[.*\[4\]"):
        paddle.grad(collectives.all_gather(x), x, paddle.ones(shape))


@pytest.mark.parametrize("length", [2, 1 << 20])
def test_a_gradient_of_another_length_is_refused_when_a_graph_runs(length):
    with Session("pir").build():
        x, incoming = (paddle.static.data(name, [-1]) for name in ("x", "incoming"))
        x.stop_gradient = False
        gradients = paddle.static.gradients(collectives.all_gather(x), x, incoming)
        feed = {"x": np.ones(4, "f"), "incoming": np.ones(length, "f")}
        with pytest.raises(ValueError, match=r"but the result had \[4\]"):
            paddle.static.Executor().run(feed=feed, fetch_list=gradients)


def test_a_job_without_a_process_group_is_told_so(monkeypatch):
    monkeypatch.setattr(paddle.distributed, "get_world_size", lambda: 2)
    with pytest.raises(RuntimeError, match="init_parallel_env"):
        collectives.all_reduce(paddle.ones([1]))
