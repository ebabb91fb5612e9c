"""The kernels on NumPy arrays. Nothing here imports Paddle."""

import importlib
import shutil
import subprocess
import sys
import sysconfig

import numpy as np
import pybind11
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, build_folder, collectives, formulas, norms, reference

from paddle_ext_codegen.builder.environment import find_tool

DTYPES = ["float32", "float16", "bfloat16"]


def build(name, *options):
    work, cmake = build_folder(name), find_tool("cmake")
    source = ROOT / "unittests" / "kernel_module"
    ninja = f"-DCMAKE_MAKE_PROGRAM={find_tool('ninja')}"
    subprocess.run([cmake, "-G", "Ninja", ninja, "-S", source, "-B", work, *options], check=True)
    subprocess.run([cmake, "--build", work], check=True)
    return work


@pytest.fixture(scope="module")
def native_build():
    return build(
        "kernels", f"-DBINDING_INCLUDES={pybind11.get_include()};{sysconfig.get_path('include')}"
    )


@pytest.fixture(scope="module")
def kernels(native_build):
    sys.path.append(str(native_build))
    return importlib.import_module("kernel_module")


def prepare(sizes, dtype, clip=1.0, epsilon=1e-6, scale=1.0):
    """A function that gives the weights and masters after three steps, and the reference's."""
    random = np.random.default_rng(sum(sizes))
    cuts = np.cumsum(sizes)[:-1]
    first = reference.stored(random.standard_normal(sum(sizes)), dtype)
    steps = [reference.stored(scale * random.standard_normal(sum(sizes)), dtype) for _ in range(3)]
    expected = reference.Lamb(np.split(reference.loaded(first), cuts), clip=clip, epsilon=epsilon)
    for grads in steps:
        expected.step(np.split(reference.loaded(grads), cuts))

    def train(kernels, level=0, threads=1):
        weights, masters = first.copy(), np.zeros(sum(sizes), "f")
        lamb = kernels.Lamb(sizes, weights, masters, clip, epsilon)
        for grads in steps:
            assert not lamb.step(grads.copy(), level, threads)
        return weights, weights if dtype == "float32" else masters

    return train, np.concatenate(expected.weights)


def test_layout_of_the_documented_example(kernels):
    first, second = (
        kernels.plan_layout([100, 40, 10], [0] * 3, [0, 1, 1], 128, r, 2) for r in (0, 1)
    )
    assert (first["order"], first["offsets"]) == ([1, 2, 0], [0, 64, 96, 256])
    assert (first["info"], first["shards"]) == ([0, 3, 3, 2, 3, 0, 0, 0], [[0, 64, 96, 128], [0]])
    assert (second["info"], second["shards"]) == ([2, 1, 3, 0, 3, 0, 0, 0], [[0, 128], [0]])


@settings(max_examples=400)
@given(
    st.lists(st.tuples(st.integers(1, 300), st.booleans(), st.booleans()), min_size=1, max_size=9),
    st.sampled_from([-1, 0, 4, 8, 32, 128, 512]),
    st.integers(1, 7),
)
def test_layout_matches_the_model(kernels, params, alignment, nranks):
    sizes, half, decayed = zip(*params, strict=True)
    for rank in range(nranks):
        arguments = (sizes, half, decayed, alignment, rank, nranks)
        assert kernels.plan_layout(*arguments) == reference.layout(*arguments)


def test_layout_refuses_sizes_that_would_overflow(kernels):
    with pytest.raises(ValueError, match=r"param\[1\] with \d+ elements does not fit"):
        kernels.plan_layout([2**58, 2**62], [0, 0], [1, 1], 128, 0, 1)


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=25)
@given(
    st.lists(
        st.integers(1, 40) | st.integers(32760, 32780) | st.integers(1, 140000),
        min_size=1,
        max_size=5,
    )
)
def test_step_matches_float64_with_the_same_bits_on_any_machine(kernels, dtype, sizes):
    train, expected = prepare(sizes, dtype)
    weights, masters = train(kernels)
    np.testing.assert_allclose(masters, expected, rtol=0, atol=1.5e-6)
    np.testing.assert_array_equal(weights, reference.stored(masters, dtype))
    for level in range(kernels.best_level() + 1):
        for threads in (1, 2, 3):
            other_weights, other_masters = train(kernels, level, threads)
            np.testing.assert_array_equal(other_masters, masters)
            np.testing.assert_array_equal(other_weights, weights)


@pytest.mark.parametrize("dtype", DTYPES)
def test_tensors_too_large_to_cache_or_to_keep_their_update(kernels, dtype):
    train, expected = prepare([3 * 2**20 + 5, 40000, 2**18 + 21], dtype)
    for level in range(kernels.best_level() + 1):
        _, masters = train(kernels, level, 2)
        np.testing.assert_allclose(masters, expected, rtol=0, atol=1.5e-6)


