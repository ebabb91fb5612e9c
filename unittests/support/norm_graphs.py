"""Builds a graph twice, fuses one copy, and compares the two in values and gradients."""

import contextlib
from dataclasses import dataclass

import numpy as np
import paddle

from paddle_ext import _pir, passes

TOLERANCE = {"float64": 1e-6, "float32": 2e-4, "float16": 2e-2, "bfloat16": 1e-1}


@contextlib.contextmanager
def new_program():
    with (
        paddle.pir_utils.IrGuard(),
        paddle.static.program_guard(program := paddle.static.Program(), paddle.static.Program()),
    ):
        yield program


def kinds(program):
    return [_pir.kind(op) for op in _pir.walk(program.global_block())]


class Inputs:
    """Call it for a trainable input of random values. `declared` is its shape in the graph."""

    def __init__(self, dtype="float32"):
        self.dtype, self.feed, self.values = dtype, {}, []

    def __call__(self, *shape, declared=None, dtype=None):
        name, dtype = f"input{len(self.values)}", dtype or self.dtype
        stored = "float64" if dtype == "float64" else "float32"
        random = np.random.default_rng(len(self.values))
        # Small enough for any epsilon of the tests to matter.
        self.feed[name] = np.asarray(random.normal(0.3, 0.5, shape), stored)
        value = paddle.static.data(name, declared or shape, stored)
        value.stop_gradient = False
        self.values.append(value)
        return value if dtype == stored else value.astype(dtype)


@dataclass
class Outcome:
    report: object
    kinds: list  # of the ops after the pass
    arrays: list  # the results, and then the gradients, with None where there is none


def evaluate(build, dtype="float32", fuse=True, run_pass=passes.fuse_norms):
    with new_program() as program:
        inputs = Inputs(dtype)
        results = paddle.utils.flatten(build(inputs))
        wide = [result.astype("float64") for result in results]
        loss = sum((result * 1.7).sin().sum() for result in wide)
        report, before = None, str(program)
        if fuse:
            report = run_pass(program)
            once = str(program)
            assert report.fused or once == before
            again = run_pass(program)
            assert (again.fused, again.skipped, str(program)) == ([], report.skipped, once)
        after = kinds(program)
        wanted = [*wide, *paddle.autograd.ir_backward.grad(loss, inputs.values)]
        present = [value for value in wanted if value is not None]
        arrays = iter(paddle.static.Executor().run(program, inputs.feed, present))
        return Outcome(report, after, [None if value is None else next(arrays) for value in wanted])


def compare(build, dtype="float32", tolerance=None, run_pass=passes.fuse_norms):
    """`build(inputs)` returns the graph's results. Gives the outcome of the fused copy."""
    expected, found = evaluate(build, dtype, fuse=False), evaluate(build, dtype, True, run_pass)
    for got, want in zip(found.arrays, expected.arrays, strict=True):
        assert (got is None) == (want is None)
        if want is not None:
            bound = (tolerance or TOLERANCE[dtype]) * max(1, np.nanmax(np.abs(want), initial=0))
            np.testing.assert_allclose(got, want, rtol=0, atol=bound, strict=True)
    return found


def mean(x, axis=-1):
    return x.mean(axis, keepdim=True)


def rms(x, epsilon=0.01):
    return x * paddle.rsqrt(mean(x.pow(2)) + epsilon)


def layer(x, epsilon=0.01):
    return rms(x - mean(x), epsilon)
