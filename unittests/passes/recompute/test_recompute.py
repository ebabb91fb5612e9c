"""recompute_layers on programs: what it finds, and that the answer stays the same."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional
from support import cuda_wheel
from support.partitioned import gpt_loss, mesh_of, new_program
from support.transformers import HEADS, WIDTH, Block, Stack, Training, batch, one_thread, slow

import paddle_ext
from paddle_ext import collectives, sharding
from paddle_ext.passes import recompute_layers
from paddle_ext.sharding.emit.program import RankProgram

FORMS = [
    *("pre", "post", "deepnorm", "scaled", "sandwich", "adapter", "routed"),
    *("parallel", "parallel, mlp first", "parallel, one norm"),
]


@pytest.fixture(autouse=True)
def _pir_mode():
    with paddle.pir_utils.IrGuard():
        yield


def rewritten(training, *arguments, **options):
    """Checks that two steps, of different sizes, keep every bit."""
    batches = [batch(2, 5), batch(3, 7)]
    expected = list(map(training.start().step, batches))
    report = recompute_layers(training.main, *arguments, **options)
    assert list(map(training.start().step, batches)) == expected
    return report


def seq2seq(normalize_before):
    def loss_of(x):
        model = nn.Transformer(WIDTH, HEADS, 2, 2, 16, normalize_before=normalize_before)
        length = paddle.shape(x)[1]
        mask = paddle.triu(paddle.full([length, length], -1e9), 1)
        return model(x, x, tgt_mask=mask).sin().mean()

    return loss_of


@pytest.mark.parametrize(
    ("form", "norm"),
    [
        (form, norm) if i % 3 == j or form == "post" else slow(form, norm)
        for i, form in enumerate(FORMS)
        for j, norm in enumerate(["stock", "written", "fused"])
    ],
)
def test_each_layer_is_found_whole(form, norm):
    sums = []

    def loss_of(x):
        model = Stack(form=form, norm=norm, qk_norm=norm != "stock")
        for block in model.blocks:
            block.register_forward_post_hook(lambda _, __, out: sums.append(out.get_defining_op()))
        return model(x)

    training = Training.of(loss_of)
    ids = [op.id() for op in training.main.global_block().ops]
    report = recompute_layers(training.main)
    assert [layer.ops[-1] for layer in report.layers] == [ids.index(op.id()) for op in sums]
    assert [(layer.attentions, layer.kept) for layer in report.layers] == [(1, ())] * 3
    assert training.count("gelu") == 6


@pytest.mark.parametrize(
    ("normalize_before", "policy"),
    [(False, "layer"), (True, "selective"), slow(True, "layer"), slow(False, "selective")],
)
@one_thread()
def test_paddles_transformer(normalize_before, policy):
    training = Training.of(seq2seq(normalize_before))
    report = rewritten(training, policy)
    assert [layer.attentions for layer in report.layers] == [1, 1, 2, 2]
    assert training.count("softmax") == 12
    assert training.count("relu") == (8 if policy == "layer" else 4)


@pytest.mark.parametrize(
    ("form", "norm"),
    [("pre", "written"), ("post", "fused"), slow("parallel", "stock"), slow("routed", "fused")],
)
def test_gradients_keep_their_bits(form, norm):
    dropout = 0 if form == "parallel" else 0.2  # whose draws would race
    rewritten(
        Training.of(lambda x: Stack(2, form=form, norm=norm, qk_norm=True, dropout=dropout)(x))
    )


@pytest.mark.parametrize("backend", ["flash_attn", "mem_efficient"])
def test_fused_attention_marks_a_layer_and_is_kept(gpu_ops, backend):
    class Fused(Block):
        def attend(self, x):
            q, k, v = paddle.split(self.qkv(x).reshape([0, 0, 2, -1]), 3, -1)
            return self.project(cuda_wheel.attention(backend, q, k, v).flatten(2))

    kind, length = {"mem_efficient": "memory_efficient_attention"}.get(backend, backend), 4096
    training = Training.of(lambda x: Fused()(Fused()(x)).mean(), (2, length, WIDTH))
    report = recompute_layers(training.main)
    assert [layer.kept for layer in report.layers] == [(kind,)] * 2
    assert (training.count(kind), training.count("gelu")) == (2, 4)
    assert report.peak_bytes < report.peak_bytes_before < length * length * 4  # one head's scores


def test_dropout_draws_afresh_and_follows_the_seed():
    training = Training.of(lambda x: Stack(2, dropout=0.3)(x))
    recompute_layers(training.main)
    assert (training.count("dropout"), training.count("ext_replay_dropout")) == (4, 2)
    training.start()
    steps = []
    for seed in (1, 2, 1):
        paddle.seed(seed)
        steps.append([training.step(batch())[1] for _ in range(2)])
    assert steps[0] == steps[2]
    assert len({*steps[0], *steps[1]}) == 4


def overwrite(x):
    y = x * 2
    z = y.sin()
    paddle._C_ops.scale_(y, 3.0, 1.0, True)
    return z + y.cos()


def set_item(x):
    y = x * 2
    return paddle.static.setitem(y, (..., 0), 1.0).sin()


def reduce_in_place(x):
    y = x.detach() * 2
    collectives.all_reduce(y)
    return x * y


def branch(x):
    return paddle.static.nn.cond(x.mean() > 0, lambda: x.sin() * x, lambda: x.cos()).tanh()


def loop(x):
    def body(i, y):
        return i + 1, y.sin()

    return paddle.static.nn.while_loop(lambda i, y: i < 2, body, [paddle.zeros([1]), x * 2])[1] * x


INSIDE = {
    "uniform": lambda x: x * paddle.rand(paddle.shape(x)),
    "gaussian": lambda x: x * paddle.randn(paddle.shape(x)),
    "dropout": lambda x: functional.dropout(x, 1.0) + x,
    "ext_all_reduced": lambda x: collectives.all_reduced(x).sin(),
    "ext_all_reduce_": reduce_in_place,
    "scale_": overwrite,
    "set_value_": set_item,
    "if": branch,
    "while": loop,
    "pylayer": lambda x: paddle.static.nn.static_pylayer(paddle.sin, [x], lambda dy: dy * 2).tanh(),
    "cumsum": lambda x: x.cumsum(-1).sin(),
}


@pytest.mark.parametrize("kind", INSIDE)
def test_what_cannot_run_twice_is_kept(kind):
    training = Training.of(lambda x: Stack(1, inside=INSIDE[kind])(x))
    assert training.count(kind) >= 1
    before = training.count(kind)
    report = rewritten(training)
    assert training.count(kind) == before
    assert [layer.recomputed for layer in report.layers] == [True]
    assert training.count("softmax") == 3


@pytest.mark.parametrize("mode", ["upscale_in_train", "downscale_in_infer"])
def test_a_dropped_infinity_stays_dropped(mode):
    def inside(x):
        return functional.dropout(paddle.full_like(x, np.inf), 0.5, mode=mode).tanh() * x

    training = Training.of(lambda x: Stack(1, inside=inside)(x))
    rewritten(training)
    assert training.count("ext_replay_dropout") == 1


def test_values_that_the_user_holds_stay_fetchable():
    held = []
    training = Training.of(lambda x: Stack(2, inside=lambda y: held.append(y) or y)(x))
    training.fetches += held
    rewritten(training)


@pytest.mark.parametrize(
    "optimizer",
    [lambda: paddle_ext.DistributedFusedLamb(0.1), slow(lambda: paddle.optimizer.Adam(0.1))],
)
def test_training_keeps_its_bits(optimizer):
    training = Training.of(lambda x: Stack(2, dropout=0.1)(x), optimizer=optimizer)
    training.fetches += training.main.global_block().all_parameters()
    rewritten(training)


def residual_mlp(values):
    def loss_of(x):
        for _ in range(3):
            values.append(x)
            x = x + nn.Linear(WIDTH, WIDTH)(nn.Linear(WIDTH, WIDTH)(x).sin())
        values.append(x)
        return functional.softmax(x).square().mean()

    return loss_of


def test_no_layer_gives_a_warning_and_changes_nothing():
    training = Training.of(residual_mlp([]))
    before = str(training.main)
    with pytest.warns(UserWarning, match=r"no transformer layer.*boundaries=\[") as caught:
        report = recompute_layers(training.main)
    assert caught[0].filename == __file__
    assert (report.layers, str(training.main)) == ([], before)


@pytest.mark.parametrize("as_pairs", [False, True])
def test_boundaries_by_hand(as_pairs):
    training = Training.of(residual_mlp(values := []))
    boundaries = [values[0:2], values[2:4]] if as_pairs else values
    report = rewritten(training, boundaries=boundaries)
    assert len(report.layers) == training.count("sin") - 3 == (2 if as_pairs else 3)


def test_bad_arguments_change_nothing():
    training, other = Training.of(residual_mlp(values := [])), Training.of(residual_mlp([]))
    before = str(training.main)
    for error, message, options in [
        (ValueError, "policy must be", {"policy": "all"}),
        (TypeError, "number of bytes", {"budget": "1 GiB"}),
        (ValueError, "must be positive", {"budget": float("nan")}),
        (ValueError, "feed_shapes={'x'", {"budget": 1e9, "boundaries": values}),
        (ValueError, r"the feeds are \['x'\]", {"feed_shapes": {"y": [1]}}),
        (ValueError, "the program declares", {"feed_shapes": {"x": [2, 3, 4]}}),
        (TypeError, "must be a list", {"boundaries": values[0]}),
        (TypeError, r"boundaries\[1\] must be a Value", {"boundaries": [values[0], "x"]}),
        (ValueError, "at least", {"boundaries": values[:1]}),
        (ValueError, "at least", {"boundaries": []}),
        (ValueError, "in the order", {"boundaries": values[::-1]}),
        (ValueError, "forward pass", {"boundaries": [values[0], other.fetches[0]]}),
        (ValueError, "forward pass", {"boundaries": [values[0], training.fetches[1]]}),
    ]:
        with pytest.raises(error, match=message):
            recompute_layers(training.main, **options)
    assert str(training.main) == before


def test_before_backward_and_a_second_run_are_refused():
    with paddle.static.program_guard(main := paddle.static.Program(), paddle.static.Program()):
        loss = Stack(1)(paddle.static.data("x", [2, 5, WIDTH]))
        with pytest.raises(ValueError, match="needs the backward pass"):
            recompute_layers(main)
        paddle.static.append_backward(loss)
    recompute_layers(main)
    with pytest.raises(ValueError, match="already rewritten"):
        recompute_layers(main)


def test_the_report_is_a_table():
    training = Training.of(lambda x: Stack(2, inside=INSIDE["cumsum"])(x))
    unsized = str(recompute_layers(training.main.clone())).splitlines()
    assert unsized[-1].startswith("No prediction: give the dynamic sizes")
    report = recompute_layers(training.main, feed_shapes={"x": [64, 64, WIDTH]})
    header, *rows, total = str(report).splitlines()
    assert header.split()[:5] == ["Layer", "Ops", "Attentions", "Recomputed", "Saved"]
    for row, layer in zip(rows, report.layers, strict=True):
        assert row.split()[2:] == ["1", "yes", f"{layer.saved_bytes / 2**20:.1f}", "MiB", "cumsum"]
    assert total.startswith(f"Predicted peak: {report.peak_bytes / 2**20:.1f} MiB")


@pytest.mark.parametrize("normalize_before", [slow(True), False])
def test_dynamic_sizes_predict_as_static_ones(normalize_before):
    shape = (3, 7, WIDTH)
    for loss_of in (seq2seq(normalize_before), lambda x: Stack(2, norm="written")(x)):
        static = recompute_layers(Training.of(loss_of, shape).main, feed_shapes={"x": shape})
        dynamic = recompute_layers(Training.of(loss_of).main, feed_shapes={"x": shape})
        assert np.isclose(dynamic.peak_bytes, static.peak_bytes, rtol=0.01)
        assert np.isclose(dynamic.peak_bytes_before, static.peak_bytes_before, rtol=0.01)


def test_a_ranks_program_is_recomputed_around_its_collectives():
    with new_program() as (main, startup):
        model, loss = gpt_loss(layers=3)
        optimizer = paddle.optimizer.SGD(0.1, model.parameters())
        plan = sharding.partition(main, mesh_of(dp=2, mp=2), [loss], startup, optimizer)
        stages = plan._stages  # `plan.program` needs real ranks
        rank = RankProgram(stages.graph, stages.lowered, plan._mesh, 0, lambda axes: 1)
        training = Training(rank.program, startup, [])
        before = training.count("ext_all_reduced")
        report = recompute_layers(rank.program)
    assert [layer.kept for layer in report.layers] == [("ext_all_reduced",)] * 3
    assert (training.count("ext_all_reduced"), training.count("softmax")) == (before, 6)


THROUGH_LISTS = {
    "einsum": lambda x: paddle.einsum("bts,bus,bud->btd", x, x, x).sin(),
    "unbind": lambda x: paddle.concat([t.sin() for t in x.reshape([0, 0, 2, WIDTH]).unbind(2)], 2),
    "an unused item": lambda x: paddle.split(x, 2, -1)[0].sin().tile([1, 1, 2]),
}


@pytest.mark.parametrize("name", THROUGH_LISTS)
def test_an_op_that_makes_a_list_runs_again_and_has_its_sizes_predicted(name):
    training = Training.of(lambda x: Stack(1, inside=THROUGH_LISTS[name])(x))
    report = rewritten(training, feed_shapes={"x": [2, 5, WIDTH]})
    assert [layer.kept for layer in report.layers] == [()]
    assert report.peak_bytes is not None
