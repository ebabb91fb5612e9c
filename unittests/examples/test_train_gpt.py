"""The demo, run as a user would."""

import re
import sys

from support.jobs import run_job
from support.modes import cpu_only


@cpu_only("it starts its ranks on the CPU")
def test_demo_learns_a_text_with_fewer_gpus_than_ranks_and_prints_only_its_own_lines(tmp_path):
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog. " * 30)
    demo = [
        sys.executable,
        "examples/train_gpt.py",
        "--text",
        str(tmp_path / "text"),
        "--steps",
        "80",
    ]
    status, output = run_job(demo, CUDA_VISIBLE_DEVICES="0")
    assert status == 0, output
    first, last = map(float, re.search(r"fell from ([\d.]+) to (\d+\.\d+)", output).groups())
    assert last < first / 10
    assert "5 norms are fused and 2 layers recomputed" in output
    assert "dp=2, mp=1: 3 collectives" in output
    assert "lazy dog. the quick brown" in output

    # Besides the progress bar and the sample, there are three lines, and none is Paddle's.
    bar = r" *\d+%\|.*\| \d+/80 \[[^]]*\] *"
    *lines, sample = (line for line in output.splitlines() if not re.fullmatch(f"({bar})?", line))
    assert [line[:12] for line in lines] == ["5 norms are ", "Plan for the", "The loss fel"]
    assert sample.startswith("the quick brown fox")
    assert "80/80" in output
