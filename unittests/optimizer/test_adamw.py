"""What only DistributedFusedAdamW has, against float64 NumPy and Paddle's AdamW."""

import inspect
import json

import numpy as np
import paddle
import pytest
from support import reference
from support.modes import (
    SHAPES,
    Run,
    Training,
    assert_close,
    assert_same,
    mixed,
    needs_paddle3,
    randoms,
)

from paddle_ext import DistributedFusedAdamW, DistributedFusedLamb

WEIGHTS = randoms(0)
OWN = {"beta1": 0.5, "beta2": 0.75, "epsilon": 0.1}
needs_amsgrad = needs_paddle3("Paddle 2's AdamW has no amsgrad")


def adamw(mode, dtypes=None, **options):
    return Run(mode, randoms(0, dtypes), dtypes, cls=DistributedFusedAdamW, **options)


def test_signature_starts_with_the_stock_one():
    def defaults(cls):
        return [(name, p.default) for name, p in inspect.signature(cls).parameters.items()]

    stock, ours = defaults(paddle.optimizer.AdamW), defaults(DistributedFusedAdamW)
    assert [item for item in ours if item in stock] == stock  # older versions lack some
    if "use_lowprecision_moment" in dict(stock):
        assert ours[: len(stock)] == stock


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("half", ["float32", "bfloat16"])
def test_groups_ratios_and_decay_match_float64(mode, amsgrad, half):
    names, dtypes = {}, mixed(half)

    def groups(params):
        names.update({param.name: index for index, param in enumerate(params)})
        own = {**OWN, "weight_decay": 0.3, "learning_rate": 2}
        return [{"params": params[:2], **own}, {"params": params[2:]}]

    run = adamw(
        mode,
        dtypes,
        groups=groups,
        amsgrad=amsgrad,
        beta2=0.6,
        lr_ratio=lambda param: 1 + names[param.name] / 4,
        apply_decay_param_fun=lambda name: names[name] % 3 > 0,
    )
    expected = reference.AdamW(
        randoms(0, dtypes),
        decays=[0, 0.3, 0.01, 0, 0.01, 0.01],
        rates=[2, 2.5, 1.5, 1.75, 2, 2.25],
        own=[tuple(OWN.values())] * 2 + [(0.9, 0.6, 1e-8)] * 4,
        amsgrad=amsgrad,
    )
    for seed in range(1, 6):
        expected.step(randoms(seed, dtypes))
    assert_close(run.train(range(1, 6)).masters(), expected.weights)


def make(cls, **options):
    def groups(params):
        return [{"params": params[:2], **OWN, "weight_decay": 0.3}, {"params": params[2:]}]

    return lambda params: cls(0.01, parameters=groups(params), beta2=0.8, **options)


@needs_amsgrad
@pytest.mark.parametrize("amsgrad", [False, True])
def test_trains_like_stock_adamw(mode, amsgrad):
    run = Training(mode, make(DistributedFusedAdamW, amsgrad=amsgrad))
    expected = Training("dygraph", make(paddle.optimizer.AdamW, amsgrad=amsgrad))
    assert_close(run.train(range(8)), expected.train(range(8)), rtol=1e-5)
    assert_close(run.weights(), expected.weights())


@needs_amsgrad
@pytest.mark.parametrize("amsgrad", [False, True])
def test_a_run_switches_to_stock_adamw_and_back(amsgrad):
    def start(cls):
        with paddle.utils.unique_name.guard():
            return Training("dygraph", make(cls, amsgrad=amsgrad))

    def hand_over(run, cls):
        following = start(cls)
        following.model.set_state_dict(run.model.state_dict())
        following.optimizer.set_state_dict(run.optimizer.state_dict())
        return following

    expected, run = start(paddle.optimizer.AdamW), start(DistributedFusedAdamW)
    expected.train(range(9))
    run.train(range(3))
    with paddle.utils.unique_name.guard():  # Paddle numbers its moments at the first step
        run = hand_over(run, paddle.optimizer.AdamW)
        run.train(range(3, 6))
    run = hand_over(run, DistributedFusedAdamW)
    run.train(range(6, 9))
    assert_close(run.weights(), expected.weights())


def test_a_group_and_the_ratio_can_change_between_steps():
    ratio = [1.0]
    run = adamw("dygraph", groups=lambda params: [{"params": params}], lr_ratio=lambda _: ratio[0])
    expected = reference.AdamW(WEIGHTS)
    expected.step(randoms(1))
    run.train([1])
    run.optimizer._param_groups[0]["epsilon"] = expected.epsilon = 0.5
    ratio[0], expected.rates = 3, [3] * len(SHAPES)
    run.optimizer._apply_decay_param_fun, expected.decays = lambda _: False, [0] * len(SHAPES)
    expected.step(randoms(2))
    assert_close(run.train([2]).weights(), expected.weights)


def test_amsgrad_cannot_change():
    with pytest.raises(AttributeError):
        adamw("dygraph").optimizer._amsgrad = True


def test_amsgrad_resumes_bit_for_bit(mode, tmp_path):
    def start():
        return adamw(mode, mixed("float16"), amsgrad=True, beta2=0.5)

    first, second = start().train([1, 2, 3]), start()
    first.call("save", tmp_path)
    second.call("load", tmp_path)
    assert_same(second.train([4, 5]).masters(), first.train([4, 5]).masters())


@pytest.mark.parametrize(
    ("saved", "loading", "message"),
    [
        ({}, {"cls": DistributedFusedLamb}, "saved by AdamW, but this optimizer is LAMB"),
        ({"cls": DistributedFusedLamb}, {}, "saved by LAMB, but this optimizer is AdamW"),
        ({"amsgrad": True}, {}, "saved by AdamW with amsgrad, but this optimizer is AdamW$"),
    ],
)
def test_the_checkpoint_of_another_optimizer_is_refused(saved, loading, message, tmp_path):
    first, second = (
        Run("dygraph", WEIGHTS, **{"cls": DistributedFusedAdamW, **options})
        for options in (saved, loading)
    )
    first.train([1]).optimizer.save(tmp_path)
    with pytest.raises(ValueError, match=message):
        second.optimizer.load(tmp_path)
    if type(first.optimizer) is not type(second.optimizer):
        with pytest.raises(ValueError, match=r"state of distributed_fused_\w+, but this optimizer"):
            second.optimizer.set_state_dict(first.optimizer.state_dict())
    assert_same(second.weights(), WEIGHTS)


def test_a_release_that_knows_only_lamb_does_not_know_the_format(tmp_path):
    adamw("dygraph").optimizer.save(tmp_path)
    known = ("paddle_ext.checkpoint", "paddle_ext.checkpoint.partitioned")
    assert json.loads((tmp_path / "manifest.json").read_text())["format"] not in known


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"lr_ratio": 0.5}, TypeError, "lr_ratio must be callable"),
        ({"apply_decay_param_fun": ["w"]}, TypeError, "apply_decay_param_fun must be callable"),
        ({"use_lowprecision_moment": len}, TypeError, "use_lowprecision_moment must be True or"),
        ({"beta2": 1}, ValueError, r"beta2 must be in \[0, 1\)"),
        ({"groups": lambda p: [{"params": p, "beta1": -1}]}, ValueError, r"\['beta1'\] must be in"),
        ({"lr_ratio": lambda _: np.nan}, ValueError, r"lr_ratios\[0\] must be finite"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        adamw("dygraph", **options).train([1])
