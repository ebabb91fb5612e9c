"""layer_norm and rms_norm through Paddle. test_kernels.py has the arithmetic's hard cases."""

from functools import partial

import numpy as np
import paddle
import pytest
from support.modes import PADDLE2, Session, assert_close
from support.norms import DTYPES, KINDS, Case

import paddle_ext
from paddle_ext.testing import check_op

each_kind = pytest.mark.parametrize("kind", KINDS)


def run(mode, case, shapes=None, declared=None, frozen=(), **attributes):
    """The output and the gradients. `declared` has the shapes that a graph is built with."""
    session, shapes, declared = Session(mode), shapes or {}, declared or {}
    feed = {name: a.reshape(shapes.get(name, a.shape)) for name, a in case.inputs().items()}
    wanted = [name for name in feed if name not in frozen]
    with session.build():
        inputs = {n: session.input(n, a, declared.get(n), n in frozen) for n, a in feed.items()}
        out = getattr(paddle_ext, case.kind)(**inputs, epsilon=case.epsilon, **attributes)
        feed["incoming"] = case.out_grad.reshape(feed["x"].shape)
        incoming = session.input("incoming", feed["incoming"], declared.get("x"))
        differentiate = paddle.grad if session.eager else paddle.static.gradients
        grads = differentiate([out], [inputs[name] for name in wanted], [incoming])
    results = dict(zip(["out", *wanted], session.fetch([out, *grads], feed), strict=True))
    assert [r.shape for r in results.values()] == [feed[n].shape for n in ["x", *wanted]]
    return results


@each_kind
@pytest.mark.parametrize("dtype", DTYPES)
def test_values_and_gradients(mode, kind, dtype):
    case = Case.random(kind, 6, 37, dtype)
    case.check(run(mode, case, {"x": (2, 3, 37)}))


@each_kind
@pytest.mark.parametrize(
    ("dtype", "columns"),
    [
        ("float32", (None, None)),
        ("float32", (None, "float32")),
        ("float64", ("float64", None)),
        ("float16", ("float32", "float32")),
        ("bfloat16", ("float32", "bfloat16")),
        ("float32", ("float16", "bfloat16")),
    ],
)
def test_scale_and_bias_may_be_absent_or_of_another_dtype(mode, kind, dtype, columns):
    case = Case.random(kind, 5, 20, dtype, columns)
    case.check(run(mode, case))


@pytest.mark.parametrize("frozen", [["x"], ["scale"], ["scale", "bias"], ["x", "scale"]], ids=str)
def test_only_some_gradients_are_wanted(mode, frozen):
    case = Case.random("layer_norm", 5, 20)
    case.check(run(mode, case, frozen=frozen))


