"""A build links whichever libraries the installed wheel keeps Paddle's code in."""

import re
import shlex
import subprocess
from pathlib import Path

from paddle_ext_codegen.builder.cmake import run_cmake
from paddle_ext_codegen.builder.environment import Paddle, find_compiler

# Laid out as a CUDA wheel: each library's namespace, and what it loads.
WHEEL = {
    "libs/libcommon.so": ("common", []),
    "libs/libdnnl.so.3": ("dnnl", []),
    "libs/libplugin.so": ("phi::unloaded", []),
    "libs/libphi_core.so": ("phi", ["libcommon.so", "libdnnl.so.3"]),
    "libs/libphi_gpu.so": ("phi::gpu", ["libphi_core.so"]),
    "libs/libphi.so": ("stub", ["libphi_core.so", "libphi_gpu.so"]),
    "libs/libpir.so": ("pir", ["libcommon.so"]),
    "libs/libcinnapi.so": ("cinn", ["libpir.so"]),
    "base/libpaddle.so": ("paddle", ["libphi.so", "libcinnapi.so", "libpir.so", "libdnnl.so.3"]),
}
USED = ["paddle", "common", "phi", "phi::gpu", "pir", "cinn"]
PROJECT = """
cmake_minimum_required(VERSION 3.25)
project(user CXX)
include(PaddleExt)
add_library(user MODULE user.cc)
target_link_libraries(user PRIVATE paddle)
target_link_options(user PRIVATE -Wl,--no-undefined)
"""


def test_a_wheel_with_pir_and_cinn_in_libraries_of_their_own(tmp_path: Path) -> None:
    root = tmp_path / "site packages" / "paddle"
    for file, (namespace, loaded) in WHEEL.items():
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        command = [*shlex.split(find_compiler()), "-shared", "-fPIC", "-o", root / file]
        command += [f"-Wl,-soname,{Path(file).name},--no-as-needed", "-xc++", "-", "-xnone"]
        command += [root / "libs" / name for name in loaded]
        subprocess.run(
            command, input=f"namespace {namespace} {{ void F() {{}} }}".encode(), check=True
        )
    declarations = "".join(f"namespace {name} {{ void F(); }}\n" for name in USED)
    calls = "".join(f"{name}::F();" for name in USED)
    (tmp_path / "user.cc").write_text(f"{declarations}void Use() {{ {calls} }}\n")
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)

    run_cmake(Paddle(root, "3.3.1", "imitated", with_gpu=False), tmp_path, tmp_path / "work")

    built = tmp_path / "work" / "out" / "libuser.so"
    needed = re.findall(
        r"NEEDED.*\[(.*)\]", subprocess.check_output(["readelf", "-d", built], text=True)
    )
    own = [name for name in needed if name in {Path(file).name for file in WHEEL}]
    order = ["paddle", "cinnapi", "pir", "phi_core", "phi_gpu", "common"]
    assert own == [f"lib{name}.so" for name in order]
