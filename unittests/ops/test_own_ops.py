"""Our ops on one rank, through paddle_ext.testing."""

import numpy as np
import paddle
import pytest
from support import reference
from support.modes import randoms

import paddle_ext
from paddle_ext import collectives
from paddle_ext.testing import check_op

SHAPES = [(5, 3), (7,)]
WEIGHTS, GRADS = ([v.astype("f") for v in randoms(seed, shapes=SHAPES)] for seed in (0, 1))
(X,) = randoms(2, shapes=[(4, 3)])
# A layout needs every size, and has no batch.


def test_lamb_init():
    def init(param, grad):
        state = paddle_ext.distributed_fused_lamb_init(param, grad, beta1=0.5, alignment=16)
        return state.fp32_fused_param, state.fp32_fused_grad, state.beta1_pow, state.param_info

    def model(param, grad):
        layout = reference.layout([p.size for p in param], [False] * 2, [1, 1], 16, 0, 1)
        flat = (np.concatenate([np.append(t, 0) for t in tensors]) for tensors in (param, grad))
        return *flat, np.array([0.5]), np.array(layout["info"])

    check_op(init, model, WEIGHTS, GRADS, skip=["unknown_dims", "save"])


def test_lamb_step():
    def step(param, grad):
        state = paddle_ext.distributed_fused_lamb_init(param, None)._asdict()
        param, _, _ = (state.pop(f"{name}_out") for name in ("param", "master_param", "grad"))
        rate = paddle.full([1], 0.01)
        result = paddle_ext.distributed_fused_lamb(param, grad, **state, learning_rate=rate)
        return param, result.step

    def model(param, grad):
        lamb = reference.Lamb(param)
        lamb.step(grad)
        return lamb.weights, np.array([1])

    check_op(step, model, WEIGHTS, GRADS, batched=[], skip=["unknown_dims"])


@pytest.mark.parametrize(
    ("collective", "arguments"),
    [
        (collectives.all_reduced, [collectives.ReduceOp.AVG]),
        (collectives.reduce_scatter, [1]),
        (collectives.all_gather, [-1]),
        (collectives.all_to_all, [0, 1]),
    ],
)
def test_a_collective_on_one_rank_passes_values_and_gradients_on(collective, arguments):
    """on_ranks/test_collectives_as_ops.py has them do something."""
    assert "gradients" in check_op(collective, lambda x, *_: x, X, *arguments, skip=["save"])


def test_all_reduce_on_one_rank_leaves_its_tensor_alone():
    check_op(collectives.all_reduce, lambda x: x, X, skip=["save"])
