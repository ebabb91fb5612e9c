"""The collectives through paddle_ext.testing, on ranks whose tensors differ."""

import pytest
from support import collectives as expected
from support.modes import randoms
from support.ranks import RANK, SIZE

from paddle_ext import collectives
from paddle_ext.testing import check_op

pytestmark = pytest.mark.ranks(2)

(X,) = randoms(2, shapes=[(4, 6)])


def of_all_ranks(x):
    """Given this rank's multiple of X."""
    return [x / (1 + RANK) * (1 + rank) for rank in range(SIZE)]


@pytest.mark.parametrize(
    ("collective", "arguments", "model"),
    [
        (collectives.all_reduce, [], lambda xs: expected.all_reduce(xs, "sum")),
        (collectives.all_reduced, [collectives.ReduceOp.AVG], lambda xs: sum(xs) / SIZE),
        (collectives.reduce_scatter, [1], lambda xs: expected.reduce_scatter(xs, RANK, 1, "sum")),
        (collectives.all_gather, [-1], lambda xs: expected.all_gather(xs, -1)),
        (collectives.all_to_all, [0, 1], lambda xs: expected.all_to_all(xs, RANK, 0, 1)),
    ],
    ids=["all_reduce", "all_reduced", "reduce_scatter", "all_gather", "all_to_all"],
)
def test_values(collective, arguments, model):
    """A gradient here depends on the other ranks' losses: see test_collective_graphs.py."""

    def reference(x, *_):
        return model(of_all_ranks(x))

    check_op(collective, reference, (1 + RANK) * X, *arguments, skip=["gradients", "save"])


def test_gradient_of_a_sum_of_equal_tensors():
    assert "gradients" in check_op(collectives.all_reduced, lambda x: SIZE * x, X, skip=["save"])