def test_gradients_whose_squares_overflow_are_clipped_not_skipped(kernels):
    train, expected = prepare([40000, 7], "float32", scale=1e30)
    _, masters = train(kernels)
    np.testing.assert_allclose(masters, expected, rtol=0, atol=1.5e-6)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_one_non_finite_element_anywhere_skips_the_step(kernels, dtype, bad):
    sizes = [19, 32776]
    weights = reference.stored(np.ones(sum(sizes)), dtype)
    lamb = kernels.Lamb(sizes, weights, np.zeros(sum(sizes), "f"), 0, 1e-6)
    for level in range(kernels.best_level() + 1):
        for position in (0, 18, 19, 32786, 32787, 32794):
            grads = np.ones(sum(sizes))
            grads[position] = bad
            assert lamb.step(reference.stored(grads, dtype), level, 2)
    assert (reference.loaded(weights) == 1).all()
    assert not any(lamb.moment1())


def test_zero_epsilon_with_zero_gradient_only_decays(kernels):
    weights = np.ones(5, "f")
    kernels.Lamb([5], weights, weights, 0, 0).step(np.zeros(5, "f"), 0, 1)
    np.testing.assert_allclose(weights, 0.99)


def test_idle_moments_reach_zero_and_the_callers_denormals_survive(kernels):
    weights = np.ones(3, "f")
    lamb = kernels.Lamb([3], weights, weights, 0, 1e-6)
    lamb.step(np.full(3, 1e-30, "f"), 0, 1)
    for _ in range(400):
        lamb.step(np.zeros(3, "f"), 0, 1)
    assert lamb.moment1() == [0, 0, 0]
    assert np.float32(1e-38) * np.float32(0.01) > 0


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_conversions_of_every_half_value_and_every_tie(kernels, dtype):
    halves = (
        np.arange(2**16).astype(np.uint16).view(np.float16 if dtype == "float16" else np.uint16)
    )
    with np.errstate(invalid="ignore"):
        exact = reference.loaded(halves)
    normal = ~(np.abs(exact) < np.finfo("f").tiny) | (exact == 0)  # the rest are flushed
    finite = np.unique(exact[np.isfinite(exact) & normal])
    ties = ((finite[1:] + finite[:-1]) / 2).astype("f")
    ties = ties[np.abs(ties) > np.finfo("f").tiny]
    edges = np.float32([65519.99, 65520, 1e30, np.inf, -np.inf, np.nan, 1e-10])
    nan_with_full_payload = np.uint32([0x7FFFFFFF, 0xFFFFFFFF]).view("f")
    values = np.concatenate(
        [
            ties,
            np.nextafter(ties, np.inf),
            np.nextafter(ties, -np.inf),
            edges,
            nan_with_full_payload,
        ]
    )
    for level in range(kernels.best_level() + 1):
        wide = np.empty(halves.size, "f")
        kernels.convert(wide, halves, level)
        np.testing.assert_array_equal(wide[normal], exact[normal])
        narrow = np.empty(values.size, halves.dtype)
        kernels.convert(narrow, values, level)
        np.testing.assert_array_equal(reference.loaded(narrow), reference.rounded(values, dtype))


@pytest.mark.parametrize("dtype", collectives.DTYPES)
@settings(max_examples=40)
@given(st.integers(1, 5), st.integers(0, 70), st.sampled_from(collectives.REDUCTIONS))
def test_combining_ranks_gives_the_same_bits_on_any_machine(kernels, dtype, ranks, size, reduction):
    arrays = collectives.inputs(size, ranks, size, dtype)
    for level in range(kernels.best_level() + 1):
        result = np.empty_like(arrays[0])
        kernels.combine(result, arrays, dtype, reduction, level)
        collectives.assert_identical(result, collectives.all_reduce(arrays, reduction))


@given(st.integers(0, 64), st.integers(0, 300))
def test_streaming_copies_exactly_its_bytes_at_any_alignment(kernels, start, size):
    source = np.random.default_rng(size).integers(1, 256, size, np.uint8)
    for level in range(kernels.best_level() + 1):
        target = np.zeros(500, np.uint8)
        kernels.stream(target[start : start + size], source, level)
        np.testing.assert_array_equal(target, np.pad(source, (start, 500 - start - size)))


def machines(kernels):
    return [(level, threads) for level in range(kernels.best_level() + 1) for threads in (1, 3)]


@pytest.mark.parametrize("dtype", norms.DTYPES)
@pytest.mark.parametrize("size", [0, 1, 15, 512, 513, 100_003])
def test_the_loop_over_elements_is_exact_on_any_machine_and_in_place(kernels, dtype, size):
    x, y = formulas.element_inputs(size, dtype)
    for machine in machines(kernels):
        product, root = np.append(x, x[:1]), np.append(x, x[:1])
        kernels.elements(product[:size], y, product, root, *machine)
        formulas.check_elements(x, y, product[:size], root[:size], dtype)
        assert product[size:].tobytes() == root[size:].tobytes() == x[:1].tobytes()


