"""What a step through Paddle asks of the GPU. It also shows that the GPU kernels run."""

import paddle
import pytest
from support.emulated_gpu import counters
from support.modes import Run, mixed, randoms

import paddle_ext


@pytest.mark.parametrize("copies", [1, 8])
def test_a_step_neither_waits_nor_allocates_and_its_launches_do_not_grow(mode, copies):
    dtypes = mixed("bfloat16")
    run = Run(mode, randoms(0, dtypes) * copies, dtypes * copies, clip=1.0).train([1, 2])
    before = counters()
    run.train([3])
    used = {name: count - before[name] for name, count in counters().items()}
    assert 0 < used["launches"] <= 6
    assert used["synchronizations"] == used["allocations"] == used["on_default_stream"] == 0


def test_a_norm_and_its_gradients_take_three_launches_and_no_wait():
    x, scale = (paddle.to_tensor(a, stop_gradient=False) for a in randoms(0, shapes=[(3, 8), (8,)]))
    before = counters()
    paddle.grad([paddle_ext.rms_norm(x, scale)], [x, scale], [x])
    used = {name: count - before[name] for name, count in counters().items()}
    assert (used["launches"], used["synchronizations"], used["allocations"]) == (3, 0, 0)
