"""Recompute on the partitioner's programs, whose layers hold collectives."""

import paddle
import pytest
from support.jobs import Job
from support.partitioned import executor, gpt_batch, gpt_loss, mesh_of, new_program
from support.ranks import SIZE

import paddle_ext
from paddle_ext import passes, sharding

pytestmark = [pytest.mark.ranks(Job(2, "passes")), pytest.mark.slow]


def fully_sharded(model):
    for param in model.parameters():
        sharding.constrain(param, ("mp", None)[: param.ndim])


def train(mark, recompute):
    with new_program() as (main, startup):
        model, loss = gpt_loss(layers=2, mark=mark)
        passes.fuse_norms(main)
        optimizer = paddle_ext.DistributedFusedLamb(0.05, parameters=model.parameters())
        plan = sharding.partition(main, mesh_of(dp=SIZE // 2, mp=2), [loss], startup, optimizer)
        if recompute:
            report = passes.recompute_layers(plan.program)
            assert [layer.saved_bytes > 0 for layer in report.layers] == [True, True]
        paddle.seed(1)
        plan.initialize(runner := executor())
        losses = [plan.run(runner, gpt_batch(step))[0].tobytes() for step in range(3)]
        weights = [weight.tobytes() for weight in plan.state_dict().values()]
        ops = plan.program.global_block().ops
        assert any(op.name() == "pd_op.ext_copy_after" for op in ops) == recompute
        calls = [op.name() for op in ops if op.has_attr("ring_id")]
        return losses, weights, calls


@pytest.mark.parametrize("mark", [None, fully_sharded])
def test_the_same_bits_from_the_same_collectives(mark):
    assert train(mark, recompute=True) == train(mark, recompute=False)
