"""Unchanged scripts that use paddle.incubate.DistributedFusedLamb."""

import os
import subprocess
import sys

import numpy as np
import paddle
import pytest
from support import reference
from support.modes import LAMB, Run, Training, assert_close, mixed, needs_paddle3, randoms

import paddle_ext  # noqa: F401

pytestmark = needs_paddle3("Paddle 2 has the stock op, and it runs only on a GPU")
STOCK = paddle.incubate.DistributedFusedLamb


@pytest.mark.parametrize("mode", ["old_ir", "translated"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_trains(mode, accumulate):
    def options():
        return {
            "grad_clip": paddle.nn.ClipGradByGlobalNorm(0.3),
            "exclude_from_weight_decay_fn": lambda param: len(param.shape) == 1,
            "gradient_accumulation_steps": accumulate,
            "beta1": 0.7,
        }

    run = Training(mode, lambda _: STOCK(0.01, 0.2, **options()))
    expected = Training("dygraph", LAMB.ours(lamb_weight_decay=0.2, **options()))
    assert_close(run.train(range(6)), expected.train(range(6)), rtol=1e-5)
    assert_close(run.weights(), expected.weights())


def test_scale_step_and_masters_are_where_scripts_look():
    dtypes = mixed("float16")
    run, expected = (
        Run("old_ir", randoms(0, dtypes), dtypes, cls=STOCK, scale=4.0),
        reference.Lamb(randoms(0, dtypes)),
    )
    run.train([1])
    expected.step([grad / 4 for grad in randoms(1, dtypes)])
    with run.running():
        pairs = [run.optimizer._get_parameter(param.name, run.scope) for param in run.params]
    assert_close(
        [np.array(weight if master is None else master) for weight, master in pairs],
        expected.weights,
    )
    assert run.read(run.optimizer._step) == 1


SCRIPT = """
import numpy as np, paddle, paddle_ext
paddle.enable_static()
paddle.seed(0)
loss = paddle.static.nn.fc(paddle.static.data("x", [4, 3]), 2).square().mean()
schedule = paddle.optimizer.lr.PiecewiseDecay([5], [0.01, 0.0])
paddle.incubate.DistributedFusedLamb(schedule).minimize(loss)
executor = paddle.static.Executor()
executor.run(paddle.static.default_startup_program())
losses = []
for step in range(8):
    fetches = [loss] * (1 + step % 2)
    losses.append(executor.run(feed={"x": np.ones((4, 3), "f")}, fetch_list=fetches)[0].item())
    schedule.step()
assert losses[0] > losses[4] > losses[5] == losses[7], losses
"""


@pytest.mark.parametrize("pir_in_executor", ["0", "1"])
def test_whole_script_with_a_scheduler(pir_in_executor):
    flags = {"FLAGS_enable_pir_api": "0", "FLAGS_enable_pir_in_executor": pir_in_executor}
    subprocess.run(
        [sys.executable, "-c", SCRIPT], env={**os.environ, **flags}, check=True, timeout=120
    )
