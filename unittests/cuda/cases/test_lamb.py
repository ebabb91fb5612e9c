"""LAMB and AdamW on one rank, against float64."""

import ctypes

import harness
import numpy as np
import pytest
from support import reference
from support.gpu.device import Counting, emulator, storage_of
from support.gpu.optimizer import Optimizer

DTYPES = ["float32", "float16", "bfloat16"]
SIZES = [5, 8200, 64, 1]
MIXED = ["bfloat16", "float32", "bfloat16", "float32"]


class Run:
    """The optimizer beside its reference."""

    def __init__(self, device, sizes=SIZES, dtypes=MIXED, **options):
        self.random, self.sizes = np.random.default_rng(sum(sizes)), sizes
        self.dtypes = [dtypes] * len(sizes) if isinstance(dtypes, str) else dtypes
        weights = self.draw()
        stored = map(reference.stored, weights, self.dtypes)
        self.lamb = Optimizer(device, list(stored), **options)
        self.expected = reference.RULES[options.get("rule", "LAMB")](
            weights,
            decays=options.get("decays"),
            rates=options.get("rates"),
            clip=options.get("max_grad_norm"),
            betas=(options.get("beta1", 0.9), options.get("beta2", 0.999)),
            epsilon=options.get("epsilon", 1e-6),
            own=options.get("own"),
            amsgrad=options.get("amsgrad"),
            tensor_clip=options.get("max_tensor_norm"),
            bounds=(options.get("low", -np.inf), options.get("high", np.inf)),
            unclipped=options.get("unclipped", ()),
        )

    def draw(self, scale=1):
        values = (scale * self.random.standard_normal(size) for size in self.sizes)
        return list(map(reference.rounded, values, self.dtypes))

    def train(self, steps=3, scale=1):
        for _ in range(steps):
            grads = self.draw(scale)
            assert not self.lamb.step(grads)
            self.expected.step(grads)
        self.lamb.assert_matches(self.expected)
        return self


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("unit", [1, 64])
@pytest.mark.parametrize("rule", reference.RULES)
def test_step_matches_float64(device, dtype, unit, rule):
    sizes = [1, 7, 8, 9, 2049, 8191, 8192, 8193]
    Run(device, sizes, dtype, unit=unit, max_grad_norm=1, rule=rule).train()


@pytest.mark.large
@pytest.mark.parametrize("dtype", DTYPES)
def test_random_sizes(device, dtype):
    random = np.random.default_rng(1)
    for _ in range(8):
        ranges = random.choice([(1, 40), (32760, 32780), (1, 140000)], random.integers(1, 6))
        Run(device, [int(random.integers(*r)) for r in ranges], dtype, max_grad_norm=1).train()
        device.free_all()


@pytest.mark.large
def test_more_tiles_than_a_block_has_threads(device):
    Run(device, [3 * 2**20 + 5, 40000], "float16", unit=64, max_grad_norm=1).train(2)


@pytest.mark.large
def test_more_tensors_than_a_block_has_threads(device):
    Run(device, [3] * 300, ["float32", "float16"] * 150, shared_beta_pow=True).train(2)


def test_a_shard_that_begins_beyond_2_to_the_32_elements(device):
    """The buffers only seem to begin that much earlier, with one parameter that fills them."""
    size, skipped = 16384, 2**32
    run = Run(device, [size], "float16", max_grad_norm=1)
    (grad,), buffers = run.draw(), run.lamb.buffers[1]
    run.lamb.set_grads([grad])

    def earlier(address, itemsize):
        return (address - skipped * itemsize) % 2**64

    for name in ("weights", "grads"):
        buffers[name] = (earlier(buffers[name][0], 2), skipped + size, "float16")
    buffers.update(masters=earlier(buffers["masters"], 4), shard=(skipped, skipped + size))
    run.lamb.params[0]["elements"] = (0, skipped + size)
    run.lamb.bind()
    run.lamb.native.set_grads([buffers["grads"][0]])
    run.lamb.launch()
    run.expected.step([grad])
    run.lamb.assert_matches(run.expected)


@pytest.mark.parametrize(
    "options",
    [
        {"rates": [1, 0.5, 0, 2], "decays": [0, 0.1, 0.01, 0]},
        {"beta1": 0.5, "beta2": 0.75, "epsilon": 0.1},
        {"shared_beta_pow": True},
        {"max_grad_norm": 1e6},
        {"max_grad_norm": 0.5, "clip_after_reduce": False},
        {"max_grad_norm": 0.5, "grad_scaled_by_nranks": True},
        {"max_grad_norm": 0.5, "unclipped": [1, 3]},
        {"max_tensor_norm": 4, "unclipped": [2]},
        {"low": 0.125, "high": 0.5, "unclipped": [0]},
        {"rule": "AdamW", "own": [(0.5, 0.75, 0.1), (0.9, 0.99, 0), (0, 0.5, 1), (0.8, 0, 0.01)]},
        {"rule": "AdamW", "amsgrad": True, "beta2": 0.5, "rates": [1, 0.5, 0, 2]},
    ],
    ids=lambda options: "-".join(options),
)
def test_options(device, options):
    assert Run(device, **options).train().lamb["step"] == 3


