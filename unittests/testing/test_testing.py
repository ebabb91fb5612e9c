"""paddle_ext.testing passes what is right, and names what is wrong."""

import numpy as np
import paddle
import pytest
from support import reference

from paddle_ext import _ext_ops
from paddle_ext.testing import CHECKS, check_op

X, Y = np.random.default_rng(0).standard_normal((2, 4, 3))
FAST = ["to_static", "save"]


def product(x, y=None, factor=2.0):
    return factor * x * (1 if y is None else y)


def test_right_op_passes_every_check(plugin):
    done = check_op(plugin.scaled_product, product, X, Y, kwargs={"factor": 3.0})
    assert set(CHECKS) - set(done) == {"second_gradients", "random"}


def test_lists_and_named_results(plugin):
    def exp_each(xs):
        return [np.exp(x) for x in xs], sum(np.exp(x).sum() for x in xs)

    inputs = [X.astype("f"), Y[0].astype("f")]
    assert "gradients" in check_op(plugin.exp_each, exp_each, inputs, skip=["save"])


def test_in_place_op_has_no_gradient_to_check(plugin):
    assert "gradients" not in check_op(plugin.bump_, lambda x: x + 1, X, skip=FAST)


def test_bfloat16_is_given_as_uint16():
    check_op(paddle.assign, lambda x: x, reference.stored(X, "bfloat16"), skip=FAST)


def test_wrong_element_is_located_in_every_mode(plugin):
    def one_off(x):
        return 2 * x + 1e-7 * (x == X[2, 1])

    message = (
        r"scaled_product fails the check of values\n"
        r"  in pir, old_ir, translated, dygraph, to_static: output differs in 1 of 12 .*\[2, 1\]"
    )
    with pytest.raises(AssertionError, match=message):
        check_op(plugin.scaled_product, one_off, X)


def test_fault_of_one_mode_names_only_that_mode(plugin):
    def op(x):
        return plugin.scaled_product(x, factor=3 if paddle.in_dynamic_mode() else 2)

    with pytest.raises(AssertionError, match=r"values\n  in dygraph: output differs[^\n]*$"):
        check_op(op, product, X, skip=FAST)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (
            "shape",
            r"values\n  in pir: InferMeta gives output the shape \[7, 3\], expected \[8, 3\].*$",
        ),
        ("dtype", "InferMeta gives the output out the dtype float32, but the kernel allocates"),
        ("resize", r"in pir, .*: output has shape \[24\], expected \[8, 3\]"),
        ("unknown", r"unknown_dims\n.* x \[-1, 3\]: .*(shape \[1, 3\], expected \[8, 3\])"),
        ("refusal", r"unknown_dims\n  in pir, old_ir: given the shapes x \[-1, 3\]: .*no rows"),
        ("input", r"in dygraph: after the call, the input x differs in 1 of 12"),
        ("gradient", r"of gradients\n  in pir, old_ir, translated, dygraph: the gradient for x"),
    ],
)
def test_planted_fault_is_found(plugin, fault, message):
    with pytest.raises(AssertionError, match=message):
        check_op(plugin.twice, lambda x, _: np.concatenate([x, x]), X, fault, skip=FAST)


def test_without_a_fault_the_same_op_passes(plugin):
    check_op(plugin.twice, lambda x, _: np.concatenate([x, x]), X, "", skip=FAST)


def test_wrong_gradient_at_the_end_of_a_large_input_is_found(plugin):
    x = np.random.default_rng(0).standard_normal((700, 3))
    with pytest.raises(AssertionError, match=r"differs in 1 of 2100 .* at \[699, 2\]"):
        check_op(plugin.twice, lambda x, _: np.concatenate([x, x]), x, "gradient", skip=FAST)


def test_op_that_remembers_its_batch_size_fails_once_loaded(plugin):
    with pytest.raises(AssertionError, match=r"of save\n  in a new process: output differs"):
        check_op(plugin.twice, lambda x, _: np.concatenate([x, x]), X, "batch", skip=["to_static"])


def test_input_that_is_left_out_of_the_batch_is_explained():
    with pytest.raises(AssertionError, match=r"twice the rows of x .* in `batched`"):
        check_op(
            lambda x, y: x * y.unsqueeze(1),
            lambda x, y: x * y[:, None],
            X,
            Y[:, 0],
            skip=["to_static", "gradients", "unknown_dims"],
        )


def test_double_backward_is_checked_where_there_is_one(plugin):
    done = check_op(plugin.exp_times, lambda x, y: np.exp(x) * y, X, Y, skip=FAST)
    assert "second_gradients" in done


def test_gradient_that_is_wrong_only_when_another_is_unwanted_is_found(plugin):
    def op(x, y):
        doubled = 2 * x - x.detach() if y.stop_gradient and not x.stop_gradient else x
        return plugin.scaled_product(doubled, y)

    with pytest.raises(AssertionError, match="in dygraph: the gradient for x alone differs"):
        check_op(op, product, X, Y, skip=["pir", "old_ir", "translated", *FAST])


