"""Paddle's own two LAMB ops, as its class appends them for several ranks."""

from unittest import mock

import pytest
from support import reference
from support.modes import Run, randoms
from support.ranks import ON_HOST, RANK, SIZE, assert_weights, grads_of, mean
from support.stock_ops import UnpatchedLamb

pytestmark = [pytest.mark.ranks(3), ON_HOST]

# Without the ops that set up NCCL and broadcast, which Paddle cannot run on a CPU.
WITHOUT_NCCL = {"init_communicator": lambda *_: 0, "broadcast_parameters": lambda *_: None}


@pytest.mark.parametrize("mode", ["old_ir", "translated"])
@pytest.mark.parametrize("calls", [1, 2])
def test_matches_float64(mode, calls):
    options = {"is_grad_scaled_by_nranks": False, "gradient_accumulation_steps": calls}
    with mock.patch.dict(UnpatchedLamb._apply_gradients_impl.__globals__, WITHOUT_NCCL):
        run = Run(mode, randoms(0), cls=UnpatchedLamb, clip=20.0, **options)
    expected = reference.Lamb(randoms(0), clip=20)
    for step in range(3):
        for _ in range(calls):
            run.step(grads_of(RANK, step))
        expected.step([calls * grad for grad in mean([grads_of(r, step) for r in range(SIZE)])])
    assert_weights(run, expected.weights)
