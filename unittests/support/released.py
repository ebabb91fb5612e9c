"""The models behind unittests/data/release_*, whose files depend on every number here."""

import numpy as np
import paddle

import paddle_ext
from paddle_ext import _ext_ops, collectives
from support import ROOT
from support.modes import Run, Session, randoms

RELEASES = sorted((ROOT / "unittests" / "data").glob("release_*"))
STEPS = 2  # taken before each save
WEIGHTS = randoms(0, shapes=[(4, 5), (5,), (5,), (5,)])
MIXED, MIXED_SHAPES = ["float32", "bfloat16", "float32"], [(3, 4), (5,), ()]


def batch(seed, rows=3):
    return np.random.default_rng(seed).standard_normal((rows, 4)).astype("float32")


class Model(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        attrs = [paddle.nn.initializer.Assign(weight.astype("float32")) for weight in WEIGHTS]
        self.linear = paddle.nn.Linear(4, 5, attrs[0], bias_attr=False)
        self.scale, self.bias, self.gain = (self.create_parameter([5], a) for a in attrs[1:])

    def forward(self, x):
        hidden = paddle_ext.layer_norm(self.linear(x), self.scale, self.bias, 1e-2)
        return paddle_ext.rms_norm(hidden, self.gain, 1e-1)


class EveryOp(Model):
    """Those that a program for inference can hold."""

    def forward(self, x, mask):
        y = collectives.all_reduce(super().forward(x))
        y = collectives.reduce_scatter(collectives.all_gather(collectives.all_reduced(y), 1), 1)
        y = collectives.all_to_all(_ext_ops.copy_after(y, x), 1, 0)
        bits = _ext_ops.pack_mask(mask)
        return _ext_ops.replay_dropout(y, bits, 0.5), _ext_ops.unpack_mask(bits, y)


class Training(Session):
    def __init__(self, mode):
        super().__init__(mode)
        with self.build():
            self.model = Model()
            self.optimizer = paddle_ext.DistributedFusedLamb(parameters=self.model.parameters())
            if not self.eager:
                x = self.input("x", batch(0), [-1, 4])
                self.optimizer.minimize(self.model(x).square().mean())

    def train(self, seeds):
        for seed in seeds:
            if self.eager:
                self.model(paddle.to_tensor(batch(seed))).square().mean().backward()
                self.optimizer.step()
                self.optimizer.clear_grad()
            else:
                self.fetch([], {"x": batch(seed)})
        return self

    def weights(self):
        model = self.model
        return [self.read(p) for p in (model.linear.weight, model.scale, model.bias, model.gain)]


def partitioned(ranks):
    """Two ranks cut its matrix unevenly."""
    model, optimizer = Model(), paddle_ext.DistributedFusedLamb()
    paddle_ext.sharding.constrain(model.linear.weight, (None, "mp"))
    loss = model(paddle.static.data("x", [3, 4])).square().mean()
    mesh = paddle.distributed.ProcessMesh(list(range(ranks)), dim_names=["mp"])
    program = paddle.static.default_main_program()
    return model, optimizer, paddle_ext.sharding.partition(program, mesh, [loss], None, optimizer)


def accumulating():
    """With masters, a scheduler and an accumulation, for a state_dict that has every key."""
    weights, schedule = randoms(0, MIXED, MIXED_SHAPES), paddle.optimizer.lr.StepDecay(0.04, 1, 0.5)
    return Run("dygraph", weights, MIXED, lr=schedule, gradient_accumulation_steps=2), schedule