def test_wrong_second_gradient_is_found():
    def cube(x):
        """Its value and its slope are those of x**3, and its curvature is not."""
        frozen = x.detach()
        return frozen**3 + 3 * frozen**2 * (x - frozen) + paddle.square(x - frozen)

    others = ["pir", "old_ir", "translated", *FAST]
    with pytest.raises(AssertionError, match=r"second_gradients\n.* second gradient for x differs"):
        check_op(cube, lambda x: x**3, X, skip=others)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ([X], {"skip": ["pri"]}, ValueError, r"cannot skip \['pri'\]; the checks are pir, "),
        ([X], {"skip": "save"}, TypeError, "a list of names"),
        ([X], {"skip": CHECKS}, ValueError, "no mode"),
        ([X], {"batched": ["z"]}, ValueError, "batched names 'z'.* the inputs are x"),
        ([1.0], {}, TypeError, "no argument is a NumPy array"),
        ([paddle.ones([1])], {}, TypeError, "x must be a NumPy array"),
    ],
)
def test_bad_arguments(plugin, arguments, options, error, message):
    with pytest.raises(error, match=message):
        check_op(plugin.scaled_product, product, *arguments, **options)


def test_in_place_form_is_saved(plugin):
    skip = ["gradients", "unknown_dims"]
    assert "save" in check_op(plugin.cube_, lambda x: x**3, X.astype("f"), skip=skip)


def test_in_place_form_without_a_backward_has_no_gradient_to_check(plugin):
    arrays, skip = (X.astype("f"), Y.astype("f")), [*FAST, "unknown_dims"]
    assert "gradients" not in check_op(plugin.plus_, np.add, *arrays, skip=skip)


def test_complex_results_have_a_tolerance_and_both_parts_count(plugin):
    x, skip = X.astype("f"), [name for name in CHECKS if name != "dygraph"]
    check_op(plugin.imaginary, lambda a: a * 1j * (1 + 1e-9), x, skip=skip)
    with pytest.raises(AssertionError, match="differs in 12 of 12"):
        check_op(plugin.imaginary, lambda a: a * 1.001j, x, skip=skip)
    with pytest.raises(AssertionError, match="differs in 12 of 12"):
        check_op(paddle.assign, lambda a: a + 1j, x, skip=skip)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (
            "past",
            "twice: the kernel writes out of bounds, up to 8 bytes past the end of the output",
        ),
        ("before", "up to 8 bytes before the start of the output out, which has 192 bytes"),
        ("add past", "out of bounds, up to 8 bytes past the end of the output out"),
        ("gap", r"twice leaves 1 of the 24 elements of out unwritten, first at \[7, 2\]"),
        ("add", "twice leaves 24 of the 24 elements of out unwritten"),
        ("gradient past", "twice_grad: the kernel writes out of bounds, .* output x_grad"),
        ("gradient gap", "twice_grad leaves 1 of the 12 elements of x_grad unwritten"),
    ],
)
def test_misuse_of_memory_is_found(plugin, fault, message):
    with pytest.raises(AssertionError, match=f"(?s)check of memory\n  in dygraph: .*{message}"):
        check_op(plugin.twice, lambda x, _: np.concatenate([x, x]), X, fault, skip=FAST)


def test_overrun_in_place_is_found_before_it_can_corrupt_memory(plugin):
    survived = []

    def op(x):
        result = plugin.overrun_(x)
        survived.append(paddle.in_dynamic_mode())
        return result

    with pytest.raises(AssertionError, match=r"(?s)memory\n.*past the end of the output x_out"):
        check_op(op, lambda x: x, X)
    assert survived == [False]  # one program was built, and every run raised


def test_values_that_equal_the_fill_are_not_taken_for_unwritten():
    x = np.arange(256, dtype="uint8")
    assert "memory" in check_op(_ext_ops.snapshot, lambda x: x, x, skip=[*FAST, "unknown_dims"])


def test_size_that_depends_on_the_data(plugin):
    assert {"gradients", "save"} <= set(check_op(plugin.above_zero, lambda x: x[x > 0], X))
    check_op(plugin.above_zero, lambda x: x[x > 0], -np.abs(X), skip=FAST)


def test_random_op_needs_drawn_and_paddles_generator(plugin):
    zeros = np.zeros(3, "f")
    with pytest.raises(AssertionError, match="give the reference a parameter named drawn"):
        check_op(plugin.noisy, lambda x: x + 0.5, zeros, skip=FAST)
    with pytest.raises(AssertionError, match=r"random\n.*paddle.seed does not repeat"):
        check_op(plugin.noisy, lambda x, drawn: x + drawn, zeros, skip=FAST)
    with pytest.raises(AssertionError, match=r"random\n.*every call gives the same results"):
        check_op(plugin.noisy, lambda x, _, drawn: x + drawn, zeros, True, skip=FAST)


def test_gradient_of_other_draws_is_found_and_the_generator_is_left_alone():
    def op(x):
        other = x * paddle.rand(x.shape, x.dtype)
        return (x * paddle.rand(x.shape, x.dtype)).detach() + (other - other.detach())

    paddle.seed(5)
    expected = paddle.rand([3]).numpy()
    paddle.seed(5)
    with pytest.raises(AssertionError, match="the gradient for x differs"):
        check_op(op, lambda x, drawn: x * drawn / X, X, skip=["pir", "old_ir", "translated", *FAST])
    np.testing.assert_array_equal(paddle.rand([3]), expected)
