"""paddle_ext.to_static(recompute=...)."""

import copy

import paddle
import pytest
from paddle import nn
from support.stand_in import Twins, tensor
from support.transformers import WIDTH, Stack, batch, slow

import paddle_ext


def converted(recompute, build=lambda: Stack(2, dropout=0.2), **options):
    paddle.seed(0)
    return paddle_ext.to_static(build(), recompute=recompute, **options)


def gradients(model, x=None):
    x = paddle.to_tensor(batch() if x is None else x, stop_gradient=False)
    model.clear_gradients()
    model(x).backward()
    return [each.grad.numpy().tobytes() for each in (x, *model.parameters())]


def two_steps(model):
    paddle.seed(1)
    return [gradients(model), gradients(model, batch(3, 7))]


DYNAMIC = {"input_spec": [paddle.static.InputSpec([None, None, WIDTH], stop_gradient=False)]}


@pytest.mark.parametrize("recompute", [True, slow("selective")])
def test_gradients_keep_their_bits(recompute):
    options = {"fuse": recompute != "selective", **DYNAMIC}  # fused attention holds no scores
    model = converted(recompute, **options)
    assert two_steps(model) == two_steps(converted(False, **options))
    (reports,) = model.forward.reports
    assert [layer.recomputed for layer in reports.recompute.layers] == [True, True]


@pytest.mark.slow
def test_two_forward_passes_before_one_backward():
    results = []
    for recompute in (False, True):
        model, x = converted(recompute), paddle.to_tensor(batch())
        (model(x) + model(x * 2)).backward()
        results.append([each.grad.numpy().tobytes() for each in model.parameters()])
    assert results[0] == results[1]


class Masked(nn.Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", paddle.zeros([5]))
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, dropout=0)

    def forward(self, x, mask):
        paddle.assign(self.calls + paddle.arange(5.0), self.calls)
        return self.layer(self.layer(x, mask), self.calls).sin().mean()


def test_an_input_and_a_buffer_may_change_before_the_backward_pass():
    results = []
    for recompute in (False, True):
        model, x = converted(recompute, Masked), paddle.to_tensor(batch())
        first = model(x, mask := paddle.zeros([5, 5]))
        mask[:, 2:] = -1e9
        (first + model(x, mask)).backward()
        results.append([each.grad.numpy().tobytes() for each in model.layer.parameters()])
    assert results[0] == results[1]


def test_inference_is_left_alone():
    model = converted(True, Mlp)
    with paddle.no_grad():
        model.eval()
        model(paddle.to_tensor(batch()))
    assert model.forward.reports[-1].recompute is None


class Mlp(nn.Layer):
    def __init__(self):
        super().__init__()
        self.layers = nn.LayerList(
            nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(3)
        )

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x.sin().mean()


def test_sublayers_as_boundaries():
    with pytest.warns(UserWarning, match="no transformer layer.*'boundaries': model.layers"):
        expected = gradients(converted(True, Mlp))
    paddle.seed(0)
    model = Mlp()
    model = paddle_ext.to_static(model, recompute={"boundaries": model.layers})
    for each in (copy.deepcopy(model), model):
        assert gradients(each) == expected
        layers = each.forward.reports[-1].recompute.layers
        assert [layer.saved_bytes > 0 for layer in layers] == [True] * 3


@pytest.mark.slow
def test_a_model_with_boundaries_is_saved(tmp_path):
    model, x = Mlp(), paddle.to_tensor(batch())
    model = paddle_ext.to_static(model, recompute={"boundaries": model.layers}, **DYNAMIC)
    model(x).backward()
    paddle.jit.save(model, str(tmp_path / "model"))
    assert paddle.jit.load(str(tmp_path / "model"))(x).item() == model(x).item()


def test_a_budget_that_cannot_be_met_raises_at_the_first_step():
    with pytest.raises(ValueError, match="cannot be met"):
        gradients(converted({"budget": 100}, lambda: Stack(1)))


@pytest.mark.parametrize(
    ("recompute", "error", "message"),
    [
        ("all", ValueError, "policy must be"),
        (1024, TypeError, "'budget'"),
        ({"limit": 1}, TypeError, "no setting 'limit'"),
        ({"boundaries": [1, 2]}, TypeError, "lists the sublayers"),
    ],
)
def test_bad_settings_are_refused_at_once(recompute, error, message):
    with pytest.raises(error, match=message):
        converted(recompute, Mlp)


class Hidden(nn.Layer):
    def __init__(self):
        super().__init__()
        self.mask = paddle.zeros([5, 5])
        self.layers = nn.LayerList(nn.TransformerEncoderLayer(WIDTH, 2, WIDTH) for _ in range(2))

    def forward(self, x):
        return self.layers[1](self.layers[0](x, self.mask))


def test_a_bias_and_a_tensor_attribute_may_change_before_the_backward_pass():
    pair = Twins(Hidden)
    results = pair.call(tensor(2, 5, WIDTH))
    for model in pair.models:
        model.mask.set_value(tensor(5, 5).numpy())
        model.layers[0].linear1.bias.set_value(tensor(WIDTH).numpy())
    pair.backward(results)

    result = pair.converted(tensor(2, 5, WIDTH))
    weight = pair.converted.layers[1].linear1.weight
    changed = weight.numpy()
    changed[3, 3] += 1e-6
    weight.set_value(changed)
    with pytest.raises(OSError, match=f"'{weight.name}' was changed between a call and its back"):
        result.sum().backward()


class Clipped(Mlp):
    def forward(self, x):
        return super().forward(x / abs(x.numpy()).max())


def test_boundaries_hold_in_a_model_that_runs_in_parts():
    paddle.seed(0)
    expected = gradients(Clipped())
    paddle.seed(0)
    model = Clipped()
    model = paddle_ext.to_static(model, fuse=False, recompute={"boundaries": model.layers})
    with pytest.warns(UserWarning, match="traces only its sublayers"):
        assert gradients(model) == expected
    parts = [each.recompute.layers for each in model.forward.reports if each.part]
    assert [[layer.recomputed for layer in layers] for layers in parts] == [[True]] * 3


def test_a_budget_with_open_sizes_recomputes_every_layer():
    model = converted({"budget": 2**30})
    gradients(model), gradients(model, batch(2, 7))
    fixed, opened = (each.recompute for each in model.forward.reports)
    assert [layer.recomputed for layer in fixed.layers] == [False, False]
    assert [layer.recomputed for layer in opened.layers] == [True, True]
    assert 0 < opened.peak_bytes < opened.peak_bytes_before
