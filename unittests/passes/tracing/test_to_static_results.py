"""Gradients of a call that has several results, of which a loss may use any."""

import itertools
import subprocess
import sys
from contextlib import nullcontext

import paddle
import pytest
from paddle import nn
from support import cinn
from support.stand_in import Twins, assert_close, tensor

import paddle_ext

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


class Routed(nn.Layer):
    def __init__(self):
        super().__init__()
        self.expert, self.router = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        scores = self.router(x)
        choice = nn.functional.one_hot(scores.argmax(-1), 8) + paddle.ones_like(scores)
        whole = self.expert(x).astype("int64").astype("float32")  # which does pass one on
        return whole * choice + x[0].expand_as(scores), choice, scores


def test_no_gradient_passes_through_an_index_or_a_shape():
    twins = Twins(Routed, recompute=False)
    twins.backward([each[:2] for each in twins.call(tensor(3, 8))])
    assert twins.converted.router.weight.grad is None
    twins.step(tensor(3, 8))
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


def test_paddle_grad_takes_any_of_the_leaves():
    found = []
    for model in Twins(Heads).models:
        x = tensor(2, 3, 8)
        x.stop_gradient = False
        wanted = [x, model.pooler.bias, model.table.weight]
        found.append(paddle.grad(model(x)[1].square().sum(), wanted, allow_unused=True))
    assert_close(*found)
    assert found[0][2] is None


def test_a_hook_behind_an_unused_result_is_not_called():
    twins = Twins(Heads)
    for hooked in (False, True):
        if hooked:
            twins.both(lambda model: model.pooler.weight.register_hook(lambda g: g * 2))
        twins.backward([each[:1] for each in twins.call(tensor(2, 3, 8))])
    twins.backward([each[:2] for each in twins.call(tensor(2, 3, 8))])
    assert "has a hook" in twins.reports[-1].not_traced


def test_a_sparse_embedding_keeps_its_sparse_gradient():
    for model in Twins(
        lambda: nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.LayerNorm(4))
    ).models:
        model(paddle.arange(3)).square().sum().backward()
        assert model[0].weight.grad.is_selected_rows()


class Head(nn.Layer):
    """Paddle would compute the loss and the sum in the memory of the logits."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 6)

    def forward(self, x, labels):
        logits, other = self.linear(x), self.linear(-x)
        loss = nn.functional.cross_entropy(logits.reshape([-1, 6]), labels.flatten())
        count = (labels > 0).astype("float32").sum()
        if count > 0:
            loss = loss / count
        return loss, logits, other + x.sum(), other


def batch(length):
    return tensor(2, length, 4), paddle.full([2, length], length % 3, "int64")


def test_a_result_that_the_model_reads_again_is_not_overwritten(tmp_path):
    twins = Twins(Head, recompute=False)
    for length in range(2, 9):
        twins.step(*batch(length))
    assert twins.converted.forward.get_traced_count() == 2
    assert not twins.reports[-1].not_traced
    paddle.jit.save(twins.converted, path := str(tmp_path / "model"))
    (loaded := paddle.jit.load(path)).train()
    assert_close(list(loaded(*batch(8))), list(twins.eager(*batch(8))))


class Wide(nn.Layer):
    """Its weights are large enough to be added to their `grad` during the backward pass."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(512, 512), nn.Linear(512, 512)
        self.shift = self.create_parameter([512, 512])

    def forward(self, x):
        return self.second(self.first(x).tanh()) @ (self.first.weight + self.shift) / 16


def clears(**options):
    return lambda model: model.clear_gradients(**options)


@pytest.mark.parametrize(
    "between",
    [
        lambda model: None,
        clears(set_to_zero=True),
        clears(set_to_zero=False),
        lambda model: model.second.weight.register_hook(lambda g: g.clip(-0.1, 0.1)),
        lambda model: paddle.grad(model(tensor(2, 512)).sum(), model.parameters()),
    ],
    ids=["nothing", "zeroed", "dropped", "a hook", "paddle.grad"],
)
def test_large_gradients_accumulate_as_in_eager_mode(between):
    twins = Twins(Wide, recompute=False)
    for _ in range(3):
        calls = [twins.call(tensor(2, 512, seed=seed)) for seed in range(2)]
        pairs = zip(*calls, twins.models, strict=True)
        twins.backward([[a, b, model.second.weight / 8] for a, b, model in pairs])
        twins.both(between)


class Summed(Wide):
    def forward(self, x):
        return self.first(x).tanh() @ paddle.add_n([self.first.weight, self.shift]) / 16


@pytest.mark.parametrize(("build", "mode"), [(Summed, nullcontext), (Wide, cinn.imitated)])
def test_a_large_gradient_that_is_also_a_term_of_another(build, mode):
    with mode():
        Twins(build, recompute=False).step(tensor(2, 512))


@pytest.mark.parametrize(
    ("optimizer", "copies"),
    [("None", 2), ("paddle_ext.DistributedFusedAdamW(parameters=params)", 4)],
)
def test_a_backward_pass_holds_no_second_copy_of_the_gradients(optimizer, copies):
    code = f"""
import paddle, paddle_ext
layers = [paddle.nn.Linear(1024, 1024) for _ in range(16)]
model = paddle_ext.to_static(paddle.nn.Sequential(*layers))
params = model.parameters()
optimizer = {optimizer}
paddle.base.core.host_memory_stat_reset_peak_value("Allocated", 0)
for _ in range(2):
    model(paddle.ones([1, 1024])).sum().backward()
print(paddle.base.core.host_memory_stat_peak_value("Allocated", 0) >> 22)
"""
    weights = int(subprocess.check_output([sys.executable, "-c", code], timeout=200))
    assert 16 * copies <= weights < 16 * copies + 8


@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_dropped_gradient_that_the_user_keeps_is_not_overwritten(steps_before):
    twins = Twins(Wide, recompute=False)
    optimizers = [
        paddle_ext.DistributedFusedAdamW(0.0, parameters=model.parameters())
        for model in twins.models
    ]
    kept = []
    for turn in range(steps_before + 2):
        twins.backward(twins.call(tensor(2, 512, seed=turn)))
        kept.append([model.shift.grad.detach() for model in twins.models])
        for optimizer in optimizers:
            if turn < steps_before:
                optimizer.step()
            optimizer.clear_grad(set_to_zero=False)
    for ours, eager in kept:
        assert_close(ours, eager)
