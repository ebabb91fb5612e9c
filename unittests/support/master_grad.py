"""Half parameters with float32 gradients, by each of Paddle's two means."""

import sys
import warnings
from functools import partial
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle.amp.auto_cast import amp_global_state
from paddle.distributed.fleet.utils import mix_precision_utils as fleet_amp

from support import reference
from support.modes import assert_close, mixed, randoms

by_both_means = pytest.mark.parametrize("means", ["master_grad", "main_grad"])
# One is large enough for a trace to hand over its gradient early.
SHAPES = [(5,), (512, 512), (), (9, 11), (3, 4, 2), (200,)]
RATE, CLIP, EPSILON = 0.1, 100.0, 0.1  # the clip acts, and a large epsilon makes sizes matter


@pytest.fixture(autouse=True)
def own_amp_state(monkeypatch):
    """Paddle keeps master_grad on for the rest of the process."""
    warnings.filterwarnings("ignore", "amp_guard can only be enabled")
    for name, value in vars(type(amp_global_state())()).items():
        monkeypatch.setattr(amp_global_state(), name, value)


def decorate(model, half):
    """Paddle would do nothing on the CPU. The model keeps its dtypes, as some layers do."""
    amp, tracer = sys.modules["paddle.amp.auto_cast"], mock.Mock()  # every is_*_place() is true
    checks = {name: lambda: True for name in vars(amp) if name.endswith("16_supported")}
    with mock.patch.multiple(amp, _dygraph_tracer=lambda: tracer, **checks):
        paddle.amp.decorate(model, level="O2", dtype=half, master_grad=True, excluded_layers=Model)
    for param in model.parameters():
        param._register_grad_hook(partial(_add_mixed, param))


@paddle.no_grad()
def _add_mixed(param, new):
    """Only on a GPU can Paddle add a half gradient to a float32 one."""
    if (total := param.grad) is not None and total.dtype != new.dtype:
        total.add_(new.astype("float32"))
        new._clear_data()


class Model(paddle.nn.Layer):
    """Its gradients are its inputs."""

    def __init__(self, dtypes):
        super().__init__()
        for index, (values, dtype) in enumerate(
            zip(randoms(0, dtypes, SHAPES), dtypes, strict=True)
        ):
            zeros = paddle.nn.initializer.Constant(0)
            param = self.create_parameter(list(values.shape), None, dtype, False, zeros)
            param.set_value(np.asarray(reference.stored(values, dtype)))
            self.add_parameter(f"w{index}", param)

    def forward(self, grads):
        params = enumerate(self.parameters())
        return paddle.add_n([(param.astype("float32") * grads[i]).sum() for i, param in params])


class Job:
    """Follows a float64 model, in which nothing rounds the sums of the gradients."""

    def __init__(
        self, rule, means, half="bfloat16", wrap=lambda model: model, ranks=(0, 1), **options
    ):
        self.half, self.dtypes, (self.rank, self.size) = half, mixed(half), ranks
        self.model = Model(self.dtypes)
        self.optimizer = rule.build(
            RATE,
            epsilon=EPSILON,
            parameters=self.model.parameters(),
            grad_clip=paddle.nn.ClipGradByGlobalNorm(CLIP),
            **options,
        )
        self.forward = wrap(self.model)
        if means == "main_grad":
            fleet_amp.MixPrecisionLayer(self.model, half)
            self.optimizer = fleet_amp.MixPrecisionOptimizer(self.optimizer)
        else:
            decorate(self.model, half)
        weights = randoms(0, self.dtypes, SHAPES)
        self.expected = rule.exact(weights, RATE, clip=CLIP, epsilon=EPSILON)
        self._terms = []

    def grads(self, seed, rank):
        return randoms(10 * seed + rank, self.dtypes, SHAPES)

    def backward(self, *seeds, scale=lambda loss: loss):
        for seed in seeds:
            grads = [paddle.to_tensor(g, "float32") for g in self.grads(seed, self.rank)]
            with paddle.amp.auto_cast(level="O2", dtype=self.half):
                amp_global_state().amp_dtype = self.half  # as on a GPU; a trace's backward reads it
                loss = self.forward(grads)
            scale(loss).backward()
            self._terms += [self.grads(seed, rank) for rank in range(self.size)]

    def step(self, *seeds, set_to_zero=True):
        self.backward(*seeds)
        self.optimizer.step()
        self.optimizer.clear_grad(set_to_zero)
        return self

    def check(self):
        """After an update, which must have used all gradients since the last one."""
        means = [sum(terms) / self.size for terms in zip(*self._terms, strict=True)]
        assert np.abs(reference.rounded(means[1], self.half) - means[1]).max() > 1e-4
        self._terms = []
        self.expected.step(means)
        assert self.optimizer.grad_norm == pytest.approx(reference.global_norm(means), rel=1e-6)
        for index, piece in self.optimizer._mode.shard().pieces.items():
            own = slice(piece.begin, piece.end)
            weight = piece.sharded["master"] if piece.param.half else piece.weight()
            assert_close([weight], [self.expected.weights[index].ravel()[own]], atol=2e-6)
            moment = self.expected.m[index].ravel()[own]
            assert_close([piece.sharded["moment1"]], [moment], atol=1e-7)

    def weights(self):
        return [reference.loaded(param.numpy()) for param in self.model.parameters()]
