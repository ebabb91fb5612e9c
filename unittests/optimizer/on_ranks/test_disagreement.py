"""Ranks that differ get the right result or an error, all of them."""

import numpy as np
import paddle
import pytest
from paddle.nn import ClipGradByNorm, ClipGradByValue
from support.modes import ADAMW, LAMB, Run, assert_same, mixed, needs_paddle3, randoms, with_adamw
from support.ranks import (
    RANK,
    SIZE,
    assert_ranks_agree,
    assert_weights,
    fresh_group,
    grads_of,
    mean,
)

pytestmark = [pytest.mark.ranks(2), needs_paddle3("several ranks need its process groups")]

DTYPES = mixed("bfloat16")
WEIGHTS = randoms(0, DTYPES)


def assert_refused(run, message):
    before = run.state()
    with pytest.raises(ValueError, match=message):
        run.step(grads_of(RANK, 0, DTYPES))
    assert_same(run.state(), before)


@pytest.mark.parametrize("index", [0, 5])
def test_weights_set_on_one_rank_raise_until_all_have_them(rule, mode, index):
    run, weights = rule.run(mode, WEIGHTS, DTYPES), list(WEIGHTS)
    weights[index] = randoms(7, DTYPES)[index]
    if RANK == 0:
        run.write(run.params[index], weights[index])
    assert_refused(run, "ranks differ in their weights")
    run.write(run.params[index], weights[index])
    run.step(grads_of(RANK, 1, DTYPES))
    expected = rule.exact(weights)
    expected.step(mean([grads_of(rank, 1, DTYPES) for rank in range(SIZE)], DTYPES))
    assert_weights(run, expected.weights)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda optimizer: optimizer.set_lr(0.0), "differ in their learning rate"),
        (lambda optimizer: optimizer.set_lr(np.nan), "learning.rate"),
        (lambda optimizer: optimizer._set_scale(2), "differ in .*loss scale"),
        (
            lambda optimizer: setattr(optimizer, f"_{optimizer._settings.rule.decay}", 0.5),
            "differ in .*decay",
        ),
        (lambda optimizer: setattr(optimizer._grad_clip, "clip_norm", 2), "differ in .*clip norm"),
        (lambda optimizer: setattr(optimizer._parameter_list[3], "need_clip", False), "differ in"),
        (lambda optimizer: setattr(optimizer, "_grad_clip", ClipGradByValue(1)), "differ in"),
    ],
)
@with_adamw
def test_a_setting_of_one_rank_raises(rule, change, message):
    run = rule.run("dygraph", WEIGHTS, DTYPES, clip=1.0).train([1])
    if RANK == SIZE - 1:
        change(run.optimizer)
    assert_refused(run, message)


def test_a_clip_of_each_tensor_on_one_rank_raises(rule):
    """That rank has more norms to add up."""
    run = rule.run("dygraph", WEIGHTS, DTYPES, clip=1.0, group=fresh_group()).train([1])
    if RANK == SIZE - 1:
        run.optimizer._grad_clip = ClipGradByNorm(1.0)
    before = run.weights()
    with pytest.raises((ValueError, RuntimeError), match="rank"):
        run.train([2])
    assert_same(run.weights(), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cls": LAMB.cls}, "different models"),
        ({"amsgrad": True}, "amsgrad = True"),
        ({"lr_ratio": lambda _: 2}, "rate 2"),
        ({"groups": lambda params: [{"params": params, "beta2": 0.5}]}, "beta2 0.5"),
    ],
)
def test_another_adamw_on_one_rank_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Run("dygraph", WEIGHTS, DTYPES, **{"cls": ADAMW.cls, **(options if RANK else {})})


def test_a_group_added_on_all_ranks_starts_from_the_first_ranks_weights(rule):
    run, late = rule.run("dygraph", randoms(0)).train([1]), paddle.create_parameter([40], "float32")
    late.set_value(np.full(40, 1 + RANK, "f"))
    run.optimizer._add_param_group({"params": late, "learning_rate": 10.0})
    late.grad = paddle.ones([40])
    run.train([2])
    expected = rule.exact([*randoms(0), np.ones(40)], rates=[1] * 6 + [10])
    expected.step([*randoms(1), None])
    expected.step([*randoms(2), np.ones(40)])
    assert_weights(run, expected.weights[:-1])
    np.testing.assert_allclose(late.numpy(), expected.weights[-1], atol=1e-6)


@pytest.mark.parametrize("loaded", [False, True])
def test_a_frozen_weight_set_on_one_rank_raises_but_statistics_may_differ(rule, folder, loaded):
    model = paddle.nn.Sequential(paddle.nn.Linear(4, 4), paddle.nn.BatchNorm1D(4))
    frozen = model[0].weight
    frozen.stop_gradient = True
    optimizer = rule.build(parameters=model.parameters())

    def step():
        model(paddle.arange(8.0).reshape([2, 4]) + RANK).square().mean().backward()
        optimizer.step()

    if loaded:
        step()
        optimizer.save(folder, model)
        optimizer.load(folder, model)
    if RANK == 0:
        frozen.set_value(np.ones([4, 4], "f"))
    with pytest.raises(ValueError, match=f"differ in their weights: rank 1's '{frozen.name}'"):
        step()
    frozen.set_value(np.ones([4, 4], "f"))
    step()


class Half(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter(
            [32], None, "float32", False, paddle.nn.initializer.Constant(1)
        )
        self.to(dtype="float16")
        self.bias = self.create_parameter([32], is_bias=True, dtype="float32")

    def forward(self, x):
        return (x * self.weight.astype("float32") + self.bias).square().mean()


def test_data_parallel_with_float16_changes_nothing(rule):
    plain, wrapped = Half(), paddle.DataParallel(Half())
    for model in (plain, wrapped):
        optimizer = rule.build(0.1, parameters=model.parameters())
        for step in range(3):
            model(paddle.to_tensor(randoms((RANK, step), shapes=[(32,)])[0].astype("f"))).backward()
            optimizer.step()
            optimizer.clear_grad()
        assert optimizer.skipped_steps == 0
    assert_same(*([param.numpy() for param in model.parameters()] for model in (plain, wrapped)))
    assert_ranks_agree([wrapped._layers.bias.numpy()])


@pytest.mark.parametrize("change", ["unfreeze", "add", "cast"])
def test_data_parallel_with_float16_follows_a_change(rule, change):
    results = []
    for wrap in (lambda layer: layer, paddle.DataParallel):
        layer = Half()
        layer.bias.stop_gradient = change == "unfreeze"
        if change == "cast":
            layer.to(dtype="float32")
        params = [layer.weight] if change == "add" else layer.parameters()
        optimizer = rule.build(0.1, parameters=params)
        if change == "cast":
            layer.weight._to(dtype="float16")
        model, layer.bias.stop_gradient = wrap(layer), False
        if change == "add":
            optimizer._parameter_list.append(layer.bias)
        model(paddle.arange(32.0) / 8 + RANK).backward()
        optimizer.step()
        assert optimizer.skipped_steps == 0
        results.append([param.numpy() for param in layer.parameters()])
    assert_same(*results)


def test_data_parallel_with_float16_and_a_parameter_of_another_optimizer(rule):
    if paddle.get_device() != "cpu":
        pytest.skip("NCCL reduces float16")
    model = paddle.DataParallel(Half())
    optimizer = rule.build(parameters=[model._layers.weight])
    with pytest.raises(ValueError, match=f"cannot average.*float16.*'{model._layers.bias.name}'"):
        model(paddle.ones([32]))
    assert optimizer.skipped_steps == 0
