"""The shared-memory protocol under ThreadSanitizer. Nothing here imports Paddle."""

import os
import platform
import subprocess

import pytest
from support import ROOT, build_folder

from paddle_ext_codegen.builder.environment import find_tool


@pytest.fixture(scope="module")
def run():
    work, cmake = build_folder("protocol"), find_tool("cmake")
    source, ninja = ROOT / "unittests" / "protocol", f"-DCMAKE_MAKE_PROGRAM={find_tool('ninja')}"
    subprocess.run([cmake, "-G", "Ninja", ninja, "-S", source, "-B", work], check=True)
    subprocess.run([cmake, "--build", work], check=True)

    def run(variant, ranks):
        # Older sanitizers cannot start with as much address randomisation as new kernels have.
        command = ["setarch", platform.machine(), "-R", work / variant, str(ranks), "1500"]
        environment = {**os.environ, "TSAN_OPTIONS": "halt_on_error=1"}
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)

    return run


@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
def test_no_race(run, ranks):
    result = run("unchanged", ranks)
    assert (result.returncode, result.stdout, result.stderr) == (0, "checked 1500 calls\n", "")


@pytest.mark.parametrize("bug", ["relaxed_flag", "one_outbox"])
def test_a_planted_bug_is_found(run, bug):
    assert "ThreadSanitizer: data race" in run(bug, 3).stderr
