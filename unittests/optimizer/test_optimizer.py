"""Each optimizer on one rank, against float64 NumPy and Paddle's own of that kind."""

import inspect
import warnings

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
    batch,
    mixed,
    mlp,
    needs_paddle3,
    randoms,
    with_adamw,
    with_amsgrad,
)

import paddle_ext

WEIGHTS = randoms(0)


def is_vector(param):
    return len(param.shape) == 1


def test_lambs_signature_is_the_stock_one_plus_ours():
    def defaults(cls):
        return {name: p.default for name, p in inspect.signature(cls.__init__).parameters.items()}

    expected = {**defaults(paddle.incubate.DistributedFusedLamb), "is_grad_scaled_by_nranks": None}
    assert list(defaults(paddle_ext.DistributedFusedLamb).items()) == [
        *expected.items(),
        ("group", None),
        ("shard_gradients", False),
        ("overlap_allreduce", True),
    ]


@pytest.mark.parametrize("clip", [None, 0.5, 1e4])
@pytest.mark.parametrize("clip_after", [True, False])
def test_matches_float64(rule, mode, clip, clip_after):
    options = {"beta1": 0.8, "beta2": 0.95, "epsilon": 1e-3, "decay": 0.1}
    options |= {"undecayed": is_vector, "clip_after_allreduce": clip_after}
    run = rule.run(mode, WEIGHTS, clip=clip, alignment=32, **options)
    decays = [0 if len(shape) == 1 else 0.1 for shape in SHAPES]
    expected = rule.exact(WEIGHTS, decays=decays, clip=clip, betas=(0.8, 0.95), epsilon=1e-3)
    for seed in range(1, 7):
        expected.step(randoms(seed))
    assert_close(run.train(range(1, 7)).weights(), expected.weights)
    assert run.call("grad_norm") == pytest.approx(reference.global_norm(randoms(6)), rel=1e-6)


def test_in_lamb_zero_weights_and_zero_updates_use_a_ratio_of_one(mode):
    weights, grads = [np.zeros(4), np.ones(4)], [np.full(4, 2.0), np.zeros(4)]
    run = Run(mode, weights, lamb_weight_decay=None)
    run.step(grads)
    assert_close(run.weights(), [np.full(4, -0.01), np.ones(4)])


@with_adamw
def test_trains_like_paddle(rule, mode):
    def options():
        return {
            "grad_clip": paddle.nn.ClipGradByGlobalNorm(0.3),
            "undecayed": is_vector,
        }

    run, expected = (
        Training(mode, rule.ours(**options())),
        Training("dygraph", rule.stock(**options())),
    )
    assert_close(run.train(range(8)), expected.train(range(8)), rtol=1e-5)
    assert_close(run.weights(), expected.weights())


def test_scheduler(rule, native_mode):
    runs = [
        Training(mode, make(paddle.optimizer.lr.StepDecay(0.05, step_size=1, gamma=0.5)))
        for mode, make in ((native_mode, rule.ours), ("dygraph", rule.stock))
    ]
    for run in runs:
        for seed in range(4):
            run.step(batch(seed))
            run.optimizer._learning_rate.step()
    assert_close(runs[0].weights(), runs[1].weights())


def test_clip_norm_can_change_between_steps(rule):
    run, expected = rule.run("dygraph", WEIGHTS, clip=1e3), rule.exact(WEIGHTS)
    for seed, limit in ((1, 1e3), (2, 0.1)):
        run.optimizer._grad_clip.clip_norm = expected.clip = limit
        expected.step(randoms(seed))
        assert_close(run.train([seed]).weights(), expected.weights)


def test_set_lr(rule):
    run, expected = rule.run("dygraph", WEIGHTS).train([1]), rule.exact(WEIGHTS)
    expected.step(randoms(1))
    run.optimizer.set_lr(0.5)
    expected.lr = 0.5
    expected.step(randoms(2))
    assert_close(run.train([2]).weights(), expected.weights)


