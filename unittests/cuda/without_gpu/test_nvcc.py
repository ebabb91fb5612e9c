"""What nvcc makes of the kernels. The build itself fails on a warning, a spill or local memory."""

import collections
import os
import re
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import build_folder, gpu_build

WHEELS = Path(sysconfig.get_path("purelib"), "nvidia", "cu13", "bin")
# Those that pass over whole tensors.
STREAMING = [
    "Pack",
    "Elements",
    "Fill",
    "Rows",
    "Softmax",
    "Summary",
    "Accumulate",
    "Square",
    "Prepare",
    "Moments",
    "Weights",
    "OneShot",
    "TwoShot",
    "Combine",
    "NormForward",
    "NormBackward",
    "PackMask",
    "UnpackMask",
]


def cuobjdump(*arguments):
    tools = [gpu_build.require_program(name, WHEELS) for name in ("cuobjdump", "nvdisasm")]
    environment = {**os.environ, "NVDISASM_PATH": str(Path(tools[1]).parent)}
    return subprocess.check_output([tools[0], *arguments], env=environment, text=True)


@pytest.fixture(scope="module", params=["75_and_90", pytest.param("all", marks=pytest.mark.slow)])
def gpus(request):
    return request.param


@pytest.fixture(scope="module")
def library(work, gpus):
    if gpus == "all":
        work = build_folder("cuda_all")
        gpu_build.configure(work, WITH_NVCC=True, REFUSE_SPILLS=True, PADDLE_EXT_GPUS="all")
    gpu_build.build(work, "gpu")
    return work / "kernels_gpu" / "libpaddle_ext_gpu.a"


@pytest.fixture(scope="module")
def architectures(library):
    return sorted(set(map(int, re.findall(r"sm_(\d+)", cuobjdump("--list-elf", library)))))


@pytest.fixture(scope="module")
def kernels(library, architectures):
    """For each name, the instructions of each instantiation on each architecture."""
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        listings = pool.map(lambda a: cuobjdump("-sass", f"-arch=sm_{a}", library), architectures)
    found = collections.defaultdict(list)
    for listing in listings:
        for function in listing.split("Function : ")[1:]:
            name = re.match(r"\S*?\d([A-Z][A-Za-z]+)Kernel", function)[1]
            name = "Fill" if "8Constant" in function.partition("\n")[0] else name
            name = "Summary" if re.match(r"\S*SummaryOfRowI\S*?Lb[01]ELb0E", function) else name
            found[name].append(set(re.findall(r"\*/\s+(?:@\S+ )?([A-Z][\w.]*)", function)))
    assert all(len(copies) % len(architectures) == 0 for copies in found.values())
    return dict(found)


def having(instructions, pattern):
    return [name for name in instructions if re.match(pattern, name)]


def test_every_architecture_is_built(library, architectures, gpus):
    nvcc = os.environ.get("CUDACXX") or gpu_build.require_program("nvcc")
    known = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
    wanted = (75, 80, 86, 89, 90, 100, 120) if gpus == "all" else (75, 90)
    assert architectures == [a for a in wanted if f"sm_{a}" in known]
    assert f"sm_{architectures[-1]}.ptx" in cuobjdump("--list-ptx", library)


@pytest.mark.parametrize("name", STREAMING)
def test_loads_and_stores_are_128_bits_wide(kernels, name):
    for instructions in kernels[name]:
        assert name in ("Fill", "UnpackMask") or having(instructions, r"LDG\..*128")
        assert name in ("Square", "PackMask", "Summary") or having(instructions, r"STG\..*128")


def test_no_kernel_uses_local_memory_or_adds_atomically(kernels):
    assert len(kernels) > len(STREAMING)
    for name, copies in kernels.items():
        for instructions in copies:
            assert not having(instructions, r"(LDL|STL|ATOM[GS]?|REDG?)(\.|$)"), name


@pytest.mark.parametrize("name", ["OneShot", "TwoShot", "Meet"])
def test_flags_have_system_scope_and_no_load_bypasses_coherence(kernels, name):
    for instructions in kernels[name]:
        assert having(instructions, r"MEMBAR\..*SYS")
        assert having(instructions, r"STG?\..*64.*STRONG\.SYS")
        assert having(instructions, r"LDG?\..*64.*STRONG\.SYS")
        assert not having(instructions, r"LDG\..*CONSTANT")


def test_a_gpu_that_is_too_old_is_refused_with_a_way_out(tmp_path):
    with pytest.raises(RuntimeError, match=r"(?s)got\s+sm_70.*PADDLE_EXT_GPU=0"):
        gpu_build.configure(tmp_path, WITH_NVCC=True, PADDLE_EXT_GPUS="70")
