import warnings

import numpy as np
import paddle
import pytest
from support import reference
from support.modes import (
    SHAPES,
    Session,
    Training,
    assert_close,
    assert_same,
    batch,
    clips,
    mixed,
    mlp,
    randoms,
    with_adamw,
    with_amsgrad,
)
from support.ranks import (
    RANK,
    SIZE,
    all_but_the_first,
    assert_ranks_agree,
    assert_weights,
    grads_of,
    mean,
)
from support.scaler import enabled_scaler

import paddle_ext

pytestmark = pytest.mark.ranks(2, 3)

WEIGHTS = randoms(0)


@pytest.mark.parametrize("half", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    "alignment", [4, 128, 1 << 16], ids=["tight", "default", "shards of padding"]
)
def test_matches_float64(rule, mode, half, alignment):
    dtypes = mixed(half)
    run = rule.run(
        mode,
        randoms(0, dtypes),
        dtypes,
        clip=20.0,
        alignment=alignment,
        undecayed=lambda p: len(p.shape) == 1,
    )
    expected = rule.exact(
        randoms(0, dtypes), clip=20, decays=[0.01 * (len(s) != 1) for s in SHAPES]
    )
    for step in range(3):
        run.step(grads_of(RANK, step, dtypes))
        average = mean([grads_of(rank, step, dtypes) for rank in range(SIZE)], dtypes)
        expected.step(average)
    assert_weights(run, expected.weights)
    assert run.call("grad_norm") == pytest.approx(reference.global_norm(average), rel=1e-4)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("clip_after", [False, True])
def test_clipping_and_gradients_scaled_by_the_ranks(rule, mode, scaled, clip_after):
    # Between the first and the second rank's norms. A large epsilon makes the scale matter.
    limit, options = 150.0, {"epsilon": 1.0}
    run = rule.run(
        mode,
        WEIGHTS,
        clip=limit,
        clip_after_allreduce=clip_after,
        is_grad_scaled_by_nranks=scaled,
        scale=8,
        **options,
    )
    expected = rule.exact(WEIGHTS, clip=limit if clip_after else None, **options)
    for step in range(2):
        run.step([8 * grad / (SIZE if scaled else 1) for grad in grads_of(RANK, step)])
        grads = [grads_of(rank, step) for rank in range(SIZE)]
        expected.step(mean(grads if clip_after else [reference.clipped(g, limit) for g in grads]))
    assert_weights(run, expected.weights)


@with_adamw
@clips(norm=20.0, tensor_norm=10.0, low=-0.25, high=0.5)
@pytest.mark.parametrize(
    ("mode", "steps"), [("dygraph", 1), ("dygraph", 2), ("pir", 1), ("old_ir", 2)]
)
def test_each_clip_acts_on_the_mean_of_whole_tensors(rule, mode, steps, clip):
    """The fourth tensor lies in every shard."""
    dtypes, unclipped = mixed("bfloat16"), {5: {"need_clip": False}}
    options = {"gradient_accumulation_steps": steps, "epsilon": 0.3, "scale": 8.0}
    run = rule.run(mode, randoms(0, dtypes), dtypes, clip=clip.make(), attrs=unclipped, **options)
    expected = rule.exact(randoms(0, dtypes), epsilon=0.3, unclipped=unclipped, **clip.limits)
    for step in range(2):
        for _ in range(steps):
            run.step([8 * grad for grad in grads_of(RANK, step, dtypes)])
        # Accumulated sums are float32.
        average = mean([grads_of(r, step, dtypes) for r in range(SIZE)], dtypes * (steps == 1))
        expected.step([steps * grad for grad in average])
    assert_weights(run, expected.weights)


def test_need_clip_in_a_clip_before_the_reduction(rule):
    options = {"clip_after_allreduce": False, "attrs": {3: {"need_clip": False}}}
    run = rule.run("dygraph", WEIGHTS, clip=20.0, epsilon=0.3, **options)
    run.step(grads_of(RANK, 0))
    own = rule.exact(WEIGHTS, clip=20, unclipped=[3]).clipped
    expected = rule.exact(WEIGHTS, epsilon=0.3)
    expected.step(mean([own(grads_of(rank, 0)) for rank in range(SIZE)]))
    assert_weights(run, expected.weights)


@with_adamw
def test_trains_like_paddle_on_the_whole_batch(rule, mode):
    def clip():
        return paddle.nn.ClipGradByGlobalNorm(0.3)

    run, expected = (
        Training(mode, rule.ours(grad_clip=clip())),
        Training("dygraph", rule.stock(grad_clip=clip())),
    )
    for step in range(5):
        rows = batch(step, 4 * SIZE)
        run.step(rows[RANK::SIZE])
        expected.step(rows)
    assert_close(run.weights(), expected.weights())


def test_split_parameters_of_many_blocks(rule):
    shapes, dtypes = [(700, 333), (90001,), (300, 401)], ["float32", "float32", "bfloat16"]
    run = rule.run("dygraph", randoms(0, dtypes, shapes), dtypes).train((1, 2))
    expected = rule.exact(randoms(0, dtypes, shapes))
    for seed in (1, 2):
        expected.step(randoms(seed, dtypes, shapes))
    assert_weights(run, expected.weights)


