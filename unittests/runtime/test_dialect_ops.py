"""Paddle's attribute types, sizes, kernels, views and in-place forms, in plugin/dialect.yaml."""

import inspect
import math
import shlex
import subprocess
import sys
import typing
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle.base.core import DataType
from support.modes import Session, assert_close, assert_same

from paddle_ext import _dispatch
from paddle_ext_codegen.builder.environment import BuildError, find_compiler
from paddle_ext_codegen.builder.symbols import check_infer_meta

X, Y = np.random.default_rng(0).standard_normal((2, 4, 3)).astype("f")


def gradients(session, loss, inputs):
    return paddle.grad([loss], inputs) if session.eager else paddle.static.gradients([loss], inputs)


def test_every_attribute_type_by_default_and_given(plugin, mode):
    session = Session(mode)
    given = {
        "small": np.int32(-4),
        "big": 2**40,
        "real": 0.1,
        "flag": False,
        "ring_id": 3,
        "values": [True, 1e-300, -1],
        "sizes": np.array([2**33, 1]),
        "flags": [True] * 3,
        "reals": (1e300, 1e300),
        "dtype": paddle.bfloat16,
        "layout": "NCHW",
    }
    with session.build():
        x = session.input("x", X)
        seen = [plugin.report(x), plugin.report(x, 1 - 2j, place=paddle.CPUPlace(), **given)]
        seen += [plugin.report(x, value) for value in (True, -7, 5e-324, np.float32(0.1), math.nan)]
    default, explicit, *scalars = (result.tolist() for result in session.fetch(seen, {"x": X}))
    assert default[:3] == [math.inf, 0, int(DataType.FLOAT64)]
    assert default[3:] == [31, 2**51 - 1, 1 / 8, 1, 3.5, 0, 1, 0.1, int(DataType.INT16), 1, 0, 7]
    assert explicit[:3] == [1, -2, int(DataType.COMPLEX128)]
    assert explicit[3:] == [
        -4,
        2**40,
        0.1,
        0,
        0,
        2**33 + 1,
        3,
        2e300,
        int(DataType.BFLOAT16),
        0,
        1,
        3,
    ]
    assert_same([row[0] for row in scalars], [1, -7, 5e-324, float(np.float32(0.1)), math.nan])
    assert [row[2] for row in scalars[:2]] == [int(DataType.BOOL), int(DataType.INT64)]


def test_signature_shows_the_values_of_cpp_defaults(plugin):
    parameters = list(inspect.signature(plugin.report).parameters.values())[1:]
    assert [parameter.default for parameter in parameters] == [
        *(math.inf, 31, 2**51 - 1, 0.125, True, (1, 2.5), None, (True, False), (0.1,)),
        *("int16", "NHWC", None, 7),
    ]
    assert complex in typing.get_args(typing.get_type_hints(plugin.report)["value"])


def test_old_ir_op_appended_by_hand_gets_the_same_defaults(plugin):
    session = Session("old_ir")
    with session.build():
        x, block = session.input("x", X), session.main.global_block()
        seen = block.create_var(name="seen")
        block.append_op(type="probe_report", inputs={"x": x}, outputs={"seen": seen})
        by_function = plugin.report(x)
    assert_same(*session.fetch([seen, by_function], {"x": X}))


@pytest.mark.parametrize(
    ("attribute", "error", "message"),
    [
        ({"value": "1"}, TypeError, "value must be a number, got '1'"),
        ({"value": 2**63}, TypeError, "value must fit in 64 bits"),
        ({"small": 1.5}, TypeError, "small must be an int.*got 1.5"),
        ({"sizes": [1, 2.0]}, TypeError, r"sizes\[1\] must be an int.*got 2.0"),
        ({"flags": [1]}, TypeError, r"flags\[0\] must be a bool, got 1"),
        ({"reals": "12"}, TypeError, "reals must be a list, got '12'"),
        ({"dtype": "float23"}, TypeError, "dtype must be a dtype, got 'float23'"),
        ({"layout": "HW"}, ValueError, "layout is 'HW', which is not NCHW"),
        ({"place": "moon"}, ValueError, "place is 'moon', which is not 'cpu' or 'gpu:N'"),
        ({"place": 0}, TypeError, "place must be a place, got 0"),
    ],
)
def test_bad_attribute_is_named(plugin, native_mode, attribute, error, message):
    session = Session(native_mode)
    with session.build(), pytest.raises(error, match=f"report: {message}"):
        plugin.report(session.input("x", X), **attribute)


