"""How long paddle_ext and a new package of ops take to build, and the package after an edit."""

from __future__ import annotations

import contextlib
import io
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from paddle_ext_codegen.builder import ensure_built, find_paddle, sources
from paddle_ext_codegen.builder.cmake import run_cmake

EDITS = {
    "After an edit to the formula": ("scaled_tanh.yaml", "scale * tanh", "scale + tanh"),
    "After a new default in the spec": ("scaled_tanh.yaml", "1.0f", "2.0f"),
    "After a new attribute type": ("scaled_tanh.yaml", "float scale = 2.0f", "double scale = 2.0"),
}


def _cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


@contextlib.contextmanager
def _timed(label: str) -> Iterator[None]:
    start, start_cpu = time.perf_counter(), _cpu_seconds()
    yield
    wall, cpu = time.perf_counter() - start, _cpu_seconds() - start_cpu
    print(f"{label:<36} {wall:5.1f} s, {cpu:5.1f} s of CPU", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        runtime = ensure_built()
        Path(folder, runtime.name).symlink_to(runtime)
        os.environ.update(PADDLE_EXT_CACHE=folder, CCACHE_DISABLE="1")
        with _timed("paddle_ext itself, from nothing"), contextlib.redirect_stderr(io.StringIO()):
            run_cmake(find_paddle(), sources.ROOT, Path(folder, "clean"))

        def run(label: str, command: str) -> None:
            words = [sys.executable, "-m", "paddle_ext_codegen", command, "my_ops"]
            with _timed(label):
                subprocess.run(words, cwd=folder, capture_output=True, check=True)

        run("paddle-ext new", "new")
        run("The first build", "build")
        with _timed("Its tests"):
            paths = {"PYTHONPATH": str(Path(folder, "my_ops", "src"))}
            command = [sys.executable, "-m", "pytest", "my_ops"]
            subprocess.run(
                command, cwd=folder, env=os.environ | paths, capture_output=True, check=True
            )
        for label, (name, old, new) in EDITS.items():
            file = Path(folder, "my_ops", "src", "my_ops", "ops", name)
            file.write_text(file.read_text().replace(old, new))
            run(label, "build")
        run("With nothing changed", "build")


if __name__ == "__main__":
    main()
