"""Finds Paddle and the tools that a build needs, without importing Paddle."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path


class BuildError(ImportError):
    """paddle_ext cannot be built here. The message says what to install or change."""


@dataclass(frozen=True)
class Paddle:
    root: Path
    version: str
    build_id: str
    with_gpu: bool  # whether our build for it has the GPU kernels

    @property
    def major(self) -> int:
        """A build from source calls itself 0.0.0."""
        return 2 if self.version.startswith("2.") else 3


def find_paddle() -> Paddle:
    spec = importlib.util.find_spec("paddle")
    root = Path(spec.origin).parent if spec and spec.origin else None
    if root is None or not (root / "version" / "__init__.py").is_file():
        raise BuildError(
            "paddle_ext needs PaddlePaddle, which is not installed. Install it with "
            "`pip install paddlepaddle==3.3.1`, or install a paddlepaddle-gpu 3.x build."
        )
    if sys.platform != "linux":
        raise BuildError(f"paddle_ext runs on Linux only, and this is {sys.platform}.")
    description = (root / "version" / "__init__.py").read_text(encoding="utf-8")
    facts = dict(re.findall(r"^(\w+)\s*=\s*'([^']*)'", description, re.MULTILINE))
    version = facts.get("full_version", "unknown")
    if version.startswith(("1.", "2.")) and not version.startswith("2.6."):
        raise BuildError(
            f"paddle_ext needs PaddlePaddle 3 or 2.6, but {root} is version {version}. Install "
            "`paddlepaddle==3.3.1`, or paddlepaddle-gpu 3.x from Paddle's own package index."
        )
    with_gpu = facts.get("cuda_version", "False") != "False" and _wants_gpu()
    return Paddle(root, version, _build_id(root, f"{description}{with_gpu and _gpus()}"), with_gpu)


def _gpus() -> str:
    """What decides the architectures to build for. Hosts that share a cache may differ in it."""
    files = Path("/proc/driver/nvidia/gpus").glob("*/information")
    models = {line for file in files for line in file.read_text().splitlines() if "Model" in line}
    return os.environ.get("CUDAARCHS") or repr(sorted(models))


def _wants_gpu() -> bool:
    choice = os.environ.get("PADDLE_EXT_GPU") or "1"
    if choice not in ("0", "1"):
        raise BuildError(f"PADDLE_EXT_GPU must be 0 or 1, got '{choice}'.")
    return choice == "1"


def _build_id(root: Path, description: str) -> str:
    """Wheels of one version differ by their options, so the libraries themselves count too."""
    digest = hashlib.sha256(description.encode())
    for library in sorted([*root.glob("base/libpaddle.so"), *root.glob("libs/libphi*.so")]):
        with library.open("rb") as file:
            # The first page holds the linker's hash of the whole library.
            digest.update(file.read(4096) + str(library.stat().st_size).encode())
    return digest.hexdigest()


def find_compiler() -> str:
    """The command in CXX, or else the first C++ compiler on PATH."""
    if chosen := os.environ.get("CXX", "").strip():
        if shutil.which(shlex.split(chosen)[0]) is None:
            raise BuildError(
                f"paddle_ext needs a C++ compiler, but CXX names '{chosen}', which is not "
                "installed. Install it, or unset CXX and install g++."
            )
        return chosen
    for name in ("g++", "c++", "clang++"):
        if shutil.which(name):
            return name
    raise BuildError(
        "paddle_ext must be compiled for your Paddle, but no C++ compiler was found. Install one "
        "(`apt install g++` or `dnf install gcc-c++`), or name yours in CXX."
    )


def find_nvcc() -> str:
    """The command in CUDACXX, or else the nvcc of CUDA_HOME, of PATH or of the usual place."""
    homes = [os.environ[name] for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    usual = [*(f"{home}/bin/nvcc" for home in homes), "nvcc", "/usr/local/cuda/bin/nvcc"]
    chosen = os.environ.get("CUDACXX", "").strip()
    for name in [chosen] if chosen else usual:
        if path := shutil.which(shlex.split(name)[0] if chosen else name):
            return chosen or path
    problem = f"CUDACXX names '{chosen}', which is not installed" if chosen else "none was found"
    raise BuildError(
        f"Paddle is a CUDA build, so paddle_ext needs nvcc, but {problem}. Install the CUDA "
        "toolkit, 11.8 or newer, or name its nvcc in CUDACXX. To build only the CPU kernels, set "
        "PADDLE_EXT_GPU=0."
    )


def find_python_headers() -> Path:
    folder = Path(sysconfig.get_path("include"))
    if not (folder / "Python.h").is_file():
        raise BuildError(
            f"paddle_ext needs Python's headers, but {folder} has no Python.h. Install them "
            "(`apt install python3-dev` or `dnf install python3-devel`)."
        )
    return folder


def find_tool(name: str) -> str:
    """cmake or ninja, preferably from the package that pip installed beside us."""
    spec = importlib.util.find_spec(name)
    folders = [sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)]
    if spec and spec.origin:
        folders.insert(0, str(Path(spec.origin).parent / "data" / "bin"))
    if path := shutil.which(name, path=os.pathsep.join(folders)):
        return path
    raise BuildError(f"paddle_ext needs {name} to build. Install it with `pip install {name}`.")
