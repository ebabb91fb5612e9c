"""The vector functions against NumPy's in a wider type. Nothing here imports Paddle."""

import math
import platform
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, build_folder

EXACT = {
    "exp": lambda x, y: np.exp(x),
    "log": lambda x, y: np.log(x),
    "log1p": lambda x, y: np.log1p(x),
    "tanh": lambda x, y: np.tanh(x),
    "sigmoid": lambda x, y: np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x))),
    "erf": lambda x, y: np.vectorize(math.erf)(x.astype("float64")),
    "sin": lambda x, y: np.sin(x),
    "cos": lambda x, y: np.cos(x),
    "pow": np.power,
}
WIDER = {"float32": np.float64, "float64": np.longdouble}


def build(level, *flags, compiler="g++"):
    program = build_folder("vector-math") / level
    program.parent.mkdir(parents=True, exist_ok=True)
    options = ["-std=c++17", "-O2", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror", f"-I{ROOT}"]
    source = ROOT / "unittests" / "vector_math" / "functions.cc"
    subprocess.run([compiler, *options, *flags, source, "-o", program], check=True)
    return program


def has(flag):
    return platform.machine() == "x86_64" and flag in Path("/proc/cpuinfo").read_text().split()


@pytest.fixture(scope="module")
def program():
    return build("usual", *["-mavx2", "-mf16c"] * has("avx2"))


@pytest.fixture(scope="module")
def fused():
    return build("fused", "-DPADDLE_EXT_FUSED_MATH", *["-mavx2", "-mf16c", "-mfma"] * has("avx2"))


def arguments(dtype):
    """Every pair of edges, any bits at all, and numbers of the sizes that models have."""
    random, limits, count = np.random.default_rng(0), np.finfo(dtype), 30_000
    edges = [0, 0.5, 1, 2, 3, 2**23 + 1, 2**24, np.inf, np.nan, limits.max, limits.tiny]
    edges += [limits.smallest_subnormal, np.log(limits.max), np.log(limits.smallest_subnormal)]
    pairs = np.meshgrid(*[edges + [-edge for edge in edges]] * 2)
    bits = np.frombuffer(random.bytes(2 * count * limits.bits // 8), dtype).reshape(2, -1)
    x = [random.uniform(-size, size, count) for size in (1, 5, 110, 750, 2e5)]
    x += [np.arange(count) * (np.pi / 2), random.uniform(0.7, 1.4, count)]
    y = [random.uniform(-15, 15, 5 * count), random.integers(-7, 7, count)]
    y += [random.uniform(-250, 250, count)]
    return [
        np.concatenate([edge.ravel(), any_bits, *usual], dtype=dtype)
        for edge, any_bits, usual in zip(pairs, bits, (x, y), strict=True)
    ]


def run(command, name, x, y):
    output = subprocess.check_output(
        [*command, name, str(x.itemsize)], input=x.tobytes() + y.tobytes()
    )
    return np.frombuffer(output, x.dtype)


def documented_error(name):
    page = (ROOT / "docs" / "internals" / "kernels.md").read_text()
    return float(re.search(rf"^\|[^|]*`{name}`[^|]*\| ([\d.]+) \|$", page, re.MULTILINE)[1])


@pytest.mark.parametrize(
    ("kind", "dtype"), [("program", "float32"), ("fused", "float32"), ("program", "float64")]
)
@pytest.mark.parametrize("name", EXACT)
def test_the_error_is_within_what_the_manual_states(request, kind, name, dtype):
    x, y = arguments(dtype)
    found = run([request.getfixturevalue(kind)], name, x, y)
    with np.errstate(all="ignore"):
        x, y = (np.where(np.isnan(v), np.nan, v.astype(WIDER[dtype])) for v in (x, y))
        exact = EXACT[name](x, y)
        rounded = exact.astype(dtype)
        ulps = abs(found - exact) / np.spacing(np.minimum(abs(rounded), np.finfo(dtype).max / 2))
    if name == "sigmoid":
        ulps[(found == 0) & (exact < np.finfo(dtype).tiny)] = 0
    is_finite, is_number = np.isfinite(rounded), ~np.isnan(rounded)
    np.testing.assert_array_equal(found[~is_finite], rounded[~is_finite])
    np.testing.assert_array_equal(np.signbit(found[is_number]), np.signbit(rounded[is_number]))
    assert ulps[is_finite].max() <= documented_error(name)


@pytest.mark.slow
@pytest.mark.parametrize("level", ["baseline", "avx512", "arm"])
def test_every_level_gives_the_same_bits(program, level):
    if level == "arm":
        compiler, emulator = shutil.which("aarch64-linux-gnu-g++"), shutil.which("qemu-aarch64")
        if not (compiler and emulator):
            pytest.skip("needs g++-aarch64-linux-gnu and qemu-user")
        command = [emulator, "-L", "/usr/aarch64-linux-gnu", build(level, compiler=compiler)]
    elif level == "avx512" and not has("avx512f"):
        pytest.skip("needs a CPU with AVX-512")
    else:
        command = [build(level, *["-mavx512f"] * (level == "avx512"))]
    x, y = arguments("float32")
    for name in EXACT:
        np.testing.assert_array_equal(run(command, name, x, y), run([program], name, x, y), name)
