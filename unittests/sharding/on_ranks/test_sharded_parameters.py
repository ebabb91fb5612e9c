"""`parallelize` with `shard_parameters=True`, beside one device that takes all ranks' batches."""

import functools
import gc
import re
import resource
import weakref
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.base import core
from paddle.nn import functional
from support.jobs import Job
from support.parallelized import assert_same_weights
from support.partitioned import executor, mesh_of, new_program
from support.ranks import RANK, SIZE, meet
from support.transformers import WIDTH, Block, Norm

import paddle_ext
from paddle_ext import sharding

slow = pytest.mark.slow
pytestmark = pytest.mark.ranks(2, pytest.param(3, marks=slow))

WORDS, MIB = 11, 1 << 20


class Model(nn.Layer):
    """It has a tied weight, frozen ones, sizes that do not divide and a weight too small to cut."""

    def __init__(self, layers=3):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.LayerList(Block(norm="written") for _ in range(layers))
        self.norm = Norm("written")
        self.gain = self.create_parameter([1], default_initializer=nn.initializer.Constant(2))
        self.blocks[1].up.weight.stop_gradient = self.blocks[0].up.bias.stop_gradient = True

    def forward(self, tokens, labels):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return functional.cross_entropy(self.norm(x) @ self.embed.weight.T * self.gain, labels)


def built(make=Model, seed=0):
    paddle.seed(seed)
    return make()


def sharded(model, mesh=None, **options):
    model = paddle_ext.to_static(model, **{"recompute": False, **options})
    return sharding.parallelize(model, mesh or mesh_of(dp=SIZE), "dp", shard_parameters=True)


def batch(step, index):
    """Its length differs between steps and between ranks."""
    random = np.random.default_rng([step, index])
    return map(paddle.to_tensor, random.integers(0, WORDS, (2, 2, 3 + (step + index) % 3)))


def optimizer_of(model, build=paddle_ext.DistributedFusedAdamW):
    # An epsilon near the gradients' size lets a wrongly scaled gradient show.
    clip = nn.ClipGradByGlobalNorm(0.5)
    return build(0.02, epsilon=0.01, parameters=model.parameters(), grad_clip=clip)


def train(model, optimizer, steps, indices):
    """Returns a row of losses for each step, which adds up two passes."""
    losses = []
    for step in steps:
        for index in indices:
            for part in (2 * step, 2 * step + 1):
                (loss := model(*batch(part, index))).scale(1 / len(indices)).backward()
            losses.append(loss.item())
        optimizer.step()
        optimizer.clear_grad()
    return np.reshape(losses, (len(steps), -1))


def assert_trains_as_one_device(model, rule, index=RANK, batches=SIZE):
    alone = built()
    expected = train(alone, optimizer_of(alone, rule.build_stock), range(3), range(batches))
    losses = train(model, optimizer_of(model, rule.build), range(3), [index])
    np.testing.assert_allclose(losses[:, 0], expected[:, index], rtol=1e-4)
    assert_same_weights(alone, model)


def test_training_is_that_of_one_device(rule):
    model = sharded(built(seed=RANK), recompute=rule.build is paddle_ext.DistributedFusedAdamW)
    stored, whole = (sum(p.size for p in each.parameters()) for each in (model, built()))
    assert stored <= 1.15 * whole / SIZE
    assert_trains_as_one_device(model, rule)


