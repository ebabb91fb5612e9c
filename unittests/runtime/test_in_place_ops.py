"""Ops that are only in place, which PIR gives a second value for the same memory."""

import numpy as np
import paddle
import pytest
from paddle.nn.functional import relu
from support.modes import Session, assert_close, needs_paddle3

from paddle_ext._dispatch import old_ir_writes

X = np.array([[-3, 2, 0.5], [-2, 4, -0.25]], "f")


@pytest.fixture(params=["tensor", "list"])
def bump(request, plugin):
    return plugin.bump_ if request.param == "tensor" else lambda x: plugin.bump_each_([x])[0]


def test_input_and_result_are_both_usable(bump, mode):
    session = Session(mode)
    with session.build():
        a, b = (paddle.assign(session.input(name, X)) for name in "ab")
        a_out, b_out = bump(a), bump(b)
        outs = [relu(a) + a_out, relu(b_out) + b]
    assert_close(session.fetch(outs, {"a": X, "b": X}), [np.maximum(X + 1, 0) + X + 1] * 2)


def test_reader_of_the_result_leaves_a_parameter_alone(bump, mode):
    session = Session(mode)
    with session.build(), paddle.no_grad():
        parameter = session.parameter(X * 0)
        out = (bump(parameter) * 5) * 2
    assert_close([*session.fetch([out]), session.read(parameter)], [X * 0 + 10, X * 0 + 1])


@needs_paddle3("about PIR's passes")
def test_to_static_and_a_saved_program_keep_the_write(bump, tmp_path):
    def function(x):
        changed, kept = x * 2, x * 2
        before = changed * 3
        bump(changed)
        return before + changed * 3 + kept

    spec = paddle.static.InputSpec([-1, 3], stop_gradient=True)
    static = paddle.jit.to_static(function, input_spec=[spec], full_graph=True)
    paddle.jit.save(static, str(tmp_path / "model"))
    # As in a new process that loads it.
    assert paddle.get_flags("FLAGS_enable_cse_in_dy2st") == {"FLAGS_enable_cse_in_dy2st": True}
    for model in (static, paddle.jit.load(str(tmp_path / "model"))):
        assert_close([model(paddle.to_tensor(X)).numpy()], [14 * X + 3])


@pytest.mark.parametrize("mode", ["pir", "old_ir"])
def test_graph_refuses_a_gradient_that_needs_the_old_values(plugin, bump, mode):
    session = Session(mode)
    with session.build():
        x, y = session.input("x", X, stop_gradient=False), paddle.assign(session.input("y", X))
        loss = plugin.scaled_product(x, y).mean()
        bump(y)
        with pytest.raises(RuntimeError, match=r"that bump\w* then changes in place"):
            paddle.static.gradients([loss], [x])


def test_computed_tensor_that_needs_a_gradient_is_refused(bump, native_mode):
    session = Session(native_mode)
    with session.build():
        computed = relu(bump(session.parameter(X * 0)))
        with pytest.raises(RuntimeError, match="would keep the gradient of its old values"):
            bump(computed)
    assert_close(session.fetch([computed]), [X * 0 + 1])


@needs_paddle3("about PIR's backward")
def test_loaded_model_keeps_the_old_values_that_a_gradient_needs(bump, tmp_path):
    class Model(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.weight = self.create_parameter([3])

        def forward(self, x):
            changed = x * 2
            product = changed * self.weight
            return product + bump(changed)

    spec = paddle.static.InputSpec([-1, 3], stop_gradient=True)
    paddle.jit.save(Model(), str(tmp_path / "model"), [spec])
    model = paddle.jit.load(str(tmp_path / "model"))
    model.train()
    model(paddle.to_tensor(X)).sum().backward()
    assert_close([model.parameters()[0].grad.numpy()], [(X * 2).sum(0)])


def test_old_ir_tells_an_earlier_write_from_a_later_one_in_every_pass(plugin, monkeypatch):
    reads, read = [], old_ir_writes._OldIrWrites._read
    monkeypatch.setattr(
        old_ir_writes._OldIrWrites, "_read", lambda *args: reads.append(read(*args))
    )
    session = Session("old_ir")
    with session.build():
        x, y = session.input("x", X, stop_gradient=False), paddle.assign(session.input("y", X))
        loss = relu(plugin.scaled_product(x, plugin.bump_(y))).mean()
        grads = paddle.static.gradients([loss], [x])
        assert len(reads) == 1  # one for each op would take quadratic time
        results = session.fetch(grads, {"x": X, "y": X})
    assert_close(results, [(X * (X + 1) > 0) * (X + 1) / 3])
    with session.build():
        plugin.bump_(y)
        with pytest.raises(RuntimeError, match="that bump then changes in place"):
            paddle.static.gradients([loss], [x])


def test_list_that_repeats_a_tensor_is_refused(plugin, native_mode):
    session = Session(native_mode)
    with session.build():
        a, b = (paddle.assign(session.input(name, X)) for name in "ab")
        with pytest.raises(ValueError, match=r"bump_each: xs\[2\] repeats xs\[0\]"):
            plugin.bump_each_([a, b, a])
    assert_close(session.fetch([a, b], {"a": X, "b": X}), [X, X])


def test_views_in_a_list_may_touch_but_not_overlap(plugin):
    x = paddle.zeros([6])
    for views in ([x[2:], x[:3]], [x, x.detach()], [x[1:2], x[3:4], x]):
        with pytest.raises(ValueError, match=r"xs\[.\] shares memory with xs\[0\]"):
            plugin.bump_each_(views)
    plugin.bump_each_([x[3:], x[:3]])
    assert x.tolist() == [1] * 6
