"""What a run holds besides its tensors comes back too: the rate, the loss scale, the generators."""

import itertools
import random

import numpy as np
import paddle
import pytest
from paddle.amp.auto_cast import amp_global_state
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker
from support import ROOT
from support.modes import Run, Session, assert_same, batch, mlp, needs_paddle3, randoms, with_adamw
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


def test_the_rate_from_set_lr(rule, native_mode, carry):
    first, second = (
        rule.run("dygraph", randoms(0), lr=0.5),
        rule.run(native_mode, randoms(9), lr=0.5),
    )
    first.optimizer.set_lr(0.125)
    carry(first.train([1]), second)
    assert second.optimizer.get_lr() == 0.125
    assert_same(second.train([2]).state(), first.train([2]).state())


def test_a_new_first_rate_stays(rule, carry):
    first, other = (rule.run("dygraph", randoms(0), lr=rate) for rate in (0.5, 0.25))
    carry(first, other)
    assert other.optimizer.get_lr() == 0.25


@pytest.mark.parametrize("rate", [0.01, 0.5])
def test_set_lr_wins_over_a_state_dict_but_not_over_a_load(rule, rate, tmp_path):
    saver, optimizer = (rule.run("dygraph", randoms(0), lr=0.5).optimizer for _ in range(2))
    early = saver.state_dict()
    saver.set_lr(0.25)
    saver.save(tmp_path)
    optimizer.set_lr(rate)
    optimizer.set_state_dict(saver.state_dict())
    assert optimizer.get_lr() == rate
    optimizer.load(tmp_path)
    assert optimizer.get_lr() == 0.25
    optimizer.set_state_dict(early)  # the script did not choose the rate that it has now
    assert optimizer.get_lr() == 0.5


def grouped(rule, sizes=(2, 2), **options):
    """A model, and an optimizer with groups of that many parameters."""
    with paddle.utils.unique_name.guard():
        paddle.seed(0)
        model = paddle.nn.Sequential(paddle.nn.Linear(4, 4), paddle.nn.Linear(4, 4))
    params = iter(model.parameters())
    groups = [{"params": list(itertools.islice(params, size))} for size in sizes]
    groups[0]["learning_rate"] = 1.0
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    return model, rule.build(0.1, parameters=groups, grad_clip=clip, **options)


def trained(model, optimizer):
    for step in range(2):
        model(paddle.full([1, 4], step + 1.0)).square().sum().backward()
        optimizer.step()
        optimizer.clear_grad()
    return [param.numpy() for param in model.parameters()]


CHANGES = {
    "group rate": lambda o: o._param_groups[0].update(learning_rate=0.1),
    "new group rate": lambda o: o._param_groups[1].update(learning_rate=0.1),
    "group decay": lambda o: o._param_groups[1].update(weight_decay=0.5),
    "parameter rate": lambda o: o._parameter_list[2].optimize_attr.update(learning_rate=3.0),
    "decay": lambda o: setattr(o, f"_{o._settings.rule.decay}", 0.5),
    "beta1": lambda o: setattr(o, "_beta1", 0.5),
    "beta2": lambda o: setattr(o, "_beta2", 0.5),
    "epsilon": lambda o: setattr(o, "_epsilon", 0.5),
    "clip": lambda o: setattr(o._grad_clip, "clip_norm", 1e-4),
    "no clip": lambda o: setattr(o, "_grad_clip", None),
}


@pytest.mark.parametrize("by_dict", [False, True])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@with_adamw
def test_later_changes_to_settings_and_groups(rule, change, by_dict, tmp_path):
    (model, saver), (resumed, loader) = grouped(rule), grouped(rule)
    change(saver)
    trained(model, saver)
    if by_dict:
        paddle.save(saver.state_dict(), str(tmp_path / "state"))
        resumed.set_state_dict(model.state_dict())
        loader.set_state_dict(paddle.load(str(tmp_path / "state")))
    else:
        saver.save(tmp_path)
        loader.load(tmp_path)
    assert_same(trained(resumed, loader), trained(model, saver))


def test_a_new_first_setting_stays_and_a_rollback_undoes_a_change(rule, tmp_path):
    (_, saver), (_, loader) = grouped(rule), grouped(rule, beta1=0.5)
    saver.save(tmp_path)
    loader._param_groups[1]["weight_decay"] = 0.5
    loader.set_state_dict(saver.state_dict())
    assert loader._param_groups[1]["weight_decay"] == 0.5
    loader.load(tmp_path)
    assert "weight_decay" not in loader._param_groups[1]
    assert loader._beta1 == 0.5


def test_a_groups_change_follows_its_parameters_into_other_groups(rule, tmp_path):
    (model, saver), (resumed, loader) = grouped(rule), grouped(rule, (1, 2, 1))
    saver._param_groups[0]["weight_decay"], saver._param_groups[1]["weight_decay"] = 0.25, 0.5
    saver.save(tmp_path, model)
    loader.load(tmp_path, resumed)
    assert [group.get("weight_decay") for group in loader._param_groups] == [0.25, None, 0.5]


def test_a_graph_must_be_built_with_a_setting_that_the_saved_run_changed(rule, tmp_path):
    first = rule.run("dygraph", randoms(0))
    first.optimizer._beta1 = 0.5
    first.train([1]).call("save", tmp_path)
    with pytest.raises(ValueError, match=r"changed its beta1 to 0\.5"):
        rule.run("old_ir", randoms(9)).call("load", tmp_path)
    second = rule.run("old_ir", randoms(9), beta1=0.5)
    second.call("load", tmp_path)
    assert_same(second.train([2]).state(), first.train([2]).state())


@pytest.mark.parametrize("as_tensor", [False, True])
def test_the_loss_scale(rule, as_tensor, carry):
    scales = (paddle.full([1], 1024.0), paddle.ones([1])) if as_tensor else (1024.0, None)
    first, second = (rule.run("dygraph", randoms(0), scale=scale) for scale in scales)
    carry(first.train([1]), second)
    assert_same(second.train([2]).state(), first.train([2]).state())


def test_a_scale_that_a_variable_held_is_not_given_to_a_run_without_one(rule, carry):
    second = rule.run("dygraph", randoms(9))
    carry(rule.run("dygraph", randoms(0), scale=paddle.full([1], 1024.0)), second)
    assert_same(second.train([1]).state(), rule.run("dygraph", randoms(0)).train([1]).state())


@pytest.fixture
def _in_float16(monkeypatch):
    """Or a scaler turns itself off."""
    monkeypatch.setattr(amp_global_state(), "amp_dtype", "float16")


@pytest.mark.usefixtures("_in_float16")
def test_a_grad_scaler(rule, tmp_path):
    def start():
        model = mlp()
        scaler = enabled_scaler(1024)
        scaler.set_incr_every_n_steps(3)
        return model, rule.ours()(model.parameters()), scaler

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
def test_the_dynamic_scale_of_a_graph(rule, mode, tmp_path):
    def start():
        session = Session(mode)
        with session.build():
            loss = mlp()(session.input("x", batch(0))).square().mean()
            session.optimizer = rule.ours()(None)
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


def test_the_generators(rule, tmp_path):
    optimizer = rule.run("dygraph", randoms(0)).optimizer
    draw()
    optimizer.save(tmp_path)
    unbroken = draw()
    optimizer.load(tmp_path)
    assert_same(draw(), unbroken)


@needs_paddle3("fleet's tracker needs a GPU before")
def test_the_generators_of_tensor_parallel_layers(rule, tmp_path):
    optimizer, tracker = rule.run("dygraph", randoms(0)).optimizer, get_rng_state_tracker()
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
