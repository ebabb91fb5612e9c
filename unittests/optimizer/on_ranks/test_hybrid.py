"""fleet's hybrid parallelism, against Paddle's optimizer on the whole model and the whole batch."""

from functools import partial
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.base import topology
from support import fleet as divided
from support import reference
from support.early_reduction import small_buckets  # noqa: F401
from support.modes import (
    LAMB,
    Session,
    assert_close,
    assert_same,
    clips,
    needs_paddle3,
    randoms,
    with_adamw,
    with_amsgrad,
)
from support.ranks import RANK, SIZE, forced, fresh_group

import paddle_ext
from paddle_ext import _ext_ops

pytestmark = [
    pytest.mark.ranks(2, pytest.param(4, marks=pytest.mark.slow)),
    needs_paddle3("several ranks need its process groups"),
]

# "experts" names the axis along which they differ.
LAYOUTS = {
    2: [
        {"dp": 2},
        {"sharding": 2},
        {"mp": 2},
        {"pp": 2},
        {"dp": 2, "experts": "data"},
    ],
    4: [
        {"dp": 2, "mp": 2},
        {"pp": 2, "mp": 2},
        {"pp": 2, "sharding": 2},
        {"dp": 2, "sharding": 2, "experts": "data"},
        {"dp": 2, "pp": 2, "experts": "data"},
        {"dp": 2, "mp": 2, "experts": "data"},
        {"sharding": 4, "ep": 2, "moe_sharding": 2, "experts": "expert"},
    ],
}
# A large epsilon makes the gradient's scale matter, and the clip always acts.
OPTIONS = {"learning_rate": 0.05, "decay": 0.1, "epsilon": 0.01}
CLIP = 0.5
global_clip = partial(nn.ClipGradByGlobalNorm, CLIP)


def build(rule, params, clip=global_clip, **options):
    return rule.build(parameters=params, grad_clip=clip(), **OPTIONS, **options)


def build_stock(rule, params, clip=global_clip):
    return rule.build_stock(parameters=params, grad_clip=clip(), **OPTIONS)


def batch(step):
    return np.random.default_rng(step).standard_normal([8, divided.WIDTH]).astype("f")


class Job:
    def __init__(self, rule, groups, axis, clip=global_clip, **options):
        self.groups, experts = groups, 2 if axis else 0
        group = axis and getattr(groups, f"get_{axis}_parallel_group")()
        layers = divided.layers(groups.get_model_parallel_world_size() > 1, experts, group)
        self.layer = meta_parallel.PipelineLayer(layers, topology=groups.topology())
        self.whole = divided.Whole(experts)
        for param, values in self.pairs():
            param.set_value(np.ascontiguousarray(values))
        self.optimizer = fleet.distributed_optimizer(
            build(rule, self.layer.parameters(), clip, **options)
        )
        self.stock = build_stock(rule, self.whole.parameters(), clip)
        shards = groups.get_sharding_parallel_group().ranks
        self.replicas = groups.get_data_parallel_world_size() * len(shards)
        self.replica = groups.get_data_parallel_rank() * len(shards) + shards.index(RANK)

    def pairs(self):
        return list(divided.pieces_of(self.whole, self.layer, self.groups))

    def backward(self, step):
        rows = np.split(batch(step), self.replicas)[self.replica]
        divided.backward(self.layer, self.groups, paddle.to_tensor(rows))

    def train(self, *steps):
        """One update of both models, from the sum of these batches' gradients."""
        for step in steps:
            self.backward(step)
            self.optimizer.step()
            self.optimizer.clear_grad()
            self.whole(paddle.to_tensor(batch(step))).square().mean().backward()
        is_global = isinstance(self.stock._grad_clip, nn.ClipGradByGlobalNorm)
        grads = [p.grad for p in self.whole.parameters() if p.need_clip or not is_global]
        norm = reference.global_norm([grad.numpy() for grad in grads if grad is not None])
        assert norm > CLIP
        assert self.optimizer.grad_norm == pytest.approx(norm, rel=1e-4)
        self.stock.step()
        self.stock.clear_grad()
        assert_close(self.weights(), [values for _, values in self.pairs()], atol=2e-5)

    def weights(self):
        return [param.numpy() for param in self.layer.parameters()]


