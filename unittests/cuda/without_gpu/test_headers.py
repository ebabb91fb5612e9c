"""Our own declarations of a CUDA Paddle and of NCCL, against their real headers."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest
from support import ROOT, build_folder
from support.gpu_build import require_program

from paddle_ext_codegen.builder import find_paddle
from paddle_ext_codegen.builder.environment import find_compiler

WHEELS = [
    "nvidia-cublas~=13.0.0",
    "nvidia-cudnn-cu13~=9.13.0",
    "nvidia-cufft~=12.0.0",
    "nvidia-curand~=10.4.0",
    "nvidia-cusolver~=12.0.0",
    "nvidia-cusparse~=12.6.0",
    "nvidia-nccl-cu13~=2.28.0",
]


@pytest.fixture(scope="module")
def nvidia_headers():
    """All that is kept of the wheels."""
    folder = build_folder("nvidia-headers", WHEELS)
    if not folder.is_dir():
        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--no-cache-dir"]
            subprocess.run([*pip, "-d", scratch, *WHEELS], check=True)
            for wheel in map(zipfile.ZipFile, Path(scratch).glob("*.whl")):
                wheel.extractall(Path(scratch, "out"), [n for n in wheel.namelist() if ".h" in n])
            Path(scratch, "out").rename(folder)
    toolkit = Path(require_program("nvcc")).resolve().parents[1]
    toolkit = toolkit if (toolkit / "include" / "cuda.h").exists() else Path("/usr/local/cuda")
    return [toolkit / "include", toolkit / "include" / "cccl", *folder.glob("nvidia/*/include")]


def symbols_wanted_from_paddle(source, folders, flags, output):
    paddle = find_paddle().root / "include"
    folders = [paddle, paddle / "third_party", ROOT / "runtime" / "compat", *folders]
    command = [find_compiler(), "-std=c++17", "-c", "-w", "-DPADDLE_EXT_WITH_GPU", f"-I{ROOT}"]
    command += [*(f"-isystem{folder}" for folder in folders), *flags, source, "-o", output]
    subprocess.run(command, cwd=ROOT, check=True)
    symbols = subprocess.check_output(["nm", "-uC", "-j", output], text=True).splitlines()
    return {symbol for symbol in symbols if symbol.startswith("phi::")}


@pytest.mark.parametrize(
    ("source", "symbol"),
    [
        ("runtime/gpu/gpu_device.cc", "phi::GPUContext::stream() const"),
        ("runtime/gpu/nccl.cc", "phi::dynload::GetNCCLDsoHandle()"),
        ("runtime/device/places.cc", "phi::backends::gpu::SetDeviceId(int)"),
    ],
)
def test_the_binding_needs_the_same_either_way(nvidia_headers, tmp_path, source, symbol):
    ours, real = (
        symbols_wanted_from_paddle(source, nvidia_headers, flags, tmp_path / "binding.o")
        for flags in ([], ["-DPADDLE_WITH_CUDA", "-DPADDLE_WITH_NCCL"])
    )
    assert symbol in ours
    assert ours == real


def test_our_declarations_of_nccl_agree_with_its_header(nvidia_headers: list[Path]) -> None:
    command = [find_compiler(), "-std=c++17", "-fsyntax-only", "-include", "nccl.h", f"-I{ROOT}"]
    command += [*(f"-isystem{folder}" for folder in nvidia_headers), "kernels/gpu/comm/nccl.cc"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