def test_tensor_for_an_attribute_is_read_in_dygraph(plugin):
    two, big = paddle.to_tensor(2), paddle.to_tensor([2**62 + 1])
    assert plugin.filled([two, 1], big, "int64").tolist() == [[2**62 + 1]] * 2
    assert plugin.filled(paddle.to_tensor([1, 2]), two / 4).tolist() == [[0.5, 0.5]]
    with pytest.raises(ValueError, match=r"value must be one number, got a Tensor of shape \[2\]"):
        plugin.filled([1], paddle.ones([2]))
    with pytest.raises(ValueError, match="value gets no gradient, but this Tensor needs one"):
        plugin.filled([1], paddle.to_tensor(1.0, stop_gradient=False))


@pytest.mark.parametrize("mode", ["pir", "old_ir"])
def test_tensor_for_an_attribute_is_refused_in_a_graph(plugin, mode):
    session = Session(mode)
    with session.build():
        size = session.input("size", np.array([2]))
        for shape, value, name in (
            ([size], 1, r"shape\[0\]"),
            (size, 1, "shape"),
            ([1], size, "value"),
        ):
            with pytest.raises(TypeError, match=f"filled: {name} is fixed when the graph is built"):
                plugin.filled(shape, value)


def test_op_without_inputs_and_an_op_that_invokes_it(plugin, mode):
    session = Session(mode)
    with session.build():
        outs = [
            plugin.filled([2, 3], 0.5),
            plugin.filled([], 2**60 + 1, np.int64),
            plugin.twos([3]),
        ]
        with pytest.raises(TypeError, match="filled: dtype is bool, which is not supported; use f"):
            plugin.filled([1], 1, "bool")
        with pytest.raises(ValueError, match="place is a GPU, but the op has a kernel only for"):
            plugin.filled([1], 1, place="gpu:0")
    results = session.fetch(outs)
    assert [result.dtype.name for result in results] == ["float32", "int64", "int64"]
    assert [result.tolist() for result in results] == [[[0.5] * 3] * 2, 2**60 + 1, [2, 2, 2]]


def test_dtype_attribute_comes_before_the_input(plugin, mode):
    session, feed = Session(mode), {"x": X, "n": np.arange(3, dtype="i")}
    with session.build():
        x, n = session.input("x", X, [-1, 3], stop_gradient=False), session.input("n", feed["n"])
        wide = plugin.converted(x, "float64")
        outs = [plugin.converted(x), wide, plugin.converted(n, "float32")]
        outs += gradients(session, wide.square().mean(), [x])
    results = session.fetch(outs, feed)
    assert [result.dtype.char for result in results] == ["f", "d", "f", "f"]
    assert_close(results, [X, X, [0, 1, 2], X / 6])


def test_first_present_input_picks_a_complex_kernel(plugin, mode):
    session, feed = Session(mode), {"a": X, "b": Y.astype("d")}
    with session.build():
        a, b = (session.input(*item) for item in feed.items())
        outs = [plugin.imaginary(a, b), plugin.imaginary(b=b)]
        with pytest.raises(ValueError, match="imaginary: b is missing, but picks the kernel"):
            plugin.imaginary()
    results = session.fetch(outs, feed)
    assert [result.dtype.name for result in results] == ["complex64", "complex128"]
    assert_same(results, [1j * X, 1j * Y])


def test_list_sizes_and_a_gradient_by_invoke(plugin, mode):
    session = Session(mode)
    with session.build():
        x = session.input("x", X, [-1, 3], stop_gradient=False)
        left, right = plugin.pieces(x, [1, 2], axis=1)
        assert list(right.shape) == [4 if session.eager else -1, 2]
        outs = [left, right, *plugin.slices(x, -1), *plugin.chunks(x, 5, 2)]
        outs += gradients(session, right.square().mean(), [x])
    expected = [X[:, :1], X[:, 1:], *X.T, X, X + 0.5, X + 1, X * [0, 1, 1] / 4]
    assert_close(session.fetch(outs, {"x": X}), expected)