def test_each_rank_holds_only_its_shard_of_the_moments(rule):
    state = rule.run("dygraph", WEIGHTS).optimizer._mode.handles
    assert state["moment1"].size == state["moment2"].size == state["fp32_fused_param"].size / SIZE


def test_parameters_are_broadcast_frozen_ones_too(rule, mode):
    session = Session(mode)
    with session.build():
        attrs = [
            paddle.ParamAttr(
                initializer=paddle.nn.initializer.Constant(1.0 + RANK), trainable=trainable
            )
            for trainable in (True, False)
        ]
        layer = paddle.nn.Linear(6, 2, *attrs)
        optimizer = rule.ours()(layer.parameters() if session.eager else None)
        if not session.eager:
            optimizer.minimize(layer(session.input("x", batch(0))).mean())
    session.start()
    assert_same(
        [session.read(param) for param in layer.parameters()], [np.ones((6, 2)), np.ones(2)]
    )


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        (WEIGHTS[:5], {}, "has 5 parameters, but rank 0 has 6 parameters"),
        ([WEIGHTS[0].T, *WEIGHTS[1:]], {}, r"param\[0\] = float32\[7, 13\].*float32\[13, 7\]"),
        (WEIGHTS, {"undecayed": lambda p: True}, "decay none"),
        (WEIGHTS, {"lr": 0.5}, "learning_rate = 0.5"),
        (WEIGHTS, {"attrs": {2: {"learning_rate": 3.0}}}, "rate 3.0"),
        (WEIGHTS, {"clip": paddle.nn.ClipGradByNorm(1.0)}, "ClipGradByNorm.*clip = None"),
        (WEIGHTS, {"beta1": 0.5}, "beta1 = 0.5, but rank 0 has beta1 = 0.9"),
    ],
)
def test_different_models_are_refused_on_every_rank(rule, mode, weights, options, message):
    arguments = (weights, options) if RANK == SIZE - 1 else (WEIGHTS, {})
    with pytest.raises(ValueError, match=f"different models: rank {SIZE - 1} .*{message}"):
        rule.run(mode, arguments[0], **arguments[1])


@pytest.mark.parametrize("index", [0, 3, 5])
def test_non_finite_gradient_on_one_rank_skips_on_all(rule, mode, index):
    dtypes = mixed("float16")
    run = rule.run(mode, randoms(0, dtypes), dtypes, clip=1.0, clip_after_allreduce=False).train(
        [1]
    )
    before, grads = run.state(), grads_of(RANK, 0, dtypes)
    if RANK == 1:
        grads[index].reshape(-1)[0] = np.inf
    run.step(grads)
    assert_same(run.state(), before)
    assert run.call("skipped_steps") == 1


def test_bad_parameter_on_one_rank_raises_on_all(rule):
    kind, start = (TypeError, "") if RANK == 1 else (RuntimeError, "rank 1 failed: .*")
    with pytest.raises(kind, match=rf"{start}param\[0\] has dtype float64"):
        rule.run("dygraph", WEIGHTS, ["float64" if RANK == 1 else "float32"] * 6)


def test_gradients_given_to_apply_gradients_stay_the_callers(rule):
    run, grads = rule.run("dygraph", WEIGHTS), [np.asarray(g, "f") for g in grads_of(RANK, 0)]
    tensors = list(map(paddle.to_tensor, grads))
    run.optimizer.apply_gradients(list(zip(run.params, tensors, strict=True)))
    assert_same([tensor.numpy() for tensor in tensors], grads)


def test_old_ir_lstm_starts_and_stays_in_step(rule):
    session, x = Session("old_ir"), batch(RANK).reshape(2, 4, 6)
    with session.build():
        lstm = paddle.nn.LSTM(6, 3)
        rule.ours()(None).minimize(lstm(session.input("x", x))[0].mean())
    session.fetch([], {"x": x})
    assert_ranks_agree([session.read(param) for param in lstm.parameters()])


def test_half_gradients_whose_sum_would_overflow(rule):
    run = rule.run("dygraph", [np.ones(300)], ["float16"])
    run.step([np.full(300, 60000)])
    assert_close(run.weights(), [np.full(300, 0.99)], atol=2**-11)


def test_grad_scaler_lowers_its_scale_on_every_rank(rule):
    model, scaler = mlp(), enabled_scaler(1024)
    optimizer = rule.ours()(model.parameters())
    scaler.scale(
        model(paddle.to_tensor(batch(RANK))).sum() * (np.inf if RANK == 1 else 1)
    ).backward()
    scaler.step(optimizer)
    scaler.update()
    assert (scaler._scale.item(), optimizer.skipped_steps) == (512, 1)


