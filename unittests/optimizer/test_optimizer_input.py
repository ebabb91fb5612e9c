"""Bad input to the optimizer gets an error that names it, before anything changes."""

import numpy as np
import paddle
import pytest
from support.modes import Session, assert_same, mlp, randoms, with_adamw

WEIGHTS = randoms(0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"beta1": 1}, ValueError, r"beta1 must be in \[0, 1\).*got 1"),
        ({"beta2": -0.1}, ValueError, "beta2 must be in.*got -0.1"),
        ({"beta2": 1 - 1e-12}, ValueError, "beta2 must be in.*as a float32"),
        ({"epsilon": -1e-6}, ValueError, "epsilon must be at least 0, got -1e-06"),
        ({"lr": float("nan")}, ValueError, "learning_rate must be finite, got nan"),
        ({"lr": "0.1"}, TypeError, "learning_rate must be a number, got '0.1'"),
        ({"alignment": 100}, ValueError, "alignment must be a power of two.*got 100"),
        ({"alignment": 2}, ValueError, "got alignment = 2"),
        (
            {"gradient_accumulation_steps": 0},
            ValueError,
            "accumulation_steps must be at least 1, got 0",
        ),
        ({"nproc_per_node": 2}, ValueError, "nproc_per_node must divide the 1 ranks, got 2"),
        ({"clip_after_allreduce": "no"}, TypeError, "clip_after_allreduce must be True or False"),
        ({"group": 0}, TypeError, "group must come from paddle.distributed.new_group, got 0"),
        (
            {"groups": lambda p: [{"params": p, "exclude_from_weight_decay_fn": ["bias"]}]},
            TypeError,
            "must be callable",
        ),
        ({"groups": lambda p: []}, ValueError, "parameters is empty"),
        ({"groups": lambda p: p[0]}, TypeError, "parameters must be a list"),
        ({"groups": lambda p: [*p, p[1]]}, ValueError, r"parameters\[6\] repeats"),
        ({"groups": lambda p: [{"params": p, "momentum": 0.5}]}, ValueError, "sets momentum = 0.5"),
        ({"groups": lambda p: [{"lr": 1}]}, TypeError, "a dict with 'params'"),
        (
            {"attrs": {1: {"regularizer": paddle.regularizer.L2Decay(1.0)}}},
            ValueError,
            "has a regularizer",
        ),
        ({"dtypes": ["float32", "float64"] * 3}, TypeError, r"param\[1\] has dtype float64"),
    ],
)
def test_bad_argument(rule, native_mode, options, error, message):
    with pytest.raises(error, match=message):
        rule.run(native_mode, WEIGHTS, **options)


def test_an_exclusion_that_is_no_function(rule):
    with pytest.raises(TypeError, match=f"{rule.exclusion} must be callable"):
        rule.run("dygraph", WEIGHTS, **{rule.exclusion: ["bias"]})


def test_other_kinds_of_clipping_are_refused(rule):
    with pytest.raises(TypeError, match="ClipGradByValue, got a float"):
        rule.build(parameters=mlp().parameters(), grad_clip=1.0)


def test_nothing_to_train(rule):
    with pytest.raises(ValueError, match="nothing to train"):
        rule.run("dygraph", [np.ones(2)], attrs={0: {"trainable": False}})


@with_adamw
def test_sparse_gradient_in_dygraph(rule):
    table = paddle.nn.Embedding(5, 2, sparse=True)
    optimizer = rule.build(parameters=table.parameters())
    before = table.weight.numpy()
    table(paddle.to_tensor([1])).sum().backward()
    with pytest.raises(TypeError, match=r"grad\[0\] is a SelectedRows.*sparse"):
        optimizer.step()
    assert_same([table.weight.numpy()], [before])


def test_sparse_gradient_in_the_old_ir(rule):
    """In PIR, Paddle gives the same layer a dense gradient."""
    session = Session("old_ir")
    with session.build():
        table = paddle.nn.Embedding(5, 2, sparse=True)
        loss = table(session.input("ids", np.array([1]))).mean()
        with pytest.raises(TypeError, match=r"the gradient of 'embedding_0\.w_0' is sparse"):
            rule.build().minimize(loss)


@with_adamw
def test_misuse_of_a_static_optimizer(rule):
    session = Session("pir")
    with session.build():
        loss = mlp()(session.input("x", np.ones((1, 6), "f"))).mean()
        optimizer = rule.build()
        with pytest.raises(RuntimeError, match="no state yet"):
            optimizer.state_dict()
        with pytest.raises(ValueError, match="startup program does not initialise 'linear_"):
            rule.build().minimize(loss, paddle.static.Program())
        optimizer.minimize(loss)
        before = str(session.main)
        with pytest.raises(RuntimeError, match="in use already"):
            optimizer.minimize(loss)
        assert str(session.main) == before
        with pytest.raises(RuntimeError, match="step is for dygraph"):
            optimizer.step()
    with session.running(), pytest.raises(RuntimeError, match="Run the startup program first"):
        optimizer.state_dict()


def test_several_ranks_without_a_process_group(rule, monkeypatch):
    monkeypatch.setattr(paddle.distributed, "get_world_size", lambda: 2)
    with pytest.raises(RuntimeError, match=r"2 ranks, but no process group.*init_parallel_env"):
        rule.run("dygraph", WEIGHTS)


def test_gradient_of_somebody_elses_parameter(rule):
    model = mlp()
    optimizer = rule.build(parameters=model.parameters()[1:])
    loss = model(paddle.ones([6])).sum()
    loss.backward()
    with pytest.raises(ValueError, match=f"'{model.parameters()[0].name}' is not among"):
        optimizer.minimize(loss, parameters=model.parameters())


def test_lazy_parameter_that_was_never_initialised(rule):
    with paddle.LazyGuard():
        layer = paddle.nn.Linear(2, 2)
    with pytest.raises(ValueError, match=r"param\[0\] has no data"):
        rule.build(parameters=layer.parameters())


def test_set_gradient_clip_is_not_ignored(rule):
    session = Session("old_ir")
    with session.build():
        loss = mlp()(session.input("x", np.ones((1, 6), "f"))).mean()
        paddle.nn.clip.set_gradient_clip(paddle.nn.ClipGradByGlobalNorm(1.0))
        with pytest.raises(ValueError, match="clipped by set_gradient_clip"):
            rule.build().minimize(loss)


def test_two_gradients_for_one_parameter(rule, native_mode):
    session = Session(native_mode)
    with session.build():
        param, grad = session.parameter(np.ones(2)), session.input("grad", np.ones(2, "f"))
        optimizer = rule.build(parameters=[param])
        with pytest.raises(ValueError, match=f"params_grads repeats '{param.name}'"):
            optimizer.apply_gradients([(param, grad), (param, grad * 2)])


def test_a_tied_parameter_may_be_listed_twice_with_its_gradient(rule):
    layer = paddle.nn.Linear(2, 2)
    optimizer = rule.build(0.5, parameters=layer.parameters())
    layer(paddle.ones([2])).sum().backward()
    optimizer.apply_gradients([(p, p.grad / 2) for p in (layer.bias, layer.weight, layer.bias)])
    assert layer.bias.tolist() == pytest.approx([-0.5, -0.5], abs=1e-4)