def test_list_size_that_cannot_be_computed(plugin):
    session = Session("pir")
    with session.build():
        x = session.input("x", X, [-1, 3])
        for call, message in (
            (lambda: plugin.slices(x, 0), "axis 0 of x gives the length of out, so its size must"),
            (lambda: plugin.slices(x, 2), r"x has shape \[-1, 3\], and so no axis 2"),
            (lambda: plugin.chunks(x, 5, 0), "divides 4 by zero"),
            (lambda: plugin.chunks(x, -5, 1), "out would have -5 tensors"),
            (lambda: plugin.chunks(x, 2**31 - 1, 1), "out would have 2147483647 tensors"),
        ):
            with pytest.raises(ValueError, match=message):
                call()


def test_paddles_infer_meta_waits_for_unknown_dimensions(plugin, mode):
    session, feed = Session(mode), {"x": X, "y": Y[:2]}
    with pytest.raises(ValueError, match="dimension of input"):  # noqa: PT012
        with session.build():
            x, y = session.input("x", X, [-1, 3]), session.input("y", Y[:2])
            out = plugin.joined([x, y], axis=1)
            assert list(out.shape) == [2, 6]
        session.fetch([out], feed)


def test_both_forms_of_an_op_with_inplace(plugin, mode):
    session = Session(mode)
    with session.build():
        x, y = session.input("x", X, stop_gradient=False), session.input("y", Y)
        out = plugin.cube(x, 2)
        changed = paddle.assign(y)
        plugin.cube_(changed)
        returned = plugin.plus_(changed, y)
        outs = [out, *gradients(session, out.mean(), [x]), returned, plugin.plus(changed, y)]
    expected = [2 * X**3, X**2 / 2, Y**3 + Y, Y**3 + 2 * Y]
    assert_close(session.fetch(outs, {"x": X, "y": Y}), expected, rtol=1e-5)


@pytest.mark.parametrize("full_graph", [True, False])
def test_equal_expressions_around_an_in_place_form_stay_apart(plugin, full_graph):
    def function(x):
        changed, kept = x * 2, x * 2
        before = changed + 1
        returned = plugin.cube_(changed)
        return before, changed + 1, kept, returned.exp() * 0 + changed

    outs = paddle.jit.to_static(function, full_graph=full_graph)(paddle.to_tensor(X / 4))
    expected = [X / 2 + 1, X**3 / 8 + 1, X / 2, X**3 / 8]
    assert_close([out.numpy() for out in outs], expected, rtol=1e-5)


def test_in_place_form_must_keep_the_shape(plugin, native_mode):
    session = Session(native_mode)
    with session.build():
        row, y = session.input("row", X[0]), session.input("y", Y)
        message = r"result is float32\[4, 3\], so it cannot overwrite x, which is float32\[3\]"
        with pytest.raises(ValueError, match=message):
            plugin.plus_(row, y)
        assert list(row.shape) == [3]


def test_in_place_form_has_a_gradient_in_dygraph(plugin):
    x = paddle.to_tensor(X, stop_gradient=False)
    y = x * 2
    assert plugin.cube_(y) is y
    y.sum().backward()
    assert_close([y.numpy(), x.grad.numpy()], [8 * X**3, 24 * X**2], rtol=1e-5)


def test_in_place_form_without_a_gradient_does_not_keep_the_old_one(plugin):
    x = paddle.to_tensor(X, stop_gradient=False)
    with pytest.raises(ValueError, match="plus_: x would keep the gradient of its old values"):
        plugin.plus_(x * 2, x)


@pytest.mark.parametrize("mode", ["pir", "old_ir"])
def test_graph_refuses_a_gradient_that_an_in_place_form_would_spoil(plugin, mode):
    session = Session(mode)
    with session.build():
        x, y = session.input("x", X, stop_gradient=False), paddle.assign(session.input("y", Y))
        with pytest.raises(RuntimeError, match=r"cube_: x needs a gradient.*use cube"):
            plugin.cube_(paddle.assign(x))
        loss = plugin.scaled_product(x, y).mean()
        plugin.cube_(y)
        with pytest.raises(RuntimeError, match="needs a tensor that cube_ then changes in place"):
            gradients(session, loss, [x])


def test_view_has_its_inputs_values_and_gradient(plugin, mode):
    session = Session(mode)
    with session.build():
        x = session.input("x", X, [-1, 3], stop_gradient=False)
        out = plugin.flat(x)
        outs = [out, *gradients(session, out.square().mean(), [x])]
    assert_close(session.fetch(outs, {"x": X}), [X.ravel(), X / 6])


