"""`check_op` with no reference, for an op that has a formula."""

import numpy as np
import pytest

import paddle_ext
from paddle_ext.testing import CHECKS, check_op

X = np.random.default_rng(0).uniform(0.5, 2, (3, 4))
SKIP = [name for name in CHECKS if name not in ("dygraph", "gradients")]


def test_arguments_are_bound_as_the_op_binds_them(plugin):
    assert "gradients" in check_op(plugin.unit_length, X, X[0], 0.1, skip=SKIP)
    assert "gradients" in check_op(plugin.unit_length, kwargs={"weight": X[0], "x": X}, skip=SKIP)
    assert "gradients" in check_op(plugin.awkward, X, X[:, :1], 3, False, skip=SKIP)


def test_a_kernel_that_differs_from_the_formula_fails(plugin):
    def swapped(x):
        return plugin.packed_swiglu(x.roll(2, -1))

    swapped._schema = plugin.packed_swiglu._schema
    with pytest.raises(AssertionError, match="fails the check of values"):
        check_op(swapped, X, skip=SKIP)


def test_any_other_op_needs_a_reference():
    with pytest.raises(TypeError, match="rms_norm is not an op with a formula, so give its"):
        check_op(paddle_ext.rms_norm, X)