@each_kind
@pytest.mark.parametrize(
    ("axis", "scale", "bias"), [(1, (3, 4), (12,)), (-2, (12,), (1, 3, 4)), (0, (2, 3, 4), (24,))]
)
def test_several_axes_with_flat_or_shaped_columns(mode, kind, axis, scale, bias):
    width = int(np.prod(scale))
    case = Case.random(kind, 24 // width, width)
    shapes = {"x": (2, 3, 4), "scale": scale, "bias": bias}
    case.check(run(mode, case, shapes, begin_norm_axis=axis))


@each_kind
@pytest.mark.parametrize(("rows", "width"), [(0, 5), (3, 0), (4, 1), (1, 1)])
def test_empty_and_single_rows_and_columns(mode, kind, rows, width):
    if PADDLE2 and mode == "dygraph" and rows * width == 0:
        pytest.skip("its autograd gives an empty tensor no gradient, whatever the op")
    case = Case.random(kind, rows, width)
    case.check(run(mode, case))


@each_kind
@pytest.mark.parametrize("mode", ["pir", "old_ir", "translated"])
def test_unknown_sizes_are_checked_when_the_graph_runs(mode, kind):
    case, declared = Case.random(kind, 3, 8), {"x": [-1, -1], "scale": [-1], "bias": [-1]}
    case.check(run(mode, case, declared=declared))
    case.scale = case.scale[:1]
    with pytest.raises(ValueError, match=rf"{kind}\w*: scale has shape \[1\], .* must be \[8\]"):
        run(mode, case, declared=declared)


@each_kind
def test_strided_tensors(kind):
    case = Case.random(kind, 5, 7, columns=("float32", None))
    x = paddle.to_tensor(case.x.T.copy(), stop_gradient=False)
    scale = paddle.to_tensor(case.scale.repeat(2), stop_gradient=False)
    out = getattr(paddle_ext, kind)(x.T, scale[::2], epsilon=case.epsilon)
    out.T.backward(paddle.to_tensor(case.out_grad.T.copy()))
    case.check({"out": out.numpy(), "x": x.grad.numpy().T, "scale": scale.grad.numpy()[::2]})


@each_kind
def test_finite_differences_to_static_and_saving(kind):
    def formula(x, scale, bias=0, begin_norm_axis=1):
        d = x - x.mean((1, 2), keepdims=True) if kind == "layer_norm" else x
        epsilon = 1e-5 if kind == "layer_norm" else 1e-6
        return d / np.sqrt(np.mean(d * d, (1, 2), keepdims=True) + epsilon) * scale + bias

    x, *columns = Case.random(kind, 4, 6, "float64").inputs().values()
    arguments = x.reshape(4, 2, 3), *(array.reshape(2, 3) for array in columns)
    skip = ["save"] if kind == "rms_norm" else []  # it takes a new process
    op = getattr(paddle_ext, kind)
    assert "gradients" in check_op(
        op, formula, *arguments, kwargs={"begin_norm_axis": 1}, skip=skip
    )


@each_kind
def test_a_second_derivative_is_refused(native_mode, kind):
    session = Session(native_mode)
    with session.build():
        x = session.input("x", np.eye(3, dtype="f"), stop_gradient=False)
        eager = partial(paddle.grad, create_graph=True)
        differentiate = eager if session.eager else paddle.static.gradients

        def second():
            (first,) = differentiate([getattr(paddle_ext, kind)(x)], [x])
            differentiate([first + x], [x])

        missing = "grad op" if native_mode == "pir" else "second derivative"
        with pytest.raises(ValueError, match=f"{kind}.* has no {missing}"):
            second()


def test_defaults_match_stock_paddle():
    case = Case.random("layer_norm", 9, 33, spread=0.003)  # where epsilon matters

    def results(function):
        tensors = [paddle.to_tensor(a, stop_gradient=False) for a in case.inputs().values()]
        out = function(*tensors)
        out.backward(paddle.to_tensor(case.out_grad * 0.003))
        return [out.numpy(), *(t.grad.numpy() for t in tensors if t.grad is not None)]

    stock = results(lambda x, w, b: paddle.nn.functional.layer_norm(x, 33, w, b))
    assert_close(results(paddle_ext.layer_norm), stock, atol=5e-6)
    stock = results(lambda x, w, _: x * paddle.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * w)
    assert_close(results(lambda x, w, _: paddle_ext.rms_norm(x, w)), stock, atol=5e-6)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.ones((2, 3), "int32")}, TypeError, "x has dtype int32"),
        ({"x": np.ones((), "f")}, ValueError, r"begin_norm_axis -1 is out of range for shape \[\]"),
        ({"begin_norm_axis": 2}, ValueError, "begin_norm_axis 2 is out of range"),
        ({"epsilon": -1.0}, ValueError, "epsilon"),
        ({"epsilon": float("nan")}, ValueError, "epsilon"),
        ({"scale": np.ones(2, "f")}, ValueError, r"scale has shape \[2\], .* must be \[3\]"),
        ({"bias": np.ones((3, 1), "f")}, ValueError, r"bias has shape \[3, 1\]"),
        ({"bias": np.ones((3, 2), "f"), "begin_norm_axis": 0}, ValueError, r"\[2, 3\] or \[6\]"),
        ({"bias": np.ones(3)}, TypeError, "bias has dtype float64, but beside an x of float32"),
        ({"x": np.ones(3), "scale": np.ones(3, "f")}, TypeError, "must be float64"),
    ],
)
def test_bad_input_is_named(native_mode, changes, error, message):
    session = Session(native_mode)
    with session.build():
        arguments = {
            name: session.input(name, value) if isinstance(value, np.ndarray) else value
            for name, value in ({"x": np.ones((2, 3), "f")} | changes).items()
        }
        with pytest.raises(error, match=f"layer_norm: .*{message}"):
            paddle_ext.layer_norm(**arguments)


def test_one_tensor_as_scale_and_bias(mode):
    x, weight = np.array([[1.0, 3.0]]), np.array([2.0, 5.0])
    session = Session(mode)
    with session.build():
        both = session.input("weight", weight, stop_gradient=False)
        loss = paddle_ext.layer_norm(session.input("x", x), both, both, epsilon=0).mean()
        grads = (paddle.grad if session.eager else paddle.static.gradients)([loss], [both])
    assert_close(session.fetch(grads, {"x": x, "weight": weight}), [np.array([0.0, 1.0])])
