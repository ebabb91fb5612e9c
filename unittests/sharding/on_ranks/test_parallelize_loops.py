"""What a training loop may do around a parallelized model, against one device in eager mode."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from support.amp import auto_cast
from support.jobs import Job
from support.parallelized import (
    VOCABULARY,
    Mlp,
    assert_same_gradients,
    assert_same_weights,
    backward_both,
    batches,
    mesh_of,
    own,
    piece_like,
    rows,
    seeded,
    twins,
)
from support.ranks import RANK, SIZE

from paddle_ext import sharding

pytestmark = pytest.mark.ranks(2)
# The number of batches, and whether weights are stored in pieces along their axis.
CUT = pytest.mark.parametrize(("dp", "stage_3"), [(1, False), (2, True)], ids=["mp", "stage_3"])


class TwoHeads(Mlp):
    def __init__(self):
        super().__init__()
        self.other = nn.Linear(7, 4)
        self.gain = self.create_parameter([], default_initializer=nn.initializer.Constant(2))

    def forward(self, x):
        hidden = self.up(x).tanh()
        return self.up.weight.exp().mean(), self.down(hidden).mean(), self.other(hidden).mean()


@pytest.mark.ranks(2, pytest.param(4, marks=pytest.mark.slow))
def test_stage_3_averages_what_one_ranks_loss_uses_and_a_weight_that_is_read_outside():
    def loss(model, place):
        return sum(model(*rows(dp=2)[place])[: 2 + place]) * model.gain

    plain, model = twins(TwoHeads, dp=2, shard_parameters=True)
    for _ in range(2):
        ((loss(plain, 0) + loss(plain, 1)) / 2).backward()
        with model.no_sync():
            loss(model, own(range(2))).backward()
    assert_same_gradients(plain, model)
    for each in (plain, model):
        each.clear_gradients(False)
        each(*rows()[0])[1].backward()
    assert_same_gradients(plain, model)


def test_a_piece_that_is_trained_only_outside_the_model_is_refused():
    def build():
        model = Mlp()
        model.loss_weights = model.create_parameter([SIZE])
        return model

    model = twins(build, SIZE, shard_parameters=True)[1]
    model(*rows()[0]).backward()
    loss = (model(*rows()[0]) * paddle.ones([SIZE]) * model.loss_weights).sum()
    with pytest.raises(RuntimeError, match="'loss_weights' is used outside"):
        loss.backward()


@CUT
def test_a_piece_that_the_model_reads_is_refused_a_gradient_from_elsewhere(dp, stage_3):
    plain, model = twins(Mlp, dp, shard_parameters=stage_3)
    inputs, weight = rows(dp=dp), model.up.weight
    with pytest.raises(RuntimeError, match=r"'up\.weight' is used outside"):
        weight.sum().backward()
    loss = model(*own(inputs)) + sum((param**2).sum() for param in model.parameters())
    with pytest.raises(RuntimeError, match="is used outside"):
        loss.backward()

    model.clear_gradients()
    seen = []
    weight.register_hook(lambda gradient: seen.append(gradient.numpy()))
    sum(plain(x) + plain(2 * x) for (x,) in inputs).scale(1 / dp).backward()
    (x,) = own(inputs)
    (model(x) + model(2 * x) + (weight.detach() ** 2).sum()).backward()
    assert_same_gradients(plain, model)
    np.testing.assert_array_equal(seen, [weight.grad.numpy()])

    (found,) = paddle.grad(kept := model(x) + model(2 * x), [weight])
    np.testing.assert_array_equal(found.numpy(), weight.grad.numpy())
    with pytest.raises(RuntimeError, match="is used outside"):
        paddle.grad(model(x) + weight.sum(), [weight])
    model.clear_gradients()
    (model(x) + model(2 * x) + kept.detach()).backward()  # neither has left a term behind
    assert_same_gradients(plain, model)


class WithMethods(Mlp):
    def __init__(self):
        super().__init__()
        self.listed = nn.ParameterList([self.up.weight])

    def table(self):
        return self.up.weight

    @paddle.no_grad()
    def embed(self, ids):
        return F.embedding(ids, self.up.weight)

    def through_a_getter(self):
        return self.table().T

    def through_a_function(self):
        return (lambda layer: layer.weight.numpy())(self.up)

    def from_a_list(self):
        return 2 * self.listed[0]

    @paddle.no_grad()
    def generate(self, x):
        """It reads no weight's values by itself."""
        if self.up.weight is not self.table() or self.listed[0] is None:
            raise AssertionError  # as pytest's `assert` would keep them in variables
        if hasattr(self.up, "weight") and getattr(self.down, "weight", None) is not None:
            self.down.weight.stop_gradient = False
        return self(x.astype(self.table().dtype).reshape([-1, self.up.weight.ndim + 1]))

    def pieces(self):
        return [param.numpy() for param in self.parameters()]


@CUT
def test_a_method_that_would_compute_with_a_piece_is_refused(dp, stage_3):
    plain, model = twins(WithMethods, dp, shard_parameters=stage_3)
    (x,) = own(rows(dp=dp))
    for use in (
        lambda: model.embed(paddle.to_tensor([0])),
        model.through_a_getter,
        model.through_a_function,
        model.from_a_list,
        lambda: model.up.forward(x),
        lambda: model.up.apply(lambda layer: nn.initializer.XavierNormal()(layer.weight)),
    ):
        with paddle.no_grad(), pytest.raises(RuntimeError, match=r"'up\.weight' is used outside"):
            use()

    for _ in range(20):  # until Python has specialized the code
        np.testing.assert_allclose(model.generate(x).item(), plain(x).item(), rtol=1e-5)
    assert len(model.forward.reports) == 1
    assert "in_features" in repr(model)
    for piece in (model.up.weight.numpy(), model.table().numpy(), model.pieces()[0]):
        np.testing.assert_array_equal(piece, piece_like(model.up.weight, plain.up.weight))
    assert_same_weights(plain, model, atol=0)


