"""What the generator gives any op, shown on the ops of plugin/ops.yaml."""

import inspect
import shutil
from pathlib import Path

import numpy as np
import paddle
import pytest
from support.modes import Session, assert_close

from paddle_ext import _native

X, Y = np.random.default_rng(0).standard_normal((2, 4, 3)).astype("f")


def gradients(session, loss, inputs):
    return paddle.grad([loss], inputs) if session.eager else paddle.static.gradients([loss], inputs)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_values_and_gradients(plugin, mode, dtype):
    session, feed = Session(mode), {"x": X.astype(dtype), "y": Y.astype(dtype)}
    with session.build():
        x, y = (session.input(name, v, [-1, 3], stop_gradient=False) for name, v in feed.items())
        out = plugin.scaled_product(x, y, factor=3)
        assert list(out.shape) == [4 if session.eager else -1, 3]
        grads = gradients(session, out.square().mean(), [x, y])
    results = session.fetch([out, *grads], feed)
    assert {result.dtype.name for result in results} == {dtype}
    assert_close(results, [3 * X * Y, 1.5 * X * Y * Y, 1.5 * X * X * Y], rtol=1e-5)


@pytest.mark.parametrize("second", ["absent", "frozen", "the same tensor"])
def test_gradient_when_the_second_input_is(plugin, mode, second):
    session = Session(mode)
    with session.build():
        x = session.input("x", X, stop_gradient=False)
        y = {"absent": None, "the same tensor": x}.get(second, ...)
        y = session.input("y", Y) if y is ... else y
        grads = gradients(session, plugin.scaled_product(x, y).mean(), [x])
    expected = {"absent": np.ones_like(X), "frozen": Y, "the same tensor": 2 * X}[second] / 6
    assert_close(
        session.fetch(grads, {"x": X, "y": Y} if second == "frozen" else {"x": X}), [expected]
    )


def test_gradients_through_lists_with_an_unused_output(plugin, mode):
    session, feed = Session(mode), {"a": X, "b": Y[0]}
    with session.build():
        inputs = [session.input(name, value, stop_gradient=False) for name, value in feed.items()]
        outs, total = plugin.exp_each(inputs)
        grads = gradients(session, outs[0].mean() + total, inputs)
    a, b = np.exp(X), np.exp(Y[0])
    assert_close(
        session.fetch([total, *grads], feed), [a.sum() + b.sum(), a * 13 / 12, b], rtol=1e-5
    )


@pytest.mark.parametrize("full_graph", [True, False])
def test_to_static_with_a_parameter(plugin, full_graph):
    class Scale(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.y = self.create_parameter(
                [4, 3], default_initializer=paddle.nn.initializer.Assign(Y)
            )

        def forward(self, x):
            return plugin.scaled_product(x + 1, self.y).sum()

    layer = paddle.jit.to_static(Scale(), full_graph=full_graph)
    x = paddle.to_tensor(X, stop_gradient=False)
    layer(x).backward()
    assert_close([x.grad.numpy(), layer.y.grad.numpy()], [2 * Y, 2 * (X + 1)])


def test_every_attribute_type_by_default_and_given(plugin, mode):
    session = Session(mode)
    with session.build():
        x = session.input("x", X, [-1, 3])
        default = plugin.echo(x)
        given = plugin.echo(
            x, False, np.int64(7), -(2**40), 2, 1e-300, "", (), [2**33], np.ones(2), []
        )
        assert list(default.table.shape) == [4 if session.eager else -1, 2]
    results = session.fetch([default.sums, given.sums, default.table], {"x": X})
    assert results[0].tolist() == [1, -3, 5e9, 0.5, 0.1, sum(b'a, "b"'), 3, 0, 1.5, sum(b"x,yz")]
    assert results[1].tolist() == [0, 7, -(2**40), 2, 1e-300, 0, 0, 2**33, 2, 0]
    assert results[2].shape == (4, 2)


def test_bound_on_a_float_attribute_includes_itself(plugin):
    assert np.float32(2.2) > np.float64(2.2)
    assert plugin.echo(paddle.to_tensor(X), small=2.2).sums[3].item() == np.float32(2.2)
    with pytest.raises(ValueError, match=r"expected small <= 2\.2, got small = 2\.3"):
        plugin.echo(paddle.to_tensor(X), small=2.3)


def test_python_function_is_typed_and_documented(plugin):
    assert str(inspect.signature(plugin.scaled_product)) == (
        "(x: 'Tensor', y: 'Tensor | None' = None, factor: 'float' = 2.0) -> 'Tensor'"
    )
    assert '""" \\ */ {{ 1 }} é' in plugin.scaled_product.__doc__
    assert "lambda_" in inspect.signature(plugin.echo).parameters


def test_in_place_op_changes_its_input(plugin, mode):
    session = Session(mode)
    with session.build():
        x = session.parameter(X * 0)
        out = plugin.bump_(plugin.bump_(x))
    assert_close([*session.fetch([out]), session.read(x)], [np.full(X.shape, 2)] * 2)


def test_old_ir_op_appended_by_hand_gets_shapes_and_defaults(plugin):
    session = Session("old_ir")
    with session.build():
        block = session.main.global_block()
        out = block.create_var(name="out")
        x = session.input("x", X.astype("d"), [-1, 3])
        block.append_op(type="probe_scaled_product", inputs={"x": x}, outputs={"out": out})
        assert (out.shape, out.dtype) == ((-1, 3), x.dtype)
    assert_close(session.fetch([out], {"x": X.astype("d")}), [2 * X])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda t: (t(X), t(Y.T)), ValueError, r"shape\(y\) = \[3, 4\], shape\(x\) = \[4, 3\]"),
        (
            lambda t: (t(X), t(Y.astype("d"))),
            ValueError,
            r"dtype\(y\) = float64, dtype\(x\) = float32",
        ),
        (lambda t: (t(X), None, 0), ValueError, "expected factor != 0, got factor = 0"),
        (lambda t: (t(X), None, "2"), TypeError, "factor must be a number, got '2'"),
        (lambda t: (t(X.astype("i")),), TypeError, "x has dtype int32.*use float32, float64"),
        (lambda t: (X,), TypeError, r"x must be a \w+, got a (numpy.)?ndarray"),
        (lambda t: (None,), TypeError, r"x must be a \w+, got None"),
    ],
)
def test_bad_arguments_are_named_and_add_no_op(plugin, native_mode, arguments, error, message):
    session = Session(native_mode)
    with session.build():
        values = arguments(
            lambda value: session.input(paddle.utils.unique_name.generate("x"), value)
        )
        before = len(session.main.global_block().ops)
        with pytest.raises(error, match=f"scaled_product: .*{message}"):
            plugin.scaled_product(*values)
        assert len(session.main.global_block().ops) == before