def test_view_shares_memory_and_its_version_in_dygraph(plugin):
    x, weight = paddle.to_tensor(X), paddle.to_tensor(Y, stop_gradient=False)
    loss = (weight * x).sum()
    plugin.flat(x).scale_(2)
    assert_same([x.numpy()], [2 * X])
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_arguments_that_are_cpp_keywords(plugin, mode):
    session = Session(mode)
    with session.build():
        x, y = session.input("x", X), session.input("y", Y)
        outs = [plugin.keywords(x, y), plugin.keywords(class_=x, new=y, this=-1, operator=False)]
    assert_close(session.fetch(outs, {"x": X, "y": Y}), [2 * X + 3 * Y + 4, 2 * X - Y])


def everything(plugin):
    def function(x):
        doubled = x * 2
        # PIR may overwrite a dead tensor here, and must not take a view for one.
        out = plugin.cube(plugin.cube(plugin.flat(doubled), 0.5)).sum() + doubled.sum()
        shift = plugin.plus(plugin.plus(x.detach() * 3, x.detach()), plugin.filled([3], 0.25))
        plugin.cube_(shift, -1)
        left, _ = plugin.pieces(plugin.converted(x), [1, 2], 1)
        return out + left.sum(), shift, plugin.report(x, -math.inf, dtype="bool")[:3]

    return function


@pytest.mark.parametrize("full_graph", [True, False])
def test_to_static(plugin, full_graph):
    x = paddle.to_tensor(X / 4, stop_gradient=False)
    outs = paddle.jit.to_static(everything(plugin), full_graph=full_graph)(x)
    outs[0].backward()
    total = np.sum((X / 2) ** 9 / 8 + X / 2) + X[:, 0].sum() / 4
    expected = [total, -((X + 0.25) ** 3), [-math.inf, 0, 11], 9 * (X / 2) ** 8 / 4 + [3, 2, 2]]
    assert_close([tensor.numpy() for tensor in (*outs, x.grad)], expected, rtol=1e-5)


def test_bytecode_tracer_reads_a_tensor_attribute_at_every_call(plugin):
    traced = paddle.jit.to_static(lambda x, gain: plugin.cube(x + 1, gain), full_graph=False)
    for gain in (2.0, 3.0):
        result = traced(paddle.to_tensor(X), paddle.to_tensor(gain))
        assert_close([result.numpy()], [gain * (X + 1) ** 3], rtol=1e-5)


def test_saved_program_loads_in_a_new_process(plugin, tmp_path):
    function = everything(plugin)
    spec = [paddle.static.InputSpec([-1, 3])]
    with paddle.no_grad():
        paddle.jit.save(paddle.jit.to_static(function, spec, full_graph=True), str(tmp_path / "f"))
    script = (
        f"import sys; sys.path.append({str(Path(plugin.__file__).parent)!r});"
        "import _probe_ops, numpy, paddle;"
        "outs = paddle.jit.load('f')(paddle.full([7, 3], 0.3));"
        "numpy.savez('outs', *(out.numpy() for out in outs))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    expected = [out.numpy() for out in function(paddle.full([7, 3], 0.3))]
    assert_close(list(np.load(tmp_path / "outs.npz").values()), expected, rtol=1e-6)


def test_sharding_rule_is_found_by_the_ops_name_in_pir(plugin):
    rules = [
        _dispatch.schemas[f"pd_op.probe_{name}"].sharding for name in ("cube", "cube_", "bump_")
    ]
    assert rules == ["x(*i) -> out(*i)", "x(*i) -> out(*i)", None]


@pytest.mark.parametrize("namespace", ["probe_ops", "elsewhere"])
def test_own_infer_meta_that_would_never_run_is_refused(plugin, tmp_path, namespace):
    work = Path(plugin.__file__).parents[1]
    check_infer_meta(work, "probe")

    (tmp_path / "CMakeFiles").symlink_to(work / "CMakeFiles")
    (tmp_path / "out").mkdir()
    source = f"namespace {namespace} {{ void SplitInferMeta(int) {{}} }}"
    command = [*shlex.split(find_compiler()), "-shared", "-xc++", "-", "-o", "out/libprobe_ops.so"]
    subprocess.run(command, input=source, text=True, cwd=tmp_path, check=True)
    with pytest.raises(BuildError, match=rf"defines\n  {namespace}::SplitInferMeta\(int\)"):
        check_infer_meta(tmp_path, "probe")
