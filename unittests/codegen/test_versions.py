"""Each way of installing, into a new environment, on the oldest and newest Python and Paddle."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, files_of_tests

pytestmark = pytest.mark.slow

# What leans on Paddle's internals most. The rest is the same code on every version.
ON_EVERY_VERSION = "autograd generated_ops optimizer checkpoint translation norms fuse_norms"


def find_python(version):
    managed = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"), "versions")
    for python in [*managed.glob(f"{version}.*/bin/python"), shutil.which(f"python{version}")]:
        if python and subprocess.run([python, "-V"], capture_output=True).returncode == 0:
            return python
    return pytest.skip(f"needs Python {version}")


@pytest.fixture(scope="module")
def sources(wheel, tmp_path_factory):
    """The repository is made from the sdist, so that it has uncommitted changes too."""
    repository = tmp_path_factory.mktemp("git") / "paddle_ext"
    shutil.unpack_archive(sdist := next(wheel.parent.glob("*.tar.gz")), repository.parent)
    next(repository.parent.iterdir()).rename(repository)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
        subprocess.run(["git", *step], cwd=repository, check=True, capture_output=True)
    return [wheel, sdist, f"git+{repository.as_uri()}"]


@pytest.mark.parametrize(
    ("installer", "version", "paddle"), [("pip", "3.10", "3.0.0"), ("uv", "3.13", "3.3.1")]
)
def test_install_and_train(sources, tmp_path, installer, version, paddle):
    python = tmp_path / "venv" / "bin" / "python"
    environment = {**os.environ, "PADDLE_EXT_CACHE": str(tmp_path / "cache"), "PYTHONPATH": ""}

    def run(*command):
        command = list(map(str, command))
        subprocess.run(command, cwd=tmp_path, env=environment, timeout=1500, check=True)

    def manage(verb, *arguments):
        if installer == "uv":
            run(sys.executable, "-m", "uv", "pip", verb, "-q", "--python", python, *arguments)
        else:
            run(python, "-m", "pip", verb, "-q", *["-y"] * (verb == "uninstall"), *arguments)

    run(find_python(version), "-m", "venv", tmp_path / "venv")
    tools = ["setuptools", "tqdm", "pytest", "hypothesis", "safetensors"]
    manage("install", f"paddlepaddle=={paddle}", *tools)
    for folder in ("examples", "unittests", "cmake", "runtime", "kernels"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for source in sources:
        manage("uninstall", "paddle-ext")
        manage("install", source)
        run(python, "examples/train_gpt.py", "--steps", "20")
    assert len(list((tmp_path / "cache").glob("*/_native.so"))) == 1  # they have the same sources
    files = [f"unittests/{file}" for file in files_of_tests(ON_EVERY_VERSION)]
    run(python, "-m", "pytest", "-q", "--tb=short", "--disable-warnings", "-m", "not slow", *files)