def on_its_ranks(layout, size):
    return pytest.param(layout, marks=[pytest.mark.ranks(size), *[pytest.mark.slow] * (size > 2)])


@pytest.fixture(
    scope="class",
    params=[on_its_ranks(layout, size) for size in LAYOUTS for layout in LAYOUTS[size]],
    ids="-".join,
)
def layout(request):
    degrees = dict(request.param)
    axis = degrees.pop("experts", None)
    with divided.initialised(**degrees) as groups:
        yield groups, axis


@pytest.fixture
def job(layout, rule):
    return partial(Job, rule, *layout)


class TestLayout:
    def test_trains_as_one_device_does(self, job):
        run = job()
        assert_same(run.weights(), [values for _, values in run.pairs()])
        for step in range(3):
            run.train(step)

    @with_adamw
    @clips(norm=CLIP / 2, tensor_norm=0.2, low=-0.02, high=0.05)
    def test_each_clip_acts_on_whole_tensors(self, job, clip):
        run = job(clip=clip.make, gradient_accumulation_steps=2)
        run.train(0, 1)
        for name, param in (*run.layer.named_parameters(), *run.whole.named_parameters()):
            param.need_clip = not name.endswith(("up.weight", "down.bias", "0.bias"))
        run.train(2, 3)

    def test_accumulates(self, job):
        run = job(gradient_accumulation_steps=2)
        run.train(0, 1)
        run.train(2, 3)

    @with_adamw
    @pytest.mark.usefixtures("small_buckets")
    @pytest.mark.parametrize("shards", [False, True], ids=["overlap", "shard_gradients"])
    def test_reduces_during_backward(self, job, layout, shards):
        if shards and layout[1]:
            with pytest.raises(ValueError, match="does not work with experts"):
                job(shard_gradients=True)
            return
        with forced("paddle"):
            run = job(shard_gradients=shards)
            for step in range(3):
                run.train(step)

    def test_replicas_share_the_moments(self, job):
        run = job()
        pieces = run.optimizer._mode.shard().pieces.values()
        held = paddle.to_tensor([sum(piece.sharded["moment1"].size for piece in pieces)])
        total = paddle_ext.collectives.all_reduce(held).item()
        unique = sum(param.size for param in run.whole.parameters())
        # Only stages and tensor-parallel ranks repeat some.
        assert total == unique if run.replicas == SIZE else unique < total < 2 * unique

    def test_an_overflow_on_one_rank_skips_on_all(self, job):
        run = job()
        run.backward(0)
        before = run.weights()
        if RANK == SIZE - 1:
            own = [p for p in run.layer.parameters() if p.is_distributed or hasattr(p, "no_sync")]
            param = (own or run.layer.parameters())[-1]
            param.grad = paddle.full(param.shape, np.inf)
        run.optimizer.step()
        run.optimizer.clear_grad()
        assert run.optimizer.skipped_steps == 1
        assert_same(run.weights(), before)
        run.train(1)

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            (lambda inner: inner.set_lr(0.5), "learning rate"),
            (lambda inner: inner._set_scale(8), "loss scale"),
            (lambda inner: setattr(inner, "_beta1", 0.1), "betas"),
            (lambda inner: setattr(inner, f"_{inner._settings.rule.decay}", 5), "decay"),
        ],
    )
    def test_a_setting_of_one_rank_raises_on_all(self, job, change, message):
        run = job()
        run.backward(0)
        before = run.weights()
        if RANK == SIZE - 1:
            change(run.optimizer._inner_opt)
        with pytest.raises(ValueError, match=f"ranks differ in their .*{message}"):
            run.optimizer.step()
        assert_same(run.weights(), before)

    def test_a_copy_set_on_one_rank_raises_on_all(self, job):
        run = job()
        run.backward(0)
        if RANK == 0:
            run.layer.shared_layers["tied"].weight.set_value(np.eye(divided.WIDTH, dtype="f"))
        before = run.weights()
        with pytest.raises(ValueError, match="ranks differ in their weights"):
            run.optimizer.step()
        assert_same(run.weights(), before)

    @pytest.mark.parametrize("steps", [1, 2])
    def test_a_change_that_one_rank_refuses_raises_on_all(self, job, steps):
        run, is_last = job(gradient_accumulation_steps=steps), RANK == SIZE - 1
        run.backward(0)
        before = run.weights()
        if is_last:
            run.optimizer._add_param_group({"params": TestTensorParallel.piece([2])})
        for _ in range(steps - 1):
            run.optimizer.step()
        with pytest.raises(ValueError, match="cannot start" if is_last else "another rank refused"):
            run.optimizer.step()
        assert_same(run.weights(), before)

    @pytest.mark.parametrize("named", [True, False])
    def test_resumes_bit_for_bit(self, job, folder, named):
        run, resumed = job(), job()
        run.train(0)
        run.optimizer.save(folder, run.layer if named else None)
        resumed.optimizer.load(folder, resumed.layer if named else None)
        for one in (run, resumed):
            one.backward(1)
            one.optimizer.step()
        assert_same(resumed.weights(), run.weights())

    @with_amsgrad
    def test_one_device_resumes_its_checkpoint(self, rule, job, folder):
        run = job()
        run.train(0)
        run.optimizer.save(folder, run.layer)
        run.train(1)
        whole = divided.Whole(len(run.whole.body[-1].experts))
        with mock.patch.object(topology, "_HYBRID_PARALLEL_GROUP", None):
            optimizer = build(rule, whole.parameters(), group=fresh_group([RANK]))
        optimizer.load(folder, whole, recut=True)
        whole(paddle.to_tensor(batch(1))).square().mean().backward()
        optimizer.step()
        assert_close(*([p.numpy() for p in m.parameters()] for m in (whole, run.whole)), atol=2e-5)

    def test_unfreezing(self, rule, job):
        run = job()
        run.train(0)
        late = [
            p for m in (run.layer, run.whole) for n, p in m.named_parameters() if n == "3.up.bias"
        ]
        for param in late:
            param.stop_gradient = True
        run.optimizer = fleet.distributed_optimizer(build(rule, run.layer.parameters()))
        run.stock._accumulators.clear()
        run.stock._already_create_accumulator.clear()
        for param in run.whole.parameters():
            param.clear_gradient(False)
        run.train(1)
        for param in late:
            param.stop_gradient = False
        run.train(2)


