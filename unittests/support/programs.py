"""Random small models made of writes, views and random ops, and every way of running one."""

import contextlib
import importlib.util
import itertools
import math
import random
import re

import numpy as np
import paddle
import pytest
from paddle import inference
from paddle.base import core
from paddle.jit.sot.utils import min_graph_size_guard

import paddle_ext
from paddle_ext import _host
from support.modes import Session

SHAPE = (4, 6)
X = np.arange(math.prod(SHAPE), dtype="f").reshape(SHAPE)
CALLS = 2  # the second shows what the first left behind
_MODULE = """\
import paddle
import _probe_ops as ops

class Model(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        one, five = map(paddle.nn.initializer.Constant, (1.0, 5.0))
        self.weight = self.create_parameter([], dtype="float32", default_initializer=one)
        if paddle.in_dynamic_mode():
            self.register_buffer("state", paddle.full({shape}, 5.0))
        else:
            self.state = self.create_parameter({shape}, dtype="float32", default_initializer=five)
            self.state.stop_gradient = True

    def forward(self, x):
        state = self.state
{body}
"""
_names = itertools.count()


def random_body(seed, steps=10):
    """Lines of Python. The last returns a loss, and then other tensors."""
    rng = random.Random(seed)
    shapes, sums, results = {"x": SHAPE, "state": SHAPE}, [], []
    lines = ["loss = self.weight * 1"]

    def define(expression, shape):
        shapes[name := f"v{len(shapes)}"] = shape
        lines.append(f"{name} = {expression}")
        return name

    for _ in range(steps):
        name = rng.choice([*shapes, *list(shapes)[-2:]])
        shape = shapes[name]
        match rng.choices(
            ["compute", "view", "write", "repeat", "draw", "loss"], [3, 4, 4, 2, 1, 2]
        ):
            case ["compute"]:
                forms = ["{} * 2", "{} + 1", "{}.clone()", "paddle.full_like({}, 3.0)", "{}.abs()"]
                sums.append((rng.choice(forms).format(name), shape))
                define(*sums[-1])
            case ["repeat"] if sums:
                results.append(define(*rng.choice(sums)))
            case ["view"]:
                form, view = rng.choice(_views(shape, name in ("x", "state")))
                define(form.format(name), view(np.empty(shape)).shape)
            case ["write"]:
                forms = ["ops.bump_({0})", "ops.bump_each_([{0}])", "ops.step_each_([{0}])"]
                write = rng.choice([*forms, "ops.plus_({0}, {0} * 2)"]).format(name)
                test = f"if {rng.choice(list(shapes))}.mean() > {rng.choice([0, 6.3, 1e6])}:"
                lines += [test, f"    {write}"] if rng.random() < 0.15 else [write]
            case ["draw"]:
                drawn = any("noisy" in line for line in lines)
                results.append(define(f"ops.noisy({name}, {not drawn})", shape))
                results.append(define(f"ops.noisy({name})", shape))
            case ["loss"]:
                lines.append(f"loss = loss + (({name} + 2) * self.weight).sum()")
    results += rng.sample(list(shapes), min(3, len(shapes)))
    # Paddle's predictor raises for two outputs that it has merged, so each has its own factor.
    outputs = ", ".join(f"{name} * {i}" for i, name in enumerate([*results, "x", "state"], 2))
    return [*lines, f"return loss, {outputs}"]


def _views(shape, is_whole):
    """Each as Paddle spells it, and as NumPy gives its shape."""
    views = [
        ("{}.detach()", lambda a: a),
        ("{}.reshape([-1])", np.ravel),
        ("{}.flatten()", np.ravel),
        ("{}.contiguous()", lambda a: a),
        ("ops.flat({})", np.ravel),
    ]
    if len(shape) < 3:
        views.append(("{}.unsqueeze(0)", lambda a: a[None]))
    if math.prod(shape) % 2 == 0:
        views.append(("{}.reshape([2, -1])", lambda a: a.reshape(2, -1)))
    if shape[0] > 2:
        views += [("{}[1:]", lambda a: a[1:]), ("{}[::2]", lambda a: a[::2])]
    if len(shape) > 1:
        views += [
            ("{}.T", lambda a: a.T),
            ("{}[-1]", lambda a: a[-1]),
            ("{}[:, 0]", lambda a: a[:, 0]),
            ("{}.diagonal()", lambda a: a.diagonal()),
        ]
    if is_whole:  # a graph must know the length of the axis
        views.append(("{}.unbind(1)[-1]", lambda a: a[:, -1]))
    return views


