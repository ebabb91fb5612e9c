"""A user's package of ops: where its sources are, and its build for the installed Paddle."""

from __future__ import annotations

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from . import cache, hints, symbols
from .cmake import run_cmake
from .environment import BuildError, Paddle, find_paddle

if TYPE_CHECKING:
    from .kernel_source import KernelSource

_CMAKE_FILE = "CMakeLists.txt"
_CUSTOM_OPS = "custom_ops.txt"  # in a build, the names that its sources give to PD_BUILD_OP
_ADD_OPS = re.compile(r"^\s*paddle_ext_add_ops\s*\(\s*([a-z][a-z0-9_]*)\s", re.MULTILINE)


@dataclass(frozen=True)
class Package:
    folder: Path  # of the Python package
    prefix: str

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def ops(self) -> Path:
        return self.folder / "ops"

    @property
    def stub(self) -> Path:
        return self.folder / "_ops.pyi"

    def specs(self) -> list[Path]:
        specs = sorted(file for file in self.ops.glob("*.yaml") if not file.name.startswith("."))
        if not specs and not any(b"PD_BUILD_" in data for data in self.sources().values()):
            raise BuildError(f"{self.ops} has no *.yaml. Start an op with `paddle-ext add`.")
        return specs

    def sources(self) -> dict[Path, bytes]:
        """All that a build may read, relative to the folder. Editors' hidden files are not."""
        files = (file for file in sorted(self.ops.rglob("*")) if file.is_file())
        names = (file.relative_to(self.folder) for file in (self.folder / _CMAKE_FILE, *files))
        return {
            name: (self.folder / name).read_bytes()
            for name in names
            if not any(part.startswith(".") for part in name.parts)
        }


def package_in(folder: Path) -> Package | None:
    if not ((folder / _CMAKE_FILE).is_file() and (folder / "__init__.py").is_file()):
        return None
    prefixes = _ADD_OPS.findall((folder / _CMAKE_FILE).read_text("utf-8-sig", "replace"))
    if len(prefixes) != 1:
        raise BuildError(
            f"{folder / _CMAKE_FILE} does not name the package's prefix. It needs exactly one "
            "`paddle_ext_add_ops(PREFIX ...)`, with a lower-case identifier as PREFIX."
        )
    return Package(folder, prefixes[0])


def find_package(folder: Path) -> Package:
    """Given the project's folder, or the Python package's."""
    folder = folder.resolve()
    found = [p for p in map(package_in, [folder, *sorted(folder.glob("src/*"))]) if p is not None]
    if len(found) > 1:
        raise BuildError(f"{folder} has several packages of ops. Name one, as {found[0].folder}.")
    if not found:
        raise BuildError(
            f"{folder} is not a package of ops. Name a folder that `paddle-ext new` made."
        )
    return found[0]


def package_key(package: Package, files: dict[Path, bytes], paddle: Paddle) -> str:
    digests = [(name.as_posix(), hashlib.sha256(data).hexdigest()) for name, data in files.items()]
    return f"{package.name}-{cache.short_hash(cache.build_key(paddle), digests)}"


def ensure_package_built(package: Package) -> Path:
    """The package's generated module, beside its library. Both are compiled now if need be."""
    paddle, files = find_paddle(), package.sources()
    target = cache.cache_root() / package_key(package, files, paddle)
    if not target.is_dir():
        kernels = _checked_kernels(package, files)
        runtime = cache.ensure_built()
        cache.build_once(target, lambda: _build(package, files, kernels, paddle, runtime, target))
    module = target / f"_{package.prefix}_ops.py"
    hints.refresh(package.stub, module, custom_ops_of(module))
    return module


def custom_ops_of(built_module: Path) -> list[str]:
    listed = built_module.with_name(_CUSTOM_OPS)
    return listed.read_text("utf-8").split() if listed.exists() else []


def _checked_kernels(package: Package, files: dict[Path, bytes]) -> KernelSource:
    """Before CMake starts, and with no CMake noise around the messages."""
    from ..check.library import load_library
    from ..spec.errors import SpecError
    from .kernel_source import KernelSource

    try:
        library = load_library(package.specs())
    except SpecError as failure:
        raise BuildError(f"the specs of {package.name} have mistakes:\n{failure}") from None
    in_place = {package.folder / name: data for name, data in files.items()}
    kernels = KernelSource(library, in_place, package.prefix)
    kernels.check_order()
    return kernels


def _build(
    package: Package,
    files: dict[Path, bytes],
    kernels: KernelSource,
    paddle: Paddle,
    runtime: Path,
    target: Path,
) -> None:
    cache.announce(f"compiling {package.name} for Paddle {paddle.version}")
    identity = cache.tree_identity(paddle, runtime, package.prefix, os.environ.get("CUDACXX"))
    work = cache.cache_root() / f"{package.name}-work-{identity}"
    source = work / "source"

    def in_users_paths(message: str) -> str:
        # ccache may have made them relative.
        copies = rf"{re.escape(str(source))}/|(?<![\w/]){source.name}/"
        return re.sub(copies, lambda _: f"{package.folder}/", message)

    def compile_copy(work: Path) -> None:
        _mirror(files, source)
        settings = {"PADDLE_EXT_RUNTIME": runtime}
        try:
            warnings = run_cmake(paddle, source, work, settings, name=package.name)
        except BuildError as failure:
            log = in_users_paths(str(failure))
            raise BuildError("\n".join([log, *kernels.explain(log)])) from None
        for warning in dict.fromkeys(warnings):
            cache.announce(in_users_paths(warning))
        symbols.check_infer_meta(work, package.prefix)
        custom = symbols.custom_ops(work / "out" / f"lib{package.prefix}_ops.so")
        (work / "out" / _CUSTOM_OPS).write_text("\n".join(custom), "utf-8")

    cache.publish(target, work, compile_copy)


def _mirror(files: dict[Path, bytes], folder: Path) -> None:
    """A file's time then tells when its content changed, which an installer's times do not."""
    for file in list(folder.rglob("*")):
        if file.is_file() and files.get(file.relative_to(folder)) != file.read_bytes():
            file.unlink()
    for name, data in files.items():
        if not (file := folder / name).exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)
