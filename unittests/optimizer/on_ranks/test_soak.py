"""A long run with everything on. It prints the time of a step, which is for the reader to judge."""

import os
import runpy
import time
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle.base import core
from support import ROOT
from support.jobs import Job
from support.modes import Session, cpu_only
from support.ranks import RANK

import paddle_ext
from paddle_ext import passes

pytestmark = [
    pytest.mark.ranks(Job(2, "soak")),
    pytest.mark.slow,
    cpu_only("it reads the host's memory statistics"),
]

STEPS, PARTS = 20_000, 5


def usage():
    time.sleep(0.2)  # the executor frees on another thread
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    held = {name: len(list(Path("/proc/self", name).iterdir())) for name in ("fd", "task")}
    return resident, {**held, "tensors": core.host_memory_stat_current_value("Allocated", 0)}


def test_nothing_grows(folder):
    """As a PIR program, since Paddle's to_static itself leaks about 100 bytes a call."""
    session = Session("pir")
    with session.build():
        gpt = runpy.run_path(str(ROOT / "examples" / "gpt.py"))["GPT"](8, 8, 16, heads=2, layers=2)
        tokens = paddle.static.data("tokens", [2, 8], "int64")
        loss = paddle.nn.functional.cross_entropy(gpt(tokens), tokens)
        assert len(passes.fuse_norms(session.main).fused) == 5
        clip = paddle.nn.ClipGradByGlobalNorm(1.0)
        optimizer = paddle_ext.DistributedFusedLamb(1e-3, grad_clip=clip)
        optimizer.minimize(loss)
        assert len(passes.recompute_layers(session.main).layers) == 2
    random, seen = np.random.default_rng(RANK), []
    for _ in range(PARTS):
        start = time.perf_counter()
        for step in range(STEPS // PARTS):
            (value,) = session.fetch([loss], {"tokens": random.integers(8, size=(2, 8))})
            if step % 100 == 0:
                with session.running():
                    optimizer.save(folder)
        seen.append(usage())
        milliseconds = (time.perf_counter() - start) * 1e3 * PARTS / STEPS
        print(f"{milliseconds:.2f} ms a step, {seen[-1]}")
    assert value < 0.01
    assert all(counts == seen[0][1] for _, counts in seen)
    assert seen[-1][0] - seen[0][0] < 1 << 20  # 65 bytes a step