@pytest.mark.parametrize("full_graph", [True, False])
def test_model_under_to_static(rule, full_graph):
    run = Training(
        "dygraph", rule.ours(), lambda model: paddle.jit.to_static(model, full_graph=full_graph)
    )
    expected = Training("dygraph", rule.stock())
    assert_close(run.train(range(4)), expected.train(range(4)), rtol=1e-5)
    assert_close(run.weights(), expected.weights())


@needs_paddle3("Paddle 2 cannot trace backward()")
def test_whole_step_under_to_static(rule):
    model = mlp()
    optimizer = rule.ours()(model.parameters())

    @paddle.jit.to_static(full_graph=False)
    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    losses = [step(paddle.to_tensor(batch(seed))).item() for seed in range(4)]
    assert_close(losses, Training("dygraph", rule.stock()).train(range(4)), rtol=1e-5)


def test_minimize_in_dygraph(rule):
    model, expected = mlp(), Training("dygraph", rule.stock())
    optimizer = rule.ours()(model.parameters())
    for seed in range(3):
        loss = model(paddle.to_tensor(batch(seed))).square().mean()
        loss.backward()
        optimizer.minimize(loss)
        model.clear_gradients()
    expected.train(range(3))
    assert_close([param.numpy() for param in model.parameters()], expected.weights())


@pytest.mark.parametrize("bad", [np.inf, np.nan])
@with_adamw
def test_non_finite_step_changes_nothing_and_is_counted(rule, mode, bad):
    run, grads = rule.run(mode, WEIGHTS).train([1]), randoms(2)
    before = run.state()
    grads[3][-1, -1] = bad
    run.step(grads)
    assert_same(run.state(), before)
    assert run.call("skipped_steps") == 1
    assert not np.isfinite(run.call("grad_norm"))
    assert_same(run.train([3]).state(), rule.run(mode, WEIGHTS).train([1, 3]).state())
    assert run.call("skipped_steps") == 1


@with_adamw
def test_long_run_of_skipped_steps_warns(rule, mode):
    run = rule.run(mode, [np.ones(2)])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for value in [*[np.inf] * 19, 1, *[np.inf] * 65]:
            run.step([np.full(2, value)])
    messages = [str(warning.message) for warning in caught if warning.category is RuntimeWarning]
    assert [message.split(" steps")[0] for message in messages] == [
        f"{rule.name} has skipped 20",
        f"{rule.name} has skipped 40",
    ]


def test_groups_and_param_attrs_under_one_clip(rule, mode):
    def groups(params):
        return [
            {"params": params[:2], "learning_rate": 0.5, "weight_decay": 0.3},
            {"params": params[2], rule.decay: 0.0},
            {"params": params[3:], "exclude_from_weight_decay_fn": is_vector},
        ]

    run = rule.run(mode, WEIGHTS, groups=groups, attrs={4: {"learning_rate": 3.0}}, clip=1.0)
    decays, rates = [0.3, 0.3, 0, 0.01, 0.01, 0], [0.5, 0.5, 1, 1, 3, 1]
    expected = rule.exact(WEIGHTS, decays=decays, rates=rates, clip=1)
    for seed in (1, 2, 3):
        expected.step(randoms(seed))
    assert_close(run.train((1, 2, 3)).weights(), expected.weights)


def test_frozen_and_unused_parameters_are_left_alone(rule, mode):
    run = rule.run(mode, WEIGHTS, attrs={0: {"trainable": False}}, gradless=(0, 3))
    expected = rule.exact(WEIGHTS)
    for seed in (1, 2):
        grads = [None if i in (0, 3) else grad for i, grad in enumerate(randoms(seed))]
        run.step(grads)
        expected.step(grads)
    assert_close(run.weights(), expected.weights)
    assert_same([run.weights()[i] for i in (0, 3)], [WEIGHTS[0], WEIGHTS[3]])


@with_adamw
def test_parameter_without_a_gradient_keeps_its_own_step_count(rule):
    runs = [rule.run("dygraph", WEIGHTS), rule.stock_run(WEIGHTS)]
    for seed in range(1, 7):
        for run in runs:
            run.step(
                [None if (i + seed) % 3 == 0 else grad for i, grad in enumerate(randoms(seed))]
            )
    assert_close(runs[0].weights(), runs[1].weights())


