"""The script for machines with a GPU, with the emulator in the GPU's place."""

import os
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
        result = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=500
        )
        return result.returncode, result.stdout + result.stderr

    gpu_build.build(work, "plain")
    return check


def test_every_stage_runs(check, tmp_path):
    log = tmp_path / "tools"
    script = f'echo "$1" >> {log}; while [ "${{1#--}}" != "$1" ]; do shift; done; exec "$@"'
    status, output = check(script, "--emulator", "-k", FEW_CASES)
    assert status == 0, output
    assert log.read_text().split() == [f"--tool={t}check" for t in ("mem", "race", "sync")]
    assert "3 passed" in output
    for line in ("copy", "paddle_ext, float32", "paddle_ext, bfloat16", "two_shot"):
        assert line in output
    assert "emulator: these times say nothing about a GPU" in output


def test_a_finding_of_the_sanitizer_fails_the_check(check):
    status, output = check("exit 1", "--emulator", "-k", "zero_weights")
    assert status == 1
    assert "memcheck: FAILED" in output
    assert "benchmarks: passed" in output


def test_without_a_gpu_it_says_so(check):
    status, output = check("exit 0")
    assert status == 1
    assert "CUDA failed to count the GPUs" in output
    assert "cases" not in output
