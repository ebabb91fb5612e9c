"""`sharding.parallelize` against the same model in eager mode on one device."""

import copy
import functools

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.nn.utils import clip_grad_norm_
from support.parallelized import (
    Mlp,
    Transformer,
    assert_same_gradients,
    assert_same_weights,
    backward_both,
    batches,
    mesh_of,
    own,
    rows,
    seeded,
    twins,
)
from support.ranks import RANK, SIZE, assert_ranks_agree
from support.scaler import enabled_scaler

import paddle_ext
from paddle_ext import sharding

pytestmark = pytest.mark.ranks(2)
ALSO_TWO_BY_TWO = pytest.mark.ranks(2, pytest.param(4, marks=pytest.mark.slow))
ON_TWO_BY_TWO = pytest.mark.ranks(4)


def train_both(plain, model, optimizers, inputs, steps=range(3)):
    for step in steps:
        backward_both(plain, model, inputs(step))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.clear_grad()
    assert_same_weights(plain, model)


def optimizer_of(kind, model):
    clip = nn.ClipGradByGlobalNorm(0.1)
    adapts = {"always_adapt": True} if kind is paddle.optimizer.Lamb else {}
    return kind(1e-2, epsilon=1e-4, parameters=model.parameters(), grad_clip=clip, **adapts)


@ALSO_TWO_BY_TWO
def test_gradients_with_varying_lengths_accumulation_and_freezing():
    dp = SIZE // 2
    plain, model = twins(functools.partial(Transformer, layers=2), dp)
    assert model.blocks[0].up.weight.shape == [16, 11 - RANK % 2]
    for step in range(3):
        backward_both(plain, model, batches(step, dp, lengths=(5, 3, 7)))
    assert_same_gradients(plain, model)
    first, _ = model.forward.reports  # the second has an open length
    assert {"layer_norm", "attention"} <= {each.kind for each in first.fuse.fused}
    assert all(layer.recomputed for layer in first.recompute.layers)
    in_blocks = [call.kind for call in first.partition.collectives if "blocks" in call.cause]
    assert in_blocks == ["all_reduce"] * 4
    assert "blocks.1.down.weight  [21, 16]  (mp,-)" in str(first)

    for each in (plain, model):
        each.clear_gradients(False)
        each.blocks[0].q.weight.stop_gradient = each.embedding.weight.stop_gradient = True
    backward_both(plain, model, batches(3, dp))
    assert_same_gradients(plain, model)


@ON_TWO_BY_TWO
@pytest.mark.parametrize(
    ("stock", "kind"),
    [
        (paddle.optimizer.AdamW, paddle_ext.DistributedFusedAdamW),
        (paddle.optimizer.Lamb, paddle_ext.DistributedFusedLamb),
        (paddle.optimizer.AdamW, paddle.optimizer.AdamW),
    ],
    ids=["our_adamw", "our_lamb", "paddles_adamw"],
)
def test_an_optimizer_takes_the_step_of_one_device(stock, kind):
    plain, model = twins(Mlp, dp=2)
    optimizers = [optimizer_of(stock, plain), optimizer_of(kind, model)]
    train_both(plain, model, optimizers, functools.partial(rows, dp=2))


@ON_TWO_BY_TWO
def test_our_optimizer_shards_gradients_accumulates_and_follows_unfreezing():
    plain, model = twins(Mlp, dp=2)
    plain.up.weight.stop_gradient = model.up.weight.stop_gradient = True
    stock = paddle.optimizer.AdamW(1e-2, epsilon=1e-4, parameters=plain.parameters())
    options = {"shard_gradients": True, "gradient_accumulation_steps": 2}
    ours = paddle_ext.DistributedFusedAdamW(
        1e-2, epsilon=1e-4, parameters=model.parameters(), **options
    )
    for step in range(6):
        backward_both(plain, model, rows(step, dp=2))
        ours.step(), ours.clear_grad()
        if step % 2:
            stock.step(), stock.clear_grad()
            plain.up.weight.stop_gradient = model.up.weight.stop_gradient = False
    assert_same_weights(plain, model)


