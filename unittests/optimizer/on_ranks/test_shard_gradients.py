import gc
import os
from functools import partial
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer
from paddle.nn.utils import clip_grad_norm_, clip_grad_value_
from support.early_reduction import (
    OPTIONS,
    SCHEDULES,
    Model,
    assert_trained_as_by_paddle,
    backward,
    data,
    small_buckets,  # noqa: F401
    train,
    values_of,
)
from support.modes import assert_close, assert_same
from support.ranks import ON_HOST, RANK, SIZE, check_reduce_to_each_rank, forced, meet
from support.scaler import enabled_scaler

import paddle_ext
from paddle_ext._optimizer.reduction import sharded, stream

pytestmark = [
    pytest.mark.ranks(pytest.param(2, marks=pytest.mark.slow), 3),
    pytest.mark.usefixtures("small_buckets"),
]


def build(rule, model, **options):
    return rule.build(
        parameters=model.parameters(), **{"shard_gradients": True, **OPTIONS, **options}
    )


def adamw(model, **options):
    options = {"shard_gradients": True, **OPTIONS, **options}
    return paddle_ext.DistributedFusedAdamW(parameters=model.parameters(), **options)


def assert_as_without_sharding(run, atol=3e-5):
    """`run` takes the option, and returns a model that it has trained."""
    got, wanted = (values_of(run(shard_gradients=each).parameters()) for each in (True, False))
    assert_close(got, wanted, atol=atol, rtol=0)


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
@pytest.mark.parametrize("cycle", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_matches_paddle(rule, schedule, cycle):
    model, clip = Model(), {"grad_clip": paddle.nn.ClipGradByGlobalNorm(5.0)}
    train(model, build(rule, model, gradient_accumulation_steps=cycle, **clip), schedule, range(6))
    assert_trained_as_by_paddle(model, rule, schedule, 6, cycle, **clip)


@pytest.mark.parametrize("clip", [paddle.nn.ClipGradByNorm(2.0), paddle.nn.ClipGradByValue(0.1)])
def test_the_other_clips(rule, clip):
    model = Model()
    train(model, build(rule, model, grad_clip=clip))
    assert_trained_as_by_paddle(model, rule, grad_clip=clip)


@ON_HOST
@pytest.mark.slow
@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_buckets_and_threads_do_not_change_a_bit(monkeypatch, schedule):
    """Without a thread, it runs as on GPUs."""

    def run():
        model = Model()
        with forced("paddle"):
            train(model, adamw(model), schedule)
        return values_of(model.parameters())

    first = run()
    monkeypatch.setattr(stream, "BUCKET_BYTES", 200)
    monkeypatch.setattr(stream, "STAGING_BYTES", 4096)
    monkeypatch.setattr(
        sharded, "Stream", lambda *args, is_threaded: stream.Stream(*args, is_threaded=False)
    )
    assert_same(run(), first)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("route", [None, "paddle"])
def test_half_gradients_are_rounded_as_in_an_all_reduce(dtype, route):
    def run(**options):
        model = Model(dtype=dtype)
        model.bias.stop_gradient = True  # whose float32 sums may go in another order
        with forced(route):
            train(model, adamw(model, gradient_accumulation_steps=1, **options))
        return model

    assert_as_without_sharding(run, atol=0)


@ON_HOST
@pytest.mark.parametrize("route", [None, "paddle"])
def test_a_reduce_of_several_chunks(route):
    with forced(route):
        check_reduce_to_each_rank("float32", 600_001)


def test_main_grad_is_sent_in_float32():
    def run(**options):
        model = Model(dtype="bfloat16")
        optimizer = adamw(model, **options)
        train(MixPrecisionLayer(model, "bfloat16"), optimizer, SCHEDULES["several passes"], [0])
        return values_of([optimizer._mode.handles["moment1"]])

    assert_close(run(), run(shard_gradients=False), atol=1e-6, rtol=1e-5)


@ON_HOST
@pytest.mark.parametrize(
    "convert", [lambda model: model, paddle_ext.to_static], ids=["eager", "traced"]
)
def test_gradients_are_freed_during_backward(monkeypatch, convert):
    monkeypatch.setattr(stream, "WINDOW_BYTES", 0)
    monkeypatch.setattr(stream, "STAGING_BYTES", 1 << 18)
    monkeypatch.setattr(stream, "_PATIENCE_SECONDS", 60)
    gc.collect()
    allocated = partial(paddle.base.core.host_memory_stat_current_value, "Allocated", 0)
    layers = paddle.nn.Sequential(*(paddle.nn.Linear(512, 512) for _ in range(12)))
    weights, before = 12 << 20, allocated()
    optimizer, model = adamw(layers), convert(layers)
    assert allocated() - before < 3 * weights / SIZE + (1 << 20)  # two moments, and the gradients
    seen, stock = [], stream.Stream.offer
    monkeypatch.setattr(
        stream.Stream, "offer", lambda *args: (seen.append(allocated()), stock(*args))
    )
    for _ in range(3):
        seen.clear()
        before = allocated()
        model(paddle.ones([1, 512])).sum().backward()
        assert all(param._grad_ivar() is None for param in layers.parameters())
        optimizer.step()
    assert len(seen) == 24
    assert max(seen) - before < weights / 2


def test_a_trace_hands_over_the_same_gradients():
    def run(**options):
        model = Model(width=512)
        train(paddle_ext.to_static(model), adamw(model, **options), steps=range(3))
        return model

    assert_as_without_sharding(run, atol=0)


def test_a_rank_with_more_passes_gives_up_waiting_for_room(rule, monkeypatch):
    monkeypatch.setattr(stream, "WINDOW_BYTES", 0)
    model, schedule = Model(), SCHEDULES["uneven passes"]
    optimizer = build(rule, model)
    for step in range(2):
        backward(model, schedule, step)
        if paddle.get_device() == "cpu":
            meet()  # where the others wait for it
        optimizer.step()
    assert_trained_as_by_paddle(model, rule, schedule, 2)


@pytest.mark.parametrize("cycle", [1, 2])
def test_a_scaler_unscales_the_shards_and_skips_an_overflow(cycle):
    def run(**options):
        model, scaler = Model(), enabled_scaler(64)
        optimizer = adamw(model, gradient_accumulation_steps=cycle, **options)
        for step in range(6):
            factor = np.inf if (RANK, step) == (1, 3) else 1.0
            scaler.scale(model(data(RANK, step)) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.clear_grad()
        assert (optimizer.skipped_steps, scaler._scale.item()) == (1, 32)
        return model

    assert_as_without_sharding(run)


def test_data_parallel_and_minimize_and_a_layer_that_clears(rule):
    model = Model()
    wrapped, optimizer = paddle.DataParallel(model), build(rule, model)
    for step in range(5):
        loss = wrapped(data(RANK, step, 0))
        loss.backward()
        optimizer.minimize(loss)
        model.clear_gradients()
    assert_trained_as_by_paddle(model, rule)


def test_parameters_are_unfrozen_cast_assigned_and_dropped():
    def run(**options):
        model = Model()
        model.first.stop_gradient = True
        optimizer = adamw(model, **options)
        train(model, optimizer, steps=[0])
        model.first.stop_gradient = False
        train(model, optimizer, steps=[1, 2])
        model(data(9)).backward()
        optimizer.clear_grad(set_to_zero=False)
        model(data(RANK), False).backward()
        model.optional.grad = paddle.full_like(model.optional, RANK)
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)
        train(model, optimizer, SCHEDULES["unused"], [0])
        model.to(dtype="float16")
        model.bias._to(dtype="float32")
        train(model, optimizer, steps=[3])
        return model

    assert_as_without_sharding(run, atol=1e-3)


@pytest.mark.parametrize("by_dict", [False, True])
@pytest.mark.filterwarnings("ignore:this state_dict holds one")
def test_resumes_within_an_accumulation(rule, by_dict):
    folder = Path(os.environ["SHARED_FOLDER"], f"sharded-gradients-{rule.name}-{by_dict}")
    model, schedule = Model(), SCHEDULES["unused on a rank"]
    start = partial(build, rule, model, gradient_accumulation_steps=2)
    optimizer = start()
    train(model, optimizer, schedule, range(3))
    state = optimizer.state_dict() if by_dict else optimizer.save(folder)

    def resume(**options):
        fresh = start(**options)
        fresh.set_state_dict(state) if by_dict else fresh.load(folder)
        return fresh

    with pytest.raises(ValueError, match="cannot be carried to shard_gradients = False"):
        resume(shard_gradients=False)
    train(model, resume(), schedule, range(3, 6))
    assert_trained_as_by_paddle(model, rule, schedule, 6, 2)


def test_a_gradient_that_autograd_also_passes_on_is_not_overwritten(monkeypatch):
    class Add(paddle.autograd.PyLayer):
        forward = staticmethod(lambda context, x, y: x + y)
        backward = staticmethod(lambda context, gradient: (gradient, gradient))

    def run(**options):
        model = Model()
        optimizer = adamw(model, **options)
        Add.apply(paddle.tanh(model.twice * 9), model.last).square().sum().backward()
        optimizer.step()
        return model

    monkeypatch.setattr(stream, "BUCKET_BYTES", 1 << 20)  # so that it waits until the step
    assert_as_without_sharding(run)


def test_what_would_miss_a_sent_gradient_raises_and_changes_nothing(rule):
    model = Model()
    older, stock = adamw(model, shard_gradients=False), rule.build_stock(parameters=[model.bias])
    optimizer = build(rule, model)
    backward(model, SCHEDULES["one pass"], 0)
    for misuse in (
        lambda: clip_grad_norm_(model.parameters(), 0.1),
        lambda: clip_grad_value_(model.parameters(), 0.1),
        lambda: setattr(model.bias, "grad", paddle.ones_like(model.bias)),
        model.clear_gradients,
        older.step,
        stock.clear_grad,
    ):
        with pytest.raises(RuntimeError, match="has gone to an optimizer with shard_gradients"):
            misuse()
    optimizer.step()
    assert model.bias.grad is None
    assert_trained_as_by_paddle(model, rule, steps=1)


def test_a_parameter_whose_gradient_the_model_removed_is_left_alone():
    model = Model()
    optimizer = adamw(model)
    train(model, optimizer, steps=[0])
    model.clear_gradients(set_to_zero=False)
    before = values_of([model.optional])
    train(model, optimizer, SCHEDULES["unused"], [0])
    assert_same(values_of([model.optional]), before)


def test_a_dropped_optimizer_leaves_the_gradients_alone():
    model = Model()
    gc.disable()
    try:
        optimizer = adamw(model)
        train(model, optimizer, steps=[0])
        model(data(RANK)).backward()
        optimizer.clear_gradients()
        del optimizer
        model(data(RANK)).backward()
    finally:
        gc.enable()
    assert all(param.grad is not None for param in model.parameters())


def test_dropping_a_pass_on_one_rank_is_refused_on_all():
    model = Model()
    optimizer = adamw(model)
    model(data(RANK)).backward()
    with pytest.raises(RuntimeError, match="all ranks must drop them together"):
        optimizer.step() if RANK else optimizer.clear_grad()


def test_what_cannot_work_is_refused():
    model = Model()
    with pytest.raises(ValueError, match="shard_gradients=True needs clip_after_allreduce"):
        adamw(model, clip_after_allreduce=False)
    with pytest.raises(ValueError, match="leave out nproc_per_node"):
        adamw(model, nproc_per_node=1)
    old, optimizer = adamw(model), adamw(model)
    with pytest.raises(RuntimeError, match="a newer optimizer"):
        old.step()
    with pytest.raises(ValueError, match="call step in place of apply_gradients"):
        optimizer.apply_gradients([])
    with pytest.raises(ValueError, match="minimize cannot leave parameters out"):
        optimizer.minimize(None, parameters=[model.bias])
    optimizer._set_auxiliary_var("found_inf", paddle.zeros([1], "bool"))
    with pytest.raises(ValueError, match="cannot unscale"):
        optimizer.step()
    with paddle.pir_utils.IrGuard(), pytest.raises(ValueError, match="only in dygraph"):
        paddle_ext.DistributedFusedAdamW(shard_gradients=True)
    model.last.no_sync = True
    with pytest.raises(ValueError, match="does not work with experts"):
        adamw(model)
