"""The examples of the README and docs/, run as they are printed."""

import os
import re
import sys
from pathlib import Path

import pytest
from support import ROOT, launch
from support.jobs import run_job
from support.manual import (
    DOCS,
    KERNEL_GUIDES,
    PAGES,
    TUTORIAL,
    blocks,
    examples,
    name_of,
    pages_with_examples,
)
from support.manual_examples import run_page
from support.modes import cpu_only, needs_paddle3

from paddle_ext_codegen.cli import main

README, QUICK_START = ROOT / "README.md", DOCS / "tutorials" / "quick-start.md"
OP_SPECS = DOCS / "reference" / "op-spec.md"
# The quick start says that it prints the same on one rank and on two.
IN_ONE_PROCESS = [*pages_with_examples(on_ranks=False), QUICK_START]
AS_SHOWN = [needs_paddle3("they use PIR"), cpu_only("the pages show what the CPU prints")]


@pytest.mark.parametrize(
    "page", [pytest.param(p, id=name_of(p), marks=AS_SHOWN * (p != README)) for p in IN_ONE_PROCESS]
)
def test_examples(page, tmp_path):
    run_page(page, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_no_block_escapes_the_checks(page):
    found = blocks(page)
    known = {"python", "sh", "yaml", "text"}
    known |= {"bash"} if page == TUTORIAL else {"output"}
    known |= {"cpp"} if page in KERNEL_GUIDES else set()
    assert [(block.line, block.language) for block in found if block.language not in known] == []
    text = page.read_text("utf-8")
    assert text.count("```") + text.count("~~~") == 2 * len(found)
    outputs = [block.text for block in found if block.language == "output"]
    assert outputs == [shown for _, shown in examples(page) if shown is not None]


def test_specs_are_valid_and_a_mistake_is_reported_as_shown(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    specs = [b.text for page in PAGES for b in blocks(page) if b.text.startswith("- op :")]
    for spec in specs:
        Path("ops.yaml").write_text(spec)
        assert main(["check", "ops.yaml"]) == 0
    assert capsys.readouterr().out.count("no problems") == len(specs)

    spec, *_, shown = (block.text for block in blocks(OP_SPECS))
    Path("ops.yaml").write_text(spec.replace("float by", "flaot by"))
    assert main(["check", "ops.yaml"]) == 1
    assert capsys.readouterr().err.startswith(shown)


def test_predicted_bytes_follow_from_the_formulas():
    page = (DOCS / "guides" / "several-ranks.md").read_text("utf-8")
    layer = 4 * 4096 * (4 * 4096 + 3 * 11008) / 2**30
    weights = 32 * layer + 2 * 4 * 32000 * 4096 / 2**30
    expected = []
    # The bytes held as multiples of P, P / n and L, the crossings, and t.
    ways = [(2, 2, 0, 3, 1), (1, 3, 0, 2, 1), (0, 4, 4, 3, 1), (2, 2, 0, 3, 8), (0, 4, 4, 3, 8)]
    for whole, divided, layers, crossings, t in ways:
        output = 4 * t * 4096 * 4096 / 2**30
        for n in (ranks // t for ranks in (8, 16, 64, 256, 1024)):
            held = (weights * (whole + divided / n) + layers * layer * (n > 1)) / t
            sent = crossings * weights / t * (n - 1) / n + 32 * 4 * 2 * (t - 1) / t * output
            expected.append(f"{held:.1f}, {sent:.0f}")
    assert re.findall(r"\| (\d+\.\d, \d+) ", page) == expected


@pytest.mark.parametrize(
    ("code", "shown", "failure"),
    [
        ("print(1)", "2", AssertionError),
        ("pass", "ValueError: no", AssertionError),
        ("raise ValueError('other')", "ValueError: no", AssertionError),
        ("print(1); paddle", "1...", NameError),
    ],
)
def test_wrong_example_fails(tmp_path, code, shown, failure):
    page = tmp_path / "page.md"
    page.write_text(f"- A list:\n\n  ```python\n  {code}\n  ```\n\n```output\n{shown}\n```\n")
    with pytest.raises(failure):
        run_page(page, tmp_path)


def test_block_is_left_out_only_with_a_reason(tmp_path):
    page = tmp_path / "page.md"
    comments = ["# Not run by the tests: it needs a GPU.", "# Not run by the tests:"]
    page.write_text("".join(f"```python\n{comment}\n```\n" for comment in comments))
    assert [block.text.strip() for block, _ in examples(page)] == comments[1:]


@pytest.mark.slow
@needs_paddle3("it uses PIR")
@cpu_only("it starts its ranks on the CPU")
def test_quick_start_commands_train_and_then_resume_on_two_ranks(tmp_path):
    (tmp_path / "train.py").write_text("\n".join(block.text for block, _ in examples(QUICK_START)))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    def run(commands):
        commands = commands.replace("29500", str(launch["free_port"]()))
        script = f"cd '{tmp_path}'; exec env {commands}"
        status, output = run_job(["sh", "-c", script], PATH=path, CUDA_VISIBLE_DEVICES="-1,-1")
        assert status == 0, output
        return output

    alone, launched = (run(b.text) for b in blocks(QUICK_START) if b.text.endswith(" train.py\n"))
    assert examples(QUICK_START)[-1][1] in alone
    assert "step 0: loss 0.0" in launched
    assert "step 20" in (tmp_path / "log" / "workerlog.1").read_text()