@pytest.mark.parametrize("dtype", DTYPES)
def test_bits_depend_on_neither_the_schedule_nor_where_tensors_lie(device, dtype):
    results = []
    for unit, offset in [(64, None), (1, None), (64, 0), (64, 1)]:
        run = Run(device, [3, 17000], dtype, unit=unit, max_grad_norm=1)
        for _ in range(2):
            run.lamb.set_grads(run.draw(), offset)
            run.lamb.launch()
        results.append(np.concatenate(run.lamb.owned("masters")).tobytes())
    assert len(set(results)) == 1


@pytest.mark.parametrize("clip_after_reduce", [False, True])
def test_loss_scale_is_undone_and_the_norm_is_reported(device, clip_after_reduce):
    run = Run(device, max_grad_norm=2, clip_after_reduce=clip_after_reduce)
    run.lamb["loss_scale"], grads = 128, run.draw()
    run.lamb.step([128 * grad for grad in grads])
    run.expected.step(grads)
    run.lamb.assert_matches(run.expected)
    assert run.lamb["grad_norm"] == pytest.approx(reference.global_norm(grads), 1e-6)


def test_gradients_whose_squares_overflow_are_clipped_not_skipped(device):
    Run(device, [9000, 7], "float32", max_grad_norm=1).train(scale=1e30)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rule", reference.RULES)
def test_one_non_finite_element_anywhere_skips_the_step(device, dtype, rule):
    run = Run(device, [19, 8201], dtype, rule=rule).train(1)
    before = run.lamb.snapshot()
    for i, position in enumerate([0, 18, 19, 8210, 8211, 8219]):
        grads = np.ones(8220)
        grads[position] = [np.inf, -np.inf, np.nan][i % 3]
        assert run.lamb.step(np.split(grads, [19]))
    assert run.lamb.snapshot() == before
    assert (run.lamb["skipped_steps"], run.lamb.native.skipped_in_a_row()) == ([6, 6], 6)
    run.train(1)
    assert (run.lamb["skipped_steps"], run.lamb.native.skipped_in_a_row()) == ([6, 0], 0)


def test_a_parameter_without_a_gradient_keeps_its_state_and_its_count(device):
    run = Run(device, max_grad_norm=1)
    for missing in ({0}, {1, 2}, set(), {0, 1, 2, 3}, {3}):
        grads = [None if i in missing else grad for i, grad in enumerate(run.draw())]
        run.lamb.step(grads)
        run.expected.step(grads)
    run.lamb.assert_matches(run.expected)


def test_zero_epsilon_with_zero_gradient_only_decays(device):
    lamb = Optimizer(device, [np.ones(5, "f")], epsilon=0)
    lamb.step([np.zeros(5)])
    np.testing.assert_allclose(lamb.weights()[0], 0.99)


def test_zero_weights_have_a_trust_ratio_of_one(device):
    lamb = Optimizer(device, [np.zeros(5, "f")])
    lamb.step([np.ones(5)])
    np.testing.assert_allclose(lamb.weights()[0], -0.01, rtol=1e-5)


def test_idle_moments_reach_zero(device):
    lamb = Optimizer(device, [np.ones(3, "f")])
    lamb.step([np.full(3, 2e-37)])
    assert lamb.owned("moment1")[0].all()
    for _ in range(8):
        lamb.step([np.zeros(3)])
    assert not lamb.owned("moment1")[0].any()