@pytest.fixture(scope="class")
def two_pieces():
    with divided.initialised(mp=2, dp=SIZE // 2) as groups:
        yield groups


class TestTensorParallel:
    @staticmethod
    def piece(shape, **marks):
        param = paddle.create_parameter(shape, "float32")
        param.set_value(np.full(shape, 1 + RANK, "f"))
        param.is_distributed = True
        for name, value in marks.items():
            setattr(param, name, value)
        return param

    @pytest.mark.parametrize(
        ("options", "shape", "message"),
        [
            ({"nproc_per_node": 1}, [2, 3], "leave out nproc_per_node"),
            ({"clip_after_allreduce": False}, [2, 3], "clip_after_allreduce must be True"),
            ({}, [2, 3 + RANK % 2], r"different models: rank 1 has .* as \['cut', 4\]"),
            ({"beta1": 0.5 + RANK / 10}, [2, 3], "rank 1 has beta1 = 0.6"),
            ({}, [], "has no axis 0 to cut"),
        ],
    )
    def test_refusals_leave_the_weights(self, rule, two_pieces, options, shape, message):
        param = self.piece(shape)
        with pytest.raises(ValueError, match=message):
            build(rule, [param], **options)
        assert (param.numpy() == 1 + RANK).all()

    def test_uneven_pieces_and_whole_experts_with_the_replicas_as_group(self, rule, two_pieces):
        index = two_pieces.get_model_parallel_rank()
        weights, grads = (randoms(seed, shapes=[(3, 5), (4,), (4,)]) for seed in (0, 1))

        def own(arrays):
            return [np.split(arrays[0], [1], 1)[index].astype("f"), arrays[1 + index].astype("f")]

        params = [self.piece([3, [1, 4][index]], split_axis=-1), self.piece([4], expert=False)]
        for param, weight, grad in zip(params, own(weights), own(grads), strict=True):
            param.set_value(weight)
            param.grad = paddle.to_tensor(grad)
        build(rule, params, group=two_pieces.get_data_parallel_group()).step()
        expected = rule.exact(weights, 0.05, [0.1] * 3, clip=CLIP, epsilon=0.01)
        expected.step(grads)
        assert_close([param.numpy() for param in params], own(expected.weights))

    def test_copies_may_drift_apart_once_they_train(self, rule, two_pieces):
        copy = self.piece([4], is_distributed=False)
        copy.set_value(np.ones(4, "f"))
        optimizer = build(rule, [copy])
        for decay in (0.1, 0.2, 0.3):
            setattr(optimizer, f"_{rule.decay}", decay)
            copy.grad = paddle.arange(4.0) / 100 + 1e-4 * two_pieces.get_model_parallel_rank()
            optimizer.step()
        assert optimizer.skipped_steps == 0

    def test_a_save_raises_on_all_if_one_rank_cannot_follow_a_change(
        self, rule, two_pieces, folder
    ):
        optimizer = build(rule, [self.piece([2])])
        if RANK == 0:
            optimizer._add_param_group({"params": self.piece([2])})
        with pytest.raises(ValueError, match="cannot start training now"):
            optimizer.save(folder)

    def test_ring_ids_describe_a_part_as_in_version_0_1(self, two_pieces):
        def released(*args, ring_ids, part_group_id, model_params, copies, **options):
            ids = (ring_ids[0], ring_ids[0], -1, part_group_id, *copies)
            return _ext_ops.distributed_fused_lamb(*args, ring_ids=ids, **options)

        def own(arrays):
            piece = np.split(arrays[0], 2)[two_pieces.get_model_parallel_rank()]
            return [piece.astype("f"), arrays[1].astype("f")]

        weights, grads = (randoms(seed, shapes=[(6,), (4,)]) for seed in (0, 1))
        params = [self.piece([3]), self.piece([4], is_distributed=False)]
        for param, weight, grad in zip(params, own(weights), own(grads), strict=True):
            param.set_value(weight)
            param.grad = paddle.to_tensor(grad)
        optimizer = build(LAMB, params)
        with mock.patch.object(
            _ext_ops, "distributed_fused_lamb_extended", side_effect=released
        ) as op:
            optimizer.step()
        op.assert_called_once()
        expected = reference.Lamb(weights, 0.05, [0.1] * 2, clip=CLIP, epsilon=0.01)
        expected.step(grads)
        assert optimizer.grad_norm == pytest.approx(reference.global_norm(grads), rel=1e-5)
        assert_close([param.numpy() for param in params], own(expected.weights))

    @pytest.mark.parametrize(
        ("section", "option"),
        [
            ("pp_configs", "dp_comm_overlap"),
            ("pp_configs", "sharding_comm_overlap"),
            ("sharding_configs", "comm_overlap"),
        ],
    )
    def test_the_wrapper_refuses_overlaps(self, rule, two_pieces, section, option):
        configs = fleet.fleet._user_defined_strategy.hybrid_configs[section]
        setattr(configs, option, True)
        try:
            with pytest.raises(ValueError, match=f"turn off {option} in fleet's {section}"):
                fleet.distributed_optimizer(build(rule, [self.piece([2])]))
        finally:
            setattr(configs, option, False)

    @pytest.mark.parametrize("degree", ["_sep_degree", "_cp_degree"])
    def test_sequence_and_context_parallelism_are_refused(self, rule, two_pieces, degree):
        with (
            mock.patch.object(two_pieces, degree, 2, create=True),
            pytest.raises(ValueError, match="sep_degree and cp_degree must be 1"),
        ):
            build(rule, [self.piece([2])])

    def test_the_wrapper_refuses_an_optimizer_of_other_ranks(self, rule, two_pieces):
        optimizer = build(rule, nn.Linear(2, 2).parameters(), group=fresh_group())
        with pytest.raises(ValueError, match="not built for fleet's groups"):
            fleet.distributed_optimizer(optimizer)

    def test_the_wrapper_still_serves_stock_optimizers(self, two_pieces):
        clip = nn.ClipGradByGlobalNorm(1)
        stock = paddle.optimizer.SGD(parameters=nn.Linear(2, 2).parameters(), grad_clip=clip)
        assert type(fleet.distributed_optimizer(stock)._grad_clip) is not type(clip)

    def test_a_static_graph_is_refused(self, rule, two_pieces):
        with Session("pir").build(), pytest.raises(ValueError, match="work only in dygraph"):
            rule.build()


@pytest.mark.parametrize("axis", ["dp", "sharding", "mp"])
def test_a_model_that_fleet_wraps_after_the_optimizer_is_built(rule, axis):
    whole = divided.Whole(experts=0).body[0]
    stock = build_stock(rule, whole.parameters())
    with divided.initialised(**{"dp": SIZE // 2, axis: SIZE if axis == "dp" else 2}) as groups:
        block = divided.Block(cut=axis == "mp")
        for param, values in divided.pieces_of(whole, block, groups):
            param.set_value(np.ascontiguousarray(values))
        optimizer = fleet.distributed_optimizer(build(rule, block.parameters()))
        model, pieces = fleet.distributed_model(block), groups.get_model_parallel_world_size()
        for step in range(2):
            rows = np.split(batch(step), SIZE // pieces)[RANK // pieces]
            for net, x, one in ((model, rows, optimizer), (whole, batch(step), stock)):
                net(paddle.to_tensor(x)).square().mean().backward()
                one.step()
                one.clear_grad()
        for param, values in divided.pieces_of(whole, block, groups):
            assert_close([param.numpy()], [values], atol=2e-5)


def test_pieces_without_fleet_are_refused(rule):
    with pytest.raises(ValueError, match=r"marked is_distributed.*fleet\.init"):
        build(rule, [TestTensorParallel.piece([2])])


def test_a_stage_must_be_a_pipeline_layer(rule):
    with divided.initialised(pp=SIZE), pytest.raises(ValueError, match="belong to a PipelineLayer"):
        build(rule, nn.Linear(2, 2).parameters())


def test_experts_that_differ_within_a_sharding_group_are_not_overwritten(rule):
    expert = TestTensorParallel.piece([2], no_sync=True, is_distributed=False)
    with divided.initialised(sharding=SIZE), pytest.raises(ValueError, match="use ep_degree"):
        build(rule, [expert])
    assert (expert.numpy() == 1 + RANK).all()


def test_half_experts_without_fleet_and_on_only_some_ranks(rule):
    dtypes, shapes = ["float32", *["bfloat16"] * (SIZE - 1)], [(50,)] * SIZE
    weights, grads = randoms(0, dtypes, shapes), randoms(1, dtypes, shapes)
    held = sorted({0, RANK})
    with (session := Session("dygraph")).build():
        params = [session.parameter(weights[i], dtypes[i]) for i in held]
    for param in params[1:]:
        param.no_sync = True
    optimizer = build(rule, params)
    own = [paddle.to_tensor(grads[i].astype("f")).astype(dtypes[i]) for i in held]
    optimizer.apply_gradients(list(zip(params, own, strict=True)))
    expected = rule.exact(weights, 0.05, [0.1] * SIZE, clip=CLIP, epsilon=0.01)
    expected.step([grads[0], *(grad / SIZE for grad in grads[1:])])
    for param, i in zip(params, held, strict=True):
        rounded = reference.rounded(expected.weights[i], dtypes[i])
        assert_close([param.astype("float32").numpy()], [rounded])
