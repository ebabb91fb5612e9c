"""The package as a user gets it: built from an sdist, and run outside the checkout."""

import importlib.metadata
import shutil
import subprocess
import sysconfig
import zipfile

import pytest
from support import ROOT
from support.installing import build_wheel, finish, python

from paddle_ext_codegen.builder import build_key, cache, ensure_built, find_paddle, sources
from paddle_ext_codegen.builder.cmake import run_cmake
from paddle_ext_codegen.builder.environment import find_compiler

pytestmark = pytest.mark.installs

TRAIN = """
import paddle, paddle_ext
layer = paddle.nn.Linear(2, 2)
optimizer = paddle_ext.DistributedFusedLamb(0.5, parameters=layer.parameters())
layer(paddle.ones([2])).sum().backward()
optimizer.step()
assert layer.bias.numpy().round(3).tolist() == [-0.5, -0.5]
print(paddle_ext.__file__, paddle_ext._native.__file__)
"""


def unpack(wheel, folder):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site packages")
    return folder / "site packages"


def test_first_import_compiles_once_for_all_ranks_and_then_needs_no_compiler(tmp_path, wheel):
    site, cache = unpack(wheel, tmp_path), str(tmp_path / "the cache")
    ranks = [python(TRAIN, tmp_path, [site], PADDLE_EXT_CACHE=cache) for _ in range(2)]
    outputs = sorted(map(finish, ranks), key=len)
    assert all(str(site) in output and cache in output for output in outputs)
    assert "waiting for another process" in outputs[0]
    assert "compiling for Paddle" not in outputs[0]
    assert "paddle_ext: [1/" in outputs[1]
    again = finish(python(TRAIN, tmp_path, [site], PADDLE_EXT_CACHE=cache, CXX="no-such-compiler"))
    assert "paddle_ext: " not in again


@pytest.mark.slow
def test_setup_py_compiles_when_it_sees_paddle(tmp_path):
    site = unpack(build_wheel(tmp_path, paddle_visible=True), tmp_path)
    output = finish(
        python(TRAIN, tmp_path, [site], PADDLE_EXT_CACHE=str(tmp_path / "unused"), CXX="none")
    )
    assert "prebuilt" in output
    assert not (tmp_path / "unused").exists()


def fake_paddle(folder, version, library=b"\x7fELF", cuda="False"):
    for name, content in {
        "__init__.py": b"",
        "version/__init__.py": f"full_version = '{version}'\ncuda_version = '{cuda}'".encode(),
        "base/libpaddle.so": library,
    }.items():
        (folder / "paddle" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "paddle" / name).write_bytes(content)
    return folder


def test_binary_for_another_paddle_is_never_loaded(tmp_path):
    assert ensure_built().name == build_key(find_paddle())
    other = fake_paddle(tmp_path, find_paddle().version)
    output = finish(python("import paddle_ext", tmp_path, [other], CXX="no-such-compiler"), 1)
    assert "needs a C++ compiler" in output  # it set out to build another


def test_build_during_which_a_source_changes_is_not_kept(tmp_path, monkeypatch):
    def compile_and_edit(paddle, source, work):
        (work / "out").mkdir(parents=True)
        monkeypatch.setattr(sources, "source_digest", lambda: "edited")

    monkeypatch.setenv("PADDLE_EXT_CACHE", str(tmp_path))
    monkeypatch.setattr(sources, "IN_CHECKOUT", False)  # so that it works in a new folder
    monkeypatch.setattr(cache, "run_cmake", compile_and_edit)
    target = tmp_path / build_key(find_paddle())
    with pytest.raises(ImportError, match="sources changed while they were compiled"):
        ensure_built()
    assert not target.exists()


def test_key_tells_two_builds_of_one_version_apart(tmp_path):
    script = "from paddle_ext_codegen.builder import *; print(build_key(find_paddle()))"
    builds = [fake_paddle(tmp_path / name, "3.3.1", name.encode()) for name in ("cpu", "gpu")]
    assert len({finish(python(script, tmp_path, [build])) for build in builds}) == 2


