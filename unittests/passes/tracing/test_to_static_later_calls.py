"""Differences from eager mode that a trace's first call cannot show."""

import functools
import itertools
import queue
import random
import types
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from os import getenv

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec
from support.stand_in import Twins, assert_close, tensor

import paddle_ext

pytestmark = pytest.mark.filterwarnings("ignore")


class Applies(nn.Layer):
    def __init__(self, function, **attributes):
        super().__init__()
        self.function, self.linear = function, nn.Linear(4, 4)
        self.register_buffer("cache", paddle.zeros([2, 4]))
        vars(self).update(attributes)

    def forward(self, x, *others):
        return self.function(self, x, *others)


def twins(function, **attributes):
    return Twins(lambda: Applies(function, **attributes), recompute=False)


class Rows:
    def __init__(self, x):
        self.count = x.shape[0]


def untranslated(_, x):
    return x * (2.0 if Rows(x).count > 5 else 1.0)


def in_a_set(_, x):
    return x * 2 if x.shape[0] in {8, 16} else x * 1


def as_text(_, x):
    return x * {"8": 2.0}.get(f"{x.shape[0]}", 1.0)


def in_a_comprehension(model, x):
    return paddle.stack([model.linear(row) for row in x])


def reduces_then_checks_a_type(_, x):
    y = x * (x.shape[0] if isinstance(x.shape[0], int) else 1)
    paddle_ext.collectives.all_reduce(y)
    return y


@pytest.mark.parametrize(
    "function", [untranslated, in_a_set, as_text, in_a_comprehension, reduces_then_checks_a_type]
)
def test_an_open_size_acts_as_a_number(function):
    pair = twins(function)
    for rows in (2, 3, 8):
        pair.call(tensor(rows, 4))


def looks_up(_, x, task):
    return x * {7: 10.0}.get(task, 1.0)


def halves(_, x, power):
    return x * 2**power


@pytest.mark.parametrize(("function", "numbers"), [(looks_up, (2, 3, 7)), (halves, (1, 2, -1))])
def test_an_open_int_acts_as_a_number(function, numbers):
    pair = twins(function)
    for number in numbers:
        pair.call(tensor(2, 4), number)


def writes_to_a_view(model, x):
    model.cache[0][:] = x[0]
    return model.cache * 1


def reads_an_earlier_view(_, x):
    y = paddle.zeros([2, 4])
    row = y[0]
    y[0] = x[0]
    return row * 1


def reads_a_view_of_a_view(_, x):
    y = paddle.zeros([2, 4])
    rows = y.T
    column = rows[0]
    y[0] = x[0]
    return column * 1


@pytest.mark.parametrize(
    "function", [writes_to_a_view, reads_an_earlier_view, reads_a_view_of_a_view]
)
def test_an_assignment_reaches_every_view_after_a_warm_up_on_zeros(function):
    pair = twins(function)
    for x in (paddle.zeros([2, 4]), tensor(2, 4)):
        pair.call(x)


def doubles_a_row(_, x):
    y = x * 1
    y[0] = y[0] * 2
    return y


def test_a_plain_assignment_is_still_traced():
    pair = twins(doubles_a_row)
    pair.call(tensor(2, 4))
    assert [each.not_traced for each in pair.reports] == [None]


def scales_in_place(_, x):
    y = x * 1
    y.scale_(10.0)
    return y


def returns_an_earlier_view(_, x):
    y = x * 1
    row = y[0]
    total = row.sum()
    y[0] = 7.0
    return row, total


def test_an_export_that_would_return_a_stale_view_is_refused(tmp_path):
    model = paddle_ext.to_static(Applies(returns_an_earlier_view))
    with pytest.raises(NotImplementedError, match="then assigned to"):
        paddle.jit.save(model, str(tmp_path / "model"), [InputSpec([2, 4])])


def test_an_export_that_would_lose_a_write_is_refused(tmp_path):
    model = paddle_ext.to_static(Applies(scales_in_place), recompute=False)
    with pytest.raises(NotImplementedError, match="in-place method"):
        paddle.jit.save(model, str(tmp_path / "model"), [InputSpec([2, 4])])


class Defaults:
    scale = 1.0


@dataclass(slots=True)
class Slotted:
    scale: float = 1.0


activation = paddle.tanh


def reads_everything(model, x):
    return activation(model.linear(x)) * Defaults.scale * model.slotted.scale


