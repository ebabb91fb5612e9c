"""Each of Paddle's clips with each optimizer, against float64 NumPy and Paddle's optimizers."""

from functools import partial

import numpy as np
import paddle
import pytest
from paddle import nn
from support import reference
from support.modes import Run, Training, assert_close, assert_same, randoms

from paddle_ext import DistributedFusedAdamW, DistributedFusedLamb

WEIGHTS = randoms(0)
UNCLIPPED = {1: {"need_clip": False}, 5: {"need_clip": False}}
OPTIMIZERS = {
    "lamb": (
        DistributedFusedLamb,
        reference.Lamb,
        partial(paddle.optimizer.Lamb, always_adapt=True),
    ),
    "adamw": (DistributedFusedAdamW, reference.AdamW, paddle.optimizer.AdamW),
}
CLIPS = {
    "global": (partial(nn.ClipGradByGlobalNorm, 3.0), {"clip": 3}),
    "norm": (partial(nn.ClipGradByNorm, 6.0), {"tensor_clip": 6}),
    "value": (partial(nn.ClipGradByValue, 0.5, 0.125), {"bounds": (0.125, 0.5)}),
}
each_optimizer = pytest.mark.parametrize(
    ("ours", "exact", "stock"), OPTIMIZERS.values(), ids=OPTIMIZERS
)
each_clip = pytest.mark.parametrize(("clip", "limits"), CLIPS.values(), ids=CLIPS)


@each_optimizer
@each_clip
def test_matches_float64_under_a_loss_scale(mode, ours, exact, stock, clip, limits):
    # An epsilon near the gradients' size lets their scale show.
    run = Run(mode, WEIGHTS, cls=ours, clip=clip(), attrs=UNCLIPPED, epsilon=0.3, scale=8.0)
    expected = exact(WEIGHTS, epsilon=0.3, unclipped=UNCLIPPED, **limits)
    for seed in (1, 2, 3):
        run.step(randoms(seed, scale=8))
        expected.step(randoms(seed))
    assert_close(run.weights(), expected.weights)


@each_optimizer
@each_clip
def test_trains_like_paddle(ours, exact, stock, clip, limits):
    def train(cls):
        def make(params):
            params[2].need_clip = False
            return cls(0.01, parameters=params, grad_clip=clip(), epsilon=0.3)

        run = Training("dygraph", make)
        run.train(range(4))
        return run.weights()

    assert_close(train(ours), train(stock))


@each_clip
@pytest.mark.parametrize("index", [1, 3])
def test_no_clip_hides_an_overflow(clip, limits, index):
    run = Run("dygraph", WEIGHTS, cls=DistributedFusedAdamW, clip=clip(), attrs=UNCLIPPED)
    grads = randoms(1)
    grads[index].flat[-1] = np.inf
    run.step(grads)
    assert run.optimizer.skipped_steps == 1
    assert_same(run.weights(), WEIGHTS)


@each_clip
def test_a_resumed_run_has_the_clip_that_the_script_changed_to(clip, limits, tmp_path):
    first, second = (Run("dygraph", WEIGHTS, clip=100.0, epsilon=0.3) for _ in range(2))
    first.optimizer._grad_clip = clip()
    first.train([1]).optimizer.save(tmp_path)
    second.optimizer.load(tmp_path)
    assert_same(second.train([2]).weights(), first.train([2]).weights())


def test_only_the_global_clip_can_come_before_the_reduction():
    with pytest.raises(ValueError, match="ClipGradByNorm needs clip_after_allreduce=True"):
        Run("dygraph", WEIGHTS, clip=nn.ClipGradByNorm(1.0), clip_after_allreduce=False)
