"""Random sequences of shapes, freezing, modes, used results and accumulation, beside eager mode."""

import contextlib
import itertools
import math
import random

import paddle
import pytest
from paddle import nn
from support.stand_in import Twins, assert_close, tensor
from support.transformers import slow

from paddle_ext.passes import _tiny_products
from paddle_ext.passes.recompute import traced
from paddle_ext.passes.tracing import program, state, trace

pytestmark = pytest.mark.filterwarnings(
    "ignore:Tensor do not have 'place'", "ignore:paddle_ext.to_static runs"
)


@pytest.fixture(autouse=True)
def _fuse_at_any_size(monkeypatch):
    """The model is so small that fusing it would not pay."""
    monkeypatch.setattr(_tiny_products, "_MANY", math.inf)


class Norm(nn.LayerNorm):
    """By hand: on the CPU, Paddle's kernel gives a wrong gradient once the weight is frozen."""

    def forward(self, x):
        x = x - x.mean(-1, keepdim=True)
        return x / (x.square().mean(-1, keepdim=True) + 1e-2).sqrt() * self.weight + self.bias


class Model(nn.Layer):
    def __init__(self, traces_whole, normalize_before):
        super().__init__()
        self.traces_whole, self.gain = traces_whole, 1.0
        self.embed, self.drop = nn.Linear(4, 4), nn.Dropout(0.3)
        self.layer = nn.TransformerEncoderLayer(
            4, 2, 8, 0.2, "gelu", normalize_before=normalize_before
        )
        self.layer.norm1, self.layer.norm2 = Norm(4), Norm(4)
        self.register_buffer("cosine", tensor(4).cos())
        self.register_buffer("sine", tensor(4).sin())
        self.register_buffer("mask", paddle.zeros([2, 1, 1]))

    def forward(self, x):
        x = self.drop(self.embed(x)) * self.gain
        first, second = x.chunk(2, -1)
        turned = x * self.cosine + paddle.concat([-second, first], -1) * self.sine
        # Bounded, or the softmax gets so sharp that eager mode's own rounding fills the tolerance.
        x = (nn.functional.silu(turned) * x).tanh()
        if not self.traces_whole:
            x = x / x.abs().max().item()
        ramp = paddle.arange(x.shape[1]).astype("float32")
        hidden, label = self.layer(x, self.mask * ramp), (x[..., 0] > 0).astype("int64")
        loss = nn.functional.cross_entropy(self.layer.linear1(hidden), label)
        return hidden + x.shape[1] + loss, x.tanh()


def freeze(pair, choose):
    start = choose.randrange(3)
    for model in pair.models:
        for parameter in model.parameters()[start::3]:
            parameter.stop_gradient = not parameter.stop_gradient


def switch_mode(pair, choose):
    name, mode = choose.choice(["", "drop", "layer"]), choose.choice(["train", "eval", "eval"])
    pair.both(lambda model: getattr(getattr(model, name, model), mode)())


def set_attribute(pair, choose):
    gain = choose.choice([0.5, 1.0, 2.0])
    pair.both(lambda model: setattr(model, "gain", gain))


def update(pair, choose):
    """Both get eager mode's step, so that rounding does not add up."""
    to_zero = choose.random() < 0.5
    for ours, eager in zip(*pair.both(lambda model: model.parameters()), strict=True):
        if eager.grad is not None:
            value = eager.numpy() - 0.01 * eager.grad.numpy().clip(-1, 1)
            for parameter in (ours, eager):
                parameter.set_value(value)
                parameter.clear_gradient(to_zero)


def refill(pair, choose):
    """What no gradient op reads, so eager mode lets it change before the backward pass."""
    seed = choose.randrange(100)
    for model in pair.models:
        model.mask.set_value(tensor(2, 1, 1, seed=seed).numpy())
        model.layer.linear1.bias.set_value(tensor(8, seed=seed).numpy())


def run(seed, calls):
    choose = random.Random(seed)
    form = seed % 3 != 2, choose.random() < 0.5
    pair = Twins(lambda: Model(*form), recompute=choose.choice([True, True, "selective", False]))
    freeze(pair, choose)
    waiting, parts = [], itertools.cycle([slice(1, 2), slice(1), slice(2)])
    for _ in range(calls):
        x = tensor(choose.randint(1, 3), choose.randint(1, 6), 4)
        learns = choose.random() < 0.85
        with contextlib.nullcontext() if learns else paddle.no_grad():
            waiting.append(pair.call(x))
        if choose.random() < 0.4:
            refill(pair, choose)
        if choose.random() < 0.75:
            choose.shuffle(waiting)
            while waiting:
                used = next(parts)
                pair.backward([results[used] for results in waiting.pop()])
            choose.choice([freeze, freeze, switch_mode, set_attribute, update])(pair, choose)
    assert_close(*pair.both(lambda model: model.state_dict()))
    assert pair.converted.forward.get_traced_count() > 0
    if pair.converted.traces_whole:
        traced_reports = [each.fuse for each in pair.reports if not each.not_traced]
        kinds = [{x.kind for x in each.fused} for each in traced_reports]
        assert all(each >= {"attention", "gelu"} for each in kinds)
        assert set().union(*kinds) >= {"swiglu", "rotary", "dropout"}


@pytest.mark.parametrize(
    ("seed", "calls"), [(0, 14), (1, 14), (2, 14), *(slow(seed, 40) for seed in range(3, 15))]
)
def test_a_random_sequence_matches_eager_mode(seed, calls):
    run(seed, calls)


def drop_gradients(patch):
    stock = program.Program.finish

    def finish(self, *arguments):
        stock(self, *arguments)
        for each in self.captured:
            if not each.stop_gradient:
                each._set_grad_type(paddle.base.core.VarDesc.VarType.DENSE_TENSOR)

    patch.setattr(program.Program, "finish", finish)


def ignore_freezing(patch):
    stock = state.State.add

    def add(self, value, *depth):
        count = len(self.tensors)
        stock(self, value, *depth)
        if isinstance(value, paddle.Tensor) and len(self.tensors) > count:
            self.tokens[-1] = self.tokens[-1][:2]

    patch.setattr(state.State, "add", add)


def ignore_state(patch):
    patch.setattr(trace.Trace, "captures", lambda self, call: self.program.captured)


def keep_no_copies(patch):
    patch.setattr(traced, "_keep_copies", lambda *_: (0, set()))


@pytest.mark.parametrize(
    "plant", [drop_gradients, ignore_state, ignore_freezing, slow(keep_no_copies)]
)
def test_it_finds_a_planted_fault(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=r"(gradients after|result of) call"):
        [run(seed, 14) for seed in range(8)]
