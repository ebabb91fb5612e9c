"""Half parameters and loss scaling.

Paddle turns automatic mixed precision off on the CPU. So the tests store half and cast to compute,
and switch on the parts of GradScaler and static.amp that talk to an optimizer.
"""

import numpy as np
import paddle
import pytest
from support import reference
from support.modes import (
    PLACE,
    Session,
    Training,
    assert_close,
    assert_same,
    batch,
    mixed,
    mlp,
    randoms,
    with_adamw,
    with_amsgrad,
)
from support.scaler import enabled_scaler

HALVES = ["float16", "bfloat16"]


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("only_half", [False, True])
@pytest.mark.parametrize(
    ("rule", "master_norm"),
    [("lamb", True), ("lamb", False), pytest.param("adamw", True, marks=pytest.mark.slow)],
    indirect=["rule"],
)
def test_masters_match_float64_and_weights_are_their_rounding(
    rule, mode, half, only_half, master_norm
):
    dtypes = [half] * 6 if only_half else mixed(half)
    weights = randoms(0, dtypes)
    options = {} if master_norm else {"use_master_param_norm": False}
    run = rule.run(mode, weights, dtypes, clip=1.0, lr=0.1, **options)
    expected = rule.exact(weights, clip=1, lr=0.1)
    for seed in range(1, 5):
        if not master_norm:
            norms = [np.linalg.norm(weight) for weight in run.weights()]
            expected.weight_norm = lambda i, _, norms=norms: norms[i]
        expected.step(randoms(seed, dtypes))
        masters = run.train([seed]).masters()
        assert_close(masters, expected.weights, atol=1.5e-6)
        assert_same(run.weights(), list(map(reference.rounded, masters, dtypes)))


@pytest.mark.parametrize("threads", [1, 3])
def test_large_tensors_that_follow_larger_and_smaller_ones(rule, threads, monkeypatch):
    """On the CPU, one's second pass is made during the next one's first, in the same scratch."""
    monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
    shapes = [(size,) for size in (40_001, 140_003, 7, 33_000, (3 << 20) + 5, 70_001, 65_600) * 2]
    del shapes[-3]
    dtypes = ["float32"] * 7 + ["bfloat16"] * 6
    weights, grads = (randoms(seed, dtypes, shapes) for seed in (0, 1))
    run = rule.run("dygraph", weights, dtypes, clip=1.0, lr=0.1)
    expected = rule.exact(weights, clip=1, lr=0.1)
    run.step(grads)
    expected.step(grads)
    assert_close(run.masters(), expected.weights, atol=1.5e-6)
    assert_same(run.weights(), list(map(reference.rounded, run.masters(), dtypes)))


@with_adamw
def test_updates_too_small_for_a_half_add_up_in_the_master(rule):
    run = rule.run("dygraph", [np.ones(4)], ["bfloat16"], lr=1e-4, decay=0)
    for _ in range(100):
        run.step([np.ones(4)])
    assert_close(run.weights(), [np.full(4, 0.99)], atol=2**-9)


@pytest.mark.parametrize("half", HALVES)
def test_backward_into_half_parameters(rule, native_mode, half):
    def train(mode, dtype):
        session, (start,) = Session(mode), randoms(0, [half], [(5,)])
        with session.build():
            param = session.parameter(start, dtype)
            optimizer = rule.ours(0.05)([param])
            if not session.eager:
                optimizer.minimize(param.astype("float32").square().mean())
        session.start()
        session.write(param, start)
        for _ in range(4):
            if session.eager:
                param.astype("float32").square().mean().backward()
                optimizer.step()
                optimizer.clear_grad()
            session.fetch([])
        return session.read(param)

    assert_close([train(native_mode, half)], [train("dygraph", "float32")], atol=0, rtol=2**-6)


@with_amsgrad
def test_casting_the_model_after_building_the_optimizer(rule):
    run, expected = rule.run("dygraph", randoms(0)).train([1]), rule.exact(randoms(0))
    expected.step(randoms(1))
    run.dtypes = mixed("float16")
    for param, dtype in zip(run.params, run.dtypes, strict=True):
        param.clear_gradient(False)
        paddle.nn.ParameterList([param]).to(dtype=dtype)
    expected.weights = run.weights()
    expected.step(randoms(2, run.dtypes))
    assert_close(run.train([2]).masters(), expected.weights)


