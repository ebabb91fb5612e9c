"""Sizes that vary are left open, and what cannot be traced whole runs in parts."""

import random
from pathlib import Path

import paddle
import pytest
from paddle import nn
from support.stand_in import Twins, assert_close, tensor

import paddle_ext
from paddle_ext.passes.tracing import dispatch

pytestmark = pytest.mark.filterwarnings(
    "ignore:Tensor do not have 'place'", "ignore:When training", "error:paddle_ext.to_static runs"
)


def count_threads():
    return len(list(Path("/proc/self/task").iterdir()))


def layer(dropout=0.1):
    return nn.TransformerEncoderLayer(8, 2, 16, dropout)


def test_a_hundred_shapes_take_at_most_six_traces_and_few_threads():
    pair, threads = Twins(layer), count_threads()
    shapes = [(rows, length) for rows in (2, 1, 3, 4) for length in (*range(2, 26), 1)]
    for shape in shapes:
        pair.step(tensor(*shape, 8))
    assert len(shapes) == 100
    assert len(pair.reports) <= 6
    assert all(each.recompute.layers[0].recomputed for each in pair.reports)
    assert count_threads() - threads <= 6 * len(pair.reports)


class Decoder(nn.Layer):
    def __init__(self):
        super().__init__()
        self.positions, self.attention = nn.Embedding(32, 8), nn.MultiHeadAttention(8, 2)

    def forward(self, x, position, cache):
        x = x + self.positions(paddle.arange(position, position + 1))
        return self.attention(x, cache=cache)


def test_generation_does_not_trace_for_each_token():
    pair = Twins(Decoder)
    cache = pair.eager.attention.Cache(tensor(1, 2, 2, 4), tensor(1, 2, 2, 4, seed=1))
    x = tensor(1, 1, 8)
    with paddle.no_grad():
        for position in range(2, 22):
            x, cache = pair.call(x, position, cache)[0]
    assert [each.not_traced for each in pair.reports] == [None, None]


class Around(nn.Layer):
    """Applies `function(self, x)` between two transformer layers."""

    def __init__(self, function):
        super().__init__()
        self.layers, self.function = nn.LayerList([layer(), layer()]), function
        self.calls, self.seen = 0, []

    def forward(self, x):
        return self.layers[1](self.function(self, self.layers[0](x)))


def test_a_model_that_cannot_be_traced_whole_runs_with_its_layers_traced():
    pair = Twins(lambda: Around(through_numpy))
    with pytest.warns(UserWarning, match=r"runs Around.forward in eager mode.*numpy"):
        pair.step(tensor(2, 3, 8))
    for length in (4, 5):
        pair.step(tensor(2, length, 8))
    (whole,) = (each for each in pair.reports if each.not_traced)
    assert str(whole).startswith("The whole was not traced")
    assert f"{__file__}:" in whole.not_traced
    parts = [each for each in pair.reports if not each.not_traced]
    assert [each.part for each in parts] == ["layers.0", "layers.1"] * 2
    assert all(len(each.fuse_norms.fused) == 2 and each.recompute.layers for each in parts)
    assert "forward" not in vars(pair.converted.layers[0])


def through_numpy(_, x):
    return x * float(abs(x.numpy()).max())


class Small(Around):
    def __init__(self, function):
        super().__init__(function)
        self.layers = nn.LayerList([nn.Linear(8, 8), nn.Sequential(nn.LayerNorm(8))])
        self.spare = nn.Linear(8, 8)


def appends(model, x):
    model.seen.append(x.mean())
    return x * len(model.seen)


def counts(model, x):
    model.calls += 1
    return x.sin() + model.calls * x


def draws(_, x):
    return x.sin() + random.random() * x


def measures(_, x):
    return x / x.abs().max().item()


def hooks(_, x):
    x.register_hook(lambda gradient: 2 * gradient)
    return x


def clips(_, x):
    y = x * 1
    y.clip_(-100, 100)
    return y


def checks_the_mode(_, x):
    return x.sin() if paddle.in_dynamic_mode() else x


def assigns_a_number(model, x):
    y = model.spare(x)
    y[0] = 1
    return y


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (measures, "item"),
        (hooks, "register_hook"),
        (clips, "in-place method"),
        (checks_the_mode, "differ from eager mode"),
        (assigns_a_number, "assigns a number"),
    ],
)
def test_what_paddle_would_translate_to_something_else_runs_in_eager_mode(function, reason):
    with pytest.warns(UserWarning, match=reason):
        Twins(lambda: Small(function), recompute=False).step(tensor(2, 8))


class Counts(nn.Layer):
    def forward(self, x):
        count = (x > 0).astype("float32").sum()
        return x.sum() if count == 0 else x.sum() / count


def test_a_layer_that_a_lambda_calls_is_translated():
    def build():
        model = Small(lambda model, x: x * model.counts(model.spare(x)))
        model.counts = Counts()
        return model

    pair = Twins(build, recompute=False)
    for rows in (2, 3, 4):
        pair.step(tensor(rows, 8))
    assert [(each.part, each.not_traced) for each in pair.reports] == [("", None)] * 2


@paddle.jit.not_to_static
def centres(_, x):
    return x if x.shape[0] == 1 else x - x.mean(0)


def test_a_size_of_one_that_means_something_else_gets_its_own_trace():
    pair = Twins(lambda: Small(centres), recompute=False)
    for rows in (2, 3, 1, 4, 1):
        pair.step(tensor(rows, 8))
    assert [each.not_traced for each in pair.reports] == [None] * 3


