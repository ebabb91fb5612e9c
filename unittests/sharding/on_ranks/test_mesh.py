"""Partitioned programs on two or four ranks, against the same program in a single process."""

import functools
import itertools
import json

import numpy as np
import paddle
import pytest
from paddle.distributed import ProcessMesh
from paddle.nn.initializer import Assign
from support.modes import ADAMW, LAMB, assert_close, clips, randoms, with_adamw, with_amsgrad
from support.partitioned import Feeds, executor, gpt, gpt_batch, gpt_loss, mesh_of, new_program
from support.ranks import RANK, SIZE, assert_ranks_agree

from paddle_ext import _host, passes, sharding

pytestmark = pytest.mark.ranks(2, pytest.param(4, marks=pytest.mark.slow))

MESH = mesh_of(dp=SIZE // 2, mp=2)
OTHER_MESH = ProcessMesh(np.arange(SIZE)[::-1].reshape(2, -1), dim_names=["dp", "mp"])
BATCH = 5  # like the vocabulary, it divides by neither 2 nor 4
GLOBAL_CLIP = functools.partial(paddle.nn.ClipGradByGlobalNorm, 0.5)


def optimizer_of(model, build, clip=GLOBAL_CLIP, **options):
    rate = paddle.optimizer.lr.ExponentialDecay(0.02, 0.8)
    # An epsilon near the gradients' size lets a wrongly scaled gradient show.
    return build(rate, epsilon=0.01, parameters=model.parameters(), grad_clip=clip(), **options)


def megatron(model):
    gpt["mark_for_tensor_parallelism"](model)
    sharding.constrain(model.embed.weight, ("mp", None))
    sharding.constrain(model.head.weight, (None, "mp"))
    model.blocks[0].key.weight.stop_gradient = True


def fully_sharded(model):
    for param in model.parameters():
        sharding.constrain(param, ("dp", "mp") if param.ndim == 2 else [("mp", "dp")])
    model.blocks[0].key.weight.stop_gradient = True


class Trainer:
    """Without a mesh, the program runs as it is."""

    def __init__(self, build, programs, mesh, mark=megatron, seed=1, fuse=False, **options):
        self.model, self.loss = gpt_loss(layers=1, batch=BATCH, mark=mark)
        self.optimizer = optimizer_of(self.model, build, **options)
        self.executor, self.program = executor(), programs[0]
        if fuse:
            assert len(passes.fuse_norms(self.program).fused) == 3
        self.plan = mesh and sharding.partition(
            self.program, mesh, [self.loss], programs[1], self.optimizer
        )
        paddle.seed(seed)
        if self.plan:
            self.plan.initialize(self.executor)
        else:
            self.optimizer.minimize(self.loss)
            self.executor.run(programs[1])

    def train(self, steps):
        losses = []
        for step in steps:
            feed = gpt_batch(step, BATCH)
            if self.plan:
                losses += self.plan.run(self.executor, feed)
            else:
                losses += self.executor.run(self.program, feed, [self.loss])
            self.optimizer._learning_rate.step()
        return losses

    def weights(self):
        read = self.plan.state_dict().get if self.plan else _host.view
        return np.concatenate([read(param.name).ravel() for param in self.model.parameters()])


@functools.cache
def alone(rule):
    """The first weights, four losses and the last weights."""
    with new_program() as programs:
        trainer = Trainer(rule.build_stock, programs, None)
        return trainer.weights(), trainer.train(range(4)), trainer.weights()


def assert_agreed(arrays):
    with paddle.base.dygraph.guard():
        assert_ranks_agree(arrays)


def assert_finishes(rule, trainer, first_step=0):
    _, losses, weights = alone(rule)
    np.testing.assert_allclose(trainer.train(range(first_step, 4)), losses[first_step:], rtol=1e-5)
    np.testing.assert_allclose(trainer.weights(), weights, atol=1e-5)
    assert_agreed([trainer.weights()])


@pytest.mark.ranks(2, 4)
def test_gpt_trains_as_one_process_does_and_resumes_on_another_mesh(rule, folder):
    with new_program() as programs:
        trainer = Trainer(rule.build, programs, MESH, seed=1 + RANK)
        np.testing.assert_array_equal(trainer.weights(), alone(rule)[0])
        assert _host.view(trainer.model.blocks[0].query.weight.name).shape == (8, 4)
        assert _host.view(trainer.model.embed.weight.name).shape == (6 - RANK % 2, 8)
        trainer.train(range(2))
        trainer.optimizer.save(folder, trainer.model)
        assert_finishes(rule, trainer, 2)
        with pytest.raises(RuntimeError, match=r"use optimizer\.save"):
            trainer.optimizer.state_dict()
    stored = json.loads((folder / "manifest.json").read_text())["format"]
    assert stored.endswith("partitioned" if rule is LAMB else "named")

    with new_program() as programs:
        trainer = Trainer(rule.build, programs, OTHER_MESH, fully_sharded, seed=9)
        trainer.optimizer.load(folder, trainer.model)
        assert_finishes(rule, trainer, 2)


@with_amsgrad
def test_checkpoints_pass_between_a_mesh_and_plain_data_parallelism(rule, folder):
    for step, mesh in enumerate([None, MESH, None]):
        with new_program() as programs:
            trainer = Trainer(rule.build, programs, mesh, seed=1 + step)
            if step:
                trainer.optimizer.load(folder)
            trainer.train([step])
            trainer.optimizer.save(folder)
            if step == 2:
                assert_finishes(rule, trainer, 3)


def test_fused_norms_before_and_recompute_after(rule):
    with new_program() as programs:
        trainer = Trainer(rule.build, programs, MESH, fuse=True)
        assert "replicated" not in str(trainer.plan)
        assert [
            layer.recomputed for layer in passes.recompute_layers(trainer.plan.program).layers
        ] == [True]
        assert_finishes(rule, trainer)


@with_adamw
def test_paddles_own_optimizers(rule):
    with new_program() as programs:
        assert_finishes(rule, Trainer(rule.build_stock, programs, MESH))


def assert_steps_as_float64(build, exact, **options):
    """A layer with uneven pieces of a weight, a copied bias and a gain that is never clipped."""
    weights, rows = randoms(0, shapes=[(3, 5), (5,), (5,)]), randoms(1, shapes=[(BATCH, 3)] * 2)
    with new_program() as (program, startup):
        x = sharding.constrain(paddle.static.data("x", [BATCH, 3]), ("dp", None))
        w, b, gain = params = [
            paddle.static.create_parameter(
                value.shape,
                "float32",
                attr=paddle.ParamAttr(name, Assign(value.astype("f")), need_clip=name != "gain"),
            )
            for name, value in zip(("w", "b", "gain"), weights, strict=True)
        ]
        y = x @ sharding.constrain(w, (None, "mp")) + sharding.constrain(b, (None,))
        loss = (y * sharding.constrain(gain, ("mp",))).sum()
        optimizer, runner = build(0.1, epsilon=0.3, parameters=params, **options), executor()
        plan = sharding.partition(program, MESH, [loss], startup, optimizer)
        plan.initialize(runner)
        expected = exact(weights, 0.1, epsilon=0.3)
        for x in rows:
            plan.run(runner, {"x": x.astype("f")})
            w, b, gain = expected.weights
            expected.step([np.outer(x.sum(0), gain), BATCH * gain, (x @ w + b).sum(0)])
        assert_close([plan.state_dict()[p.name] for p in params], expected.weights)


@with_adamw
@clips(norm=2.0, tensor_norm=1.0, low=-0.25, high=0.5)
def test_each_clip_acts_on_whole_tensors(rule, clip):
    exact = functools.partial(rule.exact, unclipped=[2], **clip.limits)
    assert_steps_as_float64(rule.build, exact, grad_clip=clip.make())


def test_adamws_functions_are_asked_about_the_whole_parameters():
    assert_steps_as_float64(
        ADAMW.build,
        functools.partial(ADAMW.exact, rates=[3, 5, 5], decays=[0.01, 0, 0.01]),
        lr_ratio=lambda param: 3 if param.shape == [3, 5] else param.shape[0],
        apply_decay_param_fun=lambda name: name != "b",
    )


def test_half_done_accumulation_resumes_only_on_the_same_mesh(rule, folder):
    with new_program() as programs:
        trainer = Trainer(rule.build, programs, MESH, gradient_accumulation_steps=2)
        trainer.train([0])
        trainer.optimizer.save(folder)
        trainer.train([1])
        expected = trainer.weights()
        assert np.abs(expected - alone(rule)[0]).max() > 1e-3
        trainer.plan.initialize(trainer.executor)
        trainer.optimizer.load(folder)
        trainer.train([1])
        np.testing.assert_array_equal(trainer.weights(), expected)
    with new_program() as programs, pytest.raises(ValueError, match="another mesh"):
        Trainer(rule.build, programs, OTHER_MESH, gradient_accumulation_steps=2).optimizer.load(
            folder
        )


@pytest.mark.parametrize("dtype", ["float32", "bool"])
def test_every_reshard_of_uneven_pieces(dtype):
    specs = [(None, None), ("mp", None), ("dp", "mp"), ("mp", "dp"), (None, ("mp", "dp"))]
    with new_program() as (program, _):
        feeds, pairs = Feeds(), list(itertools.permutations(specs, 2))
        fetches = [sharding.constrain(feeds.add([5, 7], a, dtype), b) for a, b in pairs]
        feeds.update({name: (values > 0).astype(dtype) for name, values in feeds.items()})
        results = sharding.partition(program, MESH, fetches).run(executor(), feeds)
    for result, fed in zip(results, feeds.values(), strict=True):
        np.testing.assert_array_equal(result, fed, strict=True)


@pytest.mark.ranks(2, 4)
def test_reduce_scatter_and_max_of_uneven_pieces():
    with new_program() as (program, _):
        feeds = Feeds()
        x, y = feeds.add([5, 7], (None, ("dp", "mp"))), feeds.add([7, 5])
        fetches = [sharding.constrain(x @ y, (("mp", "dp"), None)), x.max(1)]
        plan = sharding.partition(program, MESH, fetches)
        product, largest = plan.run(executor(), feeds)
    assert [call.kind for call in plan.collectives] == ["reduce_scatter", "all_reduce"]
    np.testing.assert_allclose(product, feeds["x0"] @ feeds["x1"])
    np.testing.assert_array_equal(largest, feeds["x0"].max(1))


@pytest.mark.ranks(2, 4)
def test_random_ops_agree_across_replicas_whatever_their_seeds():
    with new_program() as (program, _):
        x = sharding.constrain(paddle.static.data("x", [-1, 64]), ("dp", None))
        plan = sharding.partition(
            program, MESH, [paddle.nn.functional.dropout(x), paddle.rand([4])]
        )
        runs = []
        for seed in (RANK, None, RANK):
            if seed is not None:
                paddle.seed(seed)
            runs.append(plan.run(executor(), {"x": np.ones([2, 64], "f")}))
            assert_agreed(runs[-1])
    first, second, again = (run[0] for run in runs)
    assert set(first.flat) == {0, 2}
    assert (first[0] != first[1]).any()
    assert (first != second).any()
    np.testing.assert_array_equal(first, again)


def half_weights_and_a_branch(rule, mesh, folder):
    """Saves after a step, and returns the weights after one more."""
    with new_program() as (program, startup):
        feeds = Feeds()
        x = feeds.add([BATCH, 3], ("dp", None), "float32")
        initial = paddle.nn.initializer.Constant(0.5)
        weight = paddle.static.create_parameter([3, 5], "float16", "w", default_initializer=initial)
        y = x @ sharding.constrain(weight, (None, "mp")).astype("float32")
        y = y * feeds.add([5], dtype="float32")
        loss = paddle.static.nn.cond(y.sum() > 0, lambda: y.sin(), lambda: y.cos()).mean()
        optimizer, runner = rule.build(0.1, epsilon=0.01), executor()
        if mesh is None:
            optimizer.minimize(loss)
            runner.run(startup)
            for _ in range(2):
                runner.run(program, feeds, [loss])
            return _host.view("w").copy()
        plan = sharding.partition(program, mesh, [loss], startup, optimizer)
        plan.initialize(runner)
        if folder.exists():
            optimizer.load(folder)
        plan.run(runner, feeds)
        optimizer.save(folder)
        return plan.state_dict()["w"]


def test_half_weights_with_control_flow_in_the_backward_pass(rule, folder):
    half_weights_and_a_branch(rule, MESH, folder)
    expected = half_weights_and_a_branch(rule, None, folder)
    assert np.abs(expected - 0.5).max() > 0.05
    np.testing.assert_allclose(
        half_weights_and_a_branch(rule, OTHER_MESH, folder), expected, atol=1e-3
    )


def test_plans_share_a_parameter_only_if_they_cut_it_alike():
    def plan_for(spec):
        with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
            ones = paddle.nn.initializer.Constant(1)
            weight = paddle.static.create_parameter(
                [4, 4], "float32", "w", default_initializer=ones
            )
            total = sharding.constrain(weight, spec).sum()
            return sharding.partition(total.block.program, MESH, [total])

    with new_program():
        first, alike, other = map(plan_for, [("mp", None), ("mp", None), ("dp", None)])
        first.initialize(executor())
        assert alike.run(executor()) == [16]
        with pytest.raises(RuntimeError, match="must shard it alike"):
            other.run(executor())


def test_a_mesh_of_another_size_is_refused():
    with new_program() as (program, _), pytest.raises(ValueError, match=f"'x0'.*size is {SIZE}"):
        sharding.partition(program, mesh_of(dp=3), [Feeds().add([6], ("dp",)) * 2])