def test_the_norm_can_be_the_half_weights(device):
    run = Run(device, [3], "bfloat16", use_master_norm=False)
    run.expected.weight_norm = lambda _, w: np.linalg.norm(reference.rounded(w, "bfloat16"))
    run.train(5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("rule", reference.RULES)
def test_a_half_weight_that_was_set_replaces_its_master(device, dtype, rule):
    run = Run(device, [40], dtype, rule=rule).train(1)
    run.lamb.view("weights", 0).part(3, 34).write(reference.stored(np.full(34, 7), dtype))
    run.expected.weights[0][3:37] = 7
    run.train(1)


@pytest.mark.parametrize("accumulate_in", ["float32", "bfloat16"])
def test_accumulation_sums(device, accumulate_in):
    run = Run(device, accumulation_steps=3, accumulate_in=accumulate_in, max_grad_norm=1)
    dtypes = [accumulate_in if dtype == "bfloat16" else dtype for dtype in MIXED]
    for missing in ([{0}, {1}, set()], [{0, 2}, {2}, {1, 2}], [set()] * 3):
        totals = [None] * 4
        for call in range(3):
            grads = [None if i in missing[call] else g for i, g in enumerate(run.draw())]
            run.lamb.set_grads(grads, offset=call or None)
            assert run.lamb.launch() == (call == 2)
            assert run.lamb["found_inf"] == 0
            for i, grad in enumerate(grads):
                if grad is not None:
                    totals[i] = reference.rounded(
                        grad + (0 if totals[i] is None else totals[i]), dtypes[i]
                    )
        run.expected.step(totals)
    run.lamb.assert_matches(run.expected)


@pytest.mark.parametrize("steps", [1, 2])
def test_a_request_to_skip_holds_until_the_update(device, steps):
    run = Run(device, accumulation_steps=steps)
    before = run.lamb.snapshot()
    for call in range(steps):
        run.lamb["skip_update"] = call == 0
        assert run.lamb.step(run.draw()) == (call == steps - 1)
    assert run.lamb.snapshot() == before


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("learning_rate", np.nan, "learning_rate must be finite, got learning_rate = nan"),
        ("loss_scale", 0, "global_scale must be positive and finite, got global_scale = 0"),
        ("loss_scale", np.inf, "global_scale must be positive and finite, got global_scale = inf"),
    ],
)
def test_an_unusable_scalar_skips_the_step_and_raises_at_the_next(device, name, value, message):
    run = Run(device)
    before, good = run.lamb.snapshot(), run.lamb[name]
    run.lamb[name] = value
    assert run.lamb.step(run.draw())
    run.lamb[name] = good
    with pytest.raises(ValueError, match=message):
        run.lamb.launch()
    assert run.lamb.snapshot() == before
    run.train(1)


def test_capture_in_a_graph_is_refused(device):
    run = Run(device).train(1)
    harness.begin_capture(device.stream)
    with pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"):
        run.lamb.launch()
    harness.end_capture(device.stream)
    run.train(1)


@pytest.mark.emulator
@pytest.mark.parametrize("tensors", [2, pytest.param(1500, marks=pytest.mark.large)])
@pytest.mark.parametrize(
    ("rule", "steps", "launches"), [("LAMB", 1, 5), ("LAMB", 2, 6), ("AdamW", 1, 3)]
)
def test_a_step_is_a_few_launches_and_never_waits(device, tensors, rule, steps, launches):
    dtypes = ["float32", "float16"] * (tensors // 2)
    run = Run(device, [2] * tensors, dtypes, accumulation_steps=steps, max_grad_norm=1, rule=rule)
    run.lamb.native.set_grads([run.lamb.view("grads", i).address for i in range(tensors)])
    for _ in range(steps):
        with Counting() as used:
            run.lamb.launch()
    assert used.launches == launches
    assert (used.synchronizations, used.allocations, used.on_default_stream) == (0, 0, 0)
    assert run.lamb["step"] == 1


@pytest.mark.emulator
def test_every_call_of_cuda_is_checked(device):
    run = Run(device, [3, 4], MIXED[:2])
    run.lamb.set_grads(run.draw())
    with Counting() as used:
        run.lamb.launch()
    assert used.calls >= 6
    for call in range(used.calls):
        emulator.fail_after(call)
        with pytest.raises(RuntimeError, match="CUDA failed to"):
            run.lamb.launch()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("rule", "moved"), [("LAMB", 44), ("AdamW", 32)])
def test_the_bytes_that_a_step_moves_for_a_parameter(device, dtype, rule, moved):
    hooks, size = ctypes.CDLL(harness.__file__), 16 * 8192
    if not hasattr(hooks, "WatchBytes"):
        pytest.skip("only the build `traffic` counts bytes")
    run = Run(device, [size], dtype, max_grad_norm=1, rule=rule).train(1)
    group = run.lamb.groups[run.lamb.half[0]]
    for array in (group.weights, group.grads, group.masters, group.moment1, group.moment2):
        length = array.size * storage_of(array.dtype).itemsize
        hooks.WatchBytes(ctypes.c_size_t(array.address), ctypes.c_size_t(length))
    run.lamb.launch()
    device.synchronize()
    assert run.lamb.workspace.size < size / 100  # all else that a step touches, and a cache holds
    assert hooks.StopWatching() == moved * size
