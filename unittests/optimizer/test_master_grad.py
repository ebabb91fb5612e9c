"""Float32 gradients of half parameters keep their precision."""

from functools import partial

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer
from support.master_grad import CLIP, EPSILON, RATE, Job, by_both_means, own_amp_state  # noqa: F401
from support.modes import (
    Session,
    assert_close,
    assert_same,
    needs_paddle3,
    randoms,
    with_adamw,
)
from support.scaler import enabled_scaler

import paddle_ext


@by_both_means
@pytest.mark.parametrize("half", ["float16", "bfloat16"])
@pytest.mark.parametrize("set_to_zero", [True, False])
def test_sums_of_several_backward_passes(rule, means, half, set_to_zero):
    job = Job(rule, means, half)
    for seed in (1, 3, 5):
        job.step(seed, seed + 1, set_to_zero=set_to_zero).check()


@needs_paddle3("to_static needs PIR")
@by_both_means
@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_through_to_static(rule, means, half):
    job = Job(rule, means, half, partial(paddle_ext.to_static, recompute=False))
    for seed in (1, 3, 5):
        job.step(seed, seed + 1).check()
    assert [report.not_traced for report in job.forward.forward.reports] == [None]


@by_both_means
@pytest.mark.parametrize("use_master_acc_grad", [True, False])
def test_resumes_within_an_accumulation(rule, means, use_master_acc_grad, tmp_path):
    options = {"gradient_accumulation_steps": 2, "use_master_acc_grad": use_master_acc_grad}
    job, resumed = Job(rule, means, **options), Job(rule, means, **options)
    job.step(1, 2).optimizer.save(tmp_path)
    job.step(3).check()
    resumed.optimizer.load(tmp_path)
    assert_same(resumed.step(3).weights(), job.weights())


@by_both_means
@with_adamw
def test_matches_paddles_optimizer_on_float32_copies(rule, means):
    job = Job(rule, means)
    expected = rule.stock_run(job.weights(), lr=RATE, clip=CLIP, epsilon=EPSILON)
    for seed in (1, 3, 5):
        job.step(seed, seed + 1)
        expected.step(list(map(np.add, job.grads(seed, 0), job.grads(seed + 1, 0))))
    masters = job.optimizer.state_dict()["master_weights"]
    found = [masters.get(param.name, param).numpy() for param in job.model.parameters()]
    assert_close(found, expected.weights(), atol=2e-6)


def test_the_optimizer_reads_and_clears_main_grad_without_fleets_wrapper(rule):
    job = Job(rule, "main_grad")
    job.optimizer = job.optimizer._inner_opt
    for seed in (1, 3, 5):
        job.step(seed, seed + 1, set_to_zero=seed == 1).check()
    with pytest.raises(ValueError, match="main_grad; call step"):
        job.optimizer.minimize(None)


@pytest.mark.parametrize("steps_before", [0, 1])
def test_main_grad_in_only_the_later_of_two_models(steps_before):
    first, later = (paddle.nn.Linear(2, 2) for _ in range(2))
    parameters = first.parameters() + later.parameters()
    optimizer = paddle_ext.DistributedFusedAdamW(0.1, parameters=parameters, weight_decay=0.0)
    for step in range(3):
        if step == steps_before:
            optimizer.clear_grad(set_to_zero=False)
            MixPrecisionLayer(later, "bfloat16")
        (first.bias + later.bias).sum().backward()
        optimizer.step()
        optimizer.clear_grad()
    assert_close([later.bias.numpy()], [first.bias.numpy()])


@by_both_means
def test_a_grad_scaler_unscales_them_and_sees_their_overflow(rule, means):
    job, scaler = Job(rule, means, "float16"), enabled_scaler(1024)

    def step(scale):
        job.backward(1, 2, scale=scale)
        scaler.step(job.optimizer)
        scaler.update()
        job.optimizer.clear_grad()

    step(scaler.scale)
    job.check()
    before = job.weights()
    step(lambda loss: scaler.scale(loss) * 1024)
    assert_same(job.weights(), before)
    assert scaler._scale.item() == 512


def test_a_half_gradient_among_them_is_widened(rule):
    job = Job(rule, "master_grad")
    job.backward(1, 2)
    param = job.model.w3
    rest = (param.grad - param.grad.astype(param.dtype).astype("float32")).numpy()
    job._terms[0][3] -= rest
    half = param.grad.astype(param.dtype)
    param.clear_gradient(False)
    param._copy_gradient_from(half)
    job.step().check()


def test_a_float32_gradient_is_refused_without_master_grad(rule):
    run = rule.run("dygraph", [np.ones(4)], ["bfloat16"])
    with pytest.raises(TypeError, match="master_grad=True"):
        run.optimizer.apply_gradients([(run.params[0], paddle.ones([4]))])


@pytest.mark.parametrize("mode", ["pir", "old_ir", "translated"])
def test_in_a_static_graph_the_gradients_dtype_decides(rule, mode):
    session, shapes = Session(mode), [(70,), (5,)]
    weights = randoms(0, ["float16"] * 2, shapes)
    with session.build():
        params = [session.parameter(weight, "float16") for weight in weights]
        optimizer = rule.ours(0.1, epsilon=0.1)(params)
        grads = [session.input("a", np.zeros(70, "f")), session.input("b", np.zeros(5, "e"))]
        optimizer.apply_gradients(list(zip(params, map(paddle.assign, grads), strict=True)))
    session.start()
    for param, weight in zip(params, weights, strict=True):
        session.write(param, weight)
    expected = rule.exact(weights, 0.1, epsilon=0.1)
    for seed in (1, 2, 3):
        a, b = randoms(seed, ["float32", "float16"], shapes)
        session.fetch([], {"a": a.astype("f"), "b": b.astype("e")})
        expected.step([a, b])
    with session.running():
        masters = optimizer.state_dict()["master_weights"]
    assert_close([masters[param.name] for param in params], expected.weights)


@needs_paddle3("it needs PIR")
def test_decorate_in_pir(rule):
    session, (weight,) = Session("pir"), randoms(0, ["float16"], [(70,)])
    with session.build():
        model, inner = paddle.nn.Layer(), rule.ours(0.1, epsilon=0.1)(None)
        param = session.parameter(weight, "float16")
        _, optimizer = paddle.amp.decorate(model, inner, level="O2", master_grad=True)
        optimizer.minimize((param.astype("float32") * session.input("g", np.zeros(70, "f"))).sum())
    session.start()
    session.write(param, weight)
    expected = rule.exact([weight], 0.1, epsilon=0.1)
    for seed in (1, 2, 3):
        expected.step(grads := randoms(seed, ["float16"], [(70,)]))
        session.fetch([], {"g": grads[0].astype("f")})
    with session.running():
        assert_close([inner.state_dict()["master_weights"][param.name]], expected.weights)
    assert inner._mode.config.master_grad
