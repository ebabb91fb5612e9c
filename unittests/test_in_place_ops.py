"""Ops that are only in place, which PIR gives a second value for the same memory."""

import numpy as np
import paddle
import pytest
from paddle.nn.functional import relu
from support.modes import PADDLE2, Session, assert_close, needs_paddle3

X = np.array([[-3, 2, 0.5], [-2, 4, -0.25]], "f")


@pytest.fixture(params=["tensor", "list"])
def bump(request, plugin):
    flags = {} if PADDLE2 else paddle.get_flags("FLAGS_enable_cse_in_dy2st")
    yield plugin.bump_ if request.param == "tensor" else lambda x: plugin.bump_each_([x])[0]
    paddle.set_flags(flags)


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
