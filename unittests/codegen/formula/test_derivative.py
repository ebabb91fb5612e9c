"""A formula's values and gradients, against Python's reading of it and finite differences."""

import numpy as np
import pytest
from support.random_formulas import random_formula, run_as_python

from paddle_ext_codegen.formula.evaluate import evaluate, gradients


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
