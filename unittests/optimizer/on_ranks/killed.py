"""Rank 1 dies in the middle of a save. test_killed_rank.py looks at what is left."""

import os
import signal

import pytest
from support.modes import RULES, mixed, randoms
from support.ranks import RANK


def test_survivor_raises(folder, monkeypatch):
    rule, dtypes = RULES[os.environ["RULE"]], mixed("bfloat16")
    run = rule.run("dygraph", randoms(0, dtypes), dtypes).train([1])
    run.optimizer.save(folder.parent / "checkpoint")
    run.train([2])
    if RANK == 1:
        monkeypatch.setattr(os, "fsync", lambda _: os.kill(os.getpid(), signal.SIGKILL))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the launcher's, once it notices
    with pytest.raises(RuntimeError, match="rank 1 has died"):
        run.optimizer.save(folder.parent / "checkpoint")
    with pytest.raises(RuntimeError, match=rule.key):
        run.train([3])
    (folder.parent / "survivor raised").touch()