@ON_TWO_BY_TWO
def test_a_checkpoint_loads_on_another_mesh_and_on_none(folder):
    def start(seed, dp):
        paddle.seed(seed)
        model = Mlp()
        model.down.weight.stop_gradient = True
        model = sharding.parallelize(model, mesh_of(dp), "dp") if dp else model
        trained = [param for param in model.parameters() if not param.stop_gradient]
        return model, paddle_ext.DistributedFusedAdamW(1e-2, epsilon=1e-4, parameters=trained)

    plain = seeded(Mlp)
    plain.down.weight.stop_gradient = True
    stock = paddle.optimizer.AdamW(1e-2, epsilon=1e-4, parameters=plain.parameters())
    for step, dp in enumerate([2, 1, None, 2]):
        model, optimizer = start(step, dp)
        if step:
            optimizer.load(folder, model)
        backward_both(plain, model, rows(step, dp or SIZE))
        for each in (stock, optimizer):
            each.step()
            each.clear_grad()
        optimizer.save(folder, model)
    assert_same_weights(plain, model)


def test_data_parallelism_alone_averages_and_may_run_in_eager_mode():
    class Branching(Mlp):
        def forward(self, x):
            hidden = self.up(x)
            return (self.down(hidden) if x.numpy()[0, 0] > 0 else hidden).square().mean()

    plain, model = twins(Branching, dp=2)
    inputs = [[paddle.ones([2, 3])], [-paddle.ones([4, 3])]]  # only the first reaches `down`
    with pytest.warns(UserWarning, match="eager mode"), model.no_sync():
        backward_both(plain, model, inputs)
    assert (model.down.weight.grad is None) == (RANK == 1)
    backward_both(plain, model, inputs)
    assert_same_gradients(plain, model)
    plain.clear_gradients(), model.clear_gradients()
    for each in (inputs, inputs[::-1]):
        backward_both(plain, model, each)
    assert_same_gradients(plain, model)


def test_inputs_get_gradients_and_results_are_whole():
    class Wide(Mlp):
        def forward(self, x):
            hidden = self.up(sharding.constrain(x, ("mp", None)))
            return {
                "hidden": hidden,
                "largest": hidden.max(-1),
                "fixed": self.down(hidden.detach()),
            }

    found = []
    for model in (pair := twins(Wide)):
        ((x,),) = rows()
        x.stop_gradient = False
        results = model(x)
        sum(each.sin().sum() for each in results.values()).backward()
        with paddle.no_grad():
            assert model(x)["hidden"].stop_gradient
        found.append([x.grad, *results.values()])
    for expected, result in zip(*found, strict=True):
        np.testing.assert_allclose(result.numpy(), expected.numpy(), atol=1e-5)
    assert_same_gradients(*pair)


@ON_TWO_BY_TWO
def test_gradients_pass_through_every_kind_of_transfer():
    class Mixed(nn.Layer):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(7, 5, padding_idx=3)
            self.weights = nn.ParameterList(self.create_parameter([5, 5]) for _ in range(4))
            self.unused = nn.Linear(2, 2)
            self.register_buffer("total", paddle.zeros([5]))
            sharding.constrain(self.table.weight, ("dp", "mp"))
            specs = [("dp", "mp"), (None, ("mp", "dp")), (None, "mp"), (None, "mp")]
            for weight, spec in zip(self.weights, specs, strict=True):
                sharding.constrain(weight, spec)

        def forward(self, ids, written):
            first, second, third, fourth = (self.weights[index] for index in range(4))
            x = sharding.constrain(self.table(ids) @ first, ("dp", "mp"))
            x = sharding.constrain(x.tanh(), ("mp", None)) @ second
            # Two gathers of one shape, whose gradients must not change places on any rank.
            y = F.softmax(x @ third) * F.softmax((x @ fourth).sin())
            stopped = sharding.constrain(x * 2, (None, "dp"))
            stopped.stop_gradient = True
            paddle.assign(self.total + x.detach().mean(0), self.total)
            paddle.assign(written + stopped, written)
            if y.sum() > 0:
                y = y * x.mean(1, keepdim=True).expand([7, 5])
            a, b = x.split([4, 3], axis=0)
            return (y * stopped).mean() + paddle.concat([b, a.exp()]).min(0).sum()

    plain, model = seeded(Mixed), sharding.parallelize(seeded(Mixed), mesh_of(2))
    found = []
    for each in (plain, model):
        loss = each(paddle.to_tensor([6, 0, 3, 3, 5, 1, 4]), written := paddle.ones([7, 5]))
        loss.backward()
        found.append([loss, written, each.total])
    for expected, result in zip(*found, strict=True):
        np.testing.assert_allclose(result.numpy(), expected.numpy(), atol=1e-5)
    assert_same_gradients(plain, model)
    kinds = {call.kind for call in model.forward.reports[0].partition.collectives}
    assert kinds == {"all_reduce", "all_gather", "reduce_scatter", "all_to_all"}