def model_class(body, folder):
    """In a file, as the tracers read the source."""
    path = folder / f"model_{next(_names)}.py"
    path.write_text(_MODULE.format(shape=list(SHAPE), body="\n".join(" " * 8 + s for s in body)))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.Model


def differences(body, folder, ways):
    """The ways that do not give what eager mode does."""
    make = model_class(body, folder)
    with pytest.MonkeyPatch.context() as patch:
        ops = make.forward.__globals__["ops"]
        for name in ("bump_", "plus_", "bump_each_", "step_each_"):
            patch.setattr(ops, name, _even_if_strided(getattr(ops, name)))
        expected, found = _calls(make()), {}
    for way in ways:
        if way == "bytecode" and any(line.startswith("if") for line in body):
            continue  # it ends a graph there, and a view does not outlive its graph
        try:
            seen = WAYS[way](make, folder)
        except NotImplementedError as refusal:
            # Only a saved model has an unknown size, on which it may depend what is a view.
            if way in ("loaded", "predictor") and re.search(
                "through (reshape|flatten)", str(refusal)
            ):
                continue
            raise
        for name, value in seen.items():
            if value.shape != expected[name].shape or not np.allclose(value, expected[name]):
                found.setdefault(way, f"{name} is {value.tolist()}, not {expected[name].tolist()}")
    return found


def _even_if_strided(write):
    """In eager mode `all_reduce` takes a strided tensor in this way, and other ops refuse it."""

    def run(operand, *others):
        (x,) = operand if isinstance(operand, list) else [operand]
        if x.is_contiguous():
            write(operand, *others)
            return
        copy = paddle.to_tensor(x.numpy())
        write([copy] if isinstance(operand, list) else copy, *others)
        with _host.editing():
            _host.view(x)[...] = copy.numpy()

    return run


def _calls(model, trains=True):
    seen = {}
    for call in range(CALLS):
        outputs = model(x := paddle.to_tensor(X))
        seen |= _named(call, [output.numpy() for output in outputs])
        seen[f"x after call {call}"] = x.numpy()
        if trains:
            outputs[0].backward()
            seen[f"the gradient after call {call}"] = model.parameters()[0].grad.numpy()
    return seen


def _named(call, outputs):
    return {f"output {i} of call {call}": np.array(value) for i, value in enumerate(outputs)}


def _saved(make, folder):
    path, spec = str(folder / f"saved_{next(_names)}"), paddle.static.InputSpec([-1, SHAPE[1]])
    spec.stop_gradient = True
    paddle.jit.save(make(), path, [spec])
    return path


def _loaded(make, folder):
    model = paddle.jit.load(_saved(make, folder))
    model.train()
    (weight,) = (param for param in model.parameters() if not param.shape)
    model.parameters = lambda: [weight]
    return _calls(model)


def _predicted(make, folder):
    path, seen = _saved(make, folder), {}
    config = inference.Config(f"{path}.json", f"{path}.pdiparams")
    config.disable_glog_info()
    predictor = inference.create_predictor(config)
    for call in range(CALLS):
        seen |= _named(call, [out.numpy() for out in predictor.run([paddle.to_tensor(X)])])
    return seen


def _executed(make, _):
    session, seen = Session("pir"), {}
    with session.build():
        model = make()
        # This only turns `if` into an op.
        forward = paddle.jit.dy2static.Call(model.forward)
        outputs = forward(session.input("x", X))
    for call in range(CALLS):
        seen |= _named(call, session.fetch(outputs, {"x": X}))
    return seen


def _by_bytecode(make, _):
    with min_graph_size_guard(0):
        return _calls(paddle.jit.to_static(make(), full_graph=False))


def _evaluated(make, _):
    model = paddle.jit.to_static(make(), full_graph=True)
    model.eval()
    return _calls(model, trains=False)


@contextlib.contextmanager
def decomposing():
    """With Paddle's own recompute, as a CUDA wheel traces by default."""
    flag = "FLAGS_enable_auto_recompute"
    core._set_prim_all_enabled(True)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(flag, "1")
            yield
    finally:
        core._set_prim_all_enabled(False)


def _decomposed(make, _):
    with decomposing():
        return _calls(paddle.jit.to_static(make(), full_graph=True))


WAYS = {
    "to_static": lambda make, _: _calls(paddle_ext.to_static(make())),
    "eval": _evaluated,
    "bytecode": _by_bytecode,
    "decomposed": _decomposed,
    "loaded": _loaded,
    "predictor": _predicted,
    "executor": _executed,
}
