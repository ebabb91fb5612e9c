"""What a run holds besides its tensors comes back too: the rate, the loss scale, the generators."""

import random

import numpy as np
import paddle
import pytest
from paddle.amp.auto_cast import amp_global_state
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker
from support import ROOT
from support.modes import Run, Session, assert_same, batch, mlp, needs_paddle3, ours, randoms
from support.scaler import enabled_scaler


@pytest.fixture(params=["save", "state_dict"])
def carry(request, tmp_path):
    """Takes a run's state to another."""

    def by_files(source, target):
        source.call("save", tmp_path)
        target.call("load", tmp_path)

    def by_dict(source, target):
        for param, weight in zip(target.params, source.weights(), strict=True):
            target.write(param, weight)
        target.call("set_state_dict", source.call("state_dict"))

    return by_files if request.param == "save" else by_dict


def test_the_rate_from_set_lr(native_mode, carry):
    first, second = Run("dygraph", randoms(0), lr=0.5), Run(native_mode, randoms(9), lr=0.5)
    first.optimizer.set_lr(0.125)
    carry(first.train([1]), second)
    assert second.optimizer.get_lr() == 0.125
    assert_same(second.train([2]).state(), first.train([2]).state())


def test_a_rollback_undoes_set_lr_but_a_new_first_rate_stays(carry):
    first, same, other = (Run("dygraph", randoms(0), lr=rate) for rate in (0.5, 0.5, 0.25))
    same.optimizer.set_lr(0.125)
    for run in (same, other):
        carry(first, run)
    assert (same.optimizer.get_lr(), other.optimizer.get_lr()) == (0.5, 0.25)


@pytest.mark.parametrize("as_tensor", [False, True])
def test_the_loss_scale(as_tensor, carry):
    scales = (paddle.full([1], 1024.0), paddle.ones([1])) if as_tensor else (1024.0, None)
    first, second = (Run("dygraph", randoms(0), scale=scale) for scale in scales)
    carry(first.train([1]), second)
    assert_same(second.train([2]).state(), first.train([2]).state())


def test_a_scale_that_a_variable_held_is_not_given_to_a_run_without_one(carry):
    second = Run("dygraph", randoms(9))
    carry(Run("dygraph", randoms(0), scale=paddle.full([1], 1024.0)), second)
    assert_same(second.train([1]).state(), Run("dygraph", randoms(0)).train([1]).state())


@pytest.fixture
def _in_float16(monkeypatch):
    """Or a scaler turns itself off."""
    monkeypatch.setattr(amp_global_state(), "amp_dtype", "float16")


@pytest.mark.usefixtures("_in_float16")
def test_a_grad_scaler(tmp_path):
    def start():
        model = mlp()
        scaler = enabled_scaler(1024)
        scaler.set_incr_every_n_steps(3)
        return model, ours()(model.parameters()), scaler

    def train(model, optimizer, scaler, factors):
        scaler._scale = scaler._scale.reshape([])  # see enabled_scaler
        for factor in factors:
            scaler.scale(model(paddle.to_tensor(batch(0) * factor)).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.clear_grad()
        return [scaler._scale.numpy(), *(param.numpy() for param in model.parameters())]

    first, second = start(), start()
    train(*first, [np.float32("inf")] * 2 + [1, 1])
    first[1].save(tmp_path, scaler=first[2])
    second[1].load(tmp_path, scaler=second[2])
    assert_same(train(*second, [1]), unbroken := train(*first, [1]))
    assert unbroken[0] == 512  # halved twice, and doubled after three good steps


@pytest.mark.usefixtures("_in_float16")
@pytest.mark.parametrize("mode", ["old_ir", "pir"])
def test_the_dynamic_scale_of_a_graph(mode, tmp_path):
    def start():
        session = Session(mode)
        with session.build():
            loss = mlp()(session.input("x", batch(0))).square().mean()
            session.optimizer = ours()(None)
            if mode == "pir":
                scaler = enabled_scaler(1024)
                scaler.set_incr_every_n_steps(3)
                amp = paddle.static.amp.decorator.OptimizerWithMixedPrecision(
                    session.optimizer, None, "O1", "float16", 1024, True, 3, 1, 2, 0.5
                )
                scaler.minimize(amp, scaler.scale(loss))
            else:
                lists = paddle.static.amp.CustomOpLists(
                    custom_black_list={"matmul_v2", "elementwise_add"}
                )
                dynamic = {"incr_every_n_steps": 3, "decr_every_n_nan_or_inf": 1, "decr_ratio": 0.5}
                amp = paddle.static.amp.decorate(
                    session.optimizer,
                    lists,
                    init_loss_scaling=1024,
                    use_dynamic_loss_scaling=True,
                    **dynamic,
                )
                amp.minimize(loss)
        session.start([loss])

        def train(factors):
            losses = [session.fetch([loss], {"x": batch(0) * factor})[0] for factor in factors]
            return [session.read(amp.get_loss_scaling()), *losses]

        return session, train

    (first, train_first), (second, train_second) = start(), start()
    train_first([np.float32("inf")] * 2 + [1, 1])
    with first.running():
        first.optimizer.save(tmp_path)
    with second.running():
        second.optimizer.load(tmp_path)
    assert_same(train_second([1, 1]), unbroken := train_first([1, 1]))
    assert unbroken[0] == 512


def draw():
    ones = paddle.ones([64])
    return [
        paddle.nn.functional.dropout(ones).numpy(),
        np.random.normal(size=3),
        random.gauss(0, 1),
    ]


def test_the_generators(tmp_path):
    optimizer = Run("dygraph", randoms(0)).optimizer
    draw()
    optimizer.save(tmp_path)
    unbroken = draw()
    optimizer.load(tmp_path)
    assert_same(draw(), unbroken)


@needs_paddle3("fleet's tracker needs a GPU before")
def test_the_generators_of_tensor_parallel_layers(tmp_path):
    optimizer, tracker = Run("dygraph", randoms(0)).optimizer, get_rng_state_tracker()
    tracker.add("local", 7)

    def draw_both():
        with tracker.rng_state("local"):
            local = draw()
        return local + draw()

    try:
        draw_both()
        optimizer.save(tmp_path)
        unbroken = draw_both()
        optimizer.load(tmp_path)
        assert_same(draw_both(), unbroken)
    finally:
        tracker.reset()


def test_a_checkpoint_that_lacks_them_leaves_them_as_they_are():
    dtypes, shapes = ["float32", "bfloat16", "float32"], [(7, 11), (50,), ()]
    run = Run("dygraph", randoms(9, dtypes, shapes), dtypes, scale=4)
    run.optimizer.set_lr(0.125)
    generator = random.getstate()
    run.optimizer.load(ROOT / "unittests" / "data" / "checkpoint_format_1")
    counters = run.optimizer.state_dict()["distributed_fused_lamb"]
    assert (run.optimizer.get_lr(), counters["loss_scale"]) == (0.125, 4)
    assert random.getstate() == generator
