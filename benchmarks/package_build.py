"""How long paddle_ext and a new package of ops take to build, and the package after an edit."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EDITS = {
    "After an edit to a kernel": ("scaled_tanh.cc", "scale * std::tanh", "scale + std::tanh"),
    "After a new default in the spec": ("scaled_tanh.yaml", "1.0f", "2.0f"),
    "After a new dtype list in the spec": ("scaled_tanh.yaml", "float32, float64", "float64"),
}


def _cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "PADDLE_EXT_CACHE": folder, "CCACHE_DISABLE": "1"}

        def run(label: str, *command: str) -> None:
            start, start_cpu = time.perf_counter(), _cpu_seconds()
            words = [sys.executable, "-m", "paddle_ext_codegen", *command]
            subprocess.run(words, cwd=folder, env=environment, capture_output=True, check=True)
            wall, cpu = time.perf_counter() - start, _cpu_seconds() - start_cpu
            print(f"{label:<36} {wall:5.1f} s, {cpu:5.1f} s of CPU", flush=True)

        run("paddle_ext itself, from nothing", "build")
        run("paddle-ext new", "new", "my_ops")
        run("The first build", "build", "my_ops")
        for label, (name, old, new) in EDITS.items():
            file = Path(folder, "my_ops", "src", "my_ops", "ops", name)
            file.write_text(file.read_text().replace(old, new))
            run(label, "build", "my_ops")
        run("With nothing changed", "build", "my_ops")


if __name__ == "__main__":
    main()
