"""The passes, the partitioner and the optimizer in any order: the plain numbers, or an error."""

import numpy as np
import paddle
import pytest
from support.orders import ADAM, LAMB, MESH, WORKING, Script, assert_plain_losses
from support.partitioned import executor, gpt, gpt_batch, new_program

import paddle_ext
from paddle_ext import passes, sharding


@pytest.mark.parametrize(
    ("optimizer", "order", "warning"),
    [*WORKING[:2], *(pytest.param(*row, marks=pytest.mark.slow) for row in WORKING[2:])],
)
def test_the_plain_programs_losses(optimizer, order, warning):
    assert_plain_losses(optimizer, order, warning)


@pytest.mark.parametrize(
    ("optimizer", "order", "advice"),
    [
        (LAMB, "minimize fuse", "before minimize"),
        (LAMB, "partition_to_train fuse_plan", "before .* partition"),
        (LAMB, "recompute", r"after optimizer\.minimize"),
        (LAMB, "partition_to_train recompute", r"plan\.program"),
        (LAMB, "partition recompute_plan", "optimizer="),
        (LAMB, "partition_to_train recompute_the_plan_itself", r"takes plan\.program"),
        (LAMB, "partition_to_train recompute_plan recompute_plan", "already rewritten"),
        (LAMB, "backward recompute partition", "must come after partition"),
        (LAMB, "minimize partition", "Do not call minimize"),
        (ADAM, "backward partition_to_train", "Do not call minimize or append_backward"),
        (LAMB, "minimize minimize", "one for each call"),
        (LAMB, "partition_to_train minimize", "one for each call"),
        (ADAM, "partition_to_train minimize", "one for each call"),
        (LAMB, "partition_to_train partition_to_train", "one for each call"),
        (ADAM, "partition_to_train partition_to_train", "one for each call"),
    ],
)
def test_the_last_line_is_refused_and_changes_nothing(optimizer, order, advice):
    *lines, last = order.split()
    unusual = {r"takes plan\.program": TypeError, "one for each call": RuntimeError}
    error = unusual.get(advice, ValueError)
    with new_program() as programs:
        script = Script(programs, optimizer).play(lines)
        before = script.texts()
        with pytest.raises(error, match=advice):
            script.play([last])
        assert script.texts() == before


def test_a_plan_made_before_minimize_warns_and_evaluates_what_the_program_trains():
    with new_program() as programs:
        script = Script(programs, LAMB).play(["partition", "minimize"])
        with pytest.warns(match="does not train.*pass optimizer= to partition"):
            script.play(["run"])
        for _ in range(2):
            evaluated = script.plan.run(script.executor, gpt_batch(0))
            trained = script.executor.run(script.main, gpt_batch(0), [script.loss])
            np.testing.assert_allclose(evaluated, trained, rtol=1e-5)
        assert evaluated[0] < script.losses[0]


def test_one_of_paddles_optimizers_may_serve_several_models():
    with new_program() as (main, startup):
        x, feed, runner = paddle.static.data("x", [1, 2]), {"x": np.ones([1, 2], "f")}, executor()
        optimizer, losses = ADAM(0.1), [paddle.nn.Linear(2, 1)(x).sum() for _ in range(3)]
        for loss in losses[:2]:
            plan = sharding.partition(main, MESH, [loss], startup, optimizer)
            plan.initialize(runner)
            first, second = (plan.run(runner, feed)[0] for _ in range(2))
            assert first - second == pytest.approx(3 * 0.1, rel=1e-4)
        optimizer.minimize(losses[2])
        with pytest.raises(RuntimeError, match="one for each call"):
            optimizer.minimize(losses[0] * 2)


def test_a_fetched_value_inside_a_norm_outlives_fuse_norms_on_the_plan():
    with new_program() as (main, _):
        x = paddle.static.data("x", [1, 2])
        square = x.square().mean(-1, keepdim=True)
        plan = sharding.partition(main, MESH, [x * square.rsqrt(), square])
        assert not passes.fuse_norms(plan.program).fused
        assert plan.run(executor(), {"x": [[3, 1]]})[1] == 5


class Marked(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.model = gpt["GPT"](11, 6, 8, 2, 1)
        self.model.blocks[0].mlp.register_forward_post_hook(
            lambda _, inputs, output: sharding.constrain(output, ("dp", None, None))
        )

    def forward(self, tokens):
        gpt["mark_for_tensor_parallelism"](self.model)
        return self.model(sharding.constrain(tokens, ("dp", None))).square().mean()


@pytest.mark.slow
def test_to_static_runs_both_passes_on_a_model_with_marks(tmp_path):
    model, tokens = Marked(), paddle.to_tensor(gpt_batch(0)["tokens"])

    def loss_and_gradients():
        model.clear_gradients()
        (loss := model(tokens)).backward()
        return np.concatenate(
            [[loss.item()], *(p.grad.numpy().ravel() for p in model.parameters())]
        )

    expected = loss_and_gradients()
    paddle_ext.to_static(model)
    np.testing.assert_allclose(loss_and_gradients(), expected, atol=1e-5)
    reports = model.forward.reports[-1]
    assert str(reports.fuse_norms).startswith("fuse_norms: 3 fused, 0 skipped")
    assert str(reports).startswith(str(reports.fuse))
    assert reports.recompute.layers[0].recomputed
    paddle.jit.save(model, str(tmp_path / "model"))
    assert paddle.jit.load(str(tmp_path / "model"))(tokens).item() == pytest.approx(expected[0])
