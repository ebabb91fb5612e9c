"""Ops with `compute`, through Paddle. kernels/test_formula_kernels.py tests their arithmetic."""

import numpy as np
import paddle
import pytest
from support import reference
from support.amp import auto_cast
from support.modes import Session, cpu_only, needs_paddle3, randoms

from paddle_ext.testing import check_op
from paddle_ext_codegen.formula.shapes import output_shapes


def unit_length(x, weight, epsilon=1e-6):
    return x / np.sqrt((x * x).sum(-1, keepdims=True) + epsilon) * weight


def packed_swiglu(x):
    gate, value = np.split(x, 2, -1)
    return gate / (1 + np.exp(-gate)) * value


def awkward(row, this, at=2, signed=True):
    return (row * at if signed else abs(row * at)) + this, np.log(row).mean(-1, keepdims=True)


def leaves(*arrays, dtype="float32"):
    return [paddle.to_tensor(np.asarray(a, dtype), stop_gradient=False) for a in arrays]


def test_an_op_and_its_gradient_are_right_in_every_mode(plugin):
    x, weight = randoms(0, shapes=[(3, 2, 5), (5,)])
    done = check_op(plugin.unit_length, unit_length, x, weight, kwargs={"epsilon": 0.25})
    assert {"gradients", "tags"} <= set(done)


def test_several_outputs_and_names_that_cpp_has_taken(plugin):
    row, this = np.exp(randoms(1, shapes=[(3, 4)])[0]), np.array(0.5)
    check_op(plugin.awkward, awkward, row, this, kwargs={"at": -3, "signed": False})


def test_a_split_in_a_half_type(plugin):
    x = reference.stored(randoms(2, shapes=[(3, 38)])[0], "bfloat16")
    check_op(
        plugin.packed_swiglu, packed_swiglu, x, skip=["old_ir", "translated", "to_static", "save"]
    )


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ([(), ()], ()),
        ([(0, 4), (4,)], (0, 4)),
        ([(3, 0), ()], (3, 0)),
        ([(4,), (2, 1, 1)], (2, 1, 4)),
    ],
)
def test_empty_and_0d_tensors(plugin, shapes, expected):
    x, weight = leaves(*(np.full(shape, 2.0) for shape in shapes))
    out = plugin.unit_length(x, weight)
    assert tuple(out.shape) == expected
    gradients = paddle.grad([out], [x, weight], [paddle.ones_like(out)])
    assert [tuple(gradient.shape) for gradient in gradients] == shapes
    np.testing.assert_allclose(gradients[1].numpy().sum(), out.numpy().sum() / 2, rtol=1e-6)


@pytest.mark.parametrize(
    "name", ["unit_length", "packed_swiglu", "awkward", "residual", "add_l1_norm"]
)
def test_the_shape_rules_in_python_agree_with_the_compiled_op(plugin, name):
    op, random, outcomes = getattr(plugin, name), np.random.default_rng(0), set()
    formula = op._schema.formula
    for _ in range(200):
        shapes = {
            x: random.choice([0, 1, 1, 2, 2, 2, 3], random.integers(4)).tolist()
            for x in formula.inputs
        }
        inputs = [paddle.ones(shape) for shape in shapes.values()]
        try:
            expected = list(output_shapes(formula, shapes).values())
        except ValueError:
            outcomes.add("refused")
            with pytest.raises(ValueError, match=name):
                op(*inputs)
        else:
            outcomes.add("taken")
            assert [tuple(x.shape) for x in paddle.utils.flatten(op(*inputs))] == expected, shapes
    assert outcomes == {"refused", "taken"}


def test_strided_inputs_and_gradients(plugin):
    x, weight, out_grad = randoms(3, shapes=[(6, 4), (12,), (6, 4)])
    results = []
    for arrange in (lambda t: t, lambda t: paddle.to_tensor(t.numpy(), stop_gradient=False)):
        a, b, c = leaves(x, weight, out_grad)
        inputs = [arrange(a.T), arrange(b[::2])]
        out = plugin.unit_length(*inputs)
        results.append([out, *paddle.grad([out], inputs, [arrange(c.T)])])
    for strided, plain in zip(*results, strict=True):
        np.testing.assert_array_equal(strided.numpy(), plain.numpy())


