"""A case that goes wrong on any rank fails under its own name, and the others still run."""

import os
import re
import subprocess
import sys

import pytest
from support import ROOT

pytestmark = pytest.mark.slow

CASES = """
import atexit, os, pytest
from support.jobs import Job, JobWithoutLauncher
from support.ranks import RANK, meet

pytestmark = pytest.mark.ranks(2)

@pytest.mark.parametrize("culprit", [None, 1, 2])
def test_assertion(culprit):
    meet()
    assert RANK != culprit, "it is this rank"
    meet()

def test_crash():
    meet()
    if RANK == 1:
        os._exit(0)
    meet()

def test_skip():
    pytest.skip("not here")

def test_deselected():
    os._exit(1)

def test_bad_exit():
    atexit.register(os._exit, RANK)

@pytest.mark.ranks(JobWithoutLauncher(2, "alone"))
def test_bad_exit_with_no_launcher():
    atexit.register(os._exit, RANK)

@pytest.mark.ranks(JobWithoutLauncher(2, "killed", killed=1))
@pytest.mark.parametrize("when", ["too_soon", "last"])
def test_death(when):
    if RANK == 1:
        os._exit(9)

@pytest.mark.ranks(Job(2, "other"))
@pytest.mark.parametrize("rank", [0, *[1] * RANK])
def test_unlisted(rank):
    pass
"""


def test_each_case_has_its_own_outcome(tmp_path):
    (tmp_path / "on_ranks").mkdir()
    (tmp_path / "on_ranks" / "test_cases.py").write_text(CASES)
    command = [sys.executable, "-m", "pytest", "-v", "-p", "support.cases_on_ranks"]
    output = subprocess.run(
        [*command, "-k", "not deselected"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(ROOT / "unittests")},
        stdout=subprocess.PIPE,
        text=True,
        timeout=600,
    ).stdout
    assert re.findall(r"^on_ranks/test_cases.py::test_(\S+) ([A-Z]+)", output, re.MULTILINE) == [
        ("assertion[2_ranks-None]", "PASSED"),
        ("assertion[2_ranks-1]", "FAILED"),
        ("assertion[2_ranks-2]", "PASSED"),
        ("crash[2_ranks]", "FAILED"),
        ("skip[2_ranks]", "SKIPPED"),
        ("bad_exit[2_ranks]", "FAILED"),
        ("bad_exit_with_no_launcher[2_ranks_alone]", "FAILED"),
        ("death[2_ranks_killed-too_soon]", "FAILED"),
        ("death[2_ranks_killed-last]", "PASSED"),
        ("unlisted[2_ranks_other-0]", "FAILED"),
    ], output
    assert re.search(r"==== rank 1 failed\n.*\n.*\nE +AssertionError: it is this rank", output)
    assert "must not depend on RANK or SIZE" in output