def test_a_hook_from_before_the_cut_is_refused():
    model = Mlp()
    model.up.weight.register_hook(lambda gradient: 2 * gradient)
    with pytest.raises(ValueError, match="Register hooks after"):
        sharding.parallelize(model, mesh_of(1), "dp")


def test_data_parallelism_averages_a_sublayers_own_call_and_refuses_uneven_freezing():
    plain, model = twins(Mlp, dp=SIZE)
    inputs = rows(dp=SIZE)
    sum(plain.up(*each).square().sum() / SIZE for each in inputs).backward()
    model.up(*own(inputs)).square().sum().backward()
    assert_same_gradients(plain, model)

    model.up.weight.stop_gradient = RANK == 1
    with pytest.raises(ValueError, match="only some ranks train"):
        model(*own(inputs)).backward()


@CUT
def test_layers_that_need_whole_parameters_keep_them(dp, stage_3):
    class Recurrent(Mlp):
        def __init__(self):
            super().__init__(nn.BatchNorm1D(7))
            self.cell = nn.SimpleRNN(7, 7)
            sharding.constrain(self.between._mean, ("mp",))
            sharding.constrain(self.cell.weight_hh_l0, (None, "mp"))

        def forward(self, x):
            return self.down(self.cell(self.between(self.up(x)).unsqueeze(0))[0]).square().mean()

    plain, model = twins(Recurrent, dp, shard_parameters=stage_3)
    backward_both(plain, model, rows(dp=dp))
    assert_same_gradients(plain, model)


def test_stage_3_survives_a_rank_that_fails_only_in_the_comparison_with_eager_mode():
    def between(hidden):
        if paddle.in_dynamic_mode() and RANK == 1:
            raise ValueError
        return hidden.tanh()

    model = twins(lambda: Mlp(between), SIZE, shard_parameters=True)[1]
    backward_both(plain := seeded(Mlp), model, rows(dp=SIZE))
    assert_same_gradients(plain, model)


@CUT
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_auto_cast_gives_gradients_that_are_right_up_to_rounding(dp, stage_3, dtype):
    class Bigrams(nn.Layer):
        """Its one product joins the loss, as Paddle's own has no bfloat16 on most CPUs."""

        def __init__(self):
            super().__init__()
            self.table, self.head = nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY)
            for weight in (self.table.weight, self.head.weight):
                sharding.constrain(weight, (None, "mp"))

        def forward(self, ids, labels):
            # In a CUDA wheel `Linear` is one op, which a CPU wheel cannot build in bfloat16.
            return F.cross_entropy(self.table(ids) @ self.head.weight + self.head.bias, labels)

    plain, model = seeded(Bigrams), seeded(Bigrams).to(dtype=dtype)
    sharding.parallelize(model, mesh_of(dp), "dp", shard_parameters=stage_3)
    sum(plain(*each) / dp for each in batches(0, dp)).backward()
    with auto_cast(dtype="bfloat16"):
        loss = model(*own(batches(0, dp)))
    loss.backward()
    for expected, param in zip(plain.parameters(), model.parameters(), strict=True):
        assert param.grad.dtype == getattr(paddle, dtype)
        found = param.grad.astype("float32").numpy()
        error = np.abs(found - piece_like(param, expected.grad)).max()
        assert 1e-5 < error / expected.grad.abs().max().item() < 2e-2


def test_whole_weights_are_a_snapshot_and_paddles_optimizer_loads_only_its_own_state(folder):
    plain, model = twins(Mlp)
    before = sharding.whole_state_dict(model)
    optimizers = [
        paddle.optimizer.Adam(0.1, 0.9, 0.9, 1e-3, m.parameters()) for m in (plain, model)
    ]

    def step():
        backward_both(plain, model, rows())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.clear_grad()

    step()
    for name, tensor in seeded(Mlp).state_dict().items():
        np.testing.assert_array_equal(before[name].numpy(), tensor.numpy())
    folder.mkdir(parents=True, exist_ok=True)
    paddle.save(optimizers[1].state_dict(), str(folder / f"{RANK}.pdopt"))
    paddle.distributed.barrier()
    with pytest.raises(ValueError, match="not that of this rank's pieces"):
        optimizers[1].set_state_dict(paddle.load(str(folder / f"{1 - RANK}.pdopt")))
    for moment in filter(paddle.is_tensor, optimizers[1].state_dict().values()):
        moment.zero_()
    optimizers[1].set_state_dict(paddle.load(str(folder / f"{RANK}.pdopt")))
    step()
    assert_same_weights(plain, model)


@pytest.mark.slow
@pytest.mark.ranks(Job(2, "out_of_step"))
def test_stage_3_raises_on_all_ranks_if_one_skips_a_backward_pass():
    model = twins(Mlp, SIZE, shard_parameters=True)[1]
    loss = model(*rows()[0])
    with pytest.raises(Exception, match="middle of the model" if RANK else "rank 1 called"):
        model(*rows()[0]) if RANK else loss.backward()