def test_changes_to_methods_functions_classes_and_slots_are_seen(monkeypatch):
    slotted = Slotted()
    pair = twins(reads_everything, slotted=slotted)
    changes = [
        lambda: None,
        lambda: pair.both(lambda model: setattr(model.linear, "forward", lambda x: x * 3)),
        lambda: monkeypatch.setitem(globals(), "activation", paddle.sin),
        lambda: monkeypatch.setattr(Defaults, "scale", 3.0),
        lambda: setattr(slotted, "scale", 5.0),
    ]
    for change in changes:
        change()
        pair.call(tensor(2, 4))
        pair.call(tensor(2, 4))
    assert [each.not_traced for each in pair.reports] == [None] * len(changes)


def drops_the_layer(model, x):
    return x * 1 if model.generator.random() < 0.2 else model.linear(x)


@pytest.mark.parametrize("make", [random.Random, np.random.RandomState, np.random.default_rng])
def test_a_generator_of_the_models_own_draws_at_every_call(make):
    pair = Twins(lambda: Applies(drops_the_layer, generator=make(0)), recompute=False)
    assert_close(*pair.both(lambda model: [model(tensor(2, 4)) for _ in range(40)]))


def recurs(model, x):
    state = paddle.zeros([4])
    for step in range(x.shape[0]):
        state = model.linear(x[step] + state).tanh()
    return state


def copies(model, x):
    y = model.linear(x)
    return y.sin() * paddle.to_tensor(y)


def stops_late(model, x):
    y = model.linear(x)
    z = y.sin()
    y.stop_gradient = True
    return z * y


def takes_a_gradient(model, x):
    y = model.linear(x)
    return paddle.grad(y.sin().sum(), y, retain_graph=True)[0] * y


@pytest.mark.parametrize("function", [recurs, copies, stops_late, takes_a_gradient])
def test_gradients_flow_and_stop_as_in_eager_mode(function):
    pair = twins(function)
    for rows in (2, 3, 4):
        pair.step(tensor(rows, 4))


def test_a_second_derivative_is_refused_and_a_first_is_not():
    pair, x = twins(lambda model, x: model.linear(x).tanh()), tensor(2, 4)
    x.stop_gradient = False
    with pytest.raises(NotImplementedError, match="has no second derivative"):
        paddle.grad(pair.converted(x).sum(), x, create_graph=True)
    assert_close(*pair.both(lambda model: paddle.grad(model(x).sum(), x)))


class Cache:
    total = None


def fills_a_cache(model, x):
    model.store.total = x if model.store.total is None else model.store.total + x
    return model.store.total * 1


def takes_the_next(model, x):
    return x * next(model.counter)


def counts_in_an_array(model, x):
    model.array[0] += 1
    return x * int(model.array[0])


def counts_in_its_class(model, x):
    type(model.store).calls += 1
    return x * type(model.store).calls


def seeds(_, x):
    paddle.seed(7)
    return x + paddle.rand([4])


@pytest.mark.parametrize(
    "function", [fills_a_cache, takes_the_next, counts_in_an_array, counts_in_its_class, seeds]
)
def test_state_outside_the_layers_changes_once_in_each_call(function):
    def build():
        store = type("Store", (Cache,), {"calls": 0})()
        return Applies(function, store=store, counter=itertools.count(), array=np.zeros(1))

    pair = Twins(build, recompute=False)
    assert_close(*pair.both(lambda model: [model(tensor(2, 4)) for _ in range(4)]))


def reverses_gradients(model, x):
    def reverse(y):  # Paddle does not translate this one
        return 2 * y.detach() - y if isinstance(y, paddle.Tensor) else y

    y = model.linear(x)
    return reverse(y) + (y.detach() if isinstance(y, (list, paddle.Tensor)) else y)


def test_a_value_counts_as_a_tensor():
    pair = twins(reverses_gradients)
    pair.step(tensor(2, 4))
    assert not pair.reports[0].not_traced


def returns_views(model, x):
    return x[0], model.cache.reshape([-1])


def test_a_result_that_is_a_view_stays_one():
    for model in twins(returns_views).models:
        row, flat = model(x := tensor(2, 4))
        row.zero_(), flat.fill_(3)
        assert not x[0].any()
        assert (model.cache == 3).all()


settings = types.ModuleType("settings")
settings.inner = types.ModuleType("settings.inner")
settings.calls = 0


def reads_modules(model, x):
    return x * settings.scale + settings.inner.shift * float(getenv("EXT_TEST_SHIFT", "1"))


def counts_in_a_module(_, x):
    settings.calls += 1
    return x * 2


