"""Parameters and gradients are views of flat buffers. Paddle has many ways to end a view."""

import copy

import numpy as np
import paddle
import pytest
from support.modes import (
    Session,
    Training,
    assert_close,
    assert_same,
    batch,
    mixed,
    mlp,
    needs_paddle3,
    randoms,
    with_adamw,
    with_amsgrad,
)

from paddle_ext import _host


def buffer_of(run, name):
    """The addresses of a flat buffer. A static graph keeps only an empty view of its end."""
    handles = run.optimizer._mode.handles
    dense = (
        run.scope.find_var(handles[name]).get_tensor()
        if not run.eager
        else handles[name].get_tensor()
    )
    end = dense._ptr() + 4 * dense._numel()
    with run.running():
        return range(end - _host.view(handles["moment1"]).nbytes, end)


def test_parameters_lie_in_the_flat_buffer_from_the_start(rule, mode):
    run = Training(mode, rule.ours())
    assert all(
        run.dense(p)._ptr() in buffer_of(run, "fp32_fused_param") for p in run.model.parameters()
    )


def test_backward_writes_into_the_flat_buffer(rule):
    run = Training("dygraph", rule.ours())
    run.train([0])
    run.model(paddle.to_tensor(batch(1))).sum().backward()
    assert all(
        p.grad.data_ptr() in buffer_of(run, "fp32_fused_grad") for p in run.model.parameters()
    )


@pytest.mark.parametrize("mode", ["pir", "old_ir"])
@needs_paddle3("Paddle 2 cannot list a scope")
def test_static_gradients_lie_in_the_flat_buffer_after_the_first_step(rule, mode):
    run = Training(mode, rule.ours())
    run.train([0, 1])
    names = [name for name in run.scope.local_var_names() if "inner_var" in name or "@GRAD" in name]
    grads = [run.scope.find_var(name).get_tensor() for name in names]
    inside = [
        g for g in grads if g._is_initialized() and g._ptr() in buffer_of(run, "fp32_fused_grad")
    ]
    assert {tuple(g.shape()) for g in inside} == {tuple(p.shape) for p in run.model.parameters()}


def test_gradients_are_readable_until_cleared(rule):
    model = mlp()
    optimizer = rule.ours(grad_clip=paddle.nn.ClipGradByGlobalNorm(1e-3))(model.parameters())
    for seed in range(2):
        model(paddle.to_tensor(batch(seed))).sum().backward()
        before = [param.grad.numpy() for param in model.parameters()]
        optimizer.step()
        assert_same([param.grad.numpy() for param in model.parameters()], before)
        optimizer.clear_grad()
        assert not any(param.grad.numpy().any() for param in model.parameters())
    optimizer.clear_grad(set_to_zero=False)
    assert all(param.grad is None for param in model.parameters())


class Awkward(paddle.nn.Layer):
    """Tied, transposed, unused, 0-d and twice-used parameters."""

    def __init__(self):
        super().__init__()
        shapes = {
            "tied": (6, 6),
            "turned": (3, 6),
            "unused": (4,),
            "gain": (),
            "a": (8, 3),
            "b": (8, 3),
        }
        for (name, shape), value in zip(
            shapes.items(), randoms(0, shapes=shapes.values()), strict=True
        ):
            param = self.create_parameter(list(shape))
            param.set_value(np.asarray(value, "f"))
            setattr(self, name, param)
        self.again = self.tied

    def forward(self, x):
        return (
            (x @ self.tied @ self.again @ self.turned.T * self.gain + (self.a + self.b))
            .square()
            .mean()
        )


DISTURBANCES = {
    "optimizer.clear_grad()": lambda model, optimizer: optimizer.clear_grad(),
    "optimizer.clear_grad(False)": lambda model, optimizer: optimizer.clear_grad(False),
    "model.clear_gradients()": lambda model, optimizer: model.clear_gradients(),
    "both": lambda model, optimizer: (model.clear_gradients(), optimizer.clear_grad()),
    "alternating": lambda model, optimizer: (
        optimizer.clear_grad(),
        model.tied.clear_gradient(False),
    ),
    "no clearing": lambda model, optimizer: None,
    "set_state_dict": lambda model, optimizer: model.set_state_dict(
        {name: value * 0.9 for name, value in model.state_dict().items()}
    ),
    "to(dtype)": lambda model, optimizer: (
        optimizer.clear_grad(False),
        model.to(dtype="float64"),
        model.to(dtype="float32"),
    ),
    "share another tensor": lambda model, optimizer: (model.tied * 0.5)._share_buffer_to(
        model.tied
    ),
}


