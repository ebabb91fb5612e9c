"""`paddle-ext doctor`, on made-up machines and on this one."""

import platform
import re
import sys

import pytest
from support import ROOT

from paddle_ext_codegen import doctor
from paddle_ext_codegen.builder import build_key, cache, ensure_built, find_paddle
from paddle_ext_codegen.check.library import load_library
from paddle_ext_codegen.cli import main


@pytest.fixture
def examine(capsys):
    """Each topic's level, and its text with the fix."""

    def run():
        status = main(["doctor"])
        findings, changes = capsys.readouterr().out.split("\n\n")
        assert re.search(r"At import: OpDesc\.infer_shape, .*\n.*Layer\.__setattr__", changes)
        report = re.sub(r"\n +fix: +", " FIX ", findings)
        rows = {line[9:23].strip(): (line[:8].strip(), line[24:]) for line in report.splitlines()}
        assert len(rows) == 7 + (rows["Registered ops"][0] == "ok")
        assert status == any(level == "error" for level, _ in rows.values())
        assert all((level != "ok") == (" FIX " in text) for level, text in rows.values())
        return rows

    return run


class Machine:
    def __init__(self, root):
        self.root = root

    def tool(self, name, script):
        (self.root / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.root / "bin" / name).chmod(0o755)

    def paddle(self, cuda="False", source=""):
        (self.root / "paddle" / "__init__.py").write_text(source)
        facts = f"full_version = '3.3.1'\ncuda_version = '{cuda}'\n"
        (self.root / "paddle" / "version" / "__init__.py").write_text(facts)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Healthy, with a Paddle that is empty and no build."""
    for folder in ("bin", "shm", "paddle/version"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "cpuinfo").write_text("flags : sse2 avx avx2\n")
    for name in ("CXX", "CUDACXX", "CUDA_HOME", "CUDA_PATH", "PADDLE_EXT_GPU"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PADDLE_EXT_CACHE", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "paddle", raising=False)
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(doctor, "_CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(doctor, "_SHARED_FOLDER", tmp_path / "shm")
    monkeypatch.setattr(cache, "build_into", lambda *_: pytest.fail("doctor must not compile"))
    machine = Machine(tmp_path)
    machine.paddle()
    machine.tool("g++", "echo 'g++ 99.1'")
    return machine


def test_missing_build_is_a_warning_and_stays_missing(machine, examine):
    rows = examine()
    level, text = rows.pop("Registered ops")
    assert level == "warning"
    assert "paddle-ext build" in text
    assert {level for level, _ in rows.values()} == {"ok"}
    assert rows["Compiler"][1] == "g++ 99.1"
    assert not (machine.root / "cache").exists()
    assert not list((machine.root / "shm").iterdir())


def test_everything_else_is_examined_without_paddle(machine, examine):
    (machine.root / "paddle" / "version" / "__init__.py").unlink()
    rows = examine()
    assert rows["Paddle"][0] == "error"
    assert "pip install paddlepaddle" in rows["Paddle"][1]
    assert rows["Vector level"] == ("ok", "AVX2")


@pytest.mark.parametrize(
    ("source", "reason"),
    [("import absent_package", "absent_package"), ("import os; os._exit(9)", "exit status 9")],
)
def test_paddle_that_cannot_be_imported(machine, examine, source, reason):
    machine.paddle(source=source)
    level, text = examine()["Paddle"]
    assert level == "error"
    assert reason in text


@pytest.mark.parametrize(("chosen", "reason"), [("absent++", "not installed"), ("bad++", "no cc1")])
def test_compiler_that_does_not_run(machine, examine, monkeypatch, chosen, reason):
    machine.tool("bad++", "echo no cc1 >&2; exit 1")
    monkeypatch.setenv("CXX", chosen)
    level, text = examine()["Compiler"]
    assert level == "error"
    assert reason in text


@pytest.mark.parametrize(
    ("cuda", "release", "gpu", "level", "words"),
    [
        ("12.6", "12.6", "Big, 9.0", "ok", "release 12.6; Big (sm_90)"),
        ("12.6", "11.2", "Big, 9.0", "error", "11.8 or newer"),
        ("12.6", "12.6", "Old, 6.1", "warning", "sm_75 or newer"),
        ("12.6", "12.6", "", "warning", "driver"),
        ("False", "12.6", "Big, 9.0", "warning", "paddlepaddle-gpu"),
    ],
)
def test_cuda(machine, examine, cuda, release, gpu, level, words):
    machine.paddle(cuda)
    machine.tool("nvcc", f"echo 'Cuda compilation tools, release {release}, V1'")
    machine.tool("nvidia-smi", f"echo '{gpu}'")
    found = examine()["CUDA"]
    assert found[0] == level
    assert words in found[1]


def test_old_cpu_and_no_shared_memory_are_warnings(machine, examine):
    (machine.root / "cpuinfo").write_text("flags : sse2 avx\n")
    (machine.root / "shm").rmdir()
    rows = examine()
    assert rows["Vector level"][0] == rows["Shared memory"][0] == "warning"
    assert "--shm-size" in rows["Shared memory"][1]


def test_cache_that_cannot_hold_a_build(machine, examine):
    (machine.root / "cache").touch()
    level, text = examine()["Registered ops"]
    assert level == "error"
    assert "PADDLE_EXT_CACHE" in text


def test_damaged_build(machine, examine):
    build = machine.root / "cache" / build_key(find_paddle())
    build.mkdir(parents=True)
    (build / "_native.so").write_text("not a library")
    level, text = examine()["Registered ops"]
    assert level == "error"
    assert f"Delete {build}" in text


@pytest.mark.slow
def test_real_build_registers_every_op_of_the_spec(examine):
    ensure_built()
    rows = examine()
    assert rows["Self-check"][0] == "ok"
    level, text = rows["Registered ops"]
    library = load_library([ROOT / "ops.yaml"])
    declared = sorted(f"ext_{op.name}" for op in (*library.ops, *library.in_place_forms))
    assert (level, text.rpartition(": ")[2].split(", ")) == ("ok", declared)
