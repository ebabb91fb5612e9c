"""The sharded optimizers, against one float64 optimizer that gets the mean gradient."""

import contextlib

import numpy as np
import pytest
from support import reference
from support.gpu.device import Counting, emulator
from support.gpu.optimizer import Optimizer

# Shards cut through the large ones, and hold nothing of some others.
SIZES = [5, 9000, 70, 1, 2500]
MEASURE, UPDATE, SHARDED = 1, 2, 5  # optim::Phase


class Run:
    def __init__(self, rank, half="bfloat16", nshards=None, hierarchical=False, **options):
        self.rank, self.random = rank, np.random.default_rng(0)
        nshards = nshards or rank.count
        node, shard = divmod(rank.index, nshards)
        world = shards = rank.group()
        self.members = range(node * nshards, (node + 1) * nshards)
        if nshards < rank.count:
            shards = rank.group(self.members) if nshards > 1 else None
        replicas = rank.group(range(shard, rank.count, nshards)) if hierarchical else None
        self.topology = (world, shards, replicas)

        dtypes = [half, "float32", half, "float32", half]
        weights = [
            reference.stored(self.random.standard_normal(n), d)
            for n, d in zip(SIZES, dtypes, strict=True)
        ]
        place = {"nranks": rank.count, "nshards": nshards, "shard": shard}
        self.lamb = Optimizer(rank.device, weights, unit=8, **place, **options)
        clip = options.get("max_grad_norm") if options.get("clip_after_reduce", True) else None
        self.expected = reference.RULES[options.get("rule", "LAMB")](
            list(map(reference.loaded, weights)),
            clip=clip,
            epsilon=1e-6,
            tensor_clip=options.get("max_tensor_norm"),
        )

    def draw(self):
        """Each rank's gradients. Their sums and means are exact even in bfloat16."""
        count = self.rank.count
        signs = [self.random.choice([-count / 16, count / 16], size) for size in SIZES]
        return [[s * self.random.integers(1, 4, s.size) for s in signs] for _ in range(count)]

    def step(self, grads):
        return self.lamb.step(grads[self.rank.index], *self.topology)

    def train(self, steps=2):
        for _ in range(steps):
            grads = self.draw()
            assert not self.step(grads)
            self.expected.step(mean(grads))
        self.check()

    def check(self, **tolerances):
        def exchange(own):
            return self.rank.exchange(own, self.members)

        self.lamb.assert_matches(self.expected, exchange, **tolerances)
        assert len(set(self.rank.exchange(b"".join(map(bytes, self.lamb.weights()))))) == 1


def from_shards_of_the_mean(rank, rule):
    """Only the shards are allocated, so a sanitizer sees any read outside them."""
    run = Run(rank, rule=rule, max_grad_norm=1.0)
    lamb, grads = run.lamb, mean(run.draw())
    lamb.set_grads(grads)
    origins = []
    for group, fields in zip(lamb.groups, lamb.buffers, strict=True):
        shard = rank.device.put(group.grads.read()[slice(*group.shard)])
        origins.append((shard.address - group.shard[0] * shard.read().itemsize, shard))
        fields["grads"] = (origins[-1][0], *fields["grads"][1:])
    lamb.bind()
    lamb.native.set_phase(SHARDED)
    lamb.native.set_grads(
        [
            origins[half][0] + lamb.groups[half].places[i][0] * (2 if half else 4)
            for i, half in enumerate(lamb.half)
        ]
    )
    lamb.launch(*run.topology)
    run.expected.step(grads)
    run.check()


@pytest.mark.parametrize("rule", ["LAMB", "AdamW"])
def test_a_step_from_sharded_gradients(on_ranks, rule):
    on_ranks(3, from_shards_of_the_mean, rule)


def mean(grads):
    present = [[g for g in by_rank if g is not None] for by_rank in zip(*grads, strict=True)]
    return [sum(found) / len(grads) if found else None for found in present]


