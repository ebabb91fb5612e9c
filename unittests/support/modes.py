"""Runs the same test in dygraph, PIR, the old IR, and the old IR translated to PIR."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import paddle
import pytest

import paddle_ext
from paddle_ext import _devices, _paddle
from paddle_ext.testing import _session
from support import reference

PADDLE2 = _paddle.PADDLE2
PLACE = _paddle.default_place()  # the GPU, where Paddle has one
ON_GPU = _devices.current_gpu() is not None
SHAPES = [(13, 7), (5,), (), (90, 101), (3, 4, 2), (200,)]
MIXED = ["float32", "half", "float32", "half", "half", "float32"]


def needs_paddle3(reason):
    return pytest.mark.skipif(PADDLE2, reason=reason)


def cpu_only(reason):
    return pytest.mark.skipif(ON_GPU, reason=reason)


def mixed(half):
    return [half if dtype == "half" else dtype for dtype in MIXED]


def randoms(seed, dtypes=None, shapes=SHAPES, scale=1.0):
    """float64 values that each dtype holds exactly."""
    random = np.random.default_rng(seed)
    dtypes = dtypes or ["float32"] * len(shapes)
    pairs = zip(shapes, dtypes, strict=True)
    return [reference.rounded(scale * random.standard_normal(s), dtype) for s, dtype in pairs]


def assert_close(actual, expected, atol=1e-6, rtol=0.0):
    assert len(actual) == len(expected)
    for index, (a, e) in enumerate(zip(actual, expected, strict=True)):
        assert np.shape(a) == np.shape(e)
        np.testing.assert_allclose(a, e, rtol=rtol, atol=atol, err_msg=f"tensor {index}")


def assert_same(actual, expected):
    assert_close(actual, expected, atol=0)


class Session(_session.Session):
    """With parameters, and access to persistent tensors."""

    def __init__(self, mode):
        if PADDLE2 and mode in _session.NEED_PADDLE3:
            pytest.skip("needs Paddle 3")
        super().__init__(mode)

    def parameter(self, value, dtype="float32", **attributes):
        attr = paddle.ParamAttr(initializer=paddle.nn.initializer.Constant(0), **attributes)
        param = paddle.nn.Layer().create_parameter(list(value.shape), attr, dtype)
        if self.eager:
            param.set_value(reference.stored(value, dtype))
        return param

    def dense(self, tensor):
        return tensor.get_tensor() if self.eager else self.scope.find_var(tensor.name).get_tensor()

    def read(self, tensor):
        """A persistent tensor, as float64."""
        return reference.loaded(np.array(self.dense(tensor)))

    def write(self, tensor, value):
        """In place, the way that Paddle's loading functions do."""
        dense = self.dense(tensor)
        dtype = np.array(dense).dtype.name.replace("uint16", "bfloat16")
        dense.set(np.asarray(reference.stored(value, dtype)), PLACE)


class Run(Session):
    """An optimizer whose gradients the test supplies.

    `group` maps the parameters to the optimizer's `parameters`, and `attrs` gives ParamAttr
    arguments by index. Parameters in `gradless` have no gradient in a static graph.
    """

    def __init__(
        self,
        mode,
        weights,
        dtypes=None,
        *,
        lr=0.01,
        clip=None,
        groups=list,
        attrs=None,
        gradless=(),
        scale=None,
        cls=paddle_ext.DistributedFusedLamb,
        **options,
    ):
        super().__init__(mode)
        self.dtypes = dtypes or ["float32"] * len(weights)
        with self.build():
            self.params = [
                self.parameter(w, dtype, **(attrs or {}).get(i, {}))
                for i, (w, dtype) in enumerate(zip(weights, self.dtypes, strict=True))
            ]
            grad_clip = clip if callable(clip) else clip and paddle.nn.ClipGradByGlobalNorm(clip)
            self.optimizer = cls(lr, parameters=groups(self.params), grad_clip=grad_clip, **options)
            if scale is not None:
                self.optimizer._set_scale(scale)
            if self.eager:
                return
            self._fed = [i for i in range(len(weights)) if i not in gradless]
            stored = [reference.stored(w, d) for w, d in zip(weights, self.dtypes, strict=True)]
            grads = {i: paddle.assign(self.input(f"g{i}", stored[i])) for i in self._fed}
            self.optimizer.apply_gradients([(self.params[i], grad) for i, grad in grads.items()])
        self.start()
        for param, weight in zip(self.params, weights, strict=True):
            self.write(param, weight)

    def step(self, grads):
        stored = [
            None if grad is None else np.asarray(reference.stored(grad, dtype))
            for grad, dtype in zip(grads, self.dtypes, strict=True)
        ]
        if not self.eager:
            self.fetch([], {f"g{i}": stored[i] for i in self._fed})
            return
        for param, grad in zip(self.params, stored, strict=True):
            param.clear_gradient(False)
            if grad is not None:
                param._copy_gradient_from(paddle.to_tensor(grad))
        self.optimizer.step()

    def train(self, seeds):
        for seed in seeds:
            self.step(randoms(seed, self.dtypes, [tuple(p.shape) for p in self.params]))
        return self

    def weights(self):
        return [self.read(param) for param in self.params]

    def masters(self):
        """On a single rank."""
        saved = self.call("state_dict").get("master_weights", {})
        return [
            np.asarray(saved[p.name], np.float64) if p.name in saved else self.read(p)
            for p in self.params
        ]

    def state(self):
        """Every weight, moment, master and beta power that this rank holds."""
        state = self.call("state_dict")
        arrays = [*state.pop("master_weights", {}).values()]
        arrays += [value for value in state.values() if not isinstance(value, dict)]
        (own,) = (value for key, value in state.items() if key.startswith("distributed_fused_"))
        return [*self.weights(), *map(np.asarray, arrays), own["step"]]

    def call(self, name, *args, **kwargs):
        """A method or a property of the optimizer."""
        with self.running():
            value = getattr(self.optimizer, name)
            return value(*args, **kwargs) if callable(value) else value


