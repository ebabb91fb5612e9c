"""An interrupted build leaves no process and no partial file. A script stands in for compilers."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from paddle_ext_codegen.builder import cache
from paddle_ext_codegen.cli import main

PROJECT = """cmake_minimum_required(VERSION 3.25)
project(slow NONE)
function(paddle_ext_add_ops)
endfunction()
paddle_ext_add_ops(slow SPECS)
"""
STAGES = {
    "configuring": "execute_process(COMMAND sh $ENV{COMPILER} /dev/null)",
    "compiling": """add_custom_command(OUTPUT half.o COMMAND sh $ENV{COMPILER} half.o)
        add_custom_target(slow ALL DEPENDS half.o)""",
}
COMPILER = 'echo half > "$1"; sleep 300 & touch "$COMPILER.started"; wait'
AS_INSTALLED = """
import pathlib, signal, sys
from paddle_ext_codegen import builder, cli
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
builder.sources.ROOT, builder.sources.IN_CHECKOUT = pathlib.Path.cwd(), False
runtime = builder.cache.cache_root() / builder.build_key(builder.find_paddle())
"""
BUILDS = {
    "import": "import paddle_ext",
    "command": "sys.exit(cli.main(['build']))",
    "package": "runtime.mkdir(parents=True); sys.exit(cli.main(['build', 'slow_ops']))",
}


def processes_of(compiler):
    """Those that the build started, which have its environment. A dead one has none."""

    def environment(process):
        try:
            return (process / "environ").read_bytes().split(b"\0")
        except OSError:
            return []

    mark = f"COMPILER={compiler}".encode()
    return [int(p.name) for p in Path("/proc").glob("[0-9]*") if mark in environment(p)]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("build", "stage", "send", "number"),
    [
        ("import", "compiling", os.killpg, signal.SIGINT),  # as Ctrl-C does
        ("import", "compiling", os.kill, signal.SIGTERM),
        ("import", "configuring", os.kill, signal.SIGKILL),
        ("command", "configuring", os.kill, signal.SIGINT),
        ("command", "compiling", os.killpg, signal.SIGKILL),
        ("package", "compiling", os.killpg, signal.SIGINT),
        ("package", "compiling", os.kill, signal.SIGTERM),
        ("package", "compiling", os.kill, signal.SIGKILL),
    ],
)
def test_nothing_is_left(tmp_path, build, stage, send, number):
    assert main(["new", str(tmp_path / "slow_ops")]) == 0
    for folder in (tmp_path, tmp_path / "slow_ops" / "src" / "slow_ops"):
        (folder / "CMakeLists.txt").write_text(PROJECT + STAGES[stage])
    (tmp_path / "ops.yaml").touch()
    (compiler := tmp_path / "compiler").write_text(COMPILER)
    root = tmp_path / "the cache"
    job = subprocess.Popen(
        [sys.executable, "-c", AS_INSTALLED + BUILDS[build]],
        cwd=tmp_path,
        env={**os.environ, "PADDLE_EXT_CACHE": str(root), "COMPILER": str(compiler)},
        start_new_session=True,
    )
    try:
        wait_until(lambda: (tmp_path / "compiler.started").exists() or job.poll() is not None)
        assert len(processes_of(compiler)) > 3
        assert list(root.glob(".partial-*"))
        send(job.pid, number)
        assert job.wait(60) in (-number, 130)
        if number == signal.SIGINT:  # the prompt comes back only once all is clean
            assert not list(root.glob(".partial-*"))
        wait_until(lambda: not processes_of(compiler))
    finally:
        for pid in processes_of(compiler):
            os.kill(pid, signal.SIGKILL)
    assert not list(root.rglob("half.o"))
    # A package keeps its work folder, from which the next build goes on.
    left = [path for path in root.iterdir() if path.suffix != ".lock" and "-work-" not in path.name]
    assert [list(path.iterdir()) for path in left] == [[]] * (build == "package")  # the runtime


def test_the_next_build_removes_what_a_power_cut_left(tmp_path):
    for name in (".partial-ours-1234/work", ".partial-theirs-1234"):
        (tmp_path / name).mkdir(parents=True)
    cache.build_once(tmp_path / "ours", (tmp_path / "ours").mkdir)
    assert [path.name for path in tmp_path.glob(".partial-*")] == [".partial-theirs-1234"]