def train(rank, options):
    run = Run(rank, **{"max_grad_norm": 1, **options})
    run.train()
    assert run.lamb["step"] == 2


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (2, {"half": "float16"}),
        (3, {"shared_beta_pow": True}),
        (4, {}),
        (3, {"rule": "AdamW"}),
        (2, {"rule": "AdamW", "max_grad_norm": 0, "max_tensor_norm": 2}),
        (2, {"nshards": 1}),
        pytest.param(4, {"nshards": 2}, marks=pytest.mark.large),
        pytest.param(4, {"nshards": 2, "hierarchical": True}, marks=pytest.mark.large),
        pytest.param(8, {"half": "float16"}, marks=pytest.mark.large),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else None,
)
def test_step_matches_float64(on_ranks, ranks, options):
    on_ranks(ranks, train, options)


def scaled_and_clipped_first(rank):
    for half, tolerances in (("float32", {}), ("float16", {"atol": 2e-5, "rtol": 2e-3})):
        run = Run(rank, half, max_grad_norm=30, clip_after_reduce=False, grad_scaled_by_nranks=True)
        run.lamb["loss_scale"] = 4
        for _ in range(2):
            small, large = run.draw()
            grads = [[g / 4 for g in small], [g * 4 for g in large]]
            assert reference.global_norm(grads[0]) < 30 < reference.global_norm(grads[1])
            run.step([[4 * g / rank.count for g in own] for own in grads])
            run.expected.step(mean([reference.clipped(own, 30) for own in grads]))
        run.check(**tolerances)


def test_each_rank_can_clip_its_own_scaled_gradient(on_ranks):
    on_ranks(2, scaled_and_clipped_first)


def partitioned(rank, replicas):
    """Two parts hold uneven pieces of all parameters but two, which both hold whole."""
    part, replica = divmod(rank.index, replicas)
    world = rank.group(range(part * replicas, (part + 1) * replicas)) if replicas > 1 else None
    topology = (world, world, None, rank.group(range(replica, rank.count, replicas)))
    random, whole = np.random.default_rng(0), (2, 3)

    def pieces(arrays):
        return [a if i in whole else np.split(a, [a.size // 3])[part] for i, a in enumerate(arrays)]

    weights = [random.standard_normal(size).astype("f") for size in SIZES]
    place = {"nranks": replicas, "nshards": replicas, "shard": replica, "copies": whole * part}
    cut = {"part": part, "nparts": 2, "model_size": len(SIZES)}
    lamb = Optimizer(rank.device, pieces(weights), unit=8, max_grad_norm=1, **place, **cut)
    expected = reference.Lamb(weights, clip=1)
    for _ in range(2):
        grads = [[random.standard_normal(size) for size in SIZES] for _ in range(replicas)]
        assert not lamb.step(pieces(grads[replica]), *topology)
        expected.step(mean(grads))
    assert lamb["grad_norm"] == pytest.approx(reference.global_norm(mean(grads)), 1e-6)
    for actual, wanted in zip(lamb.weights(), pieces(expected.weights), strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=1.5e-6)
    assert len(set(rank.exchange(b"".join(bytes(lamb.weights()[i]) for i in whole)))) == 1

    before, own = lamb.snapshot(), pieces(grads[replica])
    for index, culprit in ((1, 0), (whole[0], rank.count - 1)):  # the second is in a copy
        own[index][0] = np.inf if rank.index == culprit else 0
        assert lamb.step(own, *topology)
        assert lamb.snapshot() == before
        own[index][0] = 0


@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=pytest.mark.large)])
def test_norms_and_overflows_span_the_parts_of_a_model(on_ranks, replicas):
    on_ranks(2 * replicas, partitioned, replicas)


