"""What a training loop may do between a call and its backward pass."""

import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from support.stand_in import Twins, assert_close, loss_of, tensor

import paddle_ext

pytestmark = pytest.mark.filterwarnings("ignore")


class Net(nn.Layer):
    def __init__(self, width=4):
        super().__init__()
        self.first, self.second = nn.Linear(width, width), nn.Linear(width, width)
        self.offset = self.create_parameter([width])  # a CUDA wheel's Linear keeps even its bias

    def forward(self, x, unused=None, shift=0):
        hidden = self.first(x + 1 if unused is None else x).tanh()
        return self.second(hidden) + self.offset + shift, self.second(hidden).tanh()


def gradients(model):
    return [p.grad for p in model.parameters()]


@pytest.mark.parametrize(
    ("changed", "error"),
    [
        (lambda model, given, results: given[0], "tensor argument 0"),
        (lambda model, given, results: results[1], "result 1"),
        (lambda model, given, results: model.second.weight, "w_0'"),
        (lambda model, given, results: given[1], None),
        (lambda model, given, results: given[2], None),
        (lambda model, given, results: results[0], None),
        (lambda model, given, results: model.offset, None),
    ],
)
def test_a_change_in_place_is_refused_exactly_if_eager_mode_refuses_it(changed, error):
    pair = Twins(Net, recompute=False)

    def train(model):
        given = [tensor(2, 4, seed=seed) for seed in range(3)]
        results = model(*given)
        loss = sum(each.sum() for each in results)
        changed(model, given, results).detach().scale_(2.0)
        loss.backward()
        return gradients(model)

    if error:
        with pytest.raises(Exception, match="modified by an inplace operation"):
            train(pair.eager)
        with pytest.raises(OSError, match=f"{error} was changed in place"):
            train(pair.converted)
    else:
        assert_close(*pair.both(train))
    assert not pair.reports[-1].not_traced


class Averages(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("mean", paddle.ones([2, 4]))

    def forward(self, x):
        paddle.assign((self.mean + x) / 2, self.mean)
        return self.linear(x) * self.mean


def test_a_buffer_that_a_later_call_has_overwritten_is_refused():
    pair = Twins(Averages, recompute=False)
    pair.step(tensor(2, 4))
    earlier, later = pair.call(tensor(2, 4, seed=1)), pair.call(tensor(2, 4, seed=2))
    for result in earlier:
        with pytest.raises(Exception, match=r"changed in place|inplace operation"):
            result.sum().backward()
    pair.backward(later)
    assert not pair.reports[-1].not_traced


def test_a_graph_that_paddle_grad_has_read_takes_nothing_from_a_later_call_when_it_dies():
    pair = Twins(lambda: nn.Sequential(nn.Linear(4, 4), nn.Tanh()), recompute=False)
    for turn in range(3):
        results = pair.call(tensor(2, 4))
        assert_close(*(paddle.grad(each.square().sum(), each) for each in results))
        results = pair.call(tensor(2, 4, seed=turn))
        pair.backward(results)


@pytest.mark.parametrize("set_to_zero", [True, False])
def test_a_pass_that_a_hook_has_stopped_can_be_repeated(set_to_zero):
    pair = Twins(lambda: Net(512), recompute=False)
    pair.step(tensor(2, 512))

    def train(model):
        results = model(tensor(2, 512, seed=1))
        loss, hook = loss_of(results), results[1].register_hook(lambda _: 1 / 0)
        with pytest.raises(OSError, match="ZeroDivisionError"):
            loss.backward(retain_graph=True)
        hook.remove()
        model.clear_gradients(set_to_zero)
        loss.backward()
        return gradients(model)

    assert_close(*pair.both(train))


class Decorated(Net):
    @paddle_ext.to_static(recompute=False)
    def forward(self, x, shift=1):
        return self.first(x).tanh() + shift


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize(
    "build", [lambda: paddle_ext.to_static(Net(), recompute=False), Decorated], ids=["call", "@"]
)
def test_paddles_recompute_takes_a_converted_layer(build, reentrant):
    model, x = build(), tensor(2, 4)
    x.stop_gradient = False
    loss_of(recompute(model, x, use_reentrant=reentrant)).backward()
    found = [each if each is None else each.clone() for each in gradients(model)]
    model.clear_gradients(False)
    loss_of(model.forward.dygraph_function(x)).backward()
    assert_close(found, gradients(model))


PASSES = {
    "backward": lambda loss, model: loss.backward(retain_graph=True),
    "grad": lambda loss, model: paddle.grad(loss, model[0].weight, retain_graph=True),
}


@pytest.mark.parametrize("calls_between", [0, 1])
@pytest.mark.parametrize("second", PASSES)
@pytest.mark.parametrize("first", PASSES)
def test_a_second_pass_is_refused_and_takes_no_later_calls_activations(
    first, second, calls_between
):
    pair = Twins(lambda: nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    results = pair.call(tensor(2, 4))
    for result, model in zip(results, pair.models, strict=True):
        PASSES[first](result.sum(), model)
    later = [pair.call(tensor(2, 4, seed=1)) for _ in range(calls_between)]
    with pytest.raises(OSError, match="can have only one backward pass"):
        PASSES[second](results[0].sum(), pair.converted)
    assert_close(*(paddle.grad(result.square().sum(), result) for result in results))
    for each in later:
        pair.backward(each)
    pair.step(tensor(2, 4, seed=2))