@slow
@pytest.mark.ranks(4)
def test_with_tensor_parallelism_and_a_checkpoint_for_another_mesh(rule, folder):
    with paddle.LazyGuard():
        model = built()
    for block in model.blocks:
        for weight in (block.qkv.weight, block.up.weight):
            sharding.constrain(weight, (None, "mp"))
        for weight in (block.project.weight, block.down.weight):
            sharding.constrain(weight, ("mp", None))
        sharding.constrain(block.up.bias, ("mp",))
    model = sharded(model, mesh_of(dp=2, mp=2), recompute=True)
    assert model.blocks[0].up.weight.size == WIDTH * 2 * WIDTH // 4
    assert_trains_as_one_device(model, rule, RANK // 2, 2)

    optimizer = optimizer_of(model, rule.build)
    train(model, optimizer, [0], [RANK // 2])
    optimizer.save(folder, model)
    train(model, optimizer, [1], [RANK // 2])
    resumed = sharded(built(seed=5))
    (optimizer := optimizer_of(resumed, rule.build)).load(folder, resumed)
    train(resumed, optimizer, [1], [RANK // 2])
    (expected := built()).set_state_dict(sharding.whole_state_dict(model))
    assert_same_weights(expected, resumed)


def test_each_layer_is_gathered_twice_also_with_recompute_and_its_norms_are_fused():
    model = sharded(built(), recompute=True)
    model(*batch(0, 0)).backward()
    (report,) = model.forward.reports
    assert len(report.fuse_norms.fused) == 7
    assert [layer.recomputed for layer in report.recompute.layers] == [True] * 3
    blocks = [f"blocks.{index}" for index in range(3)]
    calls = {"all_gather": [], "reduce_scatter": []}
    for call in report.gather.collectives:
        calls[call.kind].append(call.cause)
    forward, backward = ["embed", *blocks, "norm", "embed"], ["embed", "norm", *blocks[::-1]]
    assert calls["all_gather"] == forward + backward
    assert calls["reduce_scatter"] == [*backward, "embed"]
    # The last block's gradients are sent only after the one before it has been asked for.
    order = [(call.kind, call.cause) for call in report.gather.collectives][len(forward) :]
    assert order.index(("all_gather", blocks[1])) < order.index(("reduce_scatter", blocks[2]))


def test_evaluation_and_a_batch_norms_statistics():
    def make():
        return nn.Sequential(nn.Linear(3, 6), nn.BatchNorm1D(6), nn.Linear(6, 2))

    model, alone = sharded(built(make)), built(make)
    x = paddle.randn([4, 3])
    for each in (model, alone):
        each(x).square().sum().backward()
        each.eval()
    assert_same_weights(alone, model)
    with paddle.no_grad():
        np.testing.assert_allclose(model(x).numpy(), alone(x).numpy(), atol=1e-5)


class Varied(nn.Layer):
    """Ways to use weights that the pass must follow."""

    def __init__(self, how):
        super().__init__()
        self.how, self.layers = how, nn.LayerList(nn.Linear(6, 6) for _ in range(4))
        self.listed = nn.ParameterList(self.create_parameter([3, 6]) for _ in range(2))
        self.unused = nn.Linear(6, 6)
        for param in self.layers[:2].parameters() if how in ("frozen start", "branch") else ():
            param.stop_gradient = True
        if how in ("float64", "two dtypes"):
            (self if how == "float64" else self.layers[1]).to(dtype="float64")
        if how == "weight norm":
            nn.utils.weight_norm(self.layers[1])

    def forward(self, x):
        if self.how == "branch":
            x = x @ self.layers[0].weight if x.sum() > 0 else x @ self.layers[1].weight
        early = x
        for layer in [*self.layers] * (2 if self.how == "repeated" else 1):
            early, x = x, paddle.tanh(layer(x.astype(layer.bias.dtype)))
        if self.how == "joined":
            x = x @ paddle.concat(list(self.listed)) + self.layers[0].weight.square().sum()
        if self.how == "low rank":
            x = x @ (self.layers[3].weight + self.listed[0].T @ self.listed[1])
        return x, early


@slow
@pytest.mark.parametrize(
    "how",
    [
        *("frozen start", "branch", "float64", "two dtypes", "weight norm", "repeated", "joined"),
        *("low rank", "one result", "two calls", "auto_cast"),
    ],
)
def test_gradients_and_a_step_of_paddles_optimizer(how):
    model, alone = sharded(built(lambda: Varied(how))), built(lambda: Varied(how))
    for each, indices in ((model, [RANK]), (alone, range(SIZE))):
        optimizer = paddle.optimizer.SGD(0.5, each.parameters(), weight_decay=0.1)
        for index in indices:
            x = paddle.to_tensor(np.random.default_rng(index).normal(size=(2, 6)), "float32")
            with paddle.amp.auto_cast(how == "auto_cast", dtype="bfloat16"):
                loss = each(x)[how == "one result"].square().sum()
            loss += each(2 * x)[0].sum() if how == "two calls" else 0
            (loss / len(indices)).backward()
        optimizer.step()
    assert_same_weights(alone, model, 2e-2 if how == "auto_cast" else 1e-5)


@slow
def test_a_rank_that_stops_in_the_middle_leaves_no_other_waiting():
    class Picking(nn.Sequential):
        def forward(self, x, index):
            first, *others = self.children()
            x = functional.embedding(index, paddle.assign(first(x)))
            return functools.reduce(lambda x, layer: layer(x), others, x)

    model = sharded(Picking(*(nn.Linear(4, 4) for _ in range(4))))
    with pytest.raises(RuntimeError, match="in the middle" + ".*ValueError" * (RANK > 0)):
        model(paddle.ones([4, 4]), paddle.to_tensor([9 * RANK]))
    meet()


class Odd(nn.Layer):
    def __init__(self, how):
        super().__init__()
        self.how, self.layers = how, nn.LayerList(nn.Linear(4, 4) for _ in range(2))

    def forward(self, x):
        first, second = self.layers
        if self.how == "writes":
            x = functional.batch_norm(x, first.bias, second.bias, None, None, training=True)
        if self.how == "swaps":
            first, second = second, first
        return second(first(x)), first.bias if self.how == "returns" else None


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("writes", "changes 'layers.0.bias' in place"),
        ("returns", "returns 'layers.0.bias'"),
        ("swaps" * (RANK == 1), "rank 1 .* layers.1"),
    ],
    ids=["writes", "returns", "swaps"],
)
def test_what_would_go_wrong_is_refused(how, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        sharded(Odd(how))(paddle.ones([2, 4]))


class Transposed(nn.Linear):
    def forward(self, x):
        return x + paddle.tanh(x @ (0.5 * self.weight.T) + self.bias)


def peak_of(action):
    gc.collect()
    before = core.host_memory_stat_current_value("Allocated", 0)
    core.host_memory_stat_reset_peak_value("Allocated", 0)
    action()
    return core.host_memory_stat_peak_value("Allocated", 0) - before


def lazy_stack(layers, width):
    with paddle.LazyGuard():
        return built(lambda: nn.Sequential(*(Transposed(width, width) for _ in range(layers))))


def train_lazily(layers, width, prepare=sharded):
    model = prepare(lazy_stack(layers, width))
    optimizer = paddle_ext.DistributedFusedAdamW(1e-5, parameters=model.parameters())
    x, losses = paddle.randn([2, width]), []
    for _ in range(3):
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0]


on_host = pytest.mark.skipif(paddle.get_device() != "cpu", reason="it reads the host's statistics")


@on_host
def test_a_plan_creates_one_whole_weight_at_a_time():
    layers, width = 6, 1024
    with new_program() as (program, _):
        x = paddle.static.data("x", [2, width])
        for _ in range(layers):
            x = x @ sharding.constrain(
                paddle.create_parameter([width] * 2, "float32"), (None, "mp")
            )
        plan = sharding.partition(program, mesh_of(mp=SIZE), [x])
        assert peak_of(lambda: plan.initialize(executor())) <= (layers / SIZE + 1.1) * 4 * width**2


@on_host
def test_a_rank_holds_its_share_and_two_layers_from_the_start():
    layers, width = 16, 256
    layer = 4 * width * width
    assert peak_of(lambda: sharded(lazy_stack(layers, width))) <= (layers / SIZE + 2) * layer
    limit = 1.15 * 4 * layers * layer / SIZE + 2 * 2 * layer
    assert peak_of(lambda: train_lazily(layers, width)) <= limit


def test_lazy_weights_are_those_of_one_device_and_load_one_at_a_time():
    with paddle.LazyGuard():
        model = built(seed=RANK)
    sharded(model)
    assert_same_weights(built(), model, atol=0)

    other, wholes = built(seed=7), []

    def read():
        for name, tensor in other.state_dict().items():
            assert sum(np.size(ref()) > 1 for ref in wholes) <= 1
            wholes.append(weakref.ref(values := np.array(tensor)))
            yield name, values
            del values

    assert model.set_state_dict(read()) == ([], [])
    assert_same_weights(other, model, atol=0)


@slow
@pytest.mark.ranks(Job(4, "capped"))
def test_training_under_a_cap_that_plain_data_parallelism_exceeds():
    layers, width, cap = 32, 2048, 900 * MIB  # 512 MiB of weights
    train_lazily(2, 64)  # which loads the libraries
    (used,) = re.findall(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())
    resource.setrlimit(resource.RLIMIT_DATA, (1024 * int(used) + cap, resource.RLIM_INFINITY))
    train_lazily(layers, width)
    gc.collect()
    with pytest.raises(MemoryError):
        train_lazily(layers, width, lambda model: sharding.parallelize(model, mesh_of(dp=4), "dp"))