def in_stages(rank):
    """Two stages share one parameter. Each step is cut in two, and joins a norm from elsewhere."""
    held, random = [[0, 1, 2], [4, 3, 0]][rank.index], np.random.default_rng(0)
    weights = [random.standard_normal(size).astype("f") for size in [*SIZES, 7]]
    cut = {"part": rank.index, "nparts": 2, "model_size": len(SIZES), "model_indices": held}
    own = [weights[i] for i in held]
    lamb = Optimizer(rank.device, own, max_grad_norm=1, copies=[2] * rank.index, **cut)
    topology, expected = (None, None, None, rank.group()), reference.Lamb(weights, clip=1)
    for _ in range(2):
        grads = [random.standard_normal(weight.size) for weight in weights]
        grads[-1] *= 50
        before = lamb.snapshot()
        lamb.native.set_phase(MEASURE)
        lamb.step([grads[i] for i in held], *topology)
        assert lamb["grad_norm"] == pytest.approx(reference.global_norm(grads[:-1]), 1e-6)
        assert lamb.snapshot() == before
        lamb["grad_norm"] = reference.global_norm(grads)
        lamb.native.set_phase(UPDATE)
        lamb.launch(*topology)
        expected.step(grads)
    for actual, moment, i in zip(lamb.weights(), lamb.owned("moment1"), held, strict=True):
        np.testing.assert_allclose(actual, expected.weights[i], rtol=0, atol=1.5e-6)
        np.testing.assert_allclose(moment, expected.m[i], rtol=0, atol=1e-8)


def test_parts_may_hold_different_parameters_and_a_step_may_be_cut_in_two(on_ranks):
    on_ranks(2, in_stages)


def disagreeing(rank):
    run = Run(rank)
    lamb, weight = run.lamb, run.lamb.view("weights", 1)
    changes = {
        "learning rate": (lamb.scalars["learning_rate"], lambda rate: rate / 2),
        "loss scale": (lamb.scalars["loss_scale"], lambda scale: scale * 2),
        "weights": (weight, lambda values: values + 1),
    }
    for message, (array, change) in changes.items():
        usual = array.read()
        array.write(change(usual) if rank.index == 0 else usual)
        before = lamb.snapshot()
        assert run.step(run.draw())
        # The host cannot know to leave out the all-gather, which evens out the weights.
        kept = slice(2 if message == "weights" else 0, None)
        assert lamb.snapshot()[kept] == before[kept]
        array.write(usual)
        with pytest.raises(ValueError, match=f"ranks differ in .*{message}.*earlier step"):
            run.step(run.draw())
    run.train()


def test_ranks_that_differ_skip_the_step_and_all_raise_at_the_next(on_ranks):
    on_ranks(2, disagreeing)


def disagreeing_stages(rank):
    """Two stages share the model's first parameter, and have no replicas."""
    held = [[0, 1], [2, 0]][rank.index]
    cut = {"part": rank.index, "nparts": 2, "model_size": 3, "model_indices": held}
    ones, topology = [np.ones(9, "f")] * 2, (None, None, None, rank.group())

    def stage():
        lamb = Optimizer(rank.device, ones, copies=[1] * rank.index, **cut)
        lamb.params[1 - rank.index]["settings_hash"] = 1 + rank.index  # of what it alone holds
        lamb.bind()
        return lamb

    for change, message in [
        (lambda lamb: lamb.__setitem__("step", 3), "step count"),
        (lambda lamb: lamb.__setitem__("loss_scale", 2), "loss scale"),
        (lambda lamb: lamb.fields.update(settings_hash=1), "betas"),
        (lambda lamb: lamb.params[0].update(settings_hash=1), "rate or decay"),
        (lambda lamb: lamb.__setitem__("learning_rate", np.nan), ["finite", "refused"][rank.index]),
    ]:
        lamb = stage()
        if rank.index == 0:
            change(lamb)
            lamb.bind()
        before = lamb.snapshot()
        assert lamb.step(ones, *topology)
        assert lamb.snapshot() == before
        with pytest.raises(ValueError, match=f"{message}.*earlier step"):
            lamb.step(ones, *topology)
    assert not stage().step(ones, *topology)