@pytest.mark.parametrize("dtype", norms.DTYPES)
@pytest.mark.parametrize("shape", [(0, 4), (3, 0), (1, 1), (20011, 5), (70, 1037), (3, 100_003)])
def test_the_loop_over_rows_gives_the_same_bits_on_any_machine(kernels, dtype, shape):
    x, weight = formulas.row_inputs(*shape, dtype)
    results = set()
    for machine in machines(kernels):
        out, totals = np.ones_like(x), np.ones(len(x), x.dtype)
        kernels.rows(x, weight, out, totals, *machine)
        formulas.check_rows(x, weight, out, totals, dtype)
        results.add(out.tobytes() + totals.tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("size", [1, 9, 100_003])
def test_a_replayed_dropout_keeps_denormals_on_every_thread(kernels, dtype, size):
    random, keep = np.random.default_rng(size), np.float32(0.7)
    kept = random.random(size) < keep
    values = random.standard_normal(size) * random.choice([1, np.finfo(dtype).tiny / 8], size)
    x = np.where(kept, values, np.inf).astype(dtype)
    for machine in machines(kernels):
        out = np.ones_like(x)
        kernels.replay_dropout(out, x, np.packbits(kept, bitorder="little"), keep, *machine)
        np.testing.assert_array_equal(out, np.where(kept, x / keep, 0))


def normalize(kernels, case, level, threads, frozen=()):
    results = {name: np.empty_like(a) for name, a in case.inputs().items() if name not in frozen}
    arrays = {f"{name}_grad": array for name, array in results.items()} | case.inputs()
    results["out"] = arrays["out"] = np.empty_like(case.x)
    arrays["out_grad"] = case.out_grad
    kernels.normalize(arrays, case.epsilon, case.kind == "layer_norm", level, threads)
    return results


def check_norm_on_any_machine(kernels, case, frozen=()):
    first = normalize(kernels, case, 0, 1, frozen)
    case.check(first)
    for level in range(kernels.best_level() + 1):
        for threads in (2, 3):
            for name, result in normalize(kernels, case, level, threads, frozen).items():
                np.testing.assert_array_equal(result, first[name], err_msg=name)


@pytest.mark.parametrize("kind", norms.KINDS)
@pytest.mark.parametrize("dtype", norms.DTYPES)
@settings(max_examples=15)
@given(
    st.integers(1, 9),
    st.integers(1, 70) | st.integers(4090, 4120),
    st.sampled_from([0, 0.7, 30]),
    st.sets(st.sampled_from(["x", "scale", "bias"])),
)
def test_norms_are_exact_with_the_same_bits_on_any_machine(
    kernels, kind, dtype, rows, width, mean, frozen
):
    case = norms.Case.random(kind, rows, width, dtype, mean=mean)
    check_norm_on_any_machine(kernels, case, frozen)


@pytest.mark.parametrize("kind", norms.KINDS)
@pytest.mark.parametrize(("rows", "width"), [(20011, 5), (33, 16500), (1, 300001)])
def test_norms_of_many_or_long_rows(kernels, kind, rows, width):
    check_norm_on_any_machine(kernels, norms.Case.random(kind, rows, width, mean=1))


@pytest.mark.parametrize("kind", norms.KINDS)
@pytest.mark.parametrize("name", norms.HARD_ROWS)
def test_norms_of_hard_rows(kernels, kind, name):
    for width in (1, 7, 64, 1000, 5000):
        check_norm_on_any_machine(kernels, norms.Case.hard(kind, name, 3, width))


@pytest.mark.parametrize("kind", norms.KINDS)
@pytest.mark.parametrize(("mean", "spread"), [(1e12, 1), (1e200, 1e199)])
def test_norms_of_hard_rows_in_float64(kernels, kind, mean, spread):
    case = norms.Case.random(kind, 3, 50, "float64", mean=mean, spread=spread)
    check_norm_on_any_machine(kernels, case)


@pytest.mark.parametrize(("setting", "threads"), [("3", 3), ("4,2", 4), ("0", 1), ("", 1)])
def test_threads_follow_the_environment(kernels, monkeypatch, setting, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert kernels.configured_threads() == threads


def test_arm_build_gives_the_same_bits(native_build):
    compiler, emulator = shutil.which("aarch64-linux-gnu-g++"), shutil.which("qemu-aarch64")
    if not (compiler and emulator):
        pytest.skip("needs g++-aarch64-linux-gnu and qemu-user")
    target = ("-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64")
    work = build("kernels-arm", *target, f"-DCMAKE_CXX_COMPILER={compiler}")
    arm = subprocess.check_output([emulator, "-L", "/usr/aarch64-linux-gnu", work / "fingerprint"])
    assert arm == subprocess.check_output([native_build / "fingerprint"])
    assert len(set(arm.split())) == 3
