"""Two nodes of two ranks."""

import json

import numpy as np
import pytest
from support import reference
from support.modes import assert_same, clips, mixed, randoms, with_adamw, with_amsgrad
from support.ranks import RANK, SIZE, all_but_the_first, assert_weights, grads_of, mean

pytestmark = pytest.mark.ranks(4)


@pytest.mark.parametrize(
    ("per_node", "hierarchical"), [(2, False), (2, True), (1, True), (4, True)]
)
def test_state_is_sharded_within_a_node(rule, mode, per_node, hierarchical):
    def grads(rank, step):
        return [None if i == 0 and rank != 3 else g for i, g in enumerate(grads_of(rank, step))]

    options = {"nproc_per_node": per_node, "use_hierarchical_allreduce": hierarchical}
    run = rule.run(mode, randoms(0), clip=20.0, epsilon=0.1, gradless=[0] * (RANK != 3), **options)
    expected = rule.exact(randoms(0), clip=20, epsilon=0.1)
    for step in range(3):
        run.step(grads(RANK, step))
        average = mean([grads(rank, step) for rank in range(SIZE)])
        expected.step(average)
    assert_weights(run, expected.weights)
    assert run.call("grad_norm") == pytest.approx(reference.global_norm(average), rel=1e-6)
    held = sum(value.size for key, value in run.call("state_dict").items() if "moment1" in key)
    assert held == pytest.approx(sum(weight.size for weight in randoms(0)) / per_node, rel=0.1)


@with_adamw
@clips(norm=20.0, tensor_norm=10.0, low=-0.25, high=0.5)
@pytest.mark.parametrize("hierarchical", [False, True])
def test_each_clip_counts_a_shard_once(rule, clip, hierarchical):
    options = {"nproc_per_node": 2, "use_hierarchical_allreduce": hierarchical, "epsilon": 0.3}
    unclipped = {5: {"need_clip": False}}
    run = rule.run("dygraph", randoms(0), clip=clip.make(), attrs=unclipped, **options)
    expected = rule.exact(randoms(0), epsilon=0.3, unclipped=unclipped, **clip.limits)
    for step in range(2):
        run.step(grads_of(RANK, step))
        expected.step(mean([grads_of(rank, step) for rank in range(SIZE)]))
    assert_weights(run, expected.weights)


def test_overflow_on_one_node_skips_on_both_with_half_accumulation_and_clipping_before(rule):
    dtypes = mixed("float16")
    run = rule.run(
        "dygraph",
        randoms(0, dtypes),
        dtypes,
        nproc_per_node=2,
        use_hierarchical_allreduce=True,
        gradient_accumulation_steps=2,
        clip=50.0,
        clip_after_allreduce=False,
    )
    run.step(
        [np.full_like(g, np.nan if RANK == 2 and i == 4 else 1) for i, g in enumerate(randoms(0))]
    )
    assert_same(run.train([1]).weights(), randoms(0, dtypes))
    for step in (0, 1):
        run.step(grads_of(RANK, step, dtypes))
    sums = (
        [a + b for a, b in zip(grads_of(r, 0, dtypes), grads_of(r, 1, dtypes), strict=True)]
        for r in range(SIZE)
    )
    expected = rule.exact(randoms(0, dtypes))
    expected.step(mean([reference.clipped(grads, 50) for grads in sums]))
    assert_weights(run, expected.weights)


@with_amsgrad
def test_checkpoint_holds_one_copy_and_loads_on_any_sharding(rule, folder):
    dtypes = mixed("bfloat16")
    rule.run("dygraph", randoms(0, dtypes), dtypes, nproc_per_node=2).train([1]).optimizer.save(
        folder
    )
    files = json.loads((folder / "manifest.json").read_text())["content"]["files"]
    assert [list(file["tensors"]) == ["generators"] for file in files] == [0, 0, 1, 1]
    run, expected = rule.run("pir", randoms(9, dtypes), dtypes), rule.exact(randoms(0, dtypes))
    run.call("load", folder)
    for seed in (1, 2):
        expected.step(randoms(seed, dtypes))
    assert_weights(run.train([2]), expected.weights)


def test_nodes_within_a_group(rule):
    group = all_but_the_first()
    if RANK in group.ranks:
        run = rule.run(
            "dygraph", randoms(0), group=group, nproc_per_node=1, use_hierarchical_allreduce=True
        )
        run.step(grads_of(RANK, 0))
        expected = rule.exact(randoms(0))
        expected.step(mean([grads_of(rank, 0) for rank in group.ranks]))
        assert_weights(run, expected.weights, group)


@with_amsgrad
def test_unfreezing_moves_the_shards_of_each_node(rule):
    run = rule.run("dygraph", randoms(0), attrs={3: {"trainable": False}}, nproc_per_node=2).train(
        [1]
    )
    run.params[3].stop_gradient = False
    expected = rule.exact(randoms(0))
    expected.step([None if i == 3 else grad for i, grad in enumerate(randoms(1))])
    expected.step(randoms(2))
    assert_weights(run.train([2]), expected.weights)


def test_ranks_must_agree_on_their_nodes(rule):
    with pytest.raises(ValueError, match=r"ranks differ in \(nproc_per_node"):
        rule.run("dygraph", randoms(0), nproc_per_node=1 if RANK == 2 else 2)
