"""The script for machines with a GPU, with the emulator in the GPU's place."""

import importlib
import os
import re
import subprocess
import sys

import pytest
from support import ROOT, gpu_build

FEW_CASES = "zero_weights or in_place_forms or agree_on_missing or by_our_kernels"


@pytest.fixture
def check(work, tmp_path):
    def check(sanitizer_script, *arguments):
        sanitizer = tmp_path / "compute-sanitizer"
        sanitizer.write_text(f"#!/bin/sh\n{sanitizer_script}\n")
        sanitizer.chmod(0o755)
        environment = {**os.environ, "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
        environment["CUDA_VISIBLE_DEVICES"] = ""
        command = [sys.executable, ROOT / "tools" / "check_gpu.py", "--build", work, *arguments]
        command += ["--results", tmp_path / "results.md"]
        result = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=500
        )
        return result.returncode, result.stdout + result.stderr

    gpu_build.build(work, "plain")
    return check


def test_every_check_runs_and_is_recorded(check, tmp_path):
    log = tmp_path / "tools"
    script = f'echo "$1" >> {log}; while [ "${{1#--}}" != "$1" ]; do shift; done; exec "$@"'
    stages = ["smoke", "timings", "cases", "memcheck", "racecheck", "synccheck"]
    status, output = check(script, "--emulator", "-k", FEW_CASES, *stages)
    assert status == 0, output
    assert log.read_text().split() == [f"--tool={t}check" for t in ("mem", "race", "sync")]
    assert "3 passed" in output
    assert "emulator: these times say nothing about a GPU" in output
    results = (tmp_path / "results.md").read_text()
    assert results.startswith("# 1 x emulated GPU")
    assert re.findall(r"^(\w+): passed", results, re.MULTILINE) == stages
    for kernel in ("LAMB, bfloat16", "rms_norm backward", "pack_mask", "two_shot"):
        assert f"| {kernel}" in results


def test_a_finding_of_the_sanitizer_fails_the_check_and_later_stages_run(check):
    status, output = check("exit 1", "--emulator", "-k", "zero_weights", "memcheck", "smoke")
    assert status == 1
    assert "memcheck: FAILED" in output
    assert "smoke: passed" in output


def test_a_sweep_times_a_build_with_other_shapes(check, work):
    status, output = check("exit 0", "--emulator", "-k", "ElementPacks2", "sweep")
    assert status == 0, output
    assert "| Kernel | plain | ElementPacks2 |" in output
    assert re.search(r"\| pack_mask \| \d+% \| \d+% \|", output)
    usual, varied = (work / "out" / build / "harness.so" for build in ("plain", "ElementPacks2"))
    assert usual.read_bytes() != varied.read_bytes()


def test_every_variant_names_shapes_and_sources_that_exist(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    sweep = importlib.import_module("gpu_sweep")
    lines = sweep.write_script(tmp_path, "gpu", sweep.VARIANTS).read_text().splitlines()
    assert len(set(lines)) == len(sweep.VARIANTS)
    assert all(".cu]]" in line for line in lines)
    usual = (sweep.KERNELS / "shapes.h").read_text()
    for variant in sweep.VARIANTS:
        assert all(f"k{name} = {value};" not in usual for name, value in variant.values.items())


def test_without_a_gpu_it_says_so(check):
    status, output = check("exit 0")
    assert status == 1
    assert "CUDA failed to count the GPUs" in output
    assert "## smoke" not in output