@pytest.mark.parametrize("disturb", DISTURBANCES.values(), ids=DISTURBANCES)
@with_adamw
def test_awkward_model_follows_paddle(rule, disturb):
    results = []
    for make in (rule.ours(), rule.stock()):
        model = Awkward()
        optimizer = make(model.parameters())
        for seed in range(4):
            model(paddle.to_tensor(batch(seed))).backward()
            optimizer.step()
            disturb(model, optimizer)
        results.append([param.numpy() for param in model.parameters()])
    assert_close(*results, atol=2e-6)


def test_strided_gradient_is_read_in_order(rule):
    weights, (grad,) = randoms(0, shapes=[(3, 5)]), randoms(1, shapes=[(3, 5)])
    run, expected = rule.run("dygraph", weights), rule.exact(weights)
    run.params[0]._copy_gradient_from(paddle.to_tensor(grad.T.astype("f").copy()).T)
    assert not run.params[0].grad.is_contiguous()
    run.optimizer.step()
    expected.step([grad])
    assert_close(run.weights(), expected.weights)


def test_view_ops_on_a_parameter_see_its_own_elements(rule):
    run = rule.run("dygraph", randoms(0))
    last = run.params[-1]
    assert_same([last.as_strided([3], [2]).numpy()], [last.numpy()[:6:2]])


@with_adamw
def test_deep_copy_trains_on_its_own(rule):
    run, expected = Training("dygraph", rule.ours()), Training("dygraph", rule.stock())
    run.train([0])
    frozen = run.weights()
    original = run.model
    run.model, run.optimizer = copy.deepcopy((run.model, run.optimizer))
    run._forward = run.model
    run.train([1, 2])
    expected.train([0, 1, 2])
    assert_close(run.weights(), expected.weights())
    assert_same([param.numpy() for param in original.parameters()], frozen)


@pytest.mark.parametrize("half", ["float32", "float16", "bfloat16"])
def test_weights_set_after_the_optimizer_was_built_take_effect(rule, mode, half):
    dtypes = mixed(half)
    run, expected = (
        rule.run(mode, randoms(0, dtypes), dtypes).train([1]),
        rule.exact(randoms(0, dtypes)),
    )
    expected.step(randoms(1, dtypes))
    for i, value in enumerate(randoms(9, dtypes, scale=3)):
        # An element that happens to keep its value keeps its master's extra digits too.
        expected.weights[i] = np.where(value == run.weights()[i], expected.weights[i], value)
        run.write(run.params[i], value)
    expected.step(randoms(2, dtypes))
    assert_close(run.train([2]).masters(), expected.weights, atol=3e-6)


@pytest.mark.parametrize("mode", ["pir", "old_ir"])
@with_amsgrad
def test_static_save_and_load_resume_exactly(rule, mode, tmp_path):
    first, second = Training(mode, rule.ours()), Training(mode, rule.ours())
    first.train(range(3))
    with first.running():
        paddle.static.save(first.main, str(tmp_path / "m"))
    with second.running():
        paddle.static.load(second.main, str(tmp_path / "m"), second.executor)
    assert second.train(range(3, 6)) == first.train(range(3, 6))
    assert_same(second.weights(), first.weights())


@pytest.mark.parametrize("mode", ["pir", "old_ir", "translated"])
def test_startup_can_run_again_and_fetch_lists_can_change(rule, mode):
    run = Training(mode, rule.ours())
    first = run.train(range(3))
    with run.running():
        run.executor.run(run.startup)
        run.executor.run(run.main, {"x": batch(0)})
    assert run.train(range(1, 3)) == first[1:]


@pytest.mark.parametrize("mode", ["pir", "old_ir"])
def test_second_model_with_the_same_names_in_one_scope(rule, mode):
    first, second = Training(mode, rule.ours()), Training(mode, rule.ours())
    losses = first.train(range(3))
    second.scope = first.scope
    with second.running():
        second.executor.run(second.startup)
    assert second.train(range(3)) == losses


def test_old_ir_test_clone_does_not_train(rule):
    run = Training("old_ir", rule.ours())
    before = run.weights()
    with run.running():
        run.executor.run(run.main.clone(for_test=True), {"x": batch(0)}, [run.loss])
    assert_same(run.weights(), before)


