"""`make demo` shows every rank's errors, but nothing of make's or the launcher's own."""

import os
import subprocess
import sys

from support import ROOT

# Stands in for Python, for the one in the environment that it makes, and for paddle-ext.
SILENT_TOOL = """#!/bin/sh
[ "$2" != venv ] || { mkdir -p "$3/bin"; cp "$0" "$3/bin/python"; cp "$0" "$3/bin/paddle-ext"; }
"""
BOTH_RANKS_FAIL = """
import os, pathlib, sys, time
import launch
if not launch.is_worker():
    sys.exit(launch.start_workers(2))
rank = int(os.environ["PADDLE_TRAINER_ID"])
print(["lost the other rank", "the real error"][rank], file=sys.stderr)
pathlib.Path(f"{rank}.done").touch()
while not pathlib.Path(f"{1 - rank}.done").exists():
    time.sleep(0.01)
sys.exit(3)
"""


def run(command, folder, **environment):
    outside_make = {k: v for k, v in os.environ.items() if not k.startswith(("MAKE", "MFLAGS"))}
    result = subprocess.run(
        command,
        cwd=folder,
        env={**outside_make, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=400,
    )
    return result.returncode, [line for line in result.stdout.splitlines() if line]


def test_make_echoes_no_command_while_it_sets_up(tmp_path):
    (python := tmp_path / "python").write_text(SILENT_TOOL)
    python.chmod(0o755)
    outcome = run(["make", "demo", f"PYTHON={python}", f"VENV={tmp_path}/venv"], ROOT)
    assert outcome == (0, [f"Installing the packages for examples into {tmp_path}/venv"])


def test_a_failure_shows_what_every_rank_wrote_and_nothing_of_the_launcher(tmp_path):
    (tmp_path / "job.py").write_text(BOTH_RANKS_FAIL)
    status, lines = run([sys.executable, "job.py"], tmp_path, PYTHONPATH=str(ROOT / "examples"))
    assert status == 3
    assert lines == [
        "lost the other rank",
        "Rank 1 wrote:",
        "the real error",
        "A rank failed, with exit status 3.",
    ]
