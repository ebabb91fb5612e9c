"""Generated ops in autograd: second derivatives, and what dygraph does with a node."""

import gc
import re
import weakref

import numpy as np
import paddle
import pytest
from support.modes import Session, assert_close, needs_paddle3

X, Y = np.random.default_rng(0).uniform(0.5, 1.5, (2, 4, 3))
E = np.exp(X)


def leaves():
    return [paddle.to_tensor(value, stop_gradient=False) for value in (X, Y)]


def gradients(session, loss, inputs, **options):
    if session.eager:
        return paddle.grad([loss], inputs, **options)
    return paddle.static.gradients([loss], inputs)


@pytest.mark.parametrize("both", [True, False])
def test_second_derivatives(plugin, mode, both):
    """Of mean(out**2). Without `both`, one of the first derivatives gets no gradient."""
    session, feed = Session(mode), {"x": X, "y": Y}
    with session.build():
        x, y = (session.input(name, value, stop_gradient=False) for name, value in feed.items())
        loss = plugin.exp_times(x, y).square().mean()
        of_x, of_y = gradients(session, loss, [x, y], create_graph=True)
        second = gradients(session, (of_x + of_y if both else of_x).mean(), [x, y])
    expected = [4 * E**2 * Y * (Y + both), 2 * E**2 * (2 * Y + both)]
    assert_close(session.fetch(second, feed), [value / 144 for value in expected], atol=1e-12)


@needs_paddle3("its to_static has no gradients inside a function")
def test_gradient_penalty_under_to_static(plugin):
    def penalty(x, y):
        (slope,) = paddle.grad([plugin.exp_times(x, y).sum()], [x], create_graph=True)
        return slope.square().sum()

    x, y = leaves()
    paddle.jit.to_static(penalty, full_graph=True)(x, y).backward()
    assert_close([x.grad.numpy(), y.grad.numpy()], [2 * (E * Y) ** 2, 2 * E**2 * Y], atol=1e-12)


def test_missing_second_derivative_is_an_error(plugin, native_mode):
    session = Session(native_mode)
    with session.build():
        x = session.input("x", X, stop_gradient=False)
        loss = plugin.scaled_product(x, x).square().mean()

        def second():
            (first,) = gradients(session, loss, [x], create_graph=True)
            gradients(session, (first + x).mean(), [x])

        missing = "grad op" if native_mode == "pir" else "second derivative"
        with pytest.raises(ValueError, match=f"scaled_product.* has no {missing}"):
            second()


@pytest.mark.parametrize("frozen", [True, False])
def test_optional_gradient_is_computed_only_if_wanted(plugin, mode, frozen):
    """The kernel refuses to divide by a y of zero, which only y's gradient needs."""
    session, feed = Session(mode), {"x": X, "y": 0 * Y}

    def gradient():
        with session.build():
            x = session.input("x", feed["x"], stop_gradient=False)
            y = session.input("y", feed["y"], stop_gradient=frozen)
            wanted = gradients(session, plugin.exp_times(x, y).mean(), [x] if frozen else [x, y])
        return session.fetch(wanted, feed)

    if frozen:
        assert_close(gradient(), [0 * X])
    else:
        with pytest.raises(ValueError, match="exp_times_grad: y is zero"):
            gradient()


def test_retained_graph_runs_again_and_a_freed_one_says_so(plugin):
    x, y = leaves()
    out = plugin.exp_times(x, y)
    out.backward(retain_graph=True)
    out.backward()
    assert_close([x.grad.numpy(), y.grad.numpy()], [2 * E * Y, 2 * E], atol=1e-12)
    with pytest.raises(ValueError, match="retain_graph=True"):
        out.backward()


def test_hooks_see_the_gradient_and_the_saved_tensors(plugin):
    x, y = leaves()
    packed = []

    def pack(tensor):
        packed.append(tensor.numpy())
        return packed[-1]

    with paddle.autograd.saved_tensors_hooks(pack, paddle.to_tensor):
        out = plugin.exp_times(x, y)
    out.register_hook(lambda gradient: 3 * gradient)
    out.backward()
    assert_close([*packed, x.grad.numpy()], [Y, E * Y, 3 * E * Y], atol=1e-12)


def test_nothing_is_recorded_without_need(plugin):
    x, y = leaves()
    assert not plugin.exp_times(x, y.detach()).stop_gradient
    assert plugin.exp_times(x.detach(), y.detach()).stop_gradient
    with paddle.no_grad():
        assert plugin.exp_times(x, y).stop_gradient


def test_our_own_change_in_place_is_noticed(plugin):
    x, y = paddle.to_tensor(X, stop_gradient=False), paddle.to_tensor(Y)
    loss = (x * y).sum()
    plugin.bump_(y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_autograd_refuses_what_it_would_get_wrong(plugin):
    x = paddle.to_tensor(X, stop_gradient=False)
    with pytest.raises(ValueError, match="no second derivative"):
        paddle.grad([plugin.scaled_product(x, x).sum()], [x], create_graph=True)
    y = paddle.to_tensor(Y)
    out = plugin.scaled_product(x, y)
    y.scale_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_autograd_node_is_freed_without_backward(plugin):
    def allocated():
        gc.collect()
        return paddle.base.core.host_memory_stat_current_value("Allocated", 0)

    x = paddle.zeros([1 << 18])
    x.stop_gradient = False
    before = allocated()
    result = weakref.ref(plugin.exp_each([x]).outs[0])
    assert allocated() == before
    assert result() is None


@pytest.mark.parametrize("shape", [[10_000_000], [1], [3, 2]])
def test_gradient_of_another_shape_never_reaches_the_kernel(plugin, shape):
    x, gradient = paddle.to_tensor(np.ones((2, 3), "f"), stop_gradient=False), paddle.empty(shape)
    message = re.escape(f"the gradient of out has shape {shape}, but must be [2, 3]")
    with pytest.raises(ValueError, match=message):
        paddle.grad(plugin.scaled_product(x), x, gradient)
    out = plugin.scaled_product(x)
    out.register_hook(lambda _: gradient)
    with pytest.raises(ValueError, match=message):
        out.sum().backward()


def paddle_casts_gradients():
    """Whether a node gets the gradient that paddle.grad is given in its output's dtype."""
    dtypes = []

    class Spy(paddle.autograd.PyLayer):
        @staticmethod
        def forward(_, x):
            return x * 1

        @staticmethod
        def backward(_, gradient):
            dtypes.append(gradient.dtype)
            return gradient.astype("float32")

    x = paddle.to_tensor([1.0], stop_gradient=False)
    paddle.grad(Spy.apply(x), x, paddle.ones([1], "float16"))
    return dtypes == [paddle.float32]


def test_gradient_of_another_dtype_never_reaches_the_kernel(plugin):
    x = paddle.to_tensor([1.0, 2.0], stop_gradient=False)
    out, incoming = plugin.scaled_product(x), paddle.to_tensor([0.5, -3.0], "float16")
    if paddle_casts_gradients():
        (gradient,) = paddle.grad(out, x, incoming)
        assert (gradient.dtype, gradient.tolist()) == (paddle.float32, [1, -6])
    else:
        with pytest.raises(TypeError, match="has dtype float16, but must be float32"):
            paddle.grad(out, x, incoming)


def test_gradient_of_a_scalar_may_have_an_axis(plugin):
    x = paddle.to_tensor(3.0, stop_gradient=False)
    assert paddle.grad(plugin.scaled_product(x), x, paddle.ones([1]))[0].item() == 2
