"""PaddleNLP's models on a simulated 2 x 2 mesh."""

from collections import Counter

import numpy as np
import paddle
import pytest
from support.paddlenlp_models import BY_COLUMNS, BY_ROWS, DROPOUTS, LAYERS, token_ids
from support.partitioned import executor, mesh_of, simulate

from paddle_ext import _pir, sharding


@pytest.mark.slow
def test_loss_and_gradients_are_the_same_with_megatrons_all_reduces(family):
    model = family.build(**dict.fromkeys(DROPOUTS, 0.0))
    traced = paddle.jit.to_static(model, full_graph=True).forward.get_concrete_program(token_ids())
    program, (loss,) = traced[0].main_program, traced[0].outputs
    tensors = {tensor.name: tensor for tensor in traced[0].parameters[0]}
    layers = {p.name: name.split(".")[-2] for name, p in model.named_parameters() if p.ndim == 2}
    feed = {name: tensor.numpy() for name, tensor in tensors.items()}
    values, scope = token_ids().numpy(), paddle.static.Scope()
    for name, weight in feed.items():
        scope.var(name).get_tensor().set(weight, paddle.CPUPlace())

    with paddle.pir_utils.IrGuard(), paddle.static.program_guard(program):
        ops = program.global_block().ops
        (ids,) = (op.result(0) for op in ops if _pir.kind(op) == "data")
        sharding.constrain(ids, ("dp", None))
        params = [p for p in program.global_block().all_parameters() if not p.stop_gradient]
        for param in params:
            if layers.get(param.name) in BY_COLUMNS + BY_ROWS:
                sharding.constrain(
                    param, (None, "mp")[:: 1 if layers[param.name] in BY_COLUMNS else -1]
                )
        fetches = [loss, *(g for g in paddle.static.gradients([loss], params) if g is not None)]
        plan = sharding.partition(program, mesh_of(dp=2, mp=2), fetches)
        batch = {ids.name: values}
        expected = executor().run(program, batch, fetches, scope=scope)
        for actual, wanted in zip(simulate(plan, feed | batch), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-6)

    assert "replicated" not in str(plan)
    causes = [(c.kind, c.cause.split()[0]) for c in plan.collectives if "mp" in c.axes]
    # T5's decoder has three blocks a layer, and its encoder's output has a gradient too.
    forward, backward = (10, 11) if family.name == "T5" else (2 * LAYERS, 2 * LAYERS)
    assert Counter(causes) == {
        ("all_reduce", "matmul"): forward,
        ("all_reduce", "matmul_grad"): backward,
    }