def test_a_random_op_has_the_first_ranks_draw_and_its_gradient():
    class Noisy(Mlp):
        def forward(self, x):
            return F.rrelu(self.up(x) - 9, training=True)

    plain, model = twins(Noisy)
    paddle.seed(RANK)
    ((x,),) = rows()
    (result := model(x)).sum().backward()
    assert_ranks_agree([result.numpy()])
    hidden = plain.up(x) - 9
    (hidden * (result / hidden).detach()).sum().backward()
    assert_same_gradients(plain, model)


def test_statistics_are_updated_once_for_each_call():
    plain, model = twins(lambda: Mlp(nn.BatchNorm1D(7)))
    optimizers = [paddle.optimizer.SGD(0.1, each.parameters()) for each in (plain, model)]
    train_both(plain, model, optimizers, rows, range(2))


def test_dropout_agrees_between_ranks_with_other_seeds_and_is_off_in_evaluation():
    class Dropping(Mlp):
        def forward(self, x):
            hidden = self.between(F.sigmoid(self.up(x)))
            return hidden, self.between(F.sigmoid(self.down(hidden)))

    plain, model = twins(lambda: Dropping(nn.Dropout(0.5)))
    paddle.seed(RANK)
    for count in (40, 50, 60):
        ((x,),) = rows(count=count)
        hidden, out = model(x)
        assert_ranks_agree([hidden.numpy(), out.numpy()])
        kept = hidden.numpy() != 0
        assert 0.3 < kept.mean() < 0.7
        assert not np.array_equal(kept[:, :3], kept[:, 4:])
    assert len(model.forward.reports) == 2
    out.mean().backward()
    masks = [(each != 0).astype("float32") * 2 for each in (hidden, out)]
    (F.sigmoid(plain.down(F.sigmoid(plain.up(x)) * masks[0])) * masks[1]).mean().backward()
    assert_same_gradients(plain, model)
    plain.eval(), model.eval()
    np.testing.assert_allclose(model(x)[1].numpy(), plain(x)[1].numpy(), rtol=1e-5)


def test_ranks_start_from_the_first_ones_weights_and_load_whole_ones():
    paddle.seed(RANK)
    model = sharding.parallelize(Mlp(), mesh_of(1))
    assert_same_weights(seeded(Mlp), model, atol=0)
    paddle.seed(7)
    other = Mlp()
    assert model.set_state_dict(other.state_dict()) == ([], [])
    assert_same_weights(other, model, atol=0)


def test_a_scaler_skips_a_step_on_all_ranks():
    _, model = twins(Mlp)
    optimizer, scaler = paddle.optimizer.SGD(0.1, model.parameters()), enabled_scaler(8)
    scaler.scale(model(*own(rows()))).backward()
    if RANK == 1:
        model.up.weight.grad.fill_(np.inf)
    scaler.step(optimizer)
    assert_same_weights(seeded(Mlp), model, atol=0)


def test_it_takes_the_options_of_to_static():
    plain, model = twins(Mlp)
    unfused = seeded(lambda: Mlp(nn.Sequential(nn.GELU(), nn.Tanh(), nn.Sigmoid())))
    plain.between, specs = unfused.between, [paddle.static.InputSpec([None, 3])]
    paddle_ext.to_static(unfused, specs, fuse=False, recompute={"boundaries": [unfused.between]})
    sharding.parallelize(unfused, mesh_of(1))
    for count in (4, 1):
        backward_both(plain, unfused, rows(count=count))
    assert_same_gradients(plain, unfused)
    (report,) = unfused.forward.reports
    assert report.fuse is None
    assert [layer.recomputed for layer in report.recompute.layers] == [True]
    with pytest.raises(ValueError, match="Call to_static before parallelize"):
        paddle_ext.to_static(model)