@pytest.mark.parametrize("clip_after", [True, False])
@with_adamw
def test_global_scale_is_divided_out(rule, mode, clip_after):
    dtypes = mixed("float16")
    run = rule.run(
        mode, randoms(0, dtypes), dtypes, scale=256, clip=2.0, clip_after_allreduce=clip_after
    )
    expected = rule.exact(randoms(0, dtypes), clip=2)
    for seed in (1, 2):
        run.step([256 * grad for grad in randoms(seed, dtypes)])
        expected.step(randoms(seed, dtypes))
    assert_close(run.masters(), expected.weights)
    assert run.call("grad_norm") == pytest.approx(
        reference.global_norm(randoms(2, dtypes)), rel=1e-6
    )


@pytest.mark.parametrize("call", ["step", "minimize"])
@with_adamw
def test_grad_scaler_skips_an_overflow_and_lowers_its_scale(rule, call):
    model, scaler = mlp(), enabled_scaler(1024)
    optimizer = rule.ours()(model.parameters())
    for seed, factor in ((0, 1), (7, np.inf), (1, 1)):
        loss = scaler.scale(model(paddle.to_tensor(batch(seed))).square().mean() * factor)
        loss.backward()
        if call == "step":
            scaler.step(optimizer)
            scaler.update()
        else:
            scaler.minimize(optimizer, loss)
        optimizer.clear_grad()
    expected = Training("dygraph", rule.stock())
    expected.train((0, 1))
    assert_close([param.numpy() for param in model.parameters()], expected.weights())
    assert (scaler._scale.item(), optimizer.skipped_steps) == (512, 1)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_overflow_that_only_the_scaler_saw_skips_one_step(rule, accumulate):
    run = rule.run("dygraph", randoms(0), gradient_accumulation_steps=accumulate)
    run.optimizer._set_auxiliary_var("found_inf", paddle.to_tensor([True]))
    assert_same(run.train([1] * accumulate).weights(), randoms(0))
    assert run.optimizer._get_auxiliary_var("found_inf")
    fresh = rule.run("dygraph", randoms(0), gradient_accumulation_steps=accumulate)
    assert_same(run.train([2] * accumulate).state(), fresh.train([2] * accumulate).state())


@pytest.mark.parametrize("mode", ["pir", "old_ir"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_static_amp_hands_over_its_scale_and_reads_found_inf(rule, mode, accumulate):
    session = Session(mode)
    with session.build():
        model = mlp()
        loss = model(session.input("x", batch(0))).square().mean()
        inner = rule.build(0.01, gradient_accumulation_steps=accumulate)
        dynamic = {"init_loss_scaling": 1024.0, "decr_every_n_nan_or_inf": 1, "decr_ratio": 0.5}
        if mode == "pir":
            scaler = enabled_scaler(1024)
            optimizer = paddle.static.amp.decorator.OptimizerWithMixedPrecision(
                inner, None, "O1", "float16", 1.0, False, None, None, None, None
            )
            scaler.minimize(optimizer, scaler.scale(loss))
        else:
            lists = paddle.static.amp.CustomOpLists(
                custom_black_list={"matmul_v2", "elementwise_add"}
            )
            optimizer = paddle.static.amp.decorate(
                inner, lists, use_dynamic_loss_scaling=True, **dynamic
            )
            optimizer.minimize(loss)
    for x in (batch(0), batch(7) * np.float32(np.inf), batch(1)):
        for _ in range(accumulate):
            session.fetch([loss], {"x": x})
    expected = Training("dygraph", rule.ours(gradient_accumulation_steps=accumulate))
    expected.train([0] * accumulate + [1] * accumulate)
    assert_close([session.read(param) for param in model.parameters()], expected.weights())
    assert session.read(optimizer.get_loss_scaling()).item() == 512


def test_static_amp_with_pure_half_parameters(rule):
    """Only builds and starts: the CPU has no half matmul to run."""
    session = Session("old_ir")
    with session.build():
        model = mlp()
        loss = model(session.input("x", batch(0))).square().mean()
        inner = rule.build()
        lists = paddle.static.amp.CustomOpLists()
        lists.unsupported_list = set()  # on the CPU it lists every op
        optimizer = paddle.static.amp.decorate(
            inner, lists, use_pure_fp16=True, use_fp16_guard=False
        )
        optimizer.minimize(loss)
    session.start()
    with session.running():
        optimizer.amp_init(PLACE)
        masters = inner.state_dict()["master_weights"]
    halves = [session.read(param) for param in model.parameters()]
    assert_same([masters[param.name] for param in model.parameters()], halves)
    # Paddle made the halves, and some of its versions truncate.
    assert_close(halves, [param.numpy() for param in mlp().parameters()], rtol=2**-10)