def mlp():
    """Made of the few ops that still work in the old IR."""
    nn, random = paddle.nn, np.random.default_rng(0)

    def linear(rows, columns):
        values = (
            random.standard_normal(shape).astype("f") / 2 for shape in ((rows, columns), columns)
        )
        attrs = (paddle.ParamAttr(initializer=nn.initializer.Assign(value)) for value in values)
        return nn.Linear(rows, columns, *attrs)

    return nn.Sequential(linear(6, 50), nn.ReLU(), linear(50, 3))


def batch(seed, rows=8):
    return np.random.default_rng(seed).standard_normal((rows, 6)).astype("f")


class Training(Session):
    """The MLP under `minimize`. `make_optimizer` takes its parameters."""

    def __init__(self, mode, make_optimizer, wrap=lambda model: model):
        super().__init__(mode)
        with self.build():
            self.model = mlp()
            self._forward = wrap(self.model)
            self.optimizer = make_optimizer(self.model.parameters())
            if not self.eager:
                self.loss = self._forward(self.input("x", batch(0), [-1, 6])).square().mean()
                self.optimizer.minimize(self.loss)
        if not self.eager:
            self.start([self.loss])

    def step(self, x):
        if not self.eager:
            return self.fetch([self.loss], {"x": x})[0].item()
        loss = self._forward(paddle.to_tensor(x)).square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.clear_grad()
        return loss.item()

    def train(self, seeds):
        return [self.step(batch(seed)) for seed in seeds]

    def weights(self):
        return [self.read(param) for param in self.model.parameters()]


@dataclass(frozen=True, eq=False)
class Rule:
    """One of our optimizers, with what it is compared to. The `rule` fixture gives each in turn.

    Besides the class's own arguments, the methods take `decay` and `undecayed`, which is true for
    a parameter that is left out of the decay.
    """

    name: str
    cls: type
    exact: Callable  # its float64 model
    stock_cls: Callable
    decay: str  # the name of that argument
    exclusion: str  # likewise
    options: dict = field(default_factory=dict)

    @property
    def key(self):
        """Of its own entry in a state dict, and the name of its op."""
        return f"distributed_fused_{self.name.lower()}"

    @property
    def moments(self):
        return 2 + self.options.get("amsgrad", False)

    def excluding(self, undecayed, parameters):
        """The value for `exclusion`."""
        if self.exclusion != "apply_decay_param_fun":
            return undecayed
        groups = (entry["params"] if isinstance(entry, dict) else [entry] for entry in parameters)
        names = {param.name for group in groups for param in group if undecayed(param)}
        return lambda name: name not in names

    def build(self, *args, **options):
        return self.cls(*args, **self._spelled(**options))

    def build_stock(self, *args, **options):
        if PADDLE2 and self.options:
            pytest.skip("Paddle 2's AdamW has no amsgrad")
        return self.stock_cls(*args, **self._spelled(**options))

    def run(self, *args, **options):
        return Run(*args, cls=self.build, **options)

    def stock_run(self, *args, **options):
        return Run("dygraph", *args, cls=self.build_stock, **options)

    def ours(self, lr=0.01, **options):
        return lambda params: self.build(lr, parameters=params, **options)

    def stock(self, lr=0.01, **options):
        return lambda params: self.build_stock(lr, parameters=params, **options)

    def _spelled(self, **options):
        if "decay" in options:
            options[self.decay] = options.pop("decay")
        if undecayed := options.pop("undecayed", None):
            options[self.exclusion] = self.excluding(undecayed, options["parameters"])
        return self.options | options


LAMB = Rule(
    "LAMB",
    paddle_ext.DistributedFusedLamb,
    reference.Lamb,
    partial(paddle.optimizer.Lamb, always_adapt=True),
    "lamb_weight_decay",
    "exclude_from_weight_decay_fn",
)
ADAMW = Rule(
    "AdamW",
    paddle_ext.DistributedFusedAdamW,
    reference.AdamW,
    paddle.optimizer.AdamW,
    "weight_decay",
    "apply_decay_param_fun",
)
AMSGRAD = replace(ADAMW, exact=partial(reference.AdamW, amsgrad=True), options={"amsgrad": True})
RULES = {"lamb": LAMB, "adamw": ADAMW, "amsgrad": AMSGRAD}

# Without a mark, only a test's LAMB case is in `make test`. Tests of the state take the second.
with_adamw = pytest.mark.parametrize("rule", ["lamb", "adamw"], indirect=True)
with_amsgrad = pytest.mark.parametrize(
    "rule", ["lamb", pytest.param("adamw", marks=pytest.mark.slow), "amsgrad"], indirect=True
)


class Clip(NamedTuple):
    make: Callable
    limits: dict  # as `Rule.exact` takes them


def clips(norm, tensor_norm, low, high):
    """Parametrizes `clip` with each of Paddle's kinds."""
    nn = paddle.nn
    kinds = {
        "global": Clip(partial(nn.ClipGradByGlobalNorm, norm), {"clip": norm}),
        "norm": Clip(partial(nn.ClipGradByNorm, tensor_norm), {"tensor_clip": tensor_norm}),
        "value": Clip(partial(nn.ClipGradByValue, high, low), {"bounds": (low, high)}),
    }
    return pytest.mark.parametrize("clip", kinds.values(), ids=kinds)
