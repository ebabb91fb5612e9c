"""Each of Paddle's clips with each optimizer, against float64 NumPy and Paddle's optimizers."""

import pickle

import numpy as np
import pytest
from paddle import nn
from support.modes import Training, assert_close, assert_same, clips, randoms, with_adamw

WEIGHTS = randoms(0)
UNCLIPPED = {1: {"need_clip": False}, 5: {"need_clip": False}}
each_clip = clips(norm=3.0, tensor_norm=6.0, low=0.125, high=0.5)


@with_adamw
@each_clip
def test_matches_float64_under_a_loss_scale(rule, mode, clip):
    # An epsilon near the gradients' size lets their scale show.
    run = rule.run(mode, WEIGHTS, clip=clip.make(), attrs=UNCLIPPED, epsilon=0.3, scale=8.0)
    expected = rule.exact(WEIGHTS, epsilon=0.3, unclipped=UNCLIPPED, **clip.limits)
    for seed in (1, 2, 3):
        run.step(randoms(seed, scale=8))
        expected.step(randoms(seed))
    assert_close(run.weights(), expected.weights)


@with_adamw
@each_clip
def test_trains_like_paddle(rule, clip):
    def train(cls):
        def make(params):
            params[2].need_clip = False
            return cls(0.01, parameters=params, grad_clip=clip.make(), epsilon=0.3)

        run = Training("dygraph", make)
        run.train(range(4))
        return run.weights()

    assert_close(train(rule.build), train(rule.build_stock))


@with_adamw
@each_clip
@pytest.mark.parametrize("index", [1, 3])
def test_no_clip_hides_an_overflow(rule, clip, index):
    run = rule.run("dygraph", WEIGHTS, clip=clip.make(), attrs=UNCLIPPED)
    grads = randoms(1)
    grads[index].flat[-1] = np.inf
    run.step(grads)
    assert run.optimizer.skipped_steps == 1
    assert_same(run.weights(), WEIGHTS)


@each_clip
def test_a_resumed_run_has_the_clip_that_the_script_changed_to(rule, clip, tmp_path):
    first, second = (rule.run("dygraph", WEIGHTS, clip=100.0, epsilon=0.3) for _ in range(2))
    first.optimizer._grad_clip = clip.make()
    first.train([1]).optimizer.save(tmp_path)
    second.optimizer.load(tmp_path)
    assert_same(second.train([2]).weights(), first.train([2]).weights())


@with_adamw
@each_clip
def test_need_clip_can_change_between_steps(rule, clip):
    run = rule.run("dygraph", WEIGHTS, clip=clip.make(), epsilon=0.3)
    expected = rule.exact(WEIGHTS, epsilon=0.3, **clip.limits)
    for seed, unclipped in enumerate([[3], [0, 5], []], 1):
        for index, param in enumerate(run.params):
            param.need_clip = index not in unclipped
        expected.unclipped = unclipped
        expected.step(randoms(seed))
        assert_close(run.train([seed]).weights(), expected.weights)


def test_bounds_may_be_infinite_and_gradients_too_large_to_square(rule, tmp_path):
    run = rule.run("dygraph", WEIGHTS, clip=nn.ClipGradByValue(0.5, -np.inf), epsilon=0.3)
    expected, grads = rule.exact(WEIGHTS, epsilon=0.3, bounds=(-np.inf, 0.5)), randoms(1)
    run.optimizer.save(tmp_path)
    run.optimizer.load(tmp_path)
    grads[3][0] = 1e30
    run.step(grads)
    expected.step(grads)
    assert_close(run.weights(), expected.weights)


@each_clip
def test_a_state_dict_can_be_read_without_this_package(rule, clip):
    state = rule.run("dygraph", WEIGHTS, clip=clip.make()).optimizer.state_dict()
    assert b"paddle_ext" not in pickle.dumps(state[rule.key])


def test_only_the_global_clip_can_come_before_the_reduction(rule):
    with pytest.raises(ValueError, match="ClipGradByNorm needs clip_after_allreduce=True"):
        rule.run("dygraph", WEIGHTS, clip=nn.ClipGradByNorm(1.0), clip_after_allreduce=False)