def test_two_parameters_with_one_gradient_value(rule):
    session, weights = Session("pir"), randoms(0, shapes=[(4,), (4,)])
    with session.build():
        params = [session.parameter(weight) for weight in weights]
        grad = session.input("g", np.ones(4, "f")) * 2
        rule.ours()(params).apply_gradients([(param, grad) for param in params])
    session.start()
    expected = rule.exact(weights)
    for param, weight in zip(params, weights, strict=True):
        session.write(param, weight)
    for (value,) in (randoms(seed, shapes=[(4,)]) for seed in (1, 2, 3)):
        session.fetch([], {"g": value.astype("f")})
        expected.step([2 * value] * 2)
    assert_close([session.read(param) for param in params], expected.weights)


@pytest.mark.parametrize("mode", ["pir", "old_ir"])
@with_amsgrad
def test_static_load_into_another_layout(rule, mode, tmp_path):
    def no_decay(param):
        return param.name == "linear_0.w_0"

    first, expected = (
        Training(mode, rule.ours(decay=0)),
        Training("dygraph", rule.stock(decay=0)),
    )
    with first.running():
        paddle.static.save(first.main, str(tmp_path / "before the first step"))
    first.train(range(3))
    with first.running():
        paddle.static.save(first.main, str(tmp_path / "m"))
    second = Training(mode, rule.ours(decay=0.5, undecayed=no_decay))
    with second.running():
        paddle.static.load(second.main, str(tmp_path / "m"), second.executor)
    assert_same(second.weights(), first.weights())
    expected.train(range(3))
    setattr(expected.optimizer, f"_{rule.decay}", 0.5)
    exclusion = rule.excluding(no_decay, expected.model.parameters())
    setattr(expected.optimizer, f"_{rule.exclusion}", exclusion)
    for run in (second, expected):
        run.train(range(3, 5))
    assert_close(second.weights(), expected.weights())


@pytest.mark.parametrize("mode", ["pir", "old_ir"])
@pytest.mark.parametrize("half", ["float32", "bfloat16"])
def test_set_program_state_keeps_edited_weights_and_saved_masters(rule, mode, half, tmp_path):
    dtypes = mixed(half)
    first, second = (
        rule.run(mode, randoms(0, dtypes), dtypes).train([1]),
        rule.run(mode, randoms(9, dtypes), dtypes),
    )
    with first.running():
        paddle.static.save(first.main, str(tmp_path / "m"))
        state = paddle.static.load_program_state(str(tmp_path / "m"))
    state[first.params[0].name][:] = 2
    first.write(first.params[0], np.full((13, 7), 2))
    with second.running():
        paddle.static.set_program_state(second.main, state)
    assert_same(second.train([2]).state(), first.train([2]).state())


def test_gradients_given_to_apply_gradients_stay_the_callers(rule):
    weights, grads = randoms(0, shapes=[(3, 5)]), randoms(1, shapes=[(5, 3)] * 2)
    run, expected = rule.run("dygraph", weights), rule.exact(weights)
    strided = [paddle.to_tensor(grad.astype("f")).T for grad in grads]
    for step in range(4):
        run.optimizer.apply_gradients([(run.params[0], strided[step % 2])])
        expected.step([grads[step % 2].T])
    assert_close(run.weights(), expected.weights)


def test_frozen_alias_of_a_trained_parameter_is_refused(rule):
    layers = paddle.nn.LayerList([paddle.nn.Linear(2, 2), paddle.nn.Linear(2, 2)])
    layers[0].weight._share_buffer_to(layers[1].weight)
    layers[1].weight.stop_gradient = True
    with pytest.raises(ValueError, match="shares its memory with"):
        rule.ours()(layers.parameters())


def test_old_ir_lstm_loads_into_a_program_without_the_optimizer(rule, tmp_path):
    sessions, x = [Session("old_ir"), Session("old_ir")], batch(0).reshape(2, 4, 6)
    for session in sessions:
        with session.build():
            session.loss = paddle.nn.LSTM(6, 3)(session.input("x", x))[0].square().mean()
            if session is sessions[0]:
                rule.ours(0.1)(None).minimize(session.loss)
        session.start()
    trained, fresh = sessions
    first, *_ = (trained.fetch([trained.loss], {"x": x})[0] for _ in range(5))
    with trained.running():
        paddle.static.save(trained.main, str(tmp_path / "m"))
    with fresh.running():
        paddle.static.load(fresh.main, str(tmp_path / "m"), fresh.executor)
    assert fresh.fetch([fresh.loss], {"x": x}) == trained.fetch([trained.loss], {"x": x}) < [first]
