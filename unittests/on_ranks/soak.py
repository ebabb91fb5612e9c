"""A long run with everything on. It prints the time of a step, which is for the reader to judge."""

import os
import runpy
import time
from pathlib import Path

import numpy as np
import paddle
from paddle.base import core
from support import ROOT
from support.ranks import RANK

import paddle_ext

STEPS, PARTS = 20_000, 5


def usage():
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    held = {name: len(list(Path("/proc/self", name).iterdir())) for name in ("fd", "task")}
    return resident, {**held, "tensors": core.host_memory_stat_current_value("Allocated", 0)}


def test_nothing_grows():
    gpt = runpy.run_path(str(ROOT / "examples" / "gpt.py"))["GPT"](8, 8, 16, heads=2, layers=2)
    optimizer = paddle_ext.DistributedFusedLamb(
        1e-3, parameters=gpt.parameters(), grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0)
    )
    model, random, seen = paddle_ext.to_static(gpt), np.random.default_rng(RANK), []
    for _ in range(PARTS):
        start = time.perf_counter()
        for step in range(STEPS // PARTS):
            tokens = paddle.to_tensor(random.integers(8, size=(2, 8)))
            loss = paddle.nn.functional.cross_entropy(model(tokens), tokens)
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            if step % 100 == 0:
                optimizer.save(Path(os.environ["SHARED_FOLDER"], "soak"), gpt)
        seen.append(usage())
        milliseconds = (time.perf_counter() - start) * 1e3 * PARTS / STEPS
        with Path(os.environ["SHARED_FOLDER"], f"soak-{RANK}.txt").open("a") as report:
            print(f"{milliseconds:.2f} ms a step, {seen[-1]}", file=report)
    assert loss.item() < 0.01
    assert optimizer.skipped_steps == 0
    assert all(counts == seen[0][1] for _, counts in seen)
    assert seen[-1][0] - seen[0][0] < 1 << 20  # 65 bytes a step