def test_changes_to_modules_and_the_environment_are_seen(monkeypatch):
    pair = twins(reads_modules)
    for settings.scale, settings.inner.shift in [(2.0, 1.0), (3.0, 1.0), (3.0, 2.0)]:
        pair.call(tensor(2, 4))
    for name in ("EXT_TEST_SHIFT", "EXT_TEST_UNREAD"):
        monkeypatch.setenv(name, "5")
        pair.call(tensor(2, 4))
    assert [each.not_traced for each in pair.reports] == [None] * 4


def test_a_module_changes_once_in_each_call():
    model = twins(counts_in_a_module).converted
    for calls in range(settings.calls + 1, settings.calls + 4):
        model(tensor(2, 4))
        assert settings.calls == calls


SCALE = 1.0


def exported(model, x):
    half, count = x.shape[0] / 2, (x > 0).sum()
    kinds = [isinstance(each, paddle.Tensor) for each in (x, half, count)]
    return model.linear(x) * (SCALE if kinds == [True, False, True] else 0)


def test_an_export_sees_tensors_and_todays_globals(tmp_path, monkeypatch):
    pair = twins(exported)
    for scale in (2.0, 3.0):
        monkeypatch.setitem(globals(), "SCALE", scale)
        paddle.jit.save(pair.converted, path := str(tmp_path / str(scale)), [InputSpec([None, 4])])
        assert_close(paddle.jit.load(path)(tensor(2, 4)).detach(), pair.eager(tensor(2, 4)))


GENERATOR, draw = random.Random(0), random.random


def draws_from_a_global(_, x):
    return x * GENERATOR.random()


def draws_by_an_imported_name(_, x):
    return x * draw()


@pytest.mark.parametrize(
    "function", [drops_the_layer, draws_from_a_global, draws_by_an_imported_name]
)
def test_an_export_that_would_keep_one_draw_is_refused(tmp_path, function):
    model = paddle_ext.to_static(nn.Sequential(Applies(function, generator=random)))
    with pytest.raises(NotImplementedError, match="one draw"):
        paddle.jit.save(model, str(tmp_path / "model"), [InputSpec([2, 4])])


def test_another_threads_draws_are_neither_blamed_nor_taken_back():
    drawn = queue.SimpleQueue()

    def load():
        drawn.put((np.random.rand(), random.random()))

    with ThreadPoolExecutor(1) as loader:
        pair = twins(lambda model, x: loader.submit(load).result() or model.linear(x))
        pair.call(tensor(2, 4))
    assert not pair.reports[0].not_traced
    assert len({*drawn.get(), *drawn.get(), *drawn.get()}) == 6


def checks_its_input(model, x):
    assert x.max() < 100, "the input is too large"
    return model.linear(x)


def test_an_error_in_a_later_call_is_eager_modes():
    pair = twins(checks_its_input)
    pair.step(tensor(2, 4))
    with pytest.raises(AssertionError, match="the input is too large"):
        pair.converted(tensor(2, 4) + 200)
    pair.step(tensor(2, 4))
    assert [each.not_traced for each in pair.reports] == [None]


class Reaches(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4))

    def forward(self, x):
        return self.body[0](x / x.max().item())


def test_a_sublayer_that_is_called_past_its_parent_is_traced():
    pair = Twins(Reaches, recompute=False)
    for _ in range(2):
        pair.step(tensor(2, 4))
    assert [each.part for each in pair.reports if not each.not_traced] == ["body.0"]


class Logger:
    def __init__(self):
        self.warning = functools.partial(self.__call__, 30)

    def __call__(self, level, text):
        print(level, text)

    @functools.cache  # noqa: B019
    def once(self, *arguments):
        self.warning(*arguments)


def logs(model, x):
    model.logger.once("text")
    return model.linear(x)


def test_a_model_that_logs_as_paddlenlps_do_is_traced():
    pair = twins(logs, logger=Logger())
    pair.step(tensor(2, 4))
    assert not pair.reports[0].not_traced


def test_a_kernel_that_fails_only_in_the_trace_is_reported_with_its_message():
    def reads_past_the_end_in_a_graph(self, x, index):
        return paddle.gather(x, index if paddle.in_dynamic_mode() else index + 7)

    pair = Twins(lambda: Applies(reads_past_the_end_in_a_graph), recompute=False)
    pair.call(tensor(2, 4), paddle.to_tensor([1]))
    assert "OutOfRange" in pair.reports[-1].not_traced
