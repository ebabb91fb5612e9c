"""A converted model follows what changes between its calls, as the eager one does."""

import collections
import dataclasses
import types

import numpy as np
import paddle
import pytest
from paddle import nn
from support.programs import decomposing
from support.stand_in import Twins, assert_close, tensor

import paddle_ext

pytestmark = pytest.mark.filterwarnings(
    "ignore:Tensor do not have 'place'", "ignore:When training", "error:paddle_ext.to_static runs"
)

SHIFT = 0.0


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.norm, self.drop = nn.BatchNorm(4), nn.Dropout(0.5)
        self.gain, self.config = 1.0, types.SimpleNamespace(powers=[1])
        self.register_buffer("offset", paddle.zeros([4]))

    def forward(self, x):
        x = self.drop(self.norm(self.first(x).tanh())) * self.gain + self.offset + SHIFT
        return self.second(x ** self.config.powers[0])


def twins(build=Net):
    return Twins(build, recompute=False)


CHANGES = {
    "eval": lambda net: net.eval(),
    "eval of a sublayer": lambda net: net.drop.eval(),
    "freezing": lambda net: setattr(net.first.weight, "stop_gradient", True),
    "an attribute": lambda net: setattr(net, "gain", 3.0),
    "a rate": lambda net: setattr(net.drop, "p", 0.1),
    "a setting": lambda net: net.config.powers.insert(0, 2),
    "a global": lambda net: globals().update(SHIFT=2.0),
    "a sublayer": lambda net: setattr(net, "drop", nn.Tanh()),
    "a hook": lambda net: net.first.register_forward_post_hook(lambda _, x, y: -y),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect_and_gradients_accumulate_across_it(change, monkeypatch):
    monkeypatch.setitem(globals(), "SHIFT", 0.0)
    pair = twins()
    pair.step(tensor(6, 4))
    pair.both(CHANGES[change])
    pair.step(tensor(6, 4))
    assert_close(*pair.both(lambda net: net.state_dict()))


def test_an_unfrozen_weight_trains():
    pair = twins()
    for frozen in (True, False, True, False):
        for model in pair.models:
            model.first.weight.stop_gradient = frozen
        pair.step(tensor(6, 4))
    assert np.abs(pair.converted.first.weight.grad.numpy()).max() > 0
    assert len(pair.reports) == 2


def test_a_new_tensor_or_an_unread_attribute_needs_no_new_trace():
    pair = twins()
    for step in range(3):
        for model in pair.models:
            model.offset, model.steps = tensor(4, seed=step), step
            model.second.bias = model.create_parameter([4], is_bias=True)
        pair.step(tensor(6, 4))
    assert len(pair.reports) == 1


def test_a_function_follows_the_layer_in_its_closure():
    def build():
        net = Net()
        return net, lambda x: net(x).sin()

    paddle.seed(0)
    net, function = build()
    converted = paddle_ext.to_static(function, recompute=False)
    for mode in (net.train, net.eval):
        mode()
        assert_close(*[(paddle.seed(1), f(tensor(6, 4)))[1] for f in (converted, function)])


class Remembers(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("total", paddle.zeros([4]))
        self.register_buffer("least", paddle.zeros([4]))

    def forward(self, x):
        y = self.linear(x)
        self.penalty = y.square().mean()
        self.total, self.least = self.total + x.sum(0), paddle.minimum(self.least, x.min(0))
        return y + self.total - self.least


def test_tensors_that_a_call_stores_on_its_layer_are_there_afterwards():
    pair = twins(Remembers)
    for rows in (2, 2, 3, 4):
        results = pair.call(tensor(rows, 4))
        pair.backward([(y, m.penalty) for y, m in zip(results, pair.models, strict=True)])
    assert_close(*pair.both(lambda model: model.state_dict()))
    assert len(pair.reports) == 2


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Output:
    value: object
    count: int


def test_arguments_and_results_keep_their_structure():
    def function(pair, *rest, scale, **named):
        same = pair.left is pair.right
        total = pair.left * scale + rest[0] + named["extra"]
        return (total,), Pair(same, pair.right), Output(total.sum(keepdim=True), 2)

    converted, x = paddle_ext.to_static(function, recompute=False), tensor(3)
    for seed, pair in enumerate((Pair(x, x), Pair(x, -x), Pair(x, 2 * x))):
        found, expected = (
            f(pair, x, scale=2.0, extra=tensor(3, seed=seed)) for f in (converted, function)
        )
        assert_close((*found[:2], vars(found[2])), (*expected[:2], vars(expected[2])))
    assert len(converted.reports) == 2


class Branches(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linears = nn.LayerList(nn.Linear(32, 32) for _ in range(4))

    def forward(self, x):
        return [nn.functional.dropout(linear(x)) for linear in self.linears]


def test_independent_dropouts_draw_eager_modes_masks_at_every_call():
    pair = twins(Branches)
    for _ in range(20):
        pair.step(tensor(64, 32))


def test_a_saved_model_is_the_model_as_it_is_now(tmp_path):
    pair = twins()
    pair.step(tensor(6, 4))
    pair.both(lambda net: (net.eval(), setattr(net, "gain", 2.0)))
    paddle.jit.save(pair.converted, str(tmp_path / "net"))
    assert_close(paddle.jit.load(str(tmp_path / "net"))(tensor(6, 4)), pair.eager(tensor(6, 4)))


def test_the_high_level_model_fits_and_predicts():
    rows = [(tensor(4, seed=i).numpy(), tensor(4, seed=-i % 99).numpy()) for i in range(10)]
    data = paddle.io.TensorDataset([paddle.to_tensor(np.stack(c)) for c in zip(*rows, strict=True)])

    def fit(net):
        paddle.seed(1)
        model = paddle.Model(net)
        model.prepare(paddle.optimizer.SGD(0.1, parameters=net.parameters()), nn.MSELoss())
        model.fit(data, batch_size=4, epochs=2, shuffle=False, verbose=0)
        return paddle.to_tensor(model.predict_batch([tensor(3, 4)])[0])

    assert_close(*twins().both(fit))


@pytest.mark.parametrize("full_graph", [True, False])
def test_a_converted_sublayer_runs_under_either_of_paddles_tracers(full_graph):
    pair = twins(lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0))
    outer = paddle.jit.to_static(nn.TransformerEncoder(pair.converted, 1), full_graph=full_graph)
    assert_close(outer(tensor(2, 3, 4)), pair.eager(tensor(2, 3, 4)))


def test_decomposition_by_a_flag_loses_no_gradient():
    pair = twins(lambda: nn.Sequential(nn.BatchNorm1D(4)))
    with decomposing():
        pair.step(tensor(3, 4))