def builds(model, x):
    if not hasattr(model, "late"):
        model.late = nn.Linear(8, 8)
    return model.late(x)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (appends, "changes a list"),
        (counts, "new in each of 8 calls in a row"),
        (draws, "random numbers from Python"),
        (builds, "creates parameters"),
    ],
)
def test_python_side_effects_happen_at_every_call(function, reason):
    pair = Twins(lambda: Small(function), recompute=False)

    def run(model):
        random.seed(0)
        paddle.seed(0)
        return [model(tensor(2, 8)) for _ in range(10)], model.seen, model.calls

    with pytest.warns(UserWarning, match=reason):
        assert_close(*pair.both(run))


def test_a_function_that_changes_its_argument_or_an_outer_variable_does_so_at_every_call():
    total, seen = 0, []

    def extends(x, cache):
        cache.append(x)

    def adds(x):
        nonlocal total
        total += 1
        return x

    extends, adds = (paddle_ext.to_static(f, recompute=False) for f in (extends, adds))
    with pytest.warns(UserWarning, match="in eager mode"):
        [(extends(tensor(2), seen), adds(tensor(2))) for _ in range(3)]
    assert (total, len(seen)) == (3, 3)


@paddle.jit.not_to_static
def by_rows(_, x):
    return x.sin() + x / (x.shape[0] if type(x.shape[0]) is int else 1)


def branches(model, x):
    if x.sin().shape != x.shape:
        raise ValueError("wrong shape")
    x = nn.functional.dropout(model.norm(x))
    if 2 * x.shape[0] - 1 > 8:
        x = model.layers[0](x.sin())
    return x


def test_a_branch_on_a_size_takes_a_trace_for_each_way():
    def build():
        model = Small(branches)
        model.norm = nn.BatchNorm(8)
        return model

    pair = Twins(build, recompute=False)
    for rows in (3, 4, 9, 2, 5, 4, 12, 2, 7):
        pair.step(tensor(rows, 8))
    assert_close(*pair.both(lambda model: model.state_dict()))
    assert [each.not_traced for each in pair.reports] == [None] * 3


def attends(_, x):
    rows, length, _width = x.shape
    query = x.reshape([rows, length, -1, 2])
    shared = x[..., :4].reshape([rows, length, -1, 2])
    repeats = count_heads(query) // count_heads(shared)
    return (query * shared.tile([1, 1, repeats, 1])).reshape([rows, length, 8])


@paddle.jit.not_to_static
def count_heads(x):
    return x.shape[2]


def test_the_number_of_heads_stays_fixed_through_a_reshape():
    pair = Twins(lambda: Small(attends), recompute=False)
    for length in range(2, 9):
        pair.step(tensor(2, length, 8))
    assert [each.not_traced for each in pair.reports] == [None] * 2


def loops(_, x):
    for _step in range(x.shape[0]):
        x = x.sin()
    return x


@pytest.mark.parametrize(("function", "reason"), [(by_rows, "differ"), (loops, "loop")])
def test_sizes_stay_fixed_where_open_ones_would_be_wrong(function, reason):
    pair = Twins(lambda: Small(function), recompute=False)
    for rows in range(2, 2 + dispatch.MAX_FIXED):
        pair.step(tensor(rows, 8))
    (refused,) = (each.not_traced for each in pair.reports if each.not_traced)
    assert reason in refused
    with pytest.warns(UserWarning, match="only for fixed sizes"):
        pair.step(tensor(9, 8))
    for rows in range(10, 20):
        pair.step(tensor(rows, 8))
    assert sum(not each.not_traced for each in pair.reports) == dispatch.MAX_FIXED + 2


def test_the_comparison_with_eager_mode_updates_no_statistic_twice():
    pair = Twins(lambda: nn.Sequential(nn.BatchNorm1D(4)), recompute=False)
    for rows in (3, 4, 5):
        pair.step(tensor(rows, 4))
    assert_close(*pair.both(lambda model: model.state_dict()))
    assert [each.not_traced for each in pair.reports] == [None, None]


def test_a_bad_argument_raises_eager_modes_error_and_changes_nothing():
    pair = Twins(lambda: nn.Sequential(nn.Linear(4, 4)), recompute=False)
    with pytest.raises(ValueError, match="InvalidArgument"):
        pair.converted(tensor(2, 5))
    for rows in (2, 3, 4):
        pair.step(tensor(rows, 4))
    assert [each.not_traced for each in pair.reports] == [None, None]


def test_a_recurrent_layer_takes_any_length():
    pair = Twins(lambda: nn.LSTM(4, 4), recompute=False)
    for length in (2, 3, 4):
        pair.step(tensor(2, length, 4))
    assert [each.not_traced for each in pair.reports] == [None, None]


def test_a_function_runs_with_the_layers_that_it_sees_traced_and_few_threads():
    cell = nn.Sequential(nn.Linear(4, 4), nn.Tanh())

    def unrolled(x):
        for _ in range(40):
            x = cell(x) + 0.1 * x.numpy().item(0)
        return x

    def step(function):
        cell.clear_gradients()
        (y := function(tensor(2, 4) * 0.01)).sum().backward()
        return y, [each.grad.clone() for each in cell.parameters()]

    converted, threads = paddle_ext.to_static(unrolled), count_threads()
    with pytest.warns(UserWarning, match="numpy"):
        assert_close(step(converted), step(unrolled))
    assert [each.part for each in converted.reports] == [cell.full_name()] * 2 + [""]
    assert count_threads() - threads <= 6 * (dispatch.MAX_WAITING + 1)


def test_data_parallel_itself_stays_in_eager_mode():
    pair = Twins(lambda: paddle.DataParallel(nn.Sequential(nn.Linear(4, 4))), recompute=False)
    with pytest.warns(UserWarning, match="averages gradients only in eager mode"):
        pair.step(tensor(2, 4))
    assert [each.part for each in pair.reports] == ["_layers", ""]
