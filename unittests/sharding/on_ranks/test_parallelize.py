"""`sharding.parallelize` against the same model in eager mode on one device."""

import paddle
import pytest
from paddle import nn
from support.parallelized import (
    Transformer,
    assert_same_gradients,
    assert_same_weights,
    backward_both,
    batches,
    twins,
)
from support.ranks import SIZE

import paddle_ext

pytestmark = pytest.mark.ranks(2)


@pytest.mark.ranks(2, 4)
def test_gradients_with_varying_lengths_accumulation_and_freezing():
    dp = SIZE // 2
    plain, model = twins(lambda: Transformer(layers=2), dp)
    for step in range(3):
        backward_both(plain, model, batches(step, dp, lengths=(5, 3, 7)))
    assert_same_gradients(plain, model)
    assert len(model.forward.reports) == 2
    for each in (plain, model):
        each.clear_gradients(False)
        each.blocks[0].q.weight.stop_gradient = each.embedding.weight.stop_gradient = True
    backward_both(plain, model, batches(3, dp))
    assert_same_gradients(plain, model)


@pytest.mark.ranks(2, 4)
def test_our_optimizer_takes_the_step_of_one_device():
    dp = SIZE // 2
    plain, model = twins(Transformer, dp)
    clip = nn.ClipGradByGlobalNorm(0.1)
    optimizers = [
        paddle.optimizer.AdamW(1e-2, epsilon=1e-4, parameters=plain.parameters(), grad_clip=clip),
        paddle_ext.DistributedFusedAdamW(
            1e-2, epsilon=1e-4, parameters=model.parameters(), grad_clip=clip
        ),
    ]
    for step in range(3):
        backward_both(plain, model, batches(step, dp))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.clear_grad()
    assert_same_weights(plain, model)
