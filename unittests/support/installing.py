"""Our wheel, and a user who has installed it and has no checkout."""

import os
import subprocess
import sys
import tarfile
import venv
from pathlib import Path

from filelock import FileLock

from paddle_ext_codegen.builder import ensure_built
from support import ROOT
from support.manual import TUTORIAL, blocks


def python(script, cwd, path=(), **environment):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, path)), **environment}
    return subprocess.Popen(
        [sys.executable, "-c", script],
        cwd=cwd,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, status=0):
    output, _ = process.communicate(timeout=1000)
    assert process.returncode == status, output
    return output


def build_wheel(folder, paddle_visible):
    """From an sdist, so that both are tested."""
    backend = "from setuptools import build_meta; build_meta.build_{}({!r})"
    with FileLock(ROOT / "build" / "sdist.lock"):  # setuptools works in the checkout
        finish(python(backend.format("sdist", str(folder)), ROOT))
    with tarfile.open(next(folder.glob("*.tar.gz"))) as sdist:
        sdist.extractall(folder / "sdist", filter="data")
    hide = "" if paddle_visible else "import sys; sys.modules['paddle'] = None; "
    finish(python(hide + backend.format("wheel", str(folder)), next((folder / "sdist").iterdir())))
    wheel = next(folder.glob("*.whl"))
    assert wheel.name.endswith("none-any.whl") != paddle_visible
    return wheel


class User:
    """Has a virtual environment with our wheel, and a cache that holds only paddle_ext's build."""

    def __init__(self, folder, wheel):
        self.home, self.cache, self.venv = (folder / n for n in ("my work", "the cache", "venv"))
        self.home.mkdir()
        self.cache.mkdir()
        (self.cache / ensure_built().name).symlink_to(ensure_built())
        venv.create(self.venv, symlinks=True)
        # Paddle and the tools are borrowed. This runs none of their folder's own .pth files, which
        # lead to the checkout.
        self.site = next(self.venv.glob("lib/*/site-packages"))
        borrowed = [entry for entry in sys.path if Path(entry).name == "site-packages"]
        (self.site / "~borrowed.pth").write_text("\n".join(borrowed))
        for tool in ("pip", "pytest", "mypy"):
            (self.venv / "bin" / tool).write_text(f'#!/bin/sh\nexec python -m {tool} "$@"\n')
            (self.venv / "bin" / tool).chmod(0o755)
        self.shell(f"pip install --no-deps --no-index --no-compile --ignore-installed '{wheel}'")

    def shell(self, commands, status=0):
        return self._run(["bash", "-euc", commands], status)

    def python(self, script, status=0):
        """From a file, where to_static can read it."""
        (self.home / "script.py").write_text(script)
        return self._run(["python", "script.py"], status)

    def _run(self, command, status):
        environment = {
            **os.environ,
            "PATH": f"{self.venv / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": "",
            "PADDLE_EXT_CACHE": str(self.cache),
        }
        process = subprocess.Popen(
            command,
            cwd=self.home,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        return finish(process, status)


def write_tutorial_files(folder):
    for block in blocks(TUTORIAL):
        if block.path:
            (folder / block.path).write_text(block.text)
