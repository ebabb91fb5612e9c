"""The sources that a build needs, in a checkout or inside the installed package."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from pathlib import Path

GENERATOR = Path(__file__).resolve().parents[1]
SHIPPED = "sources"  # the folder of the installed package that setup.py copies them to
PREBUILT = "prebuilt"  # and the one that it compiles into, when it can see Paddle
HINTS = Path("paddle_ext/_ext_ops.pyi")
IN_CHECKOUT = not (GENERATOR / SHIPPED).is_dir()
ROOT = GENERATOR.parent if IN_CHECKOUT else GENERATOR / SHIPPED

_NATIVE = ("CMakeLists.txt", "ops.yaml", "cmake", "infermeta", "kernels", "ops", "runtime")
# Whatever else is in the package counts as deciding the generated code, so a new stage does too.
_NOT_GENERATOR = ("builder", "package", "doctor.py", SHIPPED, PREBUILT)
_SUFFIXES = (".cc", ".cu", ".cuh", ".h", ".inl", ".txt", ".cmake", ".yaml", ".py", ".j2")


def _files(path: Path) -> Iterator[Path]:
    candidates = sorted(path.rglob("*")) if path.is_dir() else [path]
    return (file for file in candidates if file.suffix in _SUFFIXES)


def native_files() -> list[Path]:
    """Relative to ROOT."""
    return [file.relative_to(ROOT) for entry in _NATIVE for file in _files(ROOT / entry)]


def generator_files() -> list[Path]:
    """Relative to GENERATOR."""
    entries = (entry for entry in sorted(GENERATOR.iterdir()) if entry.name not in _NOT_GENERATOR)
    return [file.relative_to(GENERATOR) for entry in entries for file in _files(entry)]


def source_digest() -> str:
    """Covers all that a build reads, and is the same for a checkout and a wheel made from it."""
    python = [*generator_files(), Path("builder/cmake.py")]  # which has the build's settings
    digest = hashlib.sha256()
    for root, names in ((ROOT, native_files()), (GENERATOR, python)):
        for name in names:
            digest.update(hashlib.sha256(bytes(name) + b"\0" + (root / name).read_bytes()).digest())
    return digest.hexdigest()
