"""Ships the native sources with the package, and compiles them now if Paddle is visible."""

import shutil
import sys
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.build_py import build_py

sys.path.insert(0, str(Path(__file__).parent))

from codegen.builder import BuildError, build_into, build_key, find_paddle, hints, sources
from codegen.emit import generate

try:
    PADDLE = find_paddle()
except BuildError:
    PADDLE = None  # as in an isolated build: `paddle-ext build` or the first import compiles


class BuildPy(build_py):
    def run(self) -> None:
        super().run()
        stub = hints.from_specs([sources.ROOT / "ops.yaml"], "ext")
        if self.editable_mode:
            generate.write(
                {sources.HINTS.name: stub}, sources.ROOT / "python" / sources.HINTS.parent
            )
            # Editors follow a path, but not the import hook that setuptools installs.
            site = Path(self.get_finalized_command("install").install_lib)
            (site / "paddle_ext.pth").write_text(f"{sources.ROOT / 'python'}\n", "utf-8")
            return  # a checkout compiles at import, whenever its sources have changed
        generate.write({sources.HINTS.name: stub}, Path(self.build_lib, sources.HINTS.parent))
        package = Path(self.build_lib, "paddle_ext_codegen")
        for stale in (sources.SHIPPED, sources.PREBUILT):
            shutil.rmtree(package / stale, ignore_errors=True)
        for name in sources.native_files():
            target = package / sources.SHIPPED / name
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(sources.ROOT / name, target)
        if PADDLE is not None:
            build_into(package / sources.PREBUILT / build_key(PADDLE), PADDLE)


class PlatformDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return PADDLE is not None


GENERATOR = ["paddle_ext_codegen", *(f"paddle_ext_codegen.{p}" for p in find_packages("codegen"))]

setup(
    packages=[*find_packages("python"), *GENERATOR],
    cmdclass={"build_py": BuildPy},
    distclass=PlatformDistribution,
)