def test_parts_that_differ_in_a_setting_skip_the_step_and_all_raise_at_the_next(on_ranks):
    on_ranks(2, disagreeing_stages)


def missing_and_overflowing(rank):
    run = Run(rank, max_grad_norm=1)
    run.train(1)
    grads = run.draw()
    grads[0][0] = grads[1][4] = grads[0][1] = grads[1][1] = None
    run.step(grads)
    run.expected.step(mean(grads))
    run.check()
    assert run.lamb["grad_norm"] == pytest.approx(reference.global_norm(mean(grads)), 1e-6)

    before, grads = run.lamb.snapshot(), run.draw()
    grads[1][1][0] = np.inf  # in the other rank's shard
    assert run.step(grads)
    run.lamb["skip_update"] = rank.index == 0
    assert run.step(run.draw())
    assert run.lamb.snapshot() == before


def test_ranks_agree_on_missing_gradients_and_on_skipping(on_ranks):
    on_ranks(2, missing_and_overflowing)


def accumulating(rank):
    run = Run(rank, accumulation_steps=2, max_grad_norm=1)
    for _ in range(2):
        first, second = run.draw(), run.draw()
        first[0][2] = second[0][2] = first[1][1] = None
        calls = len(rank.vendor.calls)
        run.step(first)
        assert len(rank.vendor.calls) == calls
        run.step(second)
        run.expected.step([a + b for a, b in zip(mean(first), mean(second), strict=True)])
    run.check()


def test_accumulation_communicates_only_in_its_last_call(on_ranks):
    on_ranks(2, accumulating)


def abandoned(rank):
    run = Run(rank)
    run.train(1)
    before = [run.lamb.owned(name) for name in ("masters", "moment1", "moment2")]
    run.lamb.set_grads(run.draw()[rank.index])
    rank.settings.set_timeout(600 if emulator else 1)
    rank.vendor.stuck = True
    if rank.index == 0:
        run.lamb.launch(*run.topology)
        assert (run.lamb["found_inf"], run.lamb["step"]) == (1, 1)
        np.testing.assert_equal(
            [run.lamb.owned(n) for n in ("masters", "moment1", "moment2")], before
        )
        with pytest.raises(RuntimeError, match="timed out waiting for rank 1"):
            run.lamb.launch(*run.topology)


@pytest.mark.peers
def test_a_step_that_a_peer_misses_leaves_the_shard_alone_and_the_next_raises(on_ranks):
    on_ranks(2, abandoned)


def abandoned_before_the_norms(rank):
    run = Run(rank)
    world, shards = run.topology[0], rank.group()
    run.topology = (world, shards, None)
    run.train(1)
    before = run.lamb.owned("masters")
    run.lamb.set_grads(run.draw()[rank.index])
    rank.vendor.stuck = True
    if rank.index == 1:
        shards.close()
        run.lamb.launch(world)
        return
    with contextlib.suppress(RuntimeError):  # a GPU may be quick enough for the gather to raise
        run.lamb.launch(world, shards)
    np.testing.assert_equal(run.lamb.owned("masters"), before)
    assert (run.lamb["found_inf"], run.lamb["step"]) == (1, 2)
    with pytest.raises(RuntimeError, match="rank 1 has failed or exited"):
        shards.synchronize()


@pytest.mark.peers
def test_no_weight_moves_if_the_norms_could_not_be_summed(on_ranks):
    on_ranks(2, abandoned_before_the_norms)


def allocations(rank):
    run = Run(rank)
    run.train(1)
    with Counting() as used:
        run.lamb.launch(*run.topology)
    assert (used.allocations, used.on_default_stream) == (0, 0)


@pytest.mark.emulator
def test_only_the_first_step_allocates(on_ranks):
    on_ranks(2, allocations)