@pytest.mark.parametrize(
    ("attribute", "message"),
    [
        ({"on": None}, "on must be a bool, got None"),
        ({"lambda_": 1.5}, "lambda must be an int.*got 1.5"),
        ({"lambda_": 2**31}, "fits in 32 bits, got 2147483648"),
        ({"ints": 3}, "ints must be a list, got 3"),
        ({"ints": [1, "2"]}, r"ints\[1\] must be an int.*got '2'"),
    ],
)
def test_attributes_are_never_coerced(plugin, attribute, message):
    with pytest.raises(TypeError, match=message):
        plugin.echo(paddle.to_tensor(X), **attribute)


def test_checks_run_again_once_dimensions_are_known(plugin, mode):
    session = Session(mode)
    with pytest.raises(ValueError, match=r"shape\(y\) = \[2, 3\], shape\(x\) = \[4, 3\]"):  # noqa: PT012
        with session.build():
            out = plugin.scaled_product(
                session.input("x", X, [-1, 3]), session.input("y", Y[:2], [-1, 3])
            )
        session.fetch([out], {"x": X, "y": Y[:2]})


def test_cpp_exception_keeps_its_message(plugin, mode):
    session = Session(mode)
    with pytest.raises(RuntimeError, match=r"bump: a plain C\+\+ exception"):  # noqa: PT012
        with session.build():
            out = plugin.bump_(paddle.assign(session.input("x", X)), fail=True)
        session.fetch([out], {"x": X})


def test_cpp_exception_does_not_abort_to_static(plugin):
    def fail(x):
        return plugin.bump_(x + 1, fail=True)

    with pytest.raises(RuntimeError, match=r"a plain C\+\+ exception"):
        paddle.jit.to_static(fail, full_graph=True)(paddle.ones([2]))


def test_strided_input_is_read_in_order_and_refused_in_place(plugin):
    x = paddle.to_tensor(X).T
    assert not x.is_contiguous()
    assert_close([plugin.scaled_product(x).numpy(), x.numpy()], [2 * X.T, X.T])
    with pytest.raises(ValueError, match="x is updated in place, so it must be contiguous"):
        plugin.bump_(x)


def test_library_that_repeats_an_op_is_refused(plugin, tmp_path):
    copy = shutil.copy(Path(plugin.__file__).with_name("libprobe_ops.so"), tmp_path / "libcopy.so")
    with pytest.raises(ImportError, match=r"defines the op probe_\w+, which already exists"):
        _native.load_library(str(copy))


def test_attribute_takes_a_tensor_only_if_no_gradient_is_lost(plugin):
    x, factor = paddle.to_tensor(X), paddle.to_tensor(3.0, stop_gradient=False)
    with pytest.raises(ValueError, match="factor gets no gradient"):
        plugin.scaled_product(x, None, factor)
    np.testing.assert_array_equal(plugin.scaled_product(x, None, factor.detach()), 3 * X)
    with paddle.no_grad():
        np.testing.assert_array_equal(plugin.scaled_product(x, None, factor), 3 * X)