def test_key_follows_what_is_built_for_the_gpu(tmp_path):
    script = "from paddle_ext_codegen.builder import *; print(build_key(find_paddle()))"
    path = [fake_paddle(tmp_path, "3.3.1", cuda="12.6")]
    choices = [{"CUDAARCHS": "80"}, {"CUDAARCHS": "90"}, {"PADDLE_EXT_GPU": "0"}]
    assert len({finish(python(script, tmp_path, path, **choice)) for choice in choices}) == 3


@pytest.mark.parametrize(
    ("prelude", "environment", "advice"),
    [
        ("sys.modules['paddle'] = None", {}, "pip install paddlepaddle==3.3.1"),
        ("sys.path.insert(0, 'old')", {}, "needs PaddlePaddle 3 or 2.6, but"),
        ("sys.path.insert(0, 'cuda')", {"CUDACXX": "none"}, "PADDLE_EXT_GPU=0"),
        ("", {"PATH": "/nowhere", "CXX": ""}, "apt install g++"),
        ("", {"PADDLE_EXT_CACHE": "/dev/null/cache"}, "Set PADDLE_EXT_CACHE"),
    ],
)
def test_import_error_says_what_to_do(tmp_path, prelude, environment, advice):
    fake_paddle(tmp_path / "old", "2.5.2")
    fake_paddle(tmp_path / "cuda", "3.3.1", cuda="12.6")
    script = f"import sys\n{prelude}\ntry: import paddle_ext\n"
    script += "except ImportError as error: print('ImportError', error)"
    output = finish(python(script, tmp_path, **{"PADDLE_EXT_CACHE": str(tmp_path), **environment}))
    assert "ImportError" in output
    assert advice in output


def test_paddle_is_only_an_extra():
    paddles = [line for line in importlib.metadata.requires("paddle-ext") if "paddlepaddle" in line]
    assert len(paddles) == 2
    assert all("extra ==" in line for line in paddles)


def test_tensors_that_differ_from_their_headers_are_an_import_error(tmp_path):
    """The check is built with one member too many, and put in front of the real one."""
    header = tmp_path / "paddle" / "phi" / "core" / "dense_tensor.inl"
    header.parent.mkdir(parents=True)
    header.write_text('#include_next "paddle/phi/core/dense_tensor.inl"\nchar extra_[16];\n')
    folders = [tmp_path, find_paddle().root / "include", ROOT, ROOT / "runtime" / "compat"]
    folders += [folders[1] / "third_party", sysconfig.get_path("include")]
    build = [find_compiler(), "-std=c++17", "-w", "-fPIC", "-shared", "-o", tmp_path / "check.so"]
    build += [*(f"-I{folder}" for folder in folders), ROOT / "runtime" / "python" / "layouts.cc"]
    libraries = [
        find_paddle().root / "base/libpaddle.so",
        *find_paddle().root.glob("libs/libphi*.so"),
    ]
    subprocess.run([*build, *libraries], check=True)
    script = (
        "import ctypes, paddle; ctypes.CDLL('./check.so', ctypes.RTLD_GLOBAL); import paddle_ext"
    )
    output = finish(python(script, tmp_path), 1)
    assert "ImportError: paddle_ext does not fit this build of Paddle: its tensors take" in output


def test_a_kept_build_folder_outlives_its_compiler(tmp_path, monkeypatch):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.25)\nproject(one CXX)\nadd_library(one one.cc)\n"
    )
    (tmp_path / "one.cc").write_text("int one = 1;\n")
    (compiler := tmp_path / "g++").symlink_to(shutil.which(find_compiler().split()[-1]))
    with monkeypatch.context() as patch:
        patch.setenv("CXX", str(compiler))
        run_cmake(find_paddle(), tmp_path, tmp_path / "work")
    compiler.unlink()
    (tmp_path / "work" / "libone.a").unlink()
    run_cmake(find_paddle(), tmp_path, tmp_path / "work")
    assert (tmp_path / "work" / "libone.a").exists()
