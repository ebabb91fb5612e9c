"""A user's script whose lines can be put in any order, and the orders that must work."""

import functools
import warnings

import numpy as np
import paddle
import pytest

import paddle_ext
from paddle_ext import passes, sharding
from support.partitioned import executor, gpt, gpt_batch, mesh_of, new_program

MESH = mesh_of(mp=paddle.distributed.get_world_size())


class Script:
    """Each method up to `run` is a line that a user might write."""

    def __init__(self, programs, optimizer):
        self.main, self.startup = programs
        self.model = gpt["GPT"](11, 6, 8, 2, 1)
        tokens, labels = (paddle.static.data(n, [4, 6], "int64") for n in ("tokens", "labels"))
        self.ends = []
        self.model.blocks[0].register_forward_post_hook(
            lambda _, inputs, output: self.ends.extend([inputs[0], output])
        )
        self.loss = paddle.nn.functional.cross_entropy(self.model(tokens), labels)
        self.optimizer = optimizer(paddle.optimizer.lr.StepDecay(0.05, 1, 0.5), epsilon=0.01)
        self.plan, self.executor, self.losses = None, executor(), []

    def mark(self):
        gpt["mark_for_tensor_parallelism"](self.model)

    def fuse(self):
        passes.fuse_norms(self.main)

    def fuse_plan(self):
        passes.fuse_norms(self.plan.program)

    def backward(self):
        self.gradients = paddle.static.append_backward(self.loss)

    def apply(self):
        self.optimizer.apply_gradients(self.gradients)

    def minimize(self):
        self.optimizer.minimize(self.loss)

    def partition(self):
        self.plan = sharding.partition(self.main, MESH, [self.loss], self.startup)

    def partition_to_train(self):
        self.plan = sharding.partition(self.main, MESH, [self.loss], self.startup, self.optimizer)

    def recompute(self):
        assert passes.recompute_layers(self.main).layers[0].recomputed

    def recompute_plan(self):
        assert passes.recompute_layers(self.plan.program).layers[0].recomputed

    def recompute_plan_by_hand(self):
        report = passes.recompute_layers(self.plan.program, boundaries=self.ends)
        assert report.layers[0].attentions == 1

    def recompute_the_plan_itself(self):
        passes.recompute_layers(self.plan)

    def run(self):
        if not self.losses:
            paddle.seed(1)
            self.plan.initialize(self.executor) if self.plan else self.executor.run(self.startup)
        feed = gpt_batch(len(self.losses))
        if self.plan:
            self.losses += self.plan.run(self.executor, feed)
        else:
            self.losses += self.executor.run(self.main, feed, [self.loss])
        self.optimizer._learning_rate.step()

    def play(self, lines):
        for line in lines:
            getattr(self, line)()
        return self

    def three_losses(self):
        return self.play(["run"] * (3 - len(self.losses))).losses

    def texts(self):
        return str(self.main), str(self.startup), self.plan and str(self.plan.program)


LAMB, ADAM = paddle_ext.DistributedFusedLamb, paddle.optimizer.Adam


@functools.cache
def plain(optimizer, trains):
    with new_program() as programs:
        return Script(programs, optimizer).play(["minimize"] * trains).three_losses()


# With the warning that the last line gives.
WORKING = [
    (LAMB, "mark fuse partition_to_train recompute_plan", None),
    (LAMB, "fuse fuse mark partition_to_train run recompute_plan_by_hand", None),
    (ADAM, "mark partition partition_to_train fuse", "Call it before partition"),
    (ADAM, "mark fuse partition_to_train recompute_plan", None),
    (ADAM, "fuse minimize mark partition recompute_plan", None),
    (ADAM, "mark partition minimize partition", None),
    (ADAM, "mark minimize partition recompute", r"plan\.program"),
    (LAMB, "partition_to_train mark", "Mark tensors before partition"),
    (LAMB, "mark mark partition_to_train", None),
    (LAMB, "mark fuse minimize fuse recompute", None),
    (LAMB, "fuse backward recompute apply", None),
    (LAMB, "backward minimize recompute", None),
    (LAMB, "backward recompute minimize", None),
    (LAMB, "minimize run recompute", None),
    (LAMB, "run fuse", None),
    (LAMB, "mark partition run fuse_plan", None),
    (LAMB, "backward mark partition", None),
]


def assert_plain_losses(optimizer, order, warning):
    lines = order.split()
    with new_program() as programs, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*does not change the plan")
        script = Script(programs, optimizer).play(lines[:-1])
        with pytest.warns(match=warning) if warning else warnings.catch_warnings():
            script.play(lines[-1:])
        losses = script.three_losses()
    trains = not {"minimize", "apply", "partition_to_train"}.isdisjoint(lines)
    np.testing.assert_allclose(losses, plain(optimizer, trains), rtol=1e-5)
