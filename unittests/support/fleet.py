"""fleet on CPU ranks, and one model that it divides in every way."""

import collections
import functools
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.base import topology
from paddle.distributed.fleet.layers.mpu import mp_ops

from paddle_ext import collectives
from support import launch
from support.ranks import RANK, own_store

WIDTH, HIDDEN = 6, 10
WITH_EXPERTS = ["sharding", "moe_sharding", "pp", "sep", "dp", "ep", "mp"]
_stores = []  # each must outlive the slowest rank's connection
_new_group = dist.new_group


def _reusing_groups():
    """Paddle never ends a group's polling threads, and hundreds of them starve the ranks."""
    earlier = collections.Counter()

    def new_group(ranks, **_):
        earlier[ranks := tuple(sorted(ranks))] += 1
        return _group_with_own_store(ranks, earlier[ranks])

    return new_group


@functools.cache
def _group_with_own_store(ranks, _number):
    """Gloo groups publish their addresses under the same keys, and would read each other's."""
    store, port = None, launch["free_port"]()
    if len(ranks) > 1:
        if ranks[0] == RANK:  # first, because a client that finds no server sleeps for seconds
            store = own_store(port, serves=True)
        port = collectives.all_gather(paddle.to_tensor([port]))[ranks[0]].item()
        if RANK in ranks[1:]:
            store = own_store(port, serves=False)
        _stores.append(store)
    with mock.patch("paddle.distributed.collective._default_store", store):
        return _new_group(list(ranks))


class _SumOverPieces(paddle.autograd.PyLayer):
    """In the forward or in the backward pass. fleet's own two have no CPU kernels."""

    @staticmethod
    def forward(ctx, x, group, in_forward):
        ctx.group, ctx.in_forward = group, in_forward
        return collectives.all_reduce(x.clone(), group=group) if in_forward else x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad if ctx.in_forward else collectives.all_reduce(grad.clone(), group=ctx.group)


@contextmanager
def initialised(**degrees):
    """Yields fleet's groups, and forgets them afterwards."""
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {
        "dp_degree": 1,
        **{f"{name}_degree": degree for name, degree in degrees.items()},
        "mp_configs": {"need_broadcast_data": False},
        **({"order": WITH_EXPERTS} if "ep" in degrees else {}),
    }
    replaced = [
        (topology, "_HYBRID_PARALLEL_GROUP", None),
        (dist, "new_group", _reusing_groups()),
        (dist.ParallelEnv, "device_id", 0),  # which a PipelineLayer reads, and the CPU lacks
        (mp_ops, "_c_identity", lambda x, group, **_: _SumOverPieces.apply(x, group, False)),
        (mp_ops, "_mp_allreduce", lambda x, group, **_: _SumOverPieces.apply(x, group, True)),
    ]
    with ExitStack() as stack:
        for change in replaced:
            stack.enter_context(mock.patch.object(*change))
        fleet.init(is_collective=True, strategy=strategy, log_level="ERROR")
        meta_parallel.get_rng_state_tracker().reset()
        meta_parallel.get_rng_state_tracker().add("model_parallel_rng", 1)
        yield fleet.get_hybrid_communicate_group()


class Tied(nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([WIDTH, WIDTH])

    def forward(self, x):
        return x @ self.weight


class Block(nn.Layer):
    def __init__(self, cut):
        super().__init__()
        if cut:
            self.up = meta_parallel.ColumnParallelLinear(
                WIDTH, HIDDEN, has_bias=True, gather_output=False
            )
            self.down = meta_parallel.RowParallelLinear(HIDDEN, WIDTH, input_is_parallel=True)
        else:
            self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Mixture(nn.Layer):
    """Every row visits every expert. With a `group`, each of its ranks holds one of them."""

    def __init__(self, count, group=None):
        super().__init__()
        self.group = group
        held = range(count) if group is None else [group.ranks.index(RANK)]
        self.experts = nn.LayerDict({str(index): nn.Linear(WIDTH, WIDTH) for index in held})
        for param in self.parameters() if group else ():
            param.no_sync = True

    def forward(self, x):
        rows = collectives.all_gather(x, group=self.group) if self.group else x
        out = sum((expert(rows).tanh() for expert in self.experts.values()), 0 * rows)
        return x + (collectives.reduce_scatter(out, group=self.group) if self.group else out)


def layers(cut=False, experts=0, expert_group=None):
    """On two stages, the first and the last are one weight, and only the second has experts."""

    def tied(forward=None):
        return meta_parallel.SharedLayerDesc("tied", Tied, forward, "weight")

    return [
        tied(),
        meta_parallel.LayerDesc(Block, cut),
        meta_parallel.LayerDesc(nn.LayerNorm, WIDTH),
        meta_parallel.LayerDesc(Block, cut),
        meta_parallel.LayerDesc(Mixture, experts, expert_group),
        tied(lambda layer, x: x @ layer.weight.T),
    ]


class Whole(nn.Layer):
    """The same model with no fleet, under the names that a PipelineLayer gives its tensors."""

    def __init__(self, experts):
        super().__init__()
        self.shared_layers = nn.LayerDict({"tied": Tied()})
        self.body = [Block(False), nn.LayerNorm(WIDTH), Block(False), Mixture(experts)]
        for index, layer in enumerate(self.body, 1):
            self.add_sublayer(str(index), layer)
        random = np.random.default_rng(0)
        for param in self.parameters():
            param.set_value(random.standard_normal(param.shape).astype("f") / 2)

    def forward(self, x):
        x = self.shared_layers["tied"](x)
        for layer in self.body:
            x = layer(x)
        return x @ self.shared_layers["tied"].weight.T


def pieces_of(whole, model, groups):
    """Pairs of each of the model's parameters and the values that `whole` has for it."""
    values = {name: param.numpy() for name, param in whole.named_parameters()}
    count, index = groups.get_model_parallel_world_size(), groups.get_model_parallel_rank()
    for name, param in model.named_parameters():
        cut = param.is_distributed
        yield param, np.split(values[name], count, param.split_axis)[index] if cut else values[name]


def backward(model, groups, rows):
    """One pass through the stages. fleet's schedules send with calls that Gloo lacks."""
    pipe, stage = groups.get_pipe_parallel_group(), groups.get_stage_id()
    staged = getattr(model, "_layers", model)

    def from_stage(source, values):
        values = values.detach() if stage == source else paddle.zeros_like(rows)
        return collectives.all_reduced(values, group=pipe)

    if len(pipe.ranks) == 1:
        staged(rows).square().mean().backward()
        return
    hidden = staged(rows) if stage == 0 else None
    received = from_stage(0, hidden)
    if stage == 1:
        received.stop_gradient = False
        staged(received).square().mean().backward()
    grad = from_stage(1, received.grad)
    if stage == 0:
        hidden.backward(grad)
    staged.allreduce_shared_weight_gradients()