def test_a_converted_caller_runs_in_eager_mode_around_it():
    plain, model = twins(Mlp)
    outer = paddle_ext.to_static(nn.Sequential(nn.Tanh(), model))
    with pytest.warns(UserWarning, match="part of another trace"):
        backward_both(nn.Sequential(nn.Tanh(), plain), outer, rows())
    assert_same_gradients(plain, model)


def test_what_a_trace_would_get_wrong_raises():
    ((x,),) = rows()
    _, model = twins(lambda: Mlp(lambda hidden: hidden * float(hidden.numpy().sum())))
    with pytest.raises(RuntimeError, match=r"must trace Mlp whole.*support/parallelized\.py"):
        model(x)
    _, model = twins(lambda: Mlp(lambda hidden: hidden * (2 if paddle.in_dynamic_mode() else 3)))
    with pytest.raises(RuntimeError, match="results differ from eager mode's"):
        model(x)
    _, model = twins(Mlp)
    with pytest.raises(ValueError, match="ranks 0 and 1 share the model"):
        model(x + RANK)
    model.between = nn.PReLU()
    with pytest.raises(ValueError, match="Add or replace parameters before"):
        model(x)


def test_what_would_take_a_piece_for_the_whole_raises(folder):
    class Pretrained(Mlp):
        def save_pretrained(self, folder):
            np.savez(folder / "w", **self.state_dict())

    plain, model = twins(Pretrained)
    params, ((x,),) = model.parameters(), rows()
    model(x).backward()
    by_norm = paddle.optimizer.SGD(0.1, params, grad_clip=nn.ClipGradByNorm(1.0))
    folder.mkdir(parents=True, exist_ok=True)  # or the ranks would race to make it
    mixed = [*params, *plain.parameters()]
    for action, message in [
        (lambda: paddle.optimizer.Lamb(parameters=params), "Lamb may need all of"),
        (by_norm.step, "ClipGradByNorm would measure only"),
        (lambda: clip_grad_norm_(params, 1.0), "clip_grad_norm_ would see only"),
        (lambda: paddle_ext.DistributedFusedAdamW(parameters=mixed), "is not parallelized as"),
        (lambda: paddle.DataParallel(model), "cannot wrap a parallelized model"),
        (lambda: model.up(x), "Linear holds only a piece"),
        (lambda: model.save_pretrained(folder), "only one rank's piece"),
        (lambda: model.up.set_state_dict(plain.up.state_dict()), "holds only a piece of 'weight'"),
        (lambda: model.set_state_dict(model.state_dict()), "takes whole tensors"),
        (lambda: paddle.save([model.state_dict()], str(folder / "w")), "only one rank's piece"),
        (lambda: paddle.distributed.save_state_dict(model.state_dict(), folder), "rank's piece"),
        (lambda: paddle.jit.save(model, str(folder / "m"), [x]), "part of another trace"),
        (lambda: copy.deepcopy(model), "cannot be copied"),
        (lambda: sharding.constrain(model.up.bias, ("mp",)), "parallelized already"),
        (lambda: sharding.parallelize(model, mesh_of(1)), "parallelized already"),
    ]:
        with pytest.raises(Exception, match=message):
            action()


def test_bad_arguments_raise_and_leave_the_model_whole():
    model, mesh = Mlp(), mesh_of(1)
    other = paddle.distributed.ProcessMesh([0, 1], dim_names=["tp"])
    for arguments, message in [
        ((mesh, "batch"), "data_axis must be an axis"),
        ((mesh, "mp"), "'up.weight' is marked with the data axis"),
        ((mesh, None, True), "needs the data_axis"),
        ((other,), "'up.weight' is marked with the unknown axis 'mp'"),
        ((paddle.distributed.ProcessMesh([0, 1, 2]),), "the world size is 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            sharding.parallelize(model, *arguments)
    with pytest.raises(ValueError, match="the ranks built different models"):
        sharding.parallelize(nn.Linear(2, 2 + RANK), mesh)
    with pytest.raises(TypeError, match=r"For a Layer, use sharding\.parallelize"):
        sharding.partition(model, mesh, [])
    optimizer = paddle.optimizer.SGD(parameters=model.parameters())
    with pytest.raises(RuntimeError, match=f"{type(optimizer).__name__} has been built"):
        sharding.parallelize(model, mesh)
    assert model.up.weight.shape == [3, 7]