@with_amsgrad
def test_freezing_and_unfreezing_midway_follows_paddle(rule):
    def frozen_at_first(make):
        def build(params):
            params[0].stop_gradient = True
            return make(params)

        return Training("dygraph", build)

    runs = [frozen_at_first(rule.ours()), frozen_at_first(rule.stock())]
    for run in runs:
        params = run.model.parameters()
        run.train((0, 1))
        params[0].stop_gradient, params[2].stop_gradient = False, True
        run.train((2, 3))
        params[2].stop_gradient = False
        run.train((4, 5))
    assert_close(runs[0].weights(), runs[1].weights())


@pytest.mark.parametrize("half", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("master_sums", [True, False])
def test_accumulation_sums(rule, mode, half, master_sums):
    dtypes = mixed(half)
    weights = randoms(0, dtypes)
    run = rule.run(
        mode,
        weights,
        dtypes,
        gradient_accumulation_steps=3,
        use_master_acc_grad=master_sums,
        clip=5.0,
    )
    expected = rule.exact(weights, clip=5)
    for cycle in ((1, 2, 3), (4, 5, 6)):
        before = run.state()
        assert_same(run.train(cycle[:2]).state(), before)
        sums = randoms(cycle[0], dtypes)
        for seed in cycle[1:]:
            terms = zip(sums, randoms(seed, dtypes), dtypes, strict=True)
            sums = [reference.rounded(a + b, "float32" if master_sums else d) for a, b, d in terms]
        expected.step(sums)
        assert_close(run.train(cycle[2:]).masters(), expected.weights)


@with_adamw
def test_accumulation_remembers_missing_and_non_finite_gradients(rule):
    run, expected = rule.run("dygraph", WEIGHTS, gradient_accumulation_steps=2), rule.exact(WEIGHTS)
    a, b = randoms(1), randoms(2)
    run.step([*a[:5], np.full(200, np.inf)])
    run.step(b)
    assert run.optimizer.skipped_steps == 1
    run.step([a[0], None, None, *a[3:]])
    run.step([None, b[1], None, *b[3:]])
    expected.step([a[0], b[1], None, *(x + y for x, y in zip(a[3:], b[3:], strict=True))])
    assert_close(run.weights(), expected.weights)


def test_model_fit_save_and_load(rule, tmp_path):
    def fit(make):
        model = paddle.Model(mlp())
        model.prepare(make(model.parameters()), paddle.nn.MSELoss())
        return model

    data = list(zip(batch(0, 12), batch(1, 12)[:, :3], strict=True))
    dataset = type(
        "Rows", (paddle.io.Dataset,), {"__getitem__": lambda _, i: data[i], "__len__": lambda _: 12}
    )()
    options = {"batch_size": 4, "shuffle": False, "verbose": 0}
    expected = fit(rule.stock())
    expected.fit(dataset, epochs=2, **options)
    with paddle.utils.unique_name.guard():
        first = fit(rule.ours())
    first.fit(dataset, **options)
    first.save(str(tmp_path / "model"))
    with paddle.utils.unique_name.guard():
        second = fit(rule.ours())
    second.load(str(tmp_path / "model"))
    second.fit(dataset, **options)
    assert_close(*([param.numpy() for param in model.parameters()] for model in (second, expected)))


@needs_paddle3("Paddle 2 cannot reset its memory statistics")
@with_adamw
def test_state_is_eight_bytes_a_parameter_and_a_step_allocates_nothing_like_it(rule):
    def stat(kind):
        return getattr(paddle.base.core, f"host_memory_stat_{kind}_value")("Allocated", 0)

    layer = paddle.nn.Linear(1024, 1024, bias_attr=False)
    layer(paddle.ones([1, 1024])).sum().backward()
    before = stat("current")
    optimizer = rule.ours(grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0))(layer.parameters())
    optimizer.clear_grad()  # moves the gradient into the flat buffer
    assert stat("current") - before == pytest.approx(8 * 2**20, abs=2**17)
    paddle.base.core.host_memory_stat_reset_peak_value("Allocated", 0)
    optimizer.step()
    optimizer.clear_grad()
    assert stat("peak") - stat("current") < 2**16
