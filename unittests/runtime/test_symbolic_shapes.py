"""What Paddle's own shape pass, with which CINN starts, finds out about the ops' results."""

import re

import paddle
import pytest
from support.modes import cpu_only, needs_paddle3
from support.norm_graphs import new_program

import paddle_ext
from paddle_ext import _ext_ops

pytestmark = [cpu_only("the test ops have no GPU kernel"), needs_paddle3("about PIR")]


def data(name, *shape, dtype="float32"):
    value = paddle.static.data(name, shape, dtype)
    value.stop_gradient = dtype != "float32"
    return value


def symbolic_shapes(program, *values):
    """With the symbols as a, b, c... in the order of their first appearance."""
    # The pass notes on each op the shape of its first result.
    readers = [paddle.assign(value).get_defining_op() for value in values]
    manager = paddle.pir.PassManager()
    paddle.base.libpaddle.pir.infer_symbolic_shape_pass(manager, program)
    manager.run(program)
    letters = {}

    def letter(symbol):
        return letters.setdefault(symbol[0], chr(ord("a") + len(letters)))

    noted = (re.match(r"shape\[(.*?)\]", op.attrs()["sym_shape_str"])[1] for op in readers)
    return [re.sub(r"S\d+", letter, shape) for shape in noted]


@pytest.mark.parametrize("norm", [paddle_ext.rms_norm, paddle_ext.layer_norm])
def test_a_norm_and_its_gradients_keep_the_symbols(norm):
    with new_program() as program:
        x, scale = data("x", -1, -1, 8), data("scale", -1)
        out = norm(x, scale)
        grads = paddle.autograd.ir_backward.grad(out, [x, scale], [paddle.ones_like(x)])
        shapes = symbolic_shapes(program, x, scale, out, *grads)
    assert shapes == ["a, b, 8", "c", "a, b, 8", "a, b, 8", "c"]


def test_an_expression_is_kept_too():
    with new_program() as program:
        x = paddle.concat([data("x", -1, 8), data("y", -1, 8)])
        assert symbolic_shapes(program, x, paddle_ext.rms_norm(x)) == ["Add(a, b), 8"] * 2


def test_rules_move_symbols_and_arithmetic_gets_new_ones(plugin):
    with new_program() as program:
        x, y = data("x", -1, -1, -1), data("y", -1, 1)
        shapes = symbolic_shapes(program, x, y, *plugin.shapes(x, y, axis=1, keep=True))
    assert shapes == ["a, b, c", "d, 1", "a, e, c", "a, 1, c", "f, g", "1, 1"]


def test_a_broadcast_of_one_symbol_is_that_symbol(plugin):
    with new_program() as program:
        x = data("x", -1, -1)
        assert symbolic_shapes(program, x, plugin.shapes(x, x.tanh()).spread) == ["a, b"] * 2


def test_lists_keep_each_tensors_symbols(plugin):
    with new_program() as program:
        xs = [data("x", -1, 3), data("y", 0, -1)]
        outs, total = plugin.exp_each(xs)
        assert symbolic_shapes(program, *xs, *outs, total) == ["a, 3", "0, b"] * 2 + [""]


def test_paddles_copying_function_and_invoke_keep_symbols(plugin):
    with new_program() as program:
        x = data("x", -1, -1)
        out = plugin.cube(plugin.converted(x))
        (grad,) = paddle.autograd.ir_backward.grad(out, [x], [paddle.ones_like(x)])
        assert symbolic_shapes(program, x, out, grad) == ["a, b"] * 3


def test_a_function_that_changes_a_size_never_keeps_its_symbol(plugin):
    with new_program() as program:
        x = data("x", -1, 4)
        gathered = _ext_ops.all_gather(x, 0, 0, 2)  # whose function leaves an unknown size alone
        shapes = symbolic_shapes(program, x, gathered, plugin.joined([x, x]))
    assert shapes == ["a, 4", "b, 4", "c, 4"]


def test_an_in_place_result_has_its_inputs_symbols(plugin):
    with new_program() as program, paddle.no_grad():
        x = data("x", -1, -1)
        x.stop_gradient = True
        plugin.plus_(x, x)
        plugin.bump_(x)
        results = [op.result(0) for op in program.global_block().ops]
        assert symbolic_shapes(program, *results) == ["a, b"] * 3


def test_paddle_finds_the_interface(capfd):
    with new_program() as program:
        mask = data("mask", -1, -1, dtype="uint8")
        bits = _ext_ops.pack_mask(mask)
        shapes = symbolic_shapes(program, mask, bits, _ext_ops.unpack_mask(bits, mask))
    assert shapes == ["a, b", "c", "a, b"]
    assert "InferSymbolicShapeInterface" not in capfd.readouterr().err


def test_a_formula_and_its_gradient_keep_the_symbols(plugin):
    with new_program() as program:
        x = data("x", -1, -1)
        out = plugin.unit_length(x, data("weight", 1))
        (grad,) = paddle.autograd.ir_backward.grad(out, [x], [paddle.ones_like(x)])
        shapes = symbolic_shapes(program, x, out, grad, plugin.packed_swiglu(x))
    assert shapes == ["a, b", "a, b", "a, b", "a, c"]
