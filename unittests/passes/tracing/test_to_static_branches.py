"""Branches and loops on a tensor's values give eager mode's results and gradients."""

import paddle
import pytest
from paddle import nn
from support.stand_in import Twins, assert_close, tensor

pytestmark = pytest.mark.filterwarnings("ignore")


class Small(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function, self.spare = function, nn.Linear(8, 8)

    def forward(self, x):
        return self.function(self, x)


def skips(model, x):
    if x.abs().sum() < 0:
        x = model.spare(x)
    return x


def discards(model, x):
    extra = model.spare(x)
    return x + extra if x.abs().sum() < 0 else x * 2


def only_measures(model, x):
    extra = model.spare(x)
    return x + extra if x.abs().sum() < 0 else x + paddle.zeros_like(extra) * extra.argmax()


def guards_against_nan(model, x):
    y = model.spare(x)
    if y.sum().isnan():
        y = paddle.zeros([2, 8])
    return y


def chooses(model, x):
    y = model.spare(x)
    return (y if x.abs().sum() > 0 else x).square() + y


def passes_on(model, x):
    y = model.spare(x)
    return (y * y if x.abs().sum() < 0 else y) * y


def detaches(model, x):
    y = model.spare(x)
    return y * 3 if x.abs().sum() > 0 else y.detach() * 2


def skips_a_root(model, x):
    y = model.spare(x)
    root = y.sqrt()
    return root * 2 if x.abs().sum() < 0 else y * 2


def never_loops(model, x):
    y, count = model.spare(x), x.abs().sum()
    while count < 0:
        y, count = x, count + 1
    return y


def branches_twice(model, x):
    x = model.spare(x)
    if x.sum() < 1e9:
        inner = x.tanh()
        y = inner * inner if x.sum() < 1e9 else inner * 3
    else:
        y = x * 2
    return y


def reads_a_result_of_its_branch(model, x):
    x = model.spare(x)
    if x.sum() < 1e9:
        y = x.tanh()
        z = y * y
    else:
        y, z = x * 2, x * 3
    return y + z


def measures_outside_its_branch(model, x):
    x = model.spare(x)
    y = x.sin() if x.sum() < 1e9 else x.cos()
    return y + x  # whose gradient needs only the shape of x


def has_an_unused_result(model, x):
    y = model.spare(x)
    if x.abs().sum() > 0:
        used, _unused = y * 2, y.sqrt()
    else:
        used, _unused = y * 3, y.log()
    return used


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (skips, "whether some weights are used"),
        (discards, "which tensors get a gradient"),
        (only_measures, "gradient"),
        (guards_against_nan, "gradient"),
        (chooses, "gradient"),
        (detaches, "gradient"),
        (skips_a_root, "which tensors get a gradient"),
        (never_loops, "through a loop"),
        (branches_twice, "lose the gradient"),
        (reads_a_result_of_its_branch, "lose the gradient"),
        (has_an_unused_result, "lose the gradient"),
    ],
)
def test_one_whose_gradients_would_differ_runs_in_eager_mode(function, reason):
    with pytest.warns(UserWarning, match=f"in eager mode.*{reason}"):
        Twins(lambda: Small(function), recompute=False).step(tensor(2, 8))


def halves_its_argument(model, x):
    y = x / 2 if x.mean() > 0 else x
    return (y + 1).tanh() * model.spare(x)


def gives_one_tensor_twice(model, x):
    if x.mean() > 0:
        y, z = x * 3, x * 4
    else:
        y = z = x * 2
    return (y + 1).tanh() * model.spare(z)


def loops_over_its_argument(model, x):
    y, left = x, x.mean()
    while left > 0:
        y, left = y / 2, left - 0.3
    return (y + 1).tanh() * model.spare(x)


def same(x):
    return x


def loops_without_a_change(model, x):
    last, state, left = x * 2, x + 1, x.mean()
    while left > 0:
        last, state, left = state, same(state), left - 0.3
    return (last + 1).tanh() * model.spare(state)


def loops_with_its_own_variables(model, x):
    last, state, left = x * 2, x + 1, x.mean()
    while left > 0:
        inner = left
        while inner > 0:
            half = inner / 2
            last, state, inner = state, same(state), half - 0.3
        left = left - 0.3
    return (last + 1).tanh() * model.spare(state)


def keeps_its_condition(model, x):
    y, again = x * 2, x.abs().sum() < 0
    while again:
        y, again = y + 1, same(again)
    return model.spare(y)


def writes_through_its_result(model, x):
    base = x * 2
    y = base * 5 if x.mean() > 0 else base
    y[0] = 1
    return model.spare(base) * y


@pytest.mark.parametrize(
    "function",
    [
        measures_outside_its_branch,
        passes_on,
        halves_its_argument,
        gives_one_tensor_twice,
        loops_over_its_argument,
        loops_without_a_change,
        loops_with_its_own_variables,
        keeps_its_condition,
        writes_through_its_result,
    ],
)
def test_it_is_traced_and_overwrites_nothing_on_the_way_not_yet_taken(function):
    pair = Twins(lambda: Small(function), recompute=False)
    for sign in (1, -1):
        pair.step(x := tensor(2, 8).abs() * sign)
        assert_close(x, tensor(2, 8).abs() * sign)
    assert [each.not_traced for each in pair.reports] == [None]