@needs_paddle3("to_static")
@pytest.mark.parametrize("traced", [False, True])
def test_an_unused_output_brings_no_nan(plugin, traced):
    def first(row, this):
        return plugin.awkward(row, this)[0]

    row, this = leaves([[0.0, 1.0]], 1.0)
    function = paddle.jit.to_static(first, full_graph=True, backend=None) if traced else first
    function(row, this).sum().backward()
    assert row.grad.tolist() == [[2, 2]]


def test_a_second_derivative_raises(plugin):
    x, weight = leaves([1.0, 2.0], [3.0, 4.0])

    def differentiate_twice():
        (first,) = paddle.grad([plugin.unit_length(x, weight).sum()], [x], create_graph=True)
        paddle.grad([(first * x).sum()], [x])

    with pytest.raises(ValueError, match="unit_length has no second derivative"):
        differentiate_twice()


@pytest.mark.parametrize(
    ("dtypes", "weight_shape", "expected"),
    [
        (("bfloat16", "float32"), (4,), "float32"),
        (("bfloat16", "float16"), (4,), "float32"),
        (("float16", "float32"), (), "float16"),
    ],
)
def test_mixed_dtypes_are_promoted_as_paddle_does(plugin, dtypes, weight_shape, expected):
    values = randoms(4, dtypes, [(3, 4), weight_shape])
    x, weight = (
        paddle.to_tensor(reference.stored(*pair), stop_gradient=False)
        for pair in zip(values, dtypes, strict=True)
    )
    out = plugin.unit_length(x, weight)
    assert out.dtype == getattr(paddle, expected)
    np.testing.assert_allclose(reference.loaded(out.numpy()), unit_length(*values), rtol=1e-3)
    gradients = paddle.grad([out], [x, weight], [out.detach()])
    assert [gradient.dtype for gradient in gradients] == [x.dtype, weight.dtype]


@cpu_only("bfloat16 is the CPU's half type")
@needs_paddle3("auto_cast on the CPU")
def test_auto_cast_leaves_the_inputs_as_they_are(plugin):
    x, weight = leaves([1.0, 2.0], [3.0, 4.0])
    with auto_cast(level="O2", dtype="bfloat16"):
        out = plugin.unit_length(x, weight)
    assert out.tolist() == plugin.unit_length(x, weight).tolist()


@pytest.mark.parametrize(
    ("op", "shapes", "message"),
    [
        ("unit_length", [(2, 4), (3,)], r"last axis of shape\(weight\) = \[3\] must be 4 or 1"),
        ("unit_length", [(2, 4), (3, 4)], r"cannot broadcast shape\(x\) = \[2, 4\], shape\(weight"),
        ("unit_length", [(2, 1), (4,)], r"shape\(x\) = \[2, 1\] must be 4.*expand it"),
        ("packed_swiglu", [(2, 5)], "must be a multiple of 2"),
        ("packed_swiglu", [()], "must be a multiple of 2"),
        ("awkward", [(4,), (3, 4)], "same rows, but those of EOF"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(plugin, op, shapes, message):
    with pytest.raises(ValueError, match=message):
        getattr(plugin, op)(*map(paddle.ones, shapes))


@pytest.mark.parametrize("dtype", ["float64", "int32"])
def test_dtypes_that_do_not_mix_are_refused(plugin, dtype):
    with pytest.raises(TypeError, match=f"weight has dtype {dtype}, but x has float32"):
        plugin.unit_length(paddle.ones([2]), paddle.ones([2], dtype))


@needs_paddle3("PIR")
def test_unknown_sizes_are_inferred_where_they_can_be_and_checked_when_they_are_known(plugin):
    session = Session("pir")
    with session.build():
        x = session.input("x", np.ones((3, 4), "f"), [-1, -1])
        outs = [plugin.unit_length(x, paddle.ones([4])), plugin.packed_swiglu(x)]
        assert [out.shape for out in outs] == [[-1, 4], [-1, -1]]
    session.start(outs)
    assert [a.shape for a in session.fetch(outs, {"x": np.ones((3, 4), "f")})] == [(3, 4), (3, 2)]
    with pytest.raises((ValueError, RuntimeError), match="must be 6 or 1"):
        session.fetch(outs, {"x": np.ones((3, 6), "f")})
