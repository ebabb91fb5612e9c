"""A formula's values and gradients, against Python's reading of it and finite differences."""

import numpy as np
import paddle
import pytest
from support.random_formulas import random_formula, run_as_python

from paddle_ext import _paddle
from paddle_ext_codegen.formula.derivative import derivative
from paddle_ext_codegen.formula.evaluate import evaluate, gradients
from paddle_ext_codegen.formula.parser import parse

INF, NAN = np.inf, np.nan


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_random_formulas_match_numpy_and_finite_differences(first):
    for seed in range(first, first + 100):
        case, rng = random_formula(seed, steps=3 + seed % 8), np.random.default_rng(seed + 1000)
        formula, arguments = case.parsed(), case.arguments(seed)
        expected = run_as_python(case.text, arguments, case.outputs)
        for name, value in evaluate(formula, arguments).items():
            np.testing.assert_allclose(
                value, expected[name], 1e-10, 1e-12, err_msg=case.text, strict=True
            )
        seeds = {f"{name}_grad": rng.normal(size=np.shape(v)) for name, v in expected.items()}
        for name, gradient in gradients(formula, arguments | seeds).items():
            assert gradient.shape == arguments[name].shape
            step, losses = 1e-6 * rng.normal(size=gradient.shape), []
            for moved in (arguments[name] + step, arguments[name] - step):
                results = run_as_python(case.text, arguments | {name: moved}, case.outputs)
                losses.append(sum((v * seeds[f"{n}_grad"]).sum() for n, v in results.items()))
            change = pytest.approx((losses[0] - losses[1]) / 2, rel=1e-5, abs=1e-12)
            assert (gradient * step).sum() == change, f"{name} of seed {seed}:\n{case.text}"


def gradient(text, **arguments):
    """Of the sum of `out`, for each array."""
    formula = parse(text, list(arguments), {}, ["out"])
    seed = np.ones_like(evaluate(formula, arguments)["out"])
    return [*gradients(formula, arguments | {"out_grad": seed}).values()]


@pytest.mark.parametrize(
    ("text", "x", "expected"),
    [
        ("out = where(x > 0, log(x), 3 * x)", [0, -1, 2], [3, 3, 0.5]),
        ("out = where(x > 0, exp(sqrt(log1p(1 / x)) * 0), x)", [0, -0.5], [1, 1]),
        ("r = sqrt(x)\nout = where(x > 1, r, 0) + where(x > 3, r, 0)", [0, -1, 4], [0, 0, 0.5]),
        ("out = where(x < 9, where(x > 0, log(x), 0), exp(x) * 0)", [0, 1], [0, 1]),
        ("out = where(x > 20, x, log1p(exp(x)))", [1e4, 0], [1, 0.5]),
        ("n = sqrt(sum(x * x))\nout = where(n > 0, x / n, 0)", [0, 0], [0, 0]),
        ("out = where(x != 0, x / sqrt(sum(x * x)), x)", [0, 0], [1, 1]),
        ("out = x / maximum(sqrt(sum(x * x)), 0.5)", [0, 0], [2, 2]),
        ("out = x * rsqrt(sum(x * x) + 1e-300)", [0, 0], [1e150, 1e150]),
        ("out = amax(sqrt(x))", [0, 4], [0, 0.25]),
        ("a, _ = split(log(x))\nout = a", [2, 0], [0.5, 0]),
        ("a, b = split(log(x))\nout = where(a > b, a, 1)", [2, 0, 0, 1], [0.5, 0, 0, 0]),
        ("out = where(concat(x, x) > 0, concat(log(x), sqrt(x)), 0)", [0, 1], [0, 1.5]),
        ("out = sigmoid(x) + tanh(x) + erf(x)", [-1e300, 1e300, INF, -INF], [0, 0, 0, 0]),
        ("out = sum(x + mean(x))", [1, 2, 3], [2, 2, 2]),
    ],
)
def test_gradient_at_an_edge(text, x, expected):
    np.testing.assert_allclose(gradient(text, x=np.array(x, float))[0], expected, equal_nan=False)


@pytest.mark.skipif(not _paddle.SHARES_TIES, reason="older versions break ties in other ways")
@pytest.mark.parametrize(
    ("text", "function", "arrays"),
    [
        ("maximum(x, y)", paddle.maximum, ([1, NAN, 1, INF, 2], [1, 1, NAN, INF, 1])),
        ("minimum(x, y)", paddle.minimum, ([[1, 2], [1, 3]], [1, 2])),
        ("amax(x)", lambda x: x.amax(-1), ([[1, 1, 0], [NAN, 1, 0], [-INF] * 3],)),
        ("abs(x)", paddle.abs, ([0, -2, 3, NAN],)),
        ("x ** y", paddle.pow, ([0, 0, 0, 0, -2], [0, 1, 2, 0.5, 2])),
        ("0 ** x", lambda x: 0.0**x, ([0, 1, -1],)),
        *((f"x ** {p}", lambda x, p=p: x**p, ([0, 2],)) for p in (0, 1, 2, 3, 4, 5, 0.5, -1, -0.5)),
    ],
)
def test_ties_and_zeros_are_treated_as_paddle_treats_them(text, function, arrays):
    tensors = [paddle.to_tensor(x, "float64", stop_gradient=False) for x in arrays]
    found = gradient(f"out = {text}", **{n: x.numpy() for n, x in zip("xy", tensors, strict=False)})
    for ours, theirs in zip(found, paddle.grad(function(*tensors).sum(), tensors), strict=True):
        np.testing.assert_allclose(ours, theirs.numpy())


def test_a_formula_with_no_branch_has_no_guard_and_reuses_its_steps():
    backward = derivative(parse("out = x * sigmoid(x) * y", "xy", {}, ["out"]))
    ops = [each.op for each in backward.nodes if each.args]
    assert (ops.count("sigmoid"), ops.count("where")) == (1, 0)
    assert len(ops) <= 10