@with_adamw
def test_gradient_missing_on_some_or_all_ranks(rule, mode):
    def grads(rank, step):
        return [
            None if i == 0 or (i == 3 and rank != 1) else g
            for i, g in enumerate(grads_of(rank, step))
        ]

    run = rule.run(
        mode, WEIGHTS, gradless=[i for i, g in enumerate(grads(RANK, 0)) if g is None], epsilon=1.0
    )
    expected = rule.exact(WEIGHTS, epsilon=1)
    for step in range(3):
        run.step(grads(RANK, step))
        expected.step(mean([grads(rank, step) for rank in range(SIZE)]))
    assert_weights(run, expected.weights)
    assert_same(run.weights()[:1], WEIGHTS[:1])


def test_accumulation_communicates_only_on_its_last_call(rule, mode):
    dtypes = mixed("bfloat16")
    run = rule.run(mode, randoms(0, dtypes), dtypes, gradient_accumulation_steps=2, clip=9.0)
    expected = rule.exact(randoms(0, dtypes), clip=9)
    for step in (0, 2):
        # One rank at a time: a call that communicated would never return.
        for turn in range(SIZE):
            if turn == RANK:
                run.step(grads_of(RANK, step, dtypes))
            paddle.distributed.barrier()
        run.step(grads_of(RANK, step + 1, dtypes))
        halves = [grads_of(rank, s, dtypes) for rank in range(SIZE) for s in (step, step + 1)]
        expected.step([2 * grad for grad in mean(halves)])
    assert_weights(run, expected.weights)


def test_gradients_hold_the_mean_after_a_step_and_can_be_added_to(rule):
    model, whole = mlp(), mlp()
    optimizer, expected = rule.ours()(model.parameters()), rule.stock()(whole.parameters())
    for step in range(3):
        rows = batch(step, 4 * SIZE)
        model(paddle.to_tensor(rows[RANK::SIZE])).square().mean().backward()
        whole(paddle.to_tensor(rows)).square().mean().backward()
        optimizer.step()
        expected.step()
        assert_close(*([p.grad.numpy() for p in m.parameters()] for m in (model, whole)), atol=1e-5)


def test_data_parallel_changes_nothing(rule):
    plain, wrapped = (
        Training("dygraph", rule.ours()),
        Training("dygraph", rule.ours(), paddle.DataParallel),
    )
    for run in (plain, wrapped):
        run.train(range(10 * RANK, 10 * RANK + 4))
    assert_close(wrapped.weights(), plain.weights())


@with_amsgrad
def test_unfreezing_moves_the_shards(rule):
    run, expected = (
        rule.run("dygraph", WEIGHTS, attrs={3: {"trainable": False}}),
        rule.exact(WEIGHTS),
    )
    for seed in (1, 2, 3, 4):
        run.params[3].stop_gradient = seed < 3
        run.train([seed])
        expected.step(
            [None if i == 3 and seed < 3 else grad for i, grad in enumerate(randoms(seed))]
        )
    assert_weights(run, expected.weights)


def test_group_of_some_ranks(rule, mode):
    group = all_but_the_first()
    if RANK == 0:
        with pytest.raises(ValueError, match=r"group has the ranks \[1.*but this is rank 0"):
            rule.run(mode, WEIGHTS, group=group)
        return
    run, expected = rule.run(mode, WEIGHTS, group=group), rule.exact(WEIGHTS)
    run.step(grads_of(RANK, 0))
    expected.step(mean([grads_of(rank, 0) for rank in group.ranks]))
    assert_weights(run, expected.weights, group)


@pytest.mark.parametrize("mode", ["pir", "old_ir", "translated"])
def test_two_optimizers_in_one_program_communicate_in_program_order(rule, mode):
    session, weights = Session(mode), randoms(0, shapes=[(600,), (600,)])
    with session.build():
        params = [session.parameter(weight) for weight in weights]
        for i, param in enumerate(params):
            grad = session.input(f"g{i}", np.ones(600, "f"))
            # Each rank has another gradient ready first.
            for _ in range(60 if (i + RANK) % 2 else 1):
                grad = paddle.assign(grad)
            rule.ours()([param]).apply_gradients([(param, grad)])
    session.start()
    expected = rule.exact(weights)
    for param, weight in zip(params, weights, strict=True):
        session.write(param, weight)
    for step in range(20):
        grads = [randoms((rank, step), shapes=[(600,)] * 2) for rank in range(SIZE)]
        session.fetch([], {f"g{i}": grad.astype("f") for i, grad in enumerate(grads[RANK])})
        expected.step(mean(grads))
    assert_close([session.read(param) for param in params], expected.weights, atol=3e-6)


@pytest.mark.parametrize(
    ("mode", "scaled", "warns"),
    [("old_ir", None, True), ("old_ir", False, False), ("pir", None, False)],
)
def test_old_ir_script_that_relied_on_the_stock_default_is_warned(mode, scaled, warns):
    with Session(mode).build(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        paddle_ext.DistributedFusedLamb(is_grad_scaled_by_nranks=scaled)
    assert (
        any("is_grad_scaled_by_nranks=True" in str(warning.message) for warning in caught) == warns
    )
