"""Weights are created one tensor at a time, with the values that one device would get."""

import copy

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import initializer
from support.partitioned import executor, new_program

from paddle_ext import _host, _lazy, sharding
from paddle_ext.sharding.run import startup as startups


class Awkward(nn.Layer):
    """It lists parameters out of their order of drawing, drops one, redraws one and pads one."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 4), nn.Linear(5, 4)
        self.embed.weight = self.head.weight
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        initializer.TruncatedNormal()(self.first.weight)
        self.padded = nn.Embedding(5, 4, padding_idx=-2)
        self.gain = self.create_parameter([4], default_initializer=initializer.Normal())


def test_lazy_parameters_get_the_values_of_eager_mode_each_in_its_turn():
    paddle.seed(3)
    expected = [Awkward(), Awkward()]
    paddle.seed(3)
    with paddle.LazyGuard():
        models = [Awkward(), Awkward()]
    for model, eager in zip(models, expected, strict=True):
        params = model.parameters()
        for count, param in enumerate(_lazy.created(params), 1):
            assert param._is_initialized()
            assert sum(each._is_initialized() for each in params) == count
        for param, wanted in zip(params, eager.parameters(), strict=True):
            np.testing.assert_array_equal(param.numpy(), wanted.numpy())
        assert len(copy.deepcopy(model).parameters()) == len(params)


def drawing_by_itself(draw):
    first = Awkward()
    first.second.weight.set_value(draw([4, 4]))
    first.first.weight.set_value(draw([4, 4]))
    initializer.Normal()(first.first.weight)
    return nn.Sequential(first, Awkward())


def on_one_rank(model):
    return sharding.parallelize(model, paddle.distributed.ProcessMesh([0], dim_names=["mp"]))


@pytest.mark.parametrize(
    "draw",
    [
        lambda shape: paddle.normal(0.0, 0.02, shape),
        lambda shape: paddle.rand(shape) + paddle.randint(0, 9, shape).astype("float32"),
        lambda shape: paddle.seed(5) and paddle.ones(shape),
    ],
    ids=["normal", "rand", "seed"],
)
def test_a_lazy_constructor_may_use_the_generator(draw):
    paddle.seed(3)
    expected, following = [drawing_by_itself(draw) for _ in range(2)], paddle.rand([3])
    paddle.seed(3)
    models = []
    for _ in expected:
        with paddle.LazyGuard():
            models.append(drawing_by_itself(draw))
    for model, eager in zip(models[::-1], expected[::-1], strict=True):
        for param, wanted in zip(on_one_rank(model).parameters(), eager.parameters(), strict=True):
            np.testing.assert_array_equal(param.numpy(), wanted.numpy())
    np.testing.assert_array_equal(paddle.rand([3]).numpy(), following.numpy())


def test_a_draw_that_takes_the_numbers_of_lazy_weights_is_refused():
    with paddle.LazyGuard():
        inside = drawing_by_itself(lambda shape: paddle.poisson(paddle.ones(shape)))
    with paddle.LazyGuard():
        before = Awkward()
    with pytest.raises(RuntimeError, match="is a copy"):
        on_one_rank(copy.deepcopy(before))
    paddle.rand([1])
    for model in (inside, before):
        with pytest.raises(RuntimeError, match="other code has used the random generator"):
            on_one_rank(model)


def test_a_lazy_parameter_that_has_been_set_keeps_its_values():
    with paddle.LazyGuard():
        layer = nn.Linear(2, 2)
    layer.weight.set_value(np.eye(2, dtype="f"))
    assert len(list(_lazy.created(layer.parameters()))) == 2
    np.testing.assert_array_equal(layer.weight.numpy(), np.eye(2))


def test_the_parts_of_a_startup_program_draw_what_the_whole_does(monkeypatch):
    monkeypatch.setattr(startups, "_ELEMENTS", 1)
    kinds = [initializer.Normal, initializer.Uniform, initializer.TruncatedNormal]
    kinds += [initializer.Orthogonal, initializer.KaimingUniform, initializer.Constant]
    with new_program() as (_, startup):
        for index, kind in enumerate(kinds * 2):
            paddle.static.create_parameter(
                [4, 3], "float32", f"p{index}", default_initializer=kind()
            )
        with paddle.static.program_guard(startup):
            paddle.rand([2])  # which nothing stores
            one, two, three = (paddle.rand([3]) for _ in range(3))
            late = paddle._pir_ops.parameter("p0") * 2
            for name, value in {"outer": one + three, "inner": two, "late": late}.items():
                value.persistable = True
                paddle._pir_ops.set_persistable_value(value, name)
        names, parts = sorted(startups.created_by(startup)), list(startups.parts(startup))
        results = []
        for programs in (parts, [startup]):
            with paddle.static.scope_guard(paddle.static.Scope()):
                paddle.seed(1)
                for program in programs:
                    executor().run(program)
                results.append({name: _host.view(name).copy() for name in names})
    np.testing.assert_equal(*results)
    together = [sorted(each) for each in map(startups.created_by, parts) if len(each) > 1]
    assert together == [["late", "p0"], ["inner", "outer"]]
