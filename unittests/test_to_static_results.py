"""Gradients of a call that has several results, of which a loss may use any."""

import itertools

import paddle
import pytest
from paddle import nn
from support.stand_in import Twins, assert_close, tensor

pytestmark = pytest.mark.filterwarnings("ignore")


class Heads(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)
        self.pooler, self.table = nn.Linear(8, 8), nn.Embedding(4, 8)

    def forward(self, x, ignored=None):
        hidden = self.body(x)
        # The derivative of the last is infinite.
        spread = (hidden - hidden.detach()).square().mean().sqrt()
        return hidden, self.pooler(hidden[:, 0]).tanh(), self.table(paddle.arange(3)), spread


@pytest.mark.parametrize("recompute", [False, True])
def test_only_the_weights_behind_the_used_results_get_gradients(recompute):
    twins = Twins(Heads, recompute=recompute)
    subsets = [each for n in (1, 2, 3) for each in itertools.combinations(range(3), n)]
    for length, used in enumerate(subsets, 3):
        twins.both(lambda model: model.clear_gradients(set_to_zero=False))
        twins.backward([[each[i] for i in used] for each in twins.call(tensor(2, length, 8))])
        assert (twins.converted.pooler.weight.grad is None) == (1 not in used)
    assert not any(each.not_traced for each in twins.reports)


def test_waiting_calls_use_their_own_results_and_a_weight_may_be_used_outside():
    twins = Twins(Heads)
    calls = [twins.call(tensor(2, 3, 8, seed=seed)) for seed in range(2)]
    pairs = zip(*calls, twins.models, strict=True)
    twins.backward([[a[0], b[2], model.pooler.bias * 2] for a, b, model in pairs])
    assert twins.converted.pooler.weight.grad is None


@pytest.mark.parametrize("place", [0, 1], ids=["behind an unused result", "never read"])
def test_no_gradient_reaches_what_made_an_argument_that_does_not_count(place):
    twins = Twins(Heads)
    for model in twins.models:
        before, arguments = nn.Linear(8, 8), [tensor(2, 3, 8), tensor(2, 3, 8)]
        arguments[place] = before(arguments[place])
        model(*arguments)[2].sum().backward()
        assert before.weight.grad is None
    assert_close(*twins.both(lambda model: [p.grad for p in model.parameters()]))


def test_the_gradient_of_a_result_is_whole_or_refused():
    twins = Twins(Heads)
    found, expected = twins.call(tensor(2, 3, 8))
    for ask in (
        found[0].retain_grads,
        lambda: found[0].register_hook(print),
        lambda: paddle.grad(found[0].sum() + found[1].sum(), found[0]),
    ):
        with pytest.raises(NotImplementedError, match="computes other results from this one"):
            ask()
    for results in (found, expected):
        results[1].retain_grads()
    twins.backward([found[:2], expected[:2]])
    assert_close(found[1].grad, expected[1].grad)
