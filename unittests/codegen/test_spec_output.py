"""What `paddle-ext generate` does to its output folder."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT
from support.specs import SPEC

from paddle_ext_codegen.builder import sources
from paddle_ext_codegen.cli import main


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out put" / "generated"


@pytest.fixture
def generate(tmp_path, out):
    def run(text):
        (tmp_path / "my ops.yaml").write_text(text)
        return main(["generate", str(tmp_path / "my ops.yaml"), "-o", str(out)])

    return run


def snapshot(folder):
    return {
        f.name: f.is_file() and (f.read_bytes(), f.stat().st_mtime_ns) for f in folder.iterdir()
    }


def fail_once(monkeypatch, method, call, failure):
    original, calls = getattr(Path, method), []

    def failing(*arguments):
        calls.append(arguments)
        if len(calls) == call:
            raise failure
        return original(*arguments)

    monkeypatch.setattr(Path, method, failing)


def test_generating_again_rewrites_only_what_changed(generate, out):
    assert generate(SPEC) == 0
    (out / "notes.txt").write_text("mine")
    for file in out.iterdir():
        os.utime(file, ns=(0, 0))
    before = snapshot(out)
    assert generate(SPEC.replace("by > 0", "by > 1")) == 0
    assert {name for name, _ in before.items() ^ snapshot(out).items()} == {"infer_meta.cc"}


def test_output_depends_on_neither_hash_seed_nor_path(tmp_path):
    results = []
    for seed in ("1", "2"):
        spec, out = tmp_path / f"{seed}.yaml", tmp_path / seed
        spec.write_bytes((ROOT / "ops.yaml").read_bytes())
        command = [sys.executable, "-m", "paddle_ext_codegen", "generate", spec, "-o", out]
        subprocess.run(command, check=True, env={**os.environ, "PYTHONHASHSEED": seed})
        results.append({file.name: file.read_bytes() for file in out.iterdir()})
    assert results[0] == results[1] != {}


def test_bad_spec_creates_nothing(generate, out):
    assert generate(SPEC.replace("by > 0", "bye > 0")) == 1
    assert not out.parent.exists()


def test_folder_in_place_of_a_file_changes_nothing(generate, out, capsys):
    (out / "ops.py").mkdir(parents=True)
    assert generate(SPEC) == 1
    assert snapshot(out) == {"ops.py": False}
    assert "ops.py" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("method", "failure", "status"),
    [
        ("write_bytes", OSError(errno.ENOSPC, "No space left on device"), 1),
        ("replace", OSError(errno.EACCES, "Permission denied"), 1),
        ("replace", KeyboardInterrupt(), 130),
    ],
)
def test_failure_midway_leaves_the_folder_as_it_was(
    generate, out, monkeypatch, method, failure, status
):
    with monkeypatch.context() as patch:
        fail_once(patch, method, 4, failure)
        assert generate(SPEC) == status
    assert not out.parent.exists()

    assert generate(SPEC) == 0
    (out / "infer_meta.h").unlink()
    before = snapshot(out)
    fail_once(monkeypatch, method, 4, failure)
    assert generate(SPEC.replace("shift", "slide")) == status
    assert snapshot(out) == before


def test_prefix_that_completes_a_misrouted_name_gets_a_warning(tmp_path, out, capsys):
    (tmp_path / "ops.yaml").write_text(SPEC.replace("shift", "optimize"))
    assert main(["generate", str(tmp_path / "ops.yaml"), "-o", str(out), "--prefix=happy"]) == 0
    warning = capsys.readouterr().err
    assert "ops.yaml:1: warning: Paddle misroutes" in warning
    assert "'happy_optimize'" in warning


def test_builds_depend_on_every_file_that_generating_reads(tmp_path):
    script = f"""
import sys
sys.pycache_prefix, sys.dont_write_bytecode = "{tmp_path}", True  # so that the sources are read
sys.addaudithook(lambda event, arguments: event == "open" and print(arguments[0]))
from paddle_ext_codegen.cli import main
main(["generate", "{ROOT}/ops.yaml", "-o", "{tmp_path}"])
"""
    opened = map(
        Path, subprocess.check_output([sys.executable, "-c", script], text=True).split("\n")
    )
    read = {f.relative_to(sources.GENERATOR) for f in opened if sources.GENERATOR in f.parents}
    assert Path("emit/templates/macros.j2") in read
    assert read - {*sources.generator_files()} == {Path("package/__init__.py")}  # for an exception
